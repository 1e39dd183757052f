"""Encodes enqueued jobs and signals as rows of the outbox, and decodes them."""

import time
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from duly.client.enqueue import EnqueueBatch
from duly.client.signals import OutgoingSignal
from duly.features.entries import Entry
from duly.features.steps.inbox import lane_of
from duly.interop.chunks import chunks
from duly.model.changes import Put
from duly.model.errors import Corrupt
from duly.model.ids import new_id
from duly.model.jobs import read_meta
from duly.model.routes import split
from duly.model.signature import digest

# The body's format. Raise it for a field that an older relay must not drop, and go on reading
# earlier versions, as rows outlive a deploy.
VERSION = 1
_SIGNAL = "signal-"  # Starts the key of a row that holds one.
_ROW_BYTES = 2**20  # Well inside what a MySQL server accepts in one statement.


class Body(Struct, omit_defaults=True):
    entries: Sequence[Entry]
    records: Sequence[Put] = ()
    signal: OutgoingSignal | None = None  # Instead of entries.


class Row(Struct):
    """The table's columns. All of a row's jobs have the same group and the same destination."""

    key: str
    copies: str
    group: str
    broker_queue: str
    created: float
    jobs: int
    size: int
    version: int = VERSION
    body: bytes = b""
    alias: str = ""
    id: int = 0

    @property
    def label(self) -> str:
        return "A signal" if self.key.startswith(_SIGNAL) else f"The job {self.key}"

    @property
    def aliases(self) -> list[str]:
        """The databases that must each have committed a copy of it."""
        return msgspec.json.decode(self.copies, type=list[str]) if self.copies else [self.alias]


def pack(write: EnqueueBatch | OutgoingSignal, aliases: Sequence[str]) -> list[Row]:
    copies = msgspec.json.encode(aliases).decode() if len(aliases) > 1 else ""
    if isinstance(write, OutgoingSignal):
        body, [group] = msgspec.json.encode(Body((), signal=write)), groups_of(write)
        return [Row(_SIGNAL + new_id(), copies, group, "", time.time(), 1, len(body), body=body)]
    alike: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in write.entries:
        broker_queue = split(entry.insert.queue)[0] if entry.for_broker else ""
        alike[group_of(entry), broker_queue].append(entry)
    rows, now = [], time.time()
    for (group, broker_queue), entries in alike.items():
        # Only a workflow has records, and it is stored whole.
        for some in [entries] if write.records else chunks(entries, _ROW_BYTES):
            body = msgspec.json.encode(Body(some, write.records))
            key = some[0].insert.id
            rows.append(Row(key, copies, group, broker_queue, now, len(some), len(body), body=body))
    return rows


def unpack(row: Row) -> Body:
    if row.version != VERSION:
        raise Corrupt(f"It has version {row.version}, which needs a later release of Duly.")
    try:
        body = msgspec.json.decode(row.body, type=Body)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Corrupt(f"It can't be read: {error}.") from None
    if not (body.entries or body.signal):
        raise Corrupt("It can't be read: it has no jobs.")
    return body


def groups_of(write: EnqueueBatch | OutgoingSignal) -> set[str]:
    """A job's signals of one name are a group, so that they keep their order."""
    if isinstance(write, OutgoingSignal):
        return {digest({"": lane_of(write.job_id, write.name)}, None)}
    if not any(call._options.group or call._definition.debounce for call in write.calls):
        return set()
    return set(filter(None, map(group_of, write.entries)))


def group_of(entry: Entry) -> str:
    lane = entry.insert.meta and read_meta(entry.insert.meta).group
    return lane and digest({"": lane}, None)
