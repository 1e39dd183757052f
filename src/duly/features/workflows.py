"""Workflows. Steps that have the same parents wait in one lane, behind one count of those parents.

A parent counts down as part of its own outcome, which the store accepts once.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from duly.model.batches import batches
from duly.model.changes import Change, Drop, Move, Put
from duly.model.errors import InvalidArguments
from duly.model.finalizers import cancel_and_record, join_key
from duly.model.ids import new_id
from duly.model.jobs import ENDED, Cancellation, State, Step, StoredJob, meta_of, storable
from duly.model.keys import JOIN, WORKFLOW, WORKFLOW_CHANGED
from duly.runtime.operations import Operation, Pause, together
from duly.stores.cancel import cancel_stored
from duly.stores.protocol import PAGE, Store
from duly.stores.records import dump, parse
from duly.stores.requests import (
    ReadJobs,
    ReadTime,
    Write,
    apply,
    read_record,
    store_operation,
)

MOST_STEPS = 12_000  # They start in one write, which a busy server must finish within 5 s.
MOST_EDGES = 1_000_000
MOST_JOINS = 2000  # For any one parent.
_CLOSING_LEASE = 15  # How long one process has to close a workflow, before another tries.
_STEPS_IN_A_PASS = 1000
_READ_AT_ONCE = 500
_OVER = (State.DONE, State.CANCELLED)

FlowState = Literal["running", "held", "done", "cancelled", "unknown"]


class Flow(Struct, omit_defaults=True):
    name: str
    steps: int
    keep: float
    ended: FlowState | None = None


def step_id(flow: str, number: int) -> str:
    return f"{flow}-{number:05}"


class Graph:
    """A step can only name earlier ones as its parents, so there is never a cycle."""

    def __init__(self) -> None:
        self.id = new_id()
        self.steps: list[Step] = []
        self.lanes: list[str] = []
        self._joins: dict[tuple[frozenset[int], bool, bool], int] = {}
        self._edges = 0

    def add(self, parents: Sequence[int], always: bool, limited: bool) -> str:
        join = frozenset(parents), always, limited
        is_new = bool(parents) and join not in self._joins
        steps = [self.steps[number] for number in join[0]] if is_new else []
        fullest = max((len(s.joins_on_done) + len(s.joins_on_end) for s in steps), default=0)
        for count, most, what in (
            (len(self.steps) + 1, MOST_STEPS, "steps"),
            (self._edges + len(parents), MOST_EDGES, "links between steps"),
            (fullest + 1, MOST_JOINS, "different after= lists that name the same step"),
        ):
            if count > most:
                raise InvalidArguments(
                    f"A workflow may have {most:,} {what}. Split it, or let a step do more."
                )
        if is_new:
            self._joins[join] = ~len(self._joins) if limited else len(self._joins)
        for parent in steps:
            (parent.joins_on_end if always else parent.joins_on_done).append(self._joins[join])
        self._edges += len(parents)
        self.steps.append(Step(self.id, list(parents), always))
        self.lanes.append(join_key(self.id, self._joins[join]) if parents else "")
        return step_id(self.id, len(self.steps) - 1)

    def records(self, name: str, keep: float) -> list[Put]:
        counts = {join_key(self.id, n): len(parents) for (parents, *_), n in self._joins.items()}
        counts[join_key(self.id, "all")] = len(self.steps)
        flow = saved(self.id, Flow(name, len(self.steps), keep))
        return [flow, *(Put(key, str(count)) for key, count in counts.items())]


class WorkflowStatus(Struct):
    """A workflow and its steps, as they were read."""

    id: str
    flow: Flow
    jobs: list[StoredJob]  # Except any that were purged.

    @property
    def counts(self) -> Counter[State]:
        return Counter(job.state for job in self.jobs)

    @property
    def is_over(self) -> bool:
        return all(job.state in _OVER for job in self.jobs)

    @property
    def holders(self) -> list[str]:
        """The ids of the steps that are dead, or gone though a blocked step needs them."""
        states = {job.id: job.state for job in self.jobs}
        lanes = {job.lane: job for job in self.jobs if job.lane.startswith(JOIN)}
        steps = [meta_of(job).step for job in lanes.values()]
        needed = {step_id(self.id, n) for s in steps if s and not s.always for n in s.parents}
        gone = {i for i in needed if states.get(i, State.CANCELLED) is State.CANCELLED}
        return sorted(gone | {i for i, state in states.items() if state is State.DEAD})

    @property
    def state(self) -> FlowState:
        counts = self.counts
        if self.holders:
            return "held"
        if counts.keys() - ENDED:
            return "running"
        return "done" if counts[State.DONE] == self.flow.steps else "cancelled"


@store_operation
def flow_of(flow_id: str) -> Operation[Flow | None]:
    return parse(WORKFLOW + flow_id, (yield from read_record(WORKFLOW + flow_id)), Flow)


def saved(flow_id: str, flow: Flow) -> Put:
    return Put(WORKFLOW + flow_id, dump(flow), flow.keep if flow.ended else None)


@store_operation
def read(flow_id: str) -> Operation[WorkflowStatus | None]:
    if (flow := (yield from flow_of.operation(flow_id))) is None:
        return None
    return WorkflowStatus(flow_id, flow, (yield from read_steps(flow_id, range(flow.steps))))


def read_steps(flow_id: str, numbers: Iterable[int]) -> Operation[list[StoredJob]]:
    """Except any that were purged."""
    jobs: list[StoredJob] = []
    for some in batches(numbers, _READ_AT_ONCE):
        if jobs:
            yield Pause()
        jobs += yield ReadJobs(tuple(step_id(flow_id, number) for number in some))
    return jobs


def listed(store: Store, after_id: str = "") -> Iterator[tuple[str, Flow]]:
    for page in store.record_pages(WORKFLOW, WORKFLOW + after_id, PAGE):
        for key, text in page.items():
            if flow := parse(key, text, Flow):
                yield key.removeprefix(WORKFLOW), flow


@store_operation
def cancel(flow_id: str, reason: str) -> Operation[bool]:
    """Says whether any step was still to run, or to be retried."""
    status = yield from read.operation(flow_id)
    # From the last step back, so that cancelling a parent releases none of its children.
    jobs = [j for j in reversed(status.jobs if status else []) if j.state not in _OVER]
    why = Cancellation(storable(str(reason), 1000))
    for number, some in enumerate(batches(jobs, 50)):
        if number:
            yield Pause()
        idle = [job for job in some if not job.owner]
        now: float = yield ReadTime()
        moved = yield Write(
            [cancel_and_record(it, replace(meta_of(it), cancel=why), now) for it in idle]
        )
        done = {job.id for job, is_moved in zip(idle, moved, strict=True) if is_moved}
        rest = [job.id for job in some if job.id not in done]
        yield from together([cancel_stored.operation(job_id, reason, False) for job_id in rest])
    if jobs:
        yield from apply([Put(WORKFLOW_CHANGED + flow_id, "")])
    return bool(jobs)


def close_ended(store: Store, after: str = "") -> str:
    """Starts the retention of some workflows that are over. Until then their steps are all kept.

    Returns the `after` to go on from, or "" if there are no more.
    """
    work, marks = 0, store.records(WORKFLOW_CHANGED, after)
    for key, mark in marks.items():
        now = store.now()
        # The mark is when a process began closing it. A step that ends later blanks it again.
        is_free = now >= (parse(key, mark or None, float) or 0) + _CLOSING_LEASE
        if is_free and store.apply([Put(key, str(now), expect=mark)]):
            status = read(store, key.removeprefix(WORKFLOW_CHANGED))
            if status and status.is_over and not status.flow.ended:
                _close(store, status)
            else:
                store.apply([Drop(key, str(now), optional=True)])
            if (work := work + (status.flow.steps if status else 0)) >= _STEPS_IN_A_PASS:
                return key
    return next(reversed(marks)) if len(marks) == PAGE else ""


def _close(store: Store, status: WorkflowStatus) -> None:
    flow = replace(status.flow, ended=status.state)
    changes: list[Change] = [
        Move(job.id, job.version, job.state, keep=flow.keep, ended=job.at) for job in status.jobs
    ]
    changes += map(Drop, store.all_records(join_key(status.id, "")))
    if all(store.apply(some) for some in batches(changes, 200)):
        store.apply([saved(status.id, flow), Drop(WORKFLOW_CHANGED + status.id)])
