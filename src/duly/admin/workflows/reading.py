"""Reading a workflow's steps within a bound, and summing up what they say."""

import time
from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct

from duly.admin.results import NotFound
from duly.features import workflows
from duly.features.workflows import Flow, WorkflowStatus, step_id
from duly.model.finalizers import join_key
from duly.model.ids import made_at
from duly.model.jobs import State, StoredJob, meta_of, storable
from duly.model.terms import Term
from duly.model.trouble import trouble_of
from duly.stores.protocol import Store

MOST_BYTES = 32 * 2**20  # Of steps, for one page.
DELETED, SKIPPED = "deleted", "skipped"
_BATCH, _BATCH_BYTES = 500, 2**20  # Redis serves nobody else while it reads one.
_SEARCH_SECONDS = 1.0


class Holder(Struct):
    id: str
    job: str | None  # None if the step was deleted.
    state: str
    error: str | None  # Or why it was cancelled.


class WorkflowSummary(Struct):
    id: str
    name: str
    state: str
    done: int | None  # None if some steps were not read.
    ended: int  # Done, dead or cancelled. The store counts these, so it is always known.
    total: int
    held_by: list[str]
    holder: Holder | None  # The first of those that is dead, or else the first.
    created: float
    skipped: int  # Failure steps, and those after them, that were not needed.
    is_over: bool  # Nothing in it will run again, as far as was read.
    failed_by: Holder | None  # The step that set off a failure step.


class Reading(Struct):
    status: WorkflowStatus
    looked: int = 0  # The first so many steps were asked for. Some may have been deleted.
    gone: list[str] = []  # Holders that are known without their children having been read.

    @property
    def is_whole(self) -> bool:
        return self.looked == self.status.flow.steps

    @property
    def holders(self) -> list[str]:
        if self.is_whole:
            return self.status.holders
        if self.status.flow.failed:
            return []
        return sorted({*self.gone, *(job.id for job in self.status.jobs if job.state == "dead")})

    @property
    def state(self) -> str:
        if self.status.flow.ended or self.is_whole:
            return self.status.flow.ended or self.status.state
        return "failed" if self.status.flow.failed else "held" if self.holders else "running"

    @property
    def is_over(self) -> bool:
        if self.status.flow.ended:
            return True
        return self.is_whole and (self.status.is_over or self.state == "done")

    def add(self, jobs: Collection[StoredJob]) -> None:
        by_id = {job.id: job for job in (*self.status.jobs, *jobs)}
        self.status.jobs = [by_id[job_id] for job_id in sorted(by_id)]


class StepReader:
    """For one request. With `is_bounded`, it stops at `MOST_BYTES`."""

    def __init__(self, store: Store, is_bounded: bool) -> None:
        self._store = store
        self._bytes_left = MOST_BYTES if is_bounded else float("inf")

    def read(self, flow_id: str, flow: Flow) -> Reading:
        found, size = Reading(WorkflowStatus(flow_id, flow, [])), 8
        while not found.is_whole and self._bytes_left > 0:
            numbers = range(found.looked, min(found.looked + size, flow.steps))
            jobs = self._store.read([step_id(flow_id, number) for number in numbers])
            found.status.jobs += jobs
            found.looked = numbers.stop
            load = sum(len(job.payload) + len(job.meta) for job in jobs)
            self._bytes_left -= load
            size = max(min(4 * size, _BATCH, size * _BATCH_BYTES // (load + 1)), 1)
        return found


class StepSearch:
    """Has the server find the steps that are in some states, for flows too large to read."""

    def __init__(self, store: Store, states: Sequence[State], flow_id: str = "") -> None:
        self.is_complete = False
        self._store = store
        self._states = states
        self._terms = [Term(f'"flow":"{flow_id}')]

    def __iter__(self) -> Iterator[tuple[str, StoredJob]]:
        """Each with its flow's id."""
        queues, deadline = self._store.stats().queues, time.monotonic() + _SEARCH_SECONDS
        for where in [(q, it) for it in self._states for q in queues if queues[q].count(it)]:
            after = None
            while True:
                if time.monotonic() > deadline:
                    return
                found = self._store.search(where, self._terms, after)
                yield from ((it.flow, job) for job in found.jobs if (it := meta_of(job).step))
                if not (after := found.next):
                    break
        self.is_complete = True


def get_flow(store: Store, flow_id: str) -> Flow:
    if flow := workflows.flow_of(store, storable(flow_id, 100)):
        return flow
    raise NotFound(f"There is no record of workflow {flow_id!r:.60}. `duly flows list` shows them.")


def holders_of(reading: Reading, most: int) -> list[Holder]:
    """The dead come first, since a retry fixes those."""
    jobs, found = {job.id: job for job in reading.status.jobs}, []
    ids = sorted(reading.holders, key=lambda it: it not in jobs or jobs[it].state != "dead")
    for job_id in ids[:most]:
        job = jobs.get(job_id)
        found.append(holder(job) if job else Holder(job_id, None, DELETED, None))
    return found


def holder(job: StoredJob) -> Holder:
    return Holder(job.id, job.name[:200], job.state, trouble_of(job))


def _failed_by(reading: Reading) -> Holder | None:
    """None if the flow has not failed, or that step was not read."""
    status = reading.status
    number = status.branching.failed_at if reading.is_whole else status.flow.failed_at
    if number is None:
        return None
    job_id = step_id(status.id, number)
    if job := next((it for it in status.jobs if it.id == job_id), None):
        return holder(job)
    return Holder(job_id, None, DELETED, None) if number < reading.looked else None


def summarize(store: Store, reading: Reading) -> WorkflowSummary:
    status, flow = reading.status, reading.status.flow
    done = status.counts[State.DONE] if reading.is_whole else None
    skipped = len(status.branching.skipped) if reading.is_whole else 0
    if flow.ended == "done":  # Its steps may not have been read.
        done, skipped = flow.steps - len(flow.failure_branch), len(flow.failure_branch)
    left = 0 if flow.ended else int(store.record(join_key(status.id, "all")) or 0)
    return WorkflowSummary(
        id=status.id,
        name=flow.name,
        state=reading.state,
        done=done,
        ended=flow.steps - left,
        total=flow.steps,
        held_by=reading.holders,
        holder=next(iter(holders_of(reading, 1)), None),
        created=made_at(status.id),
        skipped=skipped,
        is_over=reading.is_over,
        failed_by=_failed_by(reading),
    )
