"""Cancelling a job that is in the store."""

from duly.model.changes import Drop
from duly.model.finalizers import cancel_and_record, request_to_stop
from duly.model.jobs import ENDED, Cancellation, State, meta_of, storable
from duly.model.keys import PROGRESS
from duly.runtime.operations import Operation
from duly.stores.requests import ReadTime, apply, read_job, store_operation


@store_operation
def cancel_stored(job_id: str, reason: str, force: bool) -> Operation[bool]:
    while (job := (yield from read_job(job_id))) and job.state not in ENDED:
        meta = meta_of(job)
        forced = force or bool(meta.cancel and meta.cancel.force)
        meta.cancel = Cancellation(storable(str(reason), 1000), forced)
        request = request_to_stop(job, meta)
        if job.state is State.RUNNING and (yield from apply([request], repeatable=True)):
            return True
        # With its version unchanged, the request can only have failed for want of a live owner.
        now: float = yield ReadTime()
        if (yield from apply([*cancel_and_record(job, meta, now), Drop(PROGRESS + job.id)])):
            return True
    return False
