"""The numbers that the workload is built on, and that the checker holds it to."""

KINDS = 12  # Of job.
SLOTS = 4
SCALED = "scaled"  # The queue that autoscalers serve.
ATTEMPTS = 3
AT_ONCE = 2
PER_PERIOD, PERIOD = 4, 1.5
PARTS = 3
DELAY = 1.0
LEASE = 4.0
# A job is held from its claim until its outcome is stored, which the ledger sees neither of.
MARGIN = 1.0
