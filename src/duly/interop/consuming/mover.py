"""Moves messages from the old broker to the store. Each is stored first, and acked second.

Each job is stored in one group with a receipt for its message. After a crash between the two steps
the broker redelivers the message, and the receipt prevents a second job, even if the first ended.
"""

import time
from collections.abc import Callable, Collection, Sequence

from duly.admin.jobs import find
from duly.client import events
from duly.client.core import Core
from duly.client.storing import newly_stored
from duly.features.cancel import cancel
from duly.features.entries import Entry
from duly.features.unique import store_entries
from duly.interop.chunks import chunks
from duly.interop.consuming.messages import BATCH, BATCH_BYTES, Message, Parser, Source
from duly.interop.consuming.translation import OLD_ID, Rejection, Translator
from duly.interop.consuming.unmapped import UnmappedMessages, dead_again
from duly.model.changes import Group, Put, Remove
from duly.model.definition import Definition
from duly.model.errors import Error
from duly.model.jobs import State, meta_of, read_meta
from duly.model.keys import IDEMPOTENCY
from duly.runtime import logs, timing
from duly.runtime.log_context import log_fields

_POLL = 0.2
# In the order that a job moves, so that none is missed between two states.
_UNFINISHED = (State.BLOCKED, State.SCHEDULED, State.READY, State.RUNNING)
_RECEIPT = 30 * 86400  # For as long as the old broker may still have the message.
_RECEIPT_AFTER_ACK = 3600  # For a process that stalled with a copy of the message.


class Mover:
    def __init__(
        self,
        core: Core,
        system: str,
        connect: Callable[[], Source],
        parse: Parser,
        queues: Collection[str],
        jobs: dict[str, Definition],
    ) -> None:
        self._core = core
        self._system = system
        self._connect = connect
        self._source: Source | None = None
        self._translator = Translator(parse, jobs)
        self._unmapped = UnmappedMessages(core, system.lower(), queues, jobs)
        self._retry_at = 0.0
        self._queues = {job.queue for job in jobs.values()}
        self._source_outage = logs.Outage(system)
        self._store_error = ""

    def step(self) -> float:
        """Returns the seconds until the next step. It raises only if the store fails."""
        try:
            pause = self._move()
        except Error as error:
            if str(error) != self._store_error:
                logs.error(f"messages left with {self._system}", error=str(error))
            self._store_error = str(error)
            raise
        if self._store_error:
            self._store_error = ""
            logs.info(f"taking messages from {self._system} again")
        return pause

    def _move(self) -> float:
        # These come first, so that nothing is taken for a store that may lose it, or is not there.
        self._core.store.require_durable()
        retried = self._retry_at <= time.monotonic() and self._retry_parked()
        try:
            self._source = self._source or self._connect()
            messages = self._source.take()
        except Error as error:
            return self._failed(error, retried)
        entries = self._store(messages)
        self._cancel(self._source.cancelled())
        try:
            self._source.ack()
        except Error as error:
            return self._failed(error, retried)
        self._source_outage.ended()
        self._shorten_receipts(entries)
        return 0 if messages or retried else _POLL

    def _failed(self, error: Error, is_busy: bool) -> float:
        self._source_outage.failed(error)
        return 0 if is_busy else timing.HEARTBEAT

    def _store(self, messages: Sequence[Message]) -> list[Entry]:
        entries, rejections, now = [], [], time.time()
        for message in messages:
            result = self._translator.translate(message, now)
            if isinstance(result, Rejection):
                rejections.append((message, result))
                parts = self._unmapped.entries(message, result, now)
                entries += [self._with_receipt(it, message, n) for n, it in enumerate(parts)]
            else:
                entries.append(self._with_receipt(result, message))
        for chunk in chunks(entries, BATCH_BYTES, BATCH):
            self._enqueue(chunk)
        if rejections:
            self._unmapped.mark_dead()
            self._unmapped.report(rejections)
        return entries

    def _enqueue(self, entries: Sequence[Entry]) -> None:
        core = self._core
        store_entries(core.store, entries, (), core.definitions)
        # A message that became no job is stored under a name that the app doesn't have.
        jobs = (it for it in newly_stored(entries, ()) if it.name in core.definitions)
        events.post(core, events.enqueued(core, jobs))
        for entry in entries:
            # Only a log can tell its sender.
            if (entry.unique or entry.debounce) and entry.id != entry.insert.id:
                old_id = log_fields(read_meta(entry.insert.meta).headers)
                fields = {"job": entry.insert.name, "id": entry.id, **old_id}
                logs.info("message gave way to an equal job", **fields)

    def _cancel(self, old_ids: Collection[str]) -> None:
        """It reads every unfinished job, which is cheaper than an index for so rare an event."""
        store = self._core.store
        for queue in self._queues if old_ids else ():
            for job in find(store, _UNFINISHED, queue):
                meta = meta_of(job)
                if meta.headers.get(OLD_ID) in old_ids and not meta.cancel:
                    reason = f"it was cancelled in {self._system}"
                    if cancel(store, job.id, reason, force=False):
                        logs.info("job cancelled", job=job.name, id=job.id, reason=reason)

    def _retry_parked(self) -> bool:
        """Gives parked messages another try, and says whether there were any."""
        self._unmapped.mark_dead()
        found = False
        for page in self._unmapped.retryable():
            entries, changes, rejections, now = [], list[Group](), [], time.time()
            for job, message in page:
                result = self._translator.translate(message, now)
                if isinstance(result, Rejection):
                    rejections.append((message, result))
                    changes.append([dead_again(job, result, now)])
                else:
                    entries.append(self._with_receipt(result, message))
                    changes.append([Remove(job.id, job.version)])
            if entries:
                self._enqueue(entries)
                logs.info("jobs unparked", job=entries[0].insert.name, count=len(entries))
            if changes:
                self._core.store.apply_each(changes)
                found = True
            self._unmapped.report(rejections)
            self._shorten_receipts(entries)
        self._retry_at = 0 if found else time.monotonic() + 2 * timing.HEARTBEAT
        return found

    def _with_receipt(self, entry: Entry, message: Message, part: int = 0) -> Entry:
        key = f"{IDEMPOTENCY}{self._system.lower()}/{message.key}.{part}"
        receipt = _receipt(key, entry, _RECEIPT)
        if not message.is_new:  # A new one that matches a receipt was sent twice, and runs twice.
            receipt.expect = None
        entry.idempotency = (receipt,)
        return entry

    def _shorten_receipts(self, entries: Sequence[Entry]) -> None:
        if acked := {entry.idempotency[0].key: entry for entry in entries}:
            self._core.store.apply([_receipt(*each, _RECEIPT_AFTER_ACK) for each in acked.items()])


def _receipt(key: str, entry: Entry, ttl: float) -> Put:
    """It has the form of an idempotency key, and so follows its job to another store."""
    return Put(key, f"{entry.id} {time.time() + ttl:.0f}", ttl)
