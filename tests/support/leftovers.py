from duly.features import workflows
from duly.model import keys

# Statistics and settings, which no job owns, and records that are kept for a stated time.
_KEPT = (
    "history",
    "alert",
    "autoscaler/",
    keys.TARGET,
    keys.STORE_ID,
    keys.SCHEDULES_VERSION,
    keys.SCHEDULE_DISABLED,
    keys.CRON_TICKS,
    keys.CRON_CLAIM,
    keys.IDEMPOTENCY,
    keys.BREAKER,
    keys.ROUTE,
    keys.TOMBSTONES_VERSION,
    keys.QUIET,
    keys.ISOLATED,
    keys.BLOCKER,
    keys.SWEEP,
    keys.TIMER,
    keys.BATCH_TURN,
    keys.CANCELLED_NOTICE,
)


def leftovers(store):
    """Every lock, permit, count and blocked lane that is still there."""
    ended = {keys.WORKFLOW + flow_id for flow_id, flow in workflows.listed(store) if flow.ended}
    records = [key for key in store.all_records("") if not key.startswith(_KEPT)]
    return [*(key for key in records if key not in ended), *store.lanes("")]
