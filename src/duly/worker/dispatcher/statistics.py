"""A child's statistics. Each run is noted before its outcome is sent, and summed at a flush."""

from collections.abc import Collection, Mapping

from duly.model.changes import Put
from duly.model.jobs import NOT_STORED
from duly.stores.job_source import Reply
from duly.worker.dispatcher.cycle import Cycle
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.executors.task import Task
from duly.worker.run_counts import Journal, Run, Unflushed, entry_for

# Writing the record between flushes costs its number of runs, and at least `_LEAST_COST`, from an
# allowance that each flush tops up. So a quiet child always writes it, and a busy one seldom.
_LEAST_COST, _TOP_UP, _MOST_ALLOWED = 10, 50, 2000


class StatisticsBuffer:
    def __init__(self, cycle: Cycle, owner: str, journal: Journal) -> None:
        self._cycle = cycle
        self._owner = owner
        self._journal = journal
        self._record = Unflushed()
        self._noted = -1  # The number of the last write that was looked at.
        self._claimed_at = 0.0  # No later claim is dated before this.
        self._allowance = _MOST_ALLOWED
        self._last_flush: int | None = None  # Its write's number, until the store has it.

    @property
    def needs_flush(self) -> bool:
        return self._journal.is_half_full and self._last_flush is None

    def before_exchange(self, now: float) -> None:
        if self._note_outcomes(now):
            self._save(now)

    def started(self, tasks: Collection[Task], now: float) -> None:
        """The store knows of no broker's message, so recovery can find one only in the record."""
        if self._can_save() and any(task.job.version == NOT_STORED for task in tasks):
            self._note_outcomes(now)
            self._save(now)

    def answered(self, reply: Reply) -> None:
        self._claimed_at, ended = reply.now, self._record.ended
        if refused := set(reply.refused):  # The job ran, but its outcome is not the one noted.
            for run in ended:
                run.kind = "" if run.write in refused else run.kind
        if self._last_flush is not None and self._last_flush in reply.applied:
            self._last_flush = None
            self._journal.clear()
            self._journal.append(ended)

    def flush(self, targets: Mapping[str, float | None], now: float) -> None:
        self._allowance = min(self._allowance + _TOP_UP, _MOST_ALLOWED)
        self._note_outcomes(now)
        runs, tasks = self._record.ended, self._cycle.tasks.values()
        for task in tasks:
            # A start counts once the job's arguments are decoded, here or when it ends.
            if (task.arguments or task.pid) and not (task.is_counted or task.stopped == "lost"):
                runs.append(_start_of(task))
                task.is_counted = True
        if runs or tasks:
            self._record = Unflushed(flushed=self._noted, counted_before=self._claimed_at)
            entries = [entry_for(runs, targets.get)] if runs else []
            self._write(now, *entries)
            self._last_flush = self._noted

    def abandon(self) -> None:
        """The lease is lost, and whoever recovers this owner counts its runs."""
        self._record, self._noted, self._last_flush = Unflushed(), -1, None

    def _note_outcomes(self, now: float) -> bool:
        buffer, runs, noted = self._cycle.buffer, [], self._noted
        outcomes = buffer.unsettled
        for number in buffer.unsent:
            if (
                number > noted
                and (it := outcomes[number])
                and (it.task or it.failure)
                and not it.batch
            ):
                runs.append(_end_of(it, number, now))
        if runs:
            self._noted = runs[-1].write
            self._journal.append(runs)
            self._record.ended += runs
        return bool(runs)

    def _can_save(self) -> bool:
        return self._cost() <= self._allowance

    def _cost(self) -> int:
        return max(len(self._record.ended) + len(self._cycle.tasks), _LEAST_COST)

    def _save(self, now: float) -> None:
        if self._can_save():
            self._allowance -= self._cost()
            self._write(now)

    def _write(self, now: float, *entries: Put) -> None:
        record = self._record
        record.at, record.running = now, []
        for task in self._cycle.tasks.values():
            job = task.job
            if job.version == NOT_STORED or task.is_counted != (job.at < record.counted_before):
                record.running.append(_start_of(task))
        self._noted = self._cycle.buffer.add([*entries, record.put(self._owner)])


def _start_of(task: Task) -> Run:
    job, wait = task.job, None if task.is_counted else task.wait
    return Run(job.id, job.version, job.queue, task.definition.name, job.at, wait)


def _end_of(outcome: Outcome, write: int, now: float) -> Run:
    job, task, failure = outcome.job, outcome.task, outcome.failure
    if not task:  # Recovery counted the run, and left its outcome to the next claimant.
        is_crash = failure is not None and failure.kind == "crash"
        place = job.id, job.version, job.queue, job.name, now
        return Run(*place, kind=outcome.kind, is_crash=is_crash, write=write)
    return Run(
        job.id,
        job.version,
        job.queue,
        task.definition.name,
        now,
        None if task.is_counted else task.wait,
        task.finished - task.started,
        outcome.kind,
        task.crash is not None,
        task.limit_wait,
        write,
    )
