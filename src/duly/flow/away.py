"""What the store knows of a job that is on a broker: nothing, unless it is kept or cancelled."""

from collections.abc import Sequence

from duly.flow.records import dump, parse
from duly.model.ids import is_away, new_id
from duly.model.jobs import Cancellation, State, StoredJob, Trail
from duly.stores.changes import Insert, Put
from duly.stores.protocol import Store

SENT, TOMBSTONE, OUTBOX = "sent/", "tombstone/", "outbox/"
_EDITION = "tombstones"
_KEPT = 14 * 86400  # As long as SQS keeps a message.


def receipt(job: Insert | StoredJob, now: float) -> Put:
    """So that a job whose result is wanted can be told from one that is long gone."""
    return Put(SENT + job.id, f"{now:.3f} {job.queue} {job.name}", _KEPT)


def bury(store: Store, job_id: str, cancel: Cancellation) -> None:
    store.apply([Put(TOMBSTONE + job_id, dump(cancel), _KEPT), Put(_EDITION, new_id(), _KEPT)])


def tombstone(store: Store, job_id: str) -> Cancellation | None:
    return parse(TOMBSTONE + job_id, store.record(TOMBSTONE + job_id), Cancellation)


def read(store: Store, ids: Sequence[str]) -> list[StoredJob]:
    """Like the store's own, with a stand-in of version 0 for each that it has only a record of."""
    found = {job.id: job for job in store.read(ids)}
    for job_id in ids:
        # It may reach the store between the first look and the one at its records.
        if job_id not in found and is_away(job_id):
            stand_in = _stand_in(store, job_id)
            if job := stand_in or store.job(job_id):
                found[job_id] = job
    return [found[job_id] for job_id in ids if job_id in found]


def _stand_in(store: Store, job_id: str) -> StoredJob | None:
    sent, cancel = store.record(SENT + job_id), tombstone(store, job_id)
    if not (sent or cancel):
        return None
    at, queue, name = (sent or "0  ").split(" ", 2)
    when = float(at)
    state, trail = State.CANCELLED if cancel else State.READY, Trail(cancel=cancel).dump()
    return StoredJob(job_id, 0, state, queue, name, b"{}", when, when, when, trail=trail)


class Tombstones:
    """The ids of the cancelled jobs that no worker has met yet, read again only after a change."""

    def __init__(self, store: Store) -> None:
        self.ids: set[str] = set()
        self._store = store
        self._edition: str | None = None

    def refresh(self) -> None:
        if (edition := self._store.record(_EDITION)) != self._edition:
            self.ids = {key.removeprefix(TOMBSTONE) for key in self._store.all_records(TOMBSTONE)}
            self._edition = edition
