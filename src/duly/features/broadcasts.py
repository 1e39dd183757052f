"""A broadcast is a job for each process that is up, which nobody else may run."""

from duly.model.finalizers import cancel_and_record
from duly.model.jobs import Cancellation, State, meta_of
from duly.model.routes import PROCESS, process_address, routed, split
from duly.runtime.operations import Operation
from duly.stores.protocol import JobStore, Stats
from duly.stores.requests import ReadStats, store_operation
from duly.stores.workers import worker_of

_WAITING = (State.SCHEDULED, State.BLOCKED, State.READY)
_GONE = Cancellation("it was broadcast to a process that has since stopped")


@store_operation
def recipients(queue: str, address: str) -> Operation[list[str]]:
    stats: Stats = yield ReadStats()
    return [
        process_address(owner.id)
        for owner in stats.owners
        if owner.alive and worker_of(owner).serves(routed(queue, address))
    ]


def cancel_stranded(store: JobStore, stats: Stats) -> None:
    """Cancels a page of the jobs of each process that is gone."""
    listed = {process_address(owner.id) for owner in stats.owners}
    for name, found in stats.queues.items():
        if (address := split(name)[1]).startswith(PROCESS) and address not in listed:
            for state in filter(found.count, _WAITING):
                for job in store.scan((name, state)):
                    meta = meta_of(job)
                    meta.cancel = _GONE
                    store.apply(cancel_and_record(job, meta, stats.now))
