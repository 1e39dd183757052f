"""Ending a job's run at a chosen point, as the death of its worker would."""

from typing import Any

from duly.features.steps.journal import Journal, parse_journal
from duly.model.jobs import StoredJob
from duly.model.steps import Records, Saved, Wait, journal_prefix
from duly.runtime.operations import Operation


class Crashes:
    """Numbers the points that one job passes, over all its runs, and crashes it at one."""

    def __init__(self, job_id: str, target: int | None, inside_steps: bool) -> None:
        self.points: list[str] = []  # In words, up to the crash.
        self.inside_steps = inside_steps
        self.is_down = False  # The current run has crashed.
        self._job_id = job_id
        self._target = target

    def journal(self, job: StoredJob, *rest: Any) -> Journal:
        return _CrashingJournal(self, job, *rest) if job.id == self._job_id else Journal(job, *rest)

    def reach(self, point: str) -> bool:
        """Says whether the run crashes here."""
        if self._target is not None and len(self.points) > self._target:
            return False
        self.points.append(point)
        self.is_down = len(self.points) - 1 == self._target
        return self.is_down


class _CrashingJournal(Journal):
    """Steps that are under way beside the one that crashes still finish, and are saved."""

    def __init__(self, crashes: Crashes, job: StoredJob, *rest: Any) -> None:
        super().__init__(job, *rest)
        self._crashes = crashes

    def save(self, records: Records) -> Operation[None]:
        results = [it for it in self._parsed(records) if it.part == "result"]
        for saved in results:
            if saved.step.kind == "step":
                self._before(str(saved.step))
        yield from super().save(records)
        for saved in results:
            self._after(str(saved.step))

    def defer(self, records: Records) -> None:
        if self._crashes.is_down:  # Such as a caught exception, which only a wait would save.
            return
        loops = [it for it in self._parsed(records) if it.step.kind == "iterate" and it.count]
        items = [f"item {it.count:,} of {it.step}" for it in loops if it.part == "state"]
        for item in items:
            self._before(item)
        super().defer(records)
        for item in items:
            self._after(item)

    def _parsed(self, records: Records) -> list[Saved]:
        prefix = journal_prefix(self.job.id)
        ours = {key: text for key, text in records.items() if text and key.startswith(prefix)}
        return [*parse_journal(ours).values()]

    def _before(self, what: str) -> None:
        if self._crashes.inside_steps:
            self._reach(f"inside {what}, after its work and before its save")

    def _after(self, what: str) -> None:
        self._reach(f"just after {what} was saved")

    def _reach(self, point: str) -> None:
        if self._crashes.reach(point):
            self.suspend(Wait("its worker to be replaced"))
