"""How long a queue's jobs run: all together, and for each job name."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

from msgspec import Struct

from duly.autoscale.policies.observation import Load, Named, Runs, count
from duly.stores.protocol import Slice

_JOBS_REMEMBERED = 300  # A run time reflects about this many of the latest jobs.
_FEWEST_TO_RESET = 4
_MOST_NAMES = 200
_NEIGHBOURS = 25


class RunTime(Struct):
    finished: float = 0.0  # This and `work` decay together, as newer jobs run.
    work: float = 0.0
    run_time: float | None = None
    ages: float = 0.0  # The sum of the running jobs' ages.
    spent: float = 0.0  # Slot-seconds since the observation before.

    def completed(self, runs: Runs) -> float:
        """Runs that failed count only for the time that they took, so they never lower it."""
        succeeded = max(0, runs.finished - runs.failed)
        worth = runs.work * self.finished / self.work if self.work and self.finished else 0
        return max(succeeded, min(runs.finished, worth))

    def learn(
        self, finished: float, work: float, running: Sequence[Slice], now: float, has_backlog: bool
    ) -> None:
        ages = sum([(now - started) * size for started, size in running])
        self.spent, self.ages = max(0.0, work + ages - self.ages), ages
        # Old jobs fade by the time that new ones have run, so a change to long jobs shows at once.
        fade = math.exp(-self.spent / (_JOBS_REMEMBERED * self.run_time)) if self.run_time else 1.0
        # When most slots have outlived the estimate many times over, the jobs have changed.
        busy = count(running)
        if self.run_time and busy >= _FEWEST_TO_RESET and self.finished > busy:
            overdue = count([part for part in running if now - part[0] > 4 * self.run_time])
            if overdue > 0.75 * busy and has_backlog:
                fade = min(fade, busy / self.finished)
        self.finished = self.finished * fade + finished
        self.work = self.work * fade + (work if finished else 0)
        # A job that is still running is, on average, halfway. But a batch that has only just
        # started is no evidence of shorter jobs, so those can only raise the estimate.
        if (jobs := self.finished + busy / 2) and self.work + ages:
            of_finished = self.work / self.finished if self.finished else 0
            self.run_time = max((self.work + ages) / jobs, of_finished, 0.0001)


def learn_names(old: Mapping[str, RunTime], load: Load, now: float) -> dict[str, RunTime]:
    """The names that ran longest ago come first, and are the first to be forgotten."""
    running: dict[str, list[Slice]] = {name: [] for name in load.runs}
    for started, name in load.running_names:
        running.setdefault(name, []).append((started, 1))
    # A name that has just stopped running needs one more update, to spend nothing.
    running |= {name: [] for name, it in old.items() if it.spent and name not in running}
    new = dict(old)
    for name, jobs in running.items():
        was, runs = new.pop(name, None) or RunTime(), load.runs.get(name, Runs())
        new[name] = known = RunTime(was.finished, was.work, was.run_time, was.ages)
        known.learn(was.completed(runs), runs.work, jobs, now, bool(load.ready))
    return new if len(new) <= _MOST_NAMES else dict(list(new.items())[-_MOST_NAMES:])


def slot_time(old: float, names: Mapping[str, RunTime], run_time: float) -> float:
    """The run time of the job that a busy slot typically holds."""
    spent = sum([it.spent for it in names.values()])
    if not spent or not run_time:
        return old
    latest = sum([it.spent * (it.run_time or 0) for it in names.values()]) / spent
    return old + (latest - old) * min(1, spent / (_JOBS_REMEMBERED * run_time))


class Mix:
    """The run times of a sample of jobs, going by their names."""

    def __init__(self, sample: list[Named], names: Mapping[str, RunTime], usual: float) -> None:
        means = {name: _mean(names.get(name), usual) for name in {name for _, name in sample}}
        self._times = [at for at, _ in sample]
        self._sums = [0.0, *accumulate([means[name] for _, name in sample])]
        self._squares = [0.0, *accumulate([means[name] ** 2 for _, name in sample])]
        self._usual = usual
        self.mean = self._sums[-1] / len(sample) if sample else usual

    def between(self, start: float, end: float) -> tuple[float, float]:
        """The mean run time of the jobs that are due in that span, and its mean square."""
        if not self._times:
            return self._usual, self._usual**2
        first = bisect_left(self._times, start)
        last = max(bisect_left(self._times, end), bisect_right(self._times, start))
        if first == last:
            first, last = max(0, first - _NEIGHBOURS), min(len(self._times), last + _NEIGHBOURS)
        jobs, sums, squares = last - first, self._sums, self._squares
        return (sums[last] - sums[first]) / jobs, (squares[last] - squares[first]) / jobs


def _mean(known: RunTime | None, usual: float) -> float:
    if not known or not known.run_time:
        return usual
    # Until one has finished, its jobs' ages are only a lower bound.
    return known.run_time if known.finished else max(known.run_time, usual)
