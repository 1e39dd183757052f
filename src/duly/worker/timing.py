"""The intervals that the guarantees rest on, in seconds."""

# A killed worker's lease lapses, and another's next heartbeat finds it, well inside 15 s.
LEASE = 10.0
HEARTBEAT = 1.0
# How long a job that must stop has to do so, before its process is replaced.
STOP_WINDOW = 2.0
GRACE = 25.0
CAUTIONS = 60.0  # Between looks at the health of the store's server.
HOUSEKEEPING = 5.0
STATISTICS = 1.0
# How long a job whose arguments don't fit waits for a worker whose code they do fit.
MISFIT_PATIENCE = 15 * 60.0
# An app that takes longer than this to import is kept loaded in a spare child.
SLOW_IMPORT = 1.0
ALERT_CHECK = 1.0
# How long trouble must be gone before its alert resolves, and a store before its own fires.
ALERT_CALM = 10.0
