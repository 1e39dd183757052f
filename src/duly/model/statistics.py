"""Counts and distributions that can be added together without loss."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate

from msgspec import Struct, field

# Each bucket is 9% wider than the last, so a percentile is off by at most 4.5%.
_PER_DOUBLING = 8
_SMALLEST = 0.0001


class Histogram(Struct, omit_defaults=True):
    """Durations in seconds. Count, total, least and most are exact."""

    count: int = 0
    total: float = 0.0
    least: float = 0.0
    most: float = 0.0
    buckets: dict[int, int] = {}

    @classmethod
    def of(cls, values: Iterable[float]) -> "Histogram":
        ordered, done = sorted(values), 0
        buckets: dict[int, int] = {}
        while done < len(ordered):  # A step for each bucket, not for each value.
            bucket = int(math.log2(max(ordered[done] / _SMALLEST, 1)) * _PER_DOUBLING)
            end = bisect_left(ordered, _SMALLEST * 2 ** ((bucket + 1) / _PER_DOUBLING), done + 1)
            buckets[bucket], done = buckets.get(bucket, 0) + end - done, end
        return cls(done, sum(ordered), ordered[0], ordered[-1], buckets) if ordered else cls()

    def merge(self, other: "Histogram") -> None:
        if not other.count:
            return
        self.least = min(self.least, other.least) if self.count else other.least
        self.most = max(self.most, other.most)
        self.count += other.count
        self.total += other.total
        for bucket, count in other.buckets.items():
            self.buckets[bucket] = self.buckets.get(bucket, 0) + count

    def without(self, some: "Histogram") -> "Histogram":
        """Least and most stay as they are, so they become only bounds."""
        left = {at: count - some.buckets.get(at, 0) for at, count in self.buckets.items()}
        buckets, total = {at: n for at, n in left.items() if n}, max(self.total - some.total, 0)
        return Histogram(self.count - some.count, total, self.least, self.most, buckets)

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0.0

    def at_most(self, value: float) -> int:
        last = math.log2(value / _SMALLEST) * _PER_DOUBLING - 0.5
        return sum(count for bucket, count in self.buckets.items() if bucket <= last)

    def percentiles(self, shares: Iterable[float]) -> list[float]:
        buckets = sorted(self.buckets)
        ranks = list(accumulate(self.buckets[bucket] for bucket in buckets))
        middles = (_SMALLEST * 2.0 ** ((bucket + 0.5) / _PER_DOUBLING) for bucket in buckets)
        values = [min(max(middle, self.least), self.most) for middle in middles] + [self.most]
        return [values[bisect_left(ranks, share * self.count)] for share in shares]


class Tally(Struct, omit_defaults=True):
    """What the jobs of one name did. `waits` counts the starts, and `runs` the finishes."""

    on_time: int = 0
    done: int = 0
    retried: int = 0
    dead: int = 0
    waits: Histogram = field(default_factory=Histogram)
    runs: Histogram = field(default_factory=Histogram)
    limit_waits: Histogram = field(default_factory=Histogram)  # For a limit or a group, till due.
    # These two are parts of the above. Older workers drop them as they fold, and lose no run.
    crashed: int = 0  # Of the retried and the dead.
    interrupted: Histogram = field(default_factory=Histogram)  # Runs that crashed or were put back.

    @property
    def whole_runs(self) -> Histogram:
        """Those that say how long the job takes."""
        return self.runs.without(self.interrupted) if self.interrupted.count else self.runs

    @property
    def errors(self) -> int:
        return self.retried + self.dead - self.crashed

    def merge(self, other: "Tally") -> None:
        self.on_time += other.on_time
        self.done += other.done
        self.retried += other.retried
        self.dead += other.dead
        self.waits.merge(other.waits)
        self.runs.merge(other.runs)
        self.limit_waits.merge(other.limit_waits)
        self.crashed += other.crashed
        self.interrupted.merge(other.interrupted)


class Minute(Struct, omit_defaults=True):
    """One queue in one minute, or in the sum of several. The gauges hold the highest value seen."""

    queue: str
    start: int
    jobs: dict[str, Tally] = {}
    depth: int = 0
    workers: int = 0
    memory: int = 0  # Of the largest worker, in bytes.
    latency: float = 0

    def merge(self, other: "Minute") -> None:
        for name, tally in other.jobs.items():
            self.jobs.setdefault(name, Tally()).merge(tally)
        self.depth = max(self.depth, other.depth)
        self.workers = max(self.workers, other.workers)
        self.memory = max(self.memory, other.memory)
        self.latency = max(self.latency, other.latency)

    def total(self) -> Tally:
        total = Tally()
        for tally in self.jobs.values():
            total.merge(tally)
        return total


def minute_of(moment: float) -> int:
    return int(moment // 60 * 60)
