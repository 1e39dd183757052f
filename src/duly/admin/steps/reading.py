"""Reading a job's journal from outside the job, within a bound."""

import math
from collections.abc import Iterator
from typing import get_args

from msgspec import Struct

from duly.features.steps.inbox import lane_of
from duly.model.finalizers import children_lane
from duly.model.jobs import State, StoredJob
from duly.model.steps import Kind, Saved, StepId, journal_prefix
from duly.stores.protocol import RecordStore
from duly.stores.records import parse

_FIRST_PAGE, _LARGEST_PAGE, _PAGE_BYTES = 8, 2000, 2**20


class SavedStep(Struct, gc=False):
    """The records of one step."""

    id: StepId
    latest: Saved
    state: Saved | None = None
    result: Saved | None = None
    failure: Saved | None = None  # The last that the job caught.

    def add(self, saved: Saved) -> None:
        self.latest = max(self.latest, saved, key=lambda it: (it.order, it.at))
        if saved.part == "state":
            self.state = saved
        elif saved.part == "result":
            self.result = saved
        elif saved.part == "failure" and saved.piece >= (self.failure or saved).piece:
            self.failure = saved


class JournalReader:
    def __init__(self, store: RecordStore, job_id: str, most_bytes: float = math.inf) -> None:
        """The bound is for each kind of step, so that large results can't hide a wait."""
        self.is_complete = True
        self._store = store
        self._prefix = journal_prefix(job_id)
        self._most_bytes = most_bytes

    def steps(self) -> list[SavedStep]:
        """In the order that the job reached them."""
        if not self._store.records(self._prefix, limit=1):
            return []
        return self._grouped([f"{kind}\t" for kind in get_args(Kind)])

    def of_kind(self, kind: Kind, name: str = "") -> list[SavedStep]:
        return self._grouped([f"{kind}\t{name}\t" if name else f"{kind}\t"])

    def _grouped(self, prefixes: list[str]) -> list[SavedStep]:
        found: dict[StepId, SavedStep] = {}
        for prefix in prefixes:
            for saved in self._read(self._prefix + prefix):
                found.setdefault(saved.step, SavedStep(saved.step, saved)).add(saved)
        return sorted(found.values(), key=lambda it: it.latest.order)

    def _read(self, prefix: str) -> Iterator[Saved]:
        after, size, left = "", _FIRST_PAGE, self._most_bytes
        while left > 0:
            page = self._store.records(prefix, after, size)
            yield from (it for key, text in page.items() if (it := parse(key, text, Saved)))
            if len(page) < size:
                return
            load = sum(map(len, page.values()))
            after, left = next(reversed(page)), left - load
            size = max(min(4 * size, _LARGEST_PAGE, size * _PAGE_BYTES // (load + 1)), 1)
        self.is_complete = False


def awaited(job: StoredJob, steps: list[SavedStep], now: float) -> SavedStep | None:
    """The step that the job is waiting in."""
    for step in reversed(steps):
        if (state := step.state) and not step.result:
            if step.id.kind == "receive" and job.lane == lane_of(job.id, step.id.name):
                return step
            if step.id.kind == "gather" and job.lane == children_lane(state.flow):
                return step
            if step.id.kind == "sleep" and _is_asleep(job, state.until or 0, now):
                return step
    return None


def _is_asleep(job: StoredJob, until: float, now: float) -> bool:
    """A job that has yet to finish a sleep may be scheduled for a retry instead."""
    return job.state is State.SCHEDULED and until > now and job.due > until - 1
