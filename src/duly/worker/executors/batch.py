"""One run of a batch, which reads its items from the store and passes them as one list."""

from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from duly.client.core import Core
from duly.features.batches.lanes import MOST_BYTES, lane_of, size_of
from duly.model.codec import tags
from duly.model.definition import Definition
from duly.model.errors import Error
from duly.model.jobs import Metadata, StoredJob, meta_of, parse_meta
from duly.stores.protocol import fitting
from duly.worker.executors.task import Arguments, Raised, Task


class Contents(Struct, omit_defaults=True):
    """What a run found in its batch's lane."""

    items: list[StoredJob] = []  # Those that the function is given.
    set_aside: list[StoredJob] = []  # Each of these must be claimed as a job of its own.
    has_more: bool = False  # Than one call may be given.
    unread: str = ""  # Why the store did not answer.


class BatchTask(Task):
    decode_blocks = True

    def __init__(self, core: Core, job: StoredJob, meta: Metadata, definition: Definition) -> None:
        super().__init__(core, job, meta, definition)
        self.contents = Contents()
        self._core = core

    def decode(self) -> Arguments | None:
        contents, values = Contents(), list[Any]()
        unpack, is_by_name = self.definition.signature.unpack, False
        is_alone = size_of(self.job) == 1
        items, now = self._read(contents)
        if self._core.custom_types:
            self.close_stale_connections()
        for item in items:
            try:
                if is_alone or item.due > now or (item.meta and _needs_own_run(item, now)):
                    contents.set_aside.append(item)
                    continue
                args, kwargs = unpack(item.payload)
                [own], is_by_name = args or kwargs.values(), not args
                values += own
                contents.items.append(item)
            except Exception:  # Its own run meets this again, and is charged or parked for it.
                contents.set_aside.append(item)
        self.contents, self.run._payload = contents, _payload_of(contents.items)
        if contents.items:
            [name] = self.definition.signature.parameters
            self.arguments = ((), {name: values}) if is_by_name else ((values,), {})
            self.run._call = self.arguments
        return self.arguments

    def returned(self, result: Any) -> None:
        super().returned(result)
        has_steps = any(item.meta and meta_of(item).step for item in self.contents.items)
        if has_steps and self.definition.keep is None and not self.unrun_reason:
            self.encode(result)

    def of_item(self, item: StoredJob) -> Task:
        """As if this item had been run alone, with the same result."""
        task = Task(self._core, item, meta_of(item), self.definition)
        task.encoded_result, task.plain_result = self.encoded_result, self.plain_result
        task.result, task.encode_error = self.result, self.encode_error
        return task

    @cached_property
    def raised(self) -> Raised:
        whole = replace(self.job, payload=self.run._payload)
        return Raised.of(self.exception, self.definition, whole, self.meta)

    def _read(self, contents: Contents) -> tuple[list[StoredJob], float]:
        """The items, and a time by the store's clock that they can be judged by."""
        store, most, now = self._core.store, self.definition.batch, self.job.at
        try:
            found = store.scan(lane_of(self.job.id), limit=most + 1, load=MOST_BYTES + 1)
            if found and found[-1].due > now:  # A claim that waited for a lock is dated earlier.
                now = store.now()
        except Error as error:
            contents.unread = str(error)
            return [], now
        if too_many := fitting([len(it.payload) + len(it.meta) for it in found], MOST_BYTES + 1):
            most = min(most, max(too_many - 1, 1))
        contents.has_more = len(found) > most
        return found[:most], now


def _needs_own_run(item: StoredJob, now: float) -> bool:
    meta = parse_meta(item.meta)
    has_timed_out = meta.timed_out_on or (meta.failures and meta.failures[-1].kind == "timeout")
    is_suspect = meta.crashes or has_timed_out or meta.probe
    return bool(is_suspect or meta.cancel or meta.is_expired(item.enqueued, now))


def _payload_of(items: list[StoredJob]) -> bytes:
    """All that the function is given, so that any item's secrets are masked."""

    def named(value: object) -> object:
        return {"secret": value}

    joined = b",".join(payloads := [item.payload for item in items])
    if tags.TAGGED.encode() in joined:
        joined = b",".join([tags.readable(payload, named) for payload in payloads])
    return b"[%b]" % joined
