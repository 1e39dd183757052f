"""A child's statistics. Each job only adds to a list, and the lists are summed once a second."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from duly.model.statistics import Histogram, Minute, Tally, minute_of
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.executors.task import Task

_Key = tuple[str, int, str]  # A queue, a minute and a job's name.


class StatisticsBuffer:
    def __init__(self) -> None:
        self._waits: dict[_Key, list[float]] = defaultdict(list)
        self._runs: dict[_Key, list[float]] = defaultdict(list)
        self._limit_waits: dict[_Key, list[float]] = defaultdict(list)
        self._kinds: dict[_Key, list[str]] = defaultdict(list)

    def running(self, tasks: Iterable[Task]) -> None:
        """A start is counted once the job's arguments are decoded, here or when it is settled."""
        for task in tasks:
            if (task.arguments or task.pid) and not task.is_counted:
                task.is_counted, job = True, task.job
                self._waits[job.queue, minute_of(job.at), task.definition.name].append(task.wait)

    def settled(self, outcomes: Sequence[Outcome], now: float) -> None:
        minute, waits, runs, kinds = minute_of(now), self._waits, self._runs, self._kinds
        for outcome in outcomes:
            if task := outcome.task:
                key = task.job.queue, minute, task.definition.name
                if not task.is_counted:
                    waits[key].append(task.wait)
                runs[key].append(task.finished - task.started)
                if task.limit_wait is not None:
                    self._limit_waits[key].append(task.limit_wait)
                kinds[key].append(outcome.kind)
            elif outcome.failure:
                kinds[outcome.job.queue, minute, outcome.job.name].append(outcome.kind)

    def take(self, targets: Mapping[str, float | None]) -> list[Minute]:
        minutes = []
        for key in {*self._waits, *self._kinds}:
            queue, start, name = key
            waits, kinds = self._waits.pop(key, []), self._kinds.pop(key, [])
            target = targets.get(queue)
            on_time = len(waits if target is None else [wait for wait in waits if wait <= target])
            counts = on_time, kinds.count("done"), kinds.count("retry"), kinds.count("dead")
            tally = Tally(*counts, Histogram.of(waits), Histogram.of(self._runs.pop(key, [])))
            tally.limit_waits = Histogram.of(self._limit_waits.pop(key, []))
            minutes.append(Minute(queue, start, {name: tally}))
        return minutes
