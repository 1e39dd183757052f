"""Every record key, key prefix and lane prefix in a store. docs/storage.md says what each holds.

They are part of the stored format, so a value here never changes.
"""

# Queues, workers and jobs.
PAUSED = "paused/"  # A queue gives up no jobs while the record PAUSED + its name exists.
QUIET = "quiet/"  # A worker claims nothing while the record QUIET + its name exists.
TARGET = "target/"
PROGRESS = "progress/"
PARKED_LANE = "parked/"
ISOLATED = "isolated/"
BLOCKER = "blocker/"
CRASH = "crash/"

# Events whose hooks have yet to be called.
ENQUEUED_NOTICE = "notice/enqueued/"
CANCELLED_NOTICE = "notice/cancelled/"

# Unique and debounced jobs, limits and groups.
UNIQUE = "unique/"
DEBOUNCE = "debounce/"
DEBOUNCE_DEAD = "debounce-dead/"
DEBOUNCE_DONE = "debounce-done/"
IDEMPOTENCY = "once/"
LIMIT_LANE = "limit/"
PERMIT = "permit/"
GROUP_LANE = "group/"
GROUP_HOLDER = "turn/"
WAITER = "waiter/"
WAKE_UP = "wake-up/"
TIMER = "wake-at/"
SWEEP = "limit-sweep"

# Batches.
FILLING_LANE = "filling/"
BATCH_LANE = "batch/"
BATCH_TURN = "batch-turn/"

# Cron.
CRON_TICKS = "cron/"
CRON_CLAIM = "cron-claim/"
SCHEDULE = "schedule/"
SCHEDULE_DISABLED = "schedule-off/"
SCHEDULES_VERSION = "schedules"  # Changes with either, so that one read says that neither has.
SCHEDULE_EDIT = "schedules/"

# Workflows.
WORKFLOW = "flow/"
WORKFLOW_CHANGED = "flow-changed/"
WORKFLOW_CHECK = "flow-check/"  # In place of that, for a workflow that has failure steps.
WORKFLOW_CHECKER = "flow-checker/"
JOIN = "join/"  # Both a record and a lane.
JOINED = "joined/"
HELD_FLOW = "flow-held/"
WORKFLOW_KEY = IDEMPOTENCY + "(workflow)/"

# Steps, sleeps, signals and children.
SAVED = "saved/"  # Followed by a job's id. All that it has saved, and its unread signals.
HAS_STEPS = "has-steps/"
STEPS_ENDED = "steps-ended/"
STEPS_DELETED = IDEMPOTENCY + "(steps)/"
STEPS_TOUR = "steps-tour"
SIGNAL_LANE = "signal/"
WAIT_ENDS = "wait-ends/"

# The circuit breaker.
BREAKER = "storm/"
BREAKER_OPEN = BREAKER + "hold/"
BREAKER_COUNTS = BREAKER + "counts/"
BREAKER_LANE = "held/"

# Statistics.
STATISTICS = "history-"  # Followed by a grain, such as "minute/".
STATISTICS_ENTRY = "history-entry/"
STATISTICS_UNFLUSHED = "history-unflushed/"

# Brokers.
SENT = "sent/"
TOMBSTONE = "tombstone/"
TOMBSTONES_VERSION = "tombstones"  # Changes with each new tombstone.
ROUTE = "route/"  # A broker can't list its routes, so each one's senders record it.
OUTBOX_LANE = "outbox/"
OUTBOX_LEASE = "relay/"  # One process at a time relays a queue, so that its order holds.
DELIVERED = "history-delivered/"
DELIVERED_CUTOFF = "history-cutoff/"
DELIVERED_REPORT = "history-report/"
RETENTION_PROBLEM = "alert-retention/"
RETENTION_BACKLOG = "alert-backlog/"

# The autoscaler.
POOL_OVERRIDE = "autoscaler/override/"
POOL_LEASE = "autoscaler/lease/"
POOL_KNOWLEDGE = "autoscaler/knowledge/"
POOL_DECISION = "autoscaler/decision/"
POOL_CHANGE = "autoscaler/change/"

# Alerts.
INCIDENT = "alert/"
INCIDENT_NOTIFIED = "alert-told/"
ALERT_PENDING = "alert-mail/"
ALERT_SENT = "alert-sent/"
ALERT_LAST_DEAD = "alert-dead/"
ALERT_FAILED_FLOW = "alert-flow/"
ALERT_PROBE = "alert-probe"
WATCHER = "alert-watcher/"

# Moving jobs between stores.
STORE_ID = "store-id"  # It stays behind when jobs move, since both stores then exist.
MOVER = "mover"
MOVING_LANE = "moving/"
IN_TRANSIT = "in-transit/"
FORWARDED = "forwarded/"

# The dashboard.
CSRF_TOKEN = "web-token"
ACCESS_TOKEN = "web-access-token"

# Other job systems, and Django.
UNUSABLE_LANE = "aside/"
FOREIGN_RECORDER = "foreign/scribe"
FOREIGN_SLOTS = "foreign/slots/"
CELERY_CANCELLED = "celery/cancelled/"
SIDEKIQ_QUIETED = "sidekiq/told/"
# These two are idempotency keys on a job's id, so that they follow a move to another store.
DJANGO_RELAYED = IDEMPOTENCY + "(outbox)/"
DJANGO_DUPLICATE_OF = IDEMPOTENCY + "(outbox-holder)/"
DJANGO_POLLER = "outbox-poller/"
DJANGO_PROBE = "outbox-probe"
