"""What the store knows of a job that is on a broker: nothing, unless it is kept or cancelled."""

import threading

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from duly.model.changes import Drop, Insert, Put
from duly.model.ids import is_broker_id, new_id
from duly.model.jobs import NOT_STORED, Cancellation, Metadata, State, StoredJob
from duly.model.keys import SENT, TOMBSTONE, TOMBSTONES_VERSION
from duly.runtime.operations import Operation
from duly.stores.protocol import RecordStore
from duly.stores.records import dump, parse
from duly.stores.requests import (
    ReadRecords,
    read_job,
    store_operation,
)

_KEPT = 14 * 86400  # As long as SQS keeps a message.
_CANCEL_KEPT = 400 * 86400  # RabbitMQ keeps one for as long as its queue is paused.


def receipt(job: Insert | StoredJob, now: float) -> Put:
    """So that a job whose result is wanted can be told from one that is long gone."""
    return Put(SENT + job.id, f"{now:.3f} {job.queue} {job.name}", _KEPT)


class _Tombstone(Struct, omit_defaults=True):
    reason: str
    force: bool = False
    pending: bool = False  # Its job may have run already.


def put_tombstone(store: RecordStore, job_id: str, cancel: Cancellation) -> str:
    """Returns the tombstone, to confirm or to drop."""
    text = dump(_Tombstone(cancel.reason, cancel.force, pending=True))
    new_version = Put(TOMBSTONES_VERSION, new_id(), _CANCEL_KEPT)
    store.apply([Put(TOMBSTONE + job_id, text, _KEPT), new_version])
    return text


def confirm_tombstone(store: RecordStore, job_id: str, pending: str) -> bool:
    """From now on the job reads as cancelled. It fails if a worker has met the job meanwhile."""
    text = dump(replace(msgspec.json.decode(pending, type=_Tombstone), pending=False))
    return store.apply([Put(TOMBSTONE + job_id, text, _CANCEL_KEPT, expect=pending)])


def drop_tombstone(store: RecordStore, job_id: str, pending: str) -> None:
    store.apply([Drop(TOMBSTONE + job_id, pending)])


def tombstone(store: RecordStore, job_id: str, *, or_pending: bool) -> Cancellation | None:
    return _cancellation(job_id, store.record(TOMBSTONE + job_id), or_pending)


def _cancellation(job_id: str, text: str | None, or_pending: bool) -> Cancellation | None:
    found = parse(TOMBSTONE + job_id, text, _Tombstone)
    if found and (or_pending or not found.pending):
        return Cancellation(found.reason, found.force)
    return None


@store_operation
def find(job_id: str) -> Operation[StoredJob | None]:
    """The stored job, or one of version `NOT_STORED` if there is only a record of it."""
    if (job := (yield from read_job(job_id))) or not is_broker_id(job_id):
        return job
    sent, text = yield ReadRecords((SENT + job_id, TOMBSTONE + job_id))
    cancel = _cancellation(job_id, text, or_pending=False)
    if not (sent or cancel):
        return (yield from read_job(job_id))  # It may have reached the store since the first look.
    sent_at, queue, name = (sent or "0  ").split(" ", 2)
    at = float(sent_at)
    state, meta = State.CANCELLED if cancel else State.READY, Metadata(cancel=cancel).dump()
    return StoredJob(job_id, NOT_STORED, state, queue, name, b"{}", at, at, at, meta=meta)


class Tombstones:
    """The ids of the cancelled jobs that no worker has met yet, read again only after a change."""

    def __init__(self, store: RecordStore) -> None:
        self.ids: set[str] = set()
        self.version: str | None = None
        self._store = store
        self._lock = threading.Lock()

    def refresh(self) -> None:
        with self._lock:
            if (latest := self._store.record(TOMBSTONES_VERSION)) != self.version:
                keys = self._store.all_records(TOMBSTONE)
                self.ids = {key.removeprefix(TOMBSTONE) for key in keys}
                self.version = latest
