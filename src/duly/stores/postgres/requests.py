"""Groups of changes, in the form that the functions in sql/ read."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from duly.model.changes import Admit, Append, Change, Finalizer, Group, Insert, Move
from duly.model.jobs import STORED_NAMES
from duly.stores.clock import to_milliseconds
from duly.stores.postgres.history_rows import history_rows


class NewJob(Struct, omit_defaults=True, gc=False, rename=STORED_NAMES):
    id: str
    queue: str
    name: str
    start: int
    size: int
    delay: int = 0
    at: int = 0
    priority: int = 0
    tenant: str = ""
    lane: str = ""
    meta: str = ""
    finalizers: tuple[Finalizer, ...] | None = None
    enqueued: int | None = None


class Inserts(Struct, tag=True, tag_field="op"):
    """Inserts that follow one another, which one statement adds."""

    jobs: list[NewJob]


class Rewrite(Struct, tag=True, tag_field="op"):
    """The contents of the move before it."""

    id: str
    start: int
    size: int
    priority: int
    tenant: str


Encoded = Change | Inserts | Rewrite


class HistoryRow(Struct, gc=False):
    key: str
    start: int
    size: int
    places: Sequence[int]


class RequestEncoder:
    def __init__(self) -> None:
        self._payloads: list[bytes] = []
        self._end = 1

    @property
    def payloads(self) -> bytes:
        return b"".join(self._payloads)

    def groups(self, groups: Sequence[Group]) -> list[list[Encoded]]:
        """Admissions that follow one another share a list, if they can be applied together.

        What the groups append is left out, since `history` has it.
        """
        encoded: list[list[Encoded]] = []
        keys: set[str] | None = None  # Of the last list, if another admission may join it.
        for group in groups:
            if group and isinstance(admit := group[0], Admit):
                if keys is None or admit.id or not keys.isdisjoint(admit.keys):
                    keys = set()
                    encoded.append([])
                encoded[-1].append(admit)
                keys.update(admit.keys)
                keys = None if admit.id else keys
                continue
            keys = None
            changes: list[Encoded] = []
            encoded.append(changes)
            for change in group:
                if isinstance(change, Append):
                    continue
                if type(change) is Move and (new := change.contents):
                    place = self._add(new.payload), len(new.payload)
                    changes.append(replace(change, contents=None))
                    changes.append(Rewrite(change.id, *place, new.priority, new.tenant))
                elif not isinstance(change, Insert):
                    changes.append(change)
                elif changes and isinstance(run := changes[-1], Inserts):
                    run.jobs.append(self.job(change))
                else:
                    changes.append(Inserts([self.job(change)]))
        return encoded

    def history(self, groups: Sequence[Group]) -> list[HistoryRow]:
        return [
            HistoryRow(key, self._add(lines), len(lines), places)
            for key, places, lines in history_rows(groups)
        ]

    def job(self, new: Insert) -> NewJob:
        return NewJob(
            new.id,
            new.queue,
            new.name,
            self._add(new.payload),
            len(new.payload),
            to_milliseconds(new.delay),
            to_milliseconds(new.at),
            new.priority,
            new.tenant,
            new.lane,
            new.meta,
            new.finalizers or None,
            None if new.enqueued is None else to_milliseconds(new.enqueued),
        )

    def _add(self, payload: bytes) -> int:
        """Returns where it starts among the payloads."""
        start, self._end = self._end, self._end + len(payload)
        self._payloads.append(payload)
        return start


def single_job(groups: Sequence[Group]) -> tuple[object, ...] | None:
    """The arguments of `enqueue`, if these groups are one job that it can add."""
    if len(groups) != 1 or len(groups[0]) != 1 or not isinstance(new := groups[0][0], Insert):
        return None
    if new.tenant or new.lane or new.finalizers or new.enqueued is not None:
        return None
    times = to_milliseconds(new.delay), to_milliseconds(new.at)
    return new.id, new.queue, new.name, new.payload, new.meta, new.priority, *times
