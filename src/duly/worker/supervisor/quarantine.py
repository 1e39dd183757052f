"""Passing quarantined jobs to a child that runs nothing else, each in a process slot.

There a crash shows whose it was, and no other job can force a kill. The child is started when it
is needed, and leaves when it has no more jobs.
"""

from collections.abc import Callable

from msgspec import Struct

from duly.worker.messages import Quarantine as Request
from duly.worker.messages import Quiet, TakeOver
from duly.worker.supervisor.child_process import Child, Phase


class _Job(Struct):
    claimant: Child
    is_required: bool
    sent_to: Child | None = None


class Quarantine:
    def __init__(self, children: list[Child]) -> None:
        self._children = children
        self._jobs: dict[str, _Job] = {}

    def add(self, request: Request, claimant: Child) -> None:
        claimant.elsewhere.add(request.job_id)
        self._jobs[request.job_id] = _Job(claimant, request.is_required)

    def ended(self, job_ids: list[str], child: Child) -> None:
        self._forget(lambda job_id, job: job.sent_to is child and job_id in job_ids)

    def jobs_of(self, child: Child) -> set[str]:
        """Those that count against this child's slots."""
        return {job_id for job_id, job in self._jobs.items() if job.claimant.index == child.index}

    def supervise(self) -> None:
        # Recovery hands back the jobs of a child that is gone.
        self._forget(lambda _, job: (job.sent_to or job.claimant) not in self._children)
        for child in self._children:
            if child.is_quarantine and child.phase is Phase.STARTED:
                for job_id, job in self._unsent():
                    if job.claimant.index == child.index:
                        self._send(job_id, job, child)
                if not any(job.sent_to is child for job in self._jobs.values()):
                    child.phase = Phase.RETIRING
                    child.send(Quiet(leave=True))

    def start_missing(self, new_child: Callable[[], Child]) -> None:
        staying = [it for it in self._children if it.is_quarantine and it.phase < Phase.RETIRING]
        needed = {job.claimant.index for _, job in self._unsent()}
        for index in needed - {child.index for child in staying}:
            child = new_child()
            child.index, child.is_quarantine = index, True

    def give_up(self) -> None:
        """If that child can't start, a job that has not been crashing runs where it was claimed."""
        for job_id, job in self._unsent():
            if not job.is_required:
                self._send(job_id, job, job.claimant)

    def _unsent(self) -> list[tuple[str, _Job]]:
        return [(job_id, job) for job_id, job in self._jobs.items() if not job.sent_to]

    def _send(self, job_id: str, job: _Job, child: Child) -> None:
        job.sent_to = child
        child.send(TakeOver(job_id, job.claimant.owner))

    def _forget(self, is_over: Callable[[str, _Job], bool]) -> None:
        self._jobs = {job_id: job for job_id, job in self._jobs.items() if not is_over(job_id, job)}
