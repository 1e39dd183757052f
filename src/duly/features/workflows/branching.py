"""Decides, from a workflow's steps, whether it has failed and which of them will never run.

A step that a failure step waits on is never retried once it is dead. So what is decided here stays
true, whoever reads the steps and however long they take.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from duly.features.workflows.graph import FAILURE_LANE
from duly.features.workflows.records import Flow, number_of
from duly.model.jobs import ENDED, State, StoredJob, meta_of
from duly.model.keys import JOIN

SKIPPED = "it was skipped, since none of the steps that it is for failed"


def was_skipped(job: StoredJob) -> bool:
    cancel = job.state is State.CANCELLED and meta_of(job).cancel
    return bool(cancel and cancel.reason == SKIPPED)


class _Join(NamedTuple):
    """Steps whose fate is known, and that may meet it once these parents have ended."""

    jobs: list[StoredJob]
    parents: list[int]
    cause: int | None  # The step that failed. With none, they are skipped.
    on_failure: bool


class Branching:
    def __init__(self, flow: Flow, jobs: Sequence[StoredJob]) -> None:
        """For a workflow that has no failure steps, it finds nothing."""
        self.skipped: set[int] = set()  # Already, or soon.
        self.triggered: list[StoredJob] = []  # The waiting failure steps that will run.
        self.failed_at = flow.failed_at
        self.to_cancel: list[tuple[StoredJob, str]] = []  # Each with the reason.
        self.to_release: list[StoredJob] = []
        self.awaited: list[str] = []  # There will be more to do when one of these has ended.
        self._flow = flow
        self._jobs = {number_of(job.id): job for job in jobs} if flow.on_failure else {}
        if flow.on_failure:
            self._plan(self._decide())

    @property
    def has_failed(self) -> bool:
        return self.failed_at is not None

    def _decide(self) -> list[_Join]:
        # For each step that will have no result, the one that failed: itself, or one before it.
        causes = {it: it for it in range(self._flow.steps) if it not in self._jobs}
        spared, lanes = set(self._flow.retryable), defaultdict[str, list[StoredJob]](list)
        for number, job in self._jobs.items():
            if job.lane.startswith(JOIN):
                lanes[job.lane].append(job)
            elif was_skipped(job):
                self.skipped.add(number)
            elif job.state is State.CANCELLED or (job.state is State.DEAD and number not in spared):
                causes[number] = number
        joins = []
        for lane, jobs in lanes.items():  # Parents come first.
            step, on_failure = meta_of(jobs[0]).step, lane.endswith(FAILURE_LANE)
            if not step or (step.always and not on_failure):
                continue
            numbers = [number_of(job.id) for job in jobs]
            cause = next((causes[it] for it in step.parents if it in causes), None)
            if cause is not None and on_failure:
                self.triggered += jobs
                self.failed_at = self.failed_at if self.has_failed else cause
            elif cause is not None:
                causes |= dict.fromkeys(numbers, cause)
            elif self._is_needless(step.parents, on_failure):
                self.skipped.update(numbers)
            else:
                continue
            joins.append(_Join(jobs, step.parents, cause, on_failure))
        return joins

    def _is_needless(self, parents: list[int], on_failure: bool) -> bool:
        if on_failure:
            return all(it in self.skipped or self._jobs[it].state is State.DONE for it in parents)
        return not self.skipped.isdisjoint(parents)

    def _plan(self, joins: list[_Join]) -> None:
        """A step ends only after its parents have, or a clean-up after it would start too soon."""
        unended = {number for number, job in self._jobs.items() if job.state not in ENDED}
        doomed: set[int] = set()
        for join in joins:
            if join.cause is not None and not self.has_failed:
                continue  # They are held, and a retry may yet let them run.
            numbers = [number_of(job.id) for job in join.jobs]
            is_released = join.on_failure and join.cause is not None
            if waiting_for := unended.intersection(join.parents):
                if live := waiting_for - doomed:
                    self.awaited.append(self._jobs[max(live)].id)
                doomed.update(() if is_released else numbers)
            elif is_released:
                self.to_release += join.jobs
            else:
                self.to_cancel += [(job, self._reason(join.cause)) for job in join.jobs]
                unended.difference_update(numbers)

    def _reason(self, cause: int | None) -> str:
        if cause is None:
            return SKIPPED
        if not (job := self._jobs.get(cause)):
            return f"its workflow failed: step {cause} was deleted"
        ended = "is dead" if job.state is State.DEAD else "was cancelled"
        if job.state is State.DEAD and (error := meta_of(job).error):
            ended += f": {error[:300]}"  # It was masked before it was stored.
        return f"its workflow failed: step {cause}, {job.name[:200]}, {ended}"
