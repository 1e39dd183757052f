"""The log of edits to schedules, which lets a process read again only those that changed.

Each edit replaces the version, and logs the version that it replaced. A reader follows that chain
from the version that it knows. Where the chain breaks, it must read every schedule: the log has
wrapped or lapsed, the store has lost writes, or someone changed the version without logging.
"""

from collections.abc import Sequence
from typing import Self

from msgspec import Struct

from duly.model.batches import batches
from duly.model.changes import Change, Put
from duly.model.ids import new_id
from duly.model.keys import SCHEDULE_EDIT, SCHEDULES_VERSION
from duly.runtime.operations import Limits, Request
from duly.stores.protocol import RecordStore
from duly.stores.records import dump, parse

SLOTS = 10_000
KEPT = 600.0


class _Logged(Struct, array_like=True):
    before: str | None
    after: str
    names: Sequence[str]


class Edit(Request):
    """Answered with whether it was applied. If not, its caller reads afresh and tries again."""

    names: Sequence[str]
    changes: Sequence[Change]

    @classmethod
    def perform(cls, store: RecordStore, requests: Sequence[Self]) -> list[bool]:
        # Concurrent callers' edits are chained, or all but one would be refused.
        groups, before = [], store.record(SCHEDULES_VERSION)
        for edit in requests:
            number = _number(before) + 1
            after = f"{number} {new_id()}"
            logged = Put(_slot(number), dump(_Logged(before, after, edit.names)), KEPT)
            groups.append([Put(SCHEDULES_VERSION, after, expect=before), logged, *edit.changes])
            before = after
        return store.apply_each(groups)

    def limits(self) -> Limits:
        return Limits(200, threads=1)

    def weight(self) -> int:
        return 1 + sum(len(it.value) for it in self.changes if type(it) is Put) // 20_000


def new_version() -> Put:
    """Makes every process read every schedule."""
    return Put(SCHEDULES_VERSION, new_id())


def edited(store: RecordStore, known: str | None, version: str | None) -> set[str] | None:
    """The names that were edited between two versions, or None if the log can't say."""
    numbers, names = range(_number(known) + 1, _number(version) + 1), set[str]()
    if len(numbers) > SLOTS:
        return None
    for keys in batches(map(_slot, numbers), 500):
        found = store.read_records(keys)
        for key in keys:
            if (logged := parse(key, found.get(key), _Logged)) is None or logged.before != known:
                return None
            known = logged.after
            names.update(logged.names)
    return names if known == version else None


def _number(version: str | None) -> int:
    number, space, _ = (version or "").partition(" ")
    return int(number) if space and number.isdecimal() else 0


def _slot(number: int) -> str:
    return f"{SCHEDULE_EDIT}{number % SLOTS}"
