"""The latest workflow to fail at a step of each queue, for `duly status` and the alert.

A step that was cancelled or expired leaves no dead letter, so nothing else would report its flow.
"""

from duly.features.workflows.records import step_id
from duly.features.workflows.status import WorkflowStatus
from duly.model.changes import Put
from duly.model.jobs import State
from duly.model.keys import ALERT_FAILED_FLOW
from duly.model.routes import split
from duly.model.trouble import trouble_of
from duly.stores.protocol import RecordStore

_SHOWN_FOR = 900


def report(status: WorkflowStatus, failed_at: int, fallback_queue: str) -> Put:
    """`fallback_queue` takes the report if the step was deleted."""
    wanted, queue, cause = step_id(status.id, failed_at), fallback_queue, "which was deleted"
    if job := next((it for it in status.jobs if it.id == wanted), None):
        ended = "is dead" if job.state is State.DEAD else "was cancelled"
        why = (trouble_of(job) or "").partition("\n")[0][:200].rstrip(".")
        queue, cause = job.queue, f"{job.name[:200]}, which {ended}" + (why and f": {why}")
    text = f"The workflow {status.flow.name!r} failed at step {failed_at}, {cause}."
    advice = f"See `duly flows show {status.id}`."
    return Put(ALERT_FAILED_FLOW + split(queue)[0], f"{text} {advice}", _SHOWN_FOR)


def recent_failures(store: RecordStore) -> dict[str, str]:
    """A description, by queue."""
    records = store.all_records(ALERT_FAILED_FLOW)
    return {key.removeprefix(ALERT_FAILED_FLOW): text for key, text in records.items()}
