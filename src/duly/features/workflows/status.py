"""Reading a workflow with all of its steps."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from duly.features.workflows.branching import Branching
from duly.features.workflows.records import Flow, FlowState, flow_of, number_of, step_id
from duly.model.batches import batches
from duly.model.jobs import ENDED, State, StoredJob, meta_of
from duly.model.keys import JOIN
from duly.runtime.operations import Operation, Pause
from duly.stores.requests import ReadJobs, store_operation

_READ_AT_ONCE = 500
_OVER = (State.DONE, State.CANCELLED)


class WorkflowStatus(Struct):
    """A workflow and its steps, as they were read."""

    id: str
    flow: Flow
    jobs: list[StoredJob]  # Except any that were purged.

    @property
    def counts(self) -> Counter[State]:
        return Counter(job.state for job in self.jobs)

    @property
    def branching(self) -> Branching:
        return Branching(self.flow, self.jobs)

    @property
    def has_failed(self) -> bool:
        return self.flow.failed or self.branching.has_failed

    @property
    def open_steps(self) -> list[StoredJob]:
        """Those that are still to run, or that may be retried."""
        jobs = [job for job in self.jobs if job.state not in _OVER]
        if not self.has_failed:
            return jobs
        retryable = set(self.flow.retryable)
        return [it for it in jobs if it.state is not State.DEAD or number_of(it.id) in retryable]

    @property
    def is_over(self) -> bool:
        return not self.open_steps

    @property
    def holders(self) -> list[str]:
        """The ids of the steps that are dead, or gone though a blocked step needs them."""
        if (branching := self.branching).has_failed:
            return []
        states = {job.id: job.state for job in self.jobs}
        lanes = {job.lane: job for job in self.jobs if job.lane.startswith(JOIN)}
        steps = [meta_of(job).step for job in lanes.values()]
        parents = {n for s in steps if s and not s.always for n in s.parents}
        needed = {step_id(self.id, number) for number in parents - branching.skipped}
        gone = {i for i in needed if states.get(i, State.CANCELLED) is State.CANCELLED}
        return sorted(gone | {i for i, state in states.items() if state is State.DEAD})

    @property
    def state(self) -> FlowState:
        counts, branching = self.counts, self.branching
        if branching.has_failed:
            return "failed"
        if self.holders:
            return "held"
        if counts[State.DONE] + len(branching.skipped) == self.flow.steps:
            return "done"
        return "running" if counts.keys() - ENDED else "cancelled"


@store_operation
def read(flow_id: str) -> Operation[WorkflowStatus | None]:
    if (flow := (yield from flow_of.operation(flow_id))) is None:
        return None
    return (yield from with_steps(flow_id, flow))


def with_steps(flow_id: str, flow: Flow) -> Operation[WorkflowStatus]:
    return WorkflowStatus(flow_id, flow, (yield from read_steps(flow_id, range(flow.steps))))


def read_steps(flow_id: str, numbers: Iterable[int]) -> Operation[list[StoredJob]]:
    """Except any that were purged."""
    jobs: list[StoredJob] = []
    for some in batches(numbers, _READ_AT_ONCE):
        if jobs:
            yield Pause()
        jobs += yield ReadJobs(tuple(step_id(flow_id, number) for number in some))
    return jobs
