"""Finds a committed job that is still in the outbox, or that was merged into an equal job."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from django.db import DEFAULT_DB_ALIAS, connections
from django.db import Error as DatabaseError

from duly.brokers import job_records
from duly.client.core import Core, Outbox
from duly.features.workflows import step_id
from duly.features.workflows.keys import key_in
from duly.interop.django.outbox import delivery
from duly.interop.django.outbox.delivery import LoadedRow
from duly.interop.django.outbox.relay import Relay
from duly.interop.django.outbox.rows import unpack
from duly.interop.django.outbox.table import NoTable, drop_if_broken, outbox_aliases
from duly.interop.django.outbox.writer import query_committed
from duly.interop.django.sandbox import under_test
from duly.model.errors import Unavailable
from duly.model.ids import ID_LENGTH
from duly.model.jobs import State, StoredJob

T = TypeVar("T")

_TIME_DIGITS = 9  # The start of an id, which encodes its millisecond. A row's jobs share it.


class Lookup(Outbox):
    def __init__(self, core: Core) -> None:
        self._core = core
        self._relay = Relay(core)

    def job(self, job_id: str) -> StoredJob | None:
        if under_test():
            return None
        # In the order that a job moves, so that one which is being relayed is not missed.
        loaded = _with_databases(lambda: self._load(job_id))
        if loaded and not delivery.has_arrived(self._core, loaded, job_id):
            if not key_in(loaded.body.records):
                return _as_stored(loaded, job_id)
            self.relay(job_id)  # Only that shows whether the step is an earlier workflow's.
        return job_records.find(self._core.store, delivery.original_of(self._core, job_id))

    def original(self, job_id: str) -> str:
        return delivery.original_of(self._core, job_id)

    def relay(self, job_id: str) -> None:
        if not under_test():
            _with_databases(lambda: self._relay_now(job_id))

    def waiting(self) -> int | None:
        return 0 if under_test() else _with_databases(self._count)

    def _count(self) -> int | None:
        total = 0
        for alias in outbox_aliases():
            try:
                with suppress(NoTable):
                    total += self._relay.table(alias).count()
            except DatabaseError:
                drop_if_broken(alias)
                return None
        return total

    def _relay_now(self, job_id: str) -> None:
        if not (loaded := self._load(job_id)):
            return
        if not loaded.row.group:
            # A relay deletes the row later. Here that could wait for the caller's own lock.
            delivery.set_times(self._core, [loaded])
            delivery.deliver(self._core, [loaded])
            return
        # It must follow its group's earlier jobs.
        while not delivery.has_arrived(self._core, loaded, job_id):
            moved = self._relay.move_page(loaded.row.alias, {"group": [loaded.row.group]})
            if not moved and not delivery.has_arrived(self._core, loaded, job_id):
                raise Unavailable(
                    f"The job {job_id} is held up in the outbox. See the log, and try again."
                )

    def _load(self, job_id: str) -> LoadedRow | None:
        """The committed row that has this job, or this workflow's steps."""
        for alias in self._relay.readable_aliases() if len(job_id) >= ID_LENGTH else ():
            with self._relay.unless_unreadable(alias):
                try:
                    if loaded := self._load_from(alias, job_id):
                        return loaded
                except DatabaseError as error:
                    if alias != DEFAULT_DB_ALIAS:
                        raise
                    drop_if_broken(alias)
                    raise Unavailable(
                        f"The job {job_id} may be in the outbox, which can't be read. {error}"
                    ) from None
        return None

    def _load_from(self, alias: str, job_id: str) -> LoadedRow | None:
        for row in self._relay.table(alias).with_key_prefix(job_id[:_TIME_DIGITS]):
            if job_id.encode() in row.body:  # Cheaper than unpacking every row.
                body = unpack(row)
                ids = {entry.insert.id for entry in body.entries}
                if ids & {job_id, step_id(job_id, 0)} and self._relay.is_committed(row):
                    return LoadedRow(row, body)
        return None


def _as_stored(loaded: LoadedRow, job_id: str) -> StoredJob | None:
    """What the job will be once it is relayed."""
    job = next((it.insert for it in loaded.body.entries if it.insert.id == job_id), None)
    if job is None:
        return None
    created = loaded.row.created
    due = max(created + job.delay, job.at)
    state = State.BLOCKED if job.lane else State.SCHEDULED if due > time.time() else State.READY
    return StoredJob(
        job.id, 0, state, job.queue, job.name, job.payload, created, due, due, meta=job.meta
    )


def _with_databases(work: Callable[[], T]) -> T:
    """A handle may be used on any thread, where nothing else would close a new connection."""
    theirs = [each for each in connections.all(initialized_only=True) if each.connection]
    try:
        return query_committed(work)
    finally:
        for each in connections.all(initialized_only=True):
            if each.connection and each not in theirs:
                each.close()
