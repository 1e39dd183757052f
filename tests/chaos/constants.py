"""The numbers that the workload is built on, and that the checker holds it to."""

SLOTS = 4
SCALED = "scaled"  # The queue that autoscalers serve.
ATTEMPTS = 3
AT_ONCE = 2
PER_PERIOD, PERIOD = 4, 1.5
PARTS = 3
DELAY = 1.0
SLEEP = 0.5
SIGNALS, TIME_OUT = 3, 1.0  # How many a job waits for, and how long for each.
ITEMS = 8
QUIET = 0.5  # Of the debounced job.
ROUNDING = 0.002  # Stores keep whole milliseconds.
LEASE = 4.0
SOAK_KEPT = 180  # Seconds, in place of the hours or days that history and records are kept.
# A job is held from its claim until its outcome is stored, which the ledger sees neither of.
MARGIN = 1.0
