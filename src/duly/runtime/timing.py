"""The intervals that the guarantees rest on, in seconds."""

# A killed worker's lease lapses, and another's next heartbeat finds it, well inside 15 s.
LEASE = 10.0
HEARTBEAT = 1.0
# How long a job that must stop has to do so, before its process is replaced.
STOP_WINDOW = 2.0
LOOP_HUNG = 60.0  # How long code that has no time-out, such as a hook, may block the event loop.
SLOT_START = 300.0  # For a process slot to import the app and call its start hooks.
IDLE_SLOT = 60.0  # How long a process slot that the app didn't ask for is kept unused.
DEADLOCK = 3.0  # How long every slot must wait for other jobs' results before that is reported.
GRACE = 25.0
EXIT = 5.0  # What a worker needs after its grace, to stop its jobs and hand them back.
PLATFORM_POLL = 4.0  # Between polls of a platform's API. Scalingo allows one call a second.
PLATFORM_TIMEOUT = 10.0  # For one call to it.
PLATFORM_HUNG = 60.0  # For all the calls that one pool needs in a round.
UNSEEN = 60.0  # How long another system's booting worker has to show whether it began a job.
ADVICE = 5.0  # Between decisions for an autoscaler that is not Duly's.
HEALTH_CHECK = 60.0  # Between polls of the health of the store's server.
MAINTENANCE = 5.0
STALLED = 15.0  # A periodic task's turn that takes this long is logged.
UNHEALTHY = 60.0  # One that fails or stalls for this long fails the liveness probe.
STATISTICS = 1.0
# How long a job whose arguments don't fit waits for a worker whose code they do fit.
PARKED_TIMEOUT = 15 * 60.0
# An app that takes longer than this to import is kept loaded in a spare child.
SLOW_IMPORT = 1.0
ALERT_CHECK = 1.0
ALERT_KEPT = 86400  # How long an alert waits for a hook to accept it.
# How long a problem must be gone before its alert resolves, or a store down before one fires.
ALERT_CALM = 10.0
