"""All that a policy may know. The live loop and the simulator both build it through `observe`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from duly.stores.protocol import Slice

AIM = 0.9  # The share of a target to plan for. The rest absorbs the estimates' errors.
DEFAULT_BOOT = 30.0
NO_TARGET = 300.0
_BOOTS_REMEMBERED = 9


class Totals(NamedTuple):
    """A queue's activity over some span of time."""

    started: int = 0
    finished: int = 0
    work: float = 0.0  # The run times of those that finished, added up.

    def since(self, earlier: "Totals") -> "Totals":
        return Totals(self[0] - earlier[0], self[1] - earlier[1], self[2] - earlier[2])


class Runs(NamedTuple):
    """The runs of one job name that ended in some span of time."""

    finished: int = 0
    failed: int = 0  # Of those.
    work: float = 0.0


class Traffic(NamedTuple):
    """What came to a queue in some span of time."""

    end: float
    span: float
    jobs: float  # Those that arrived.
    work: float  # The slot-seconds that were spent.


Named = tuple[float, str]  # When a job is due, or when it started, and its name.


class Load(Struct):
    """One queue. Paused, blocked and parked jobs are not in it."""

    name: str
    within: float | None
    ready: list[Slice]  # By due time.
    scheduled: list[Slice]
    running: list[Slice]  # By start time.
    recent: Totals  # Since the last observation.
    weight: float | None = None  # Its share of a pool. With none, the pool goes in order.
    cap: int | None = None  # The most slots that it may fill in one worker.
    runs: dict[str, Runs] = {}  # What `recent` finished, by job name.
    waiting_names: list[Named] = []  # A sample of `ready` and `scheduled`, by due time.
    running_names: list[Named] = []
    # From the statistics, for any time that the policy did not watch. None if not yet read.
    history: list[Traffic] | None = []

    @property
    def target(self) -> float:
        """A queue with no target must still be served at some time."""
        return NO_TARGET if self.within is None else self.within


class Observation(Struct):
    now: float
    tick: float
    concurrency: int
    ready: int
    booting: list[float]  # When each worker that is not yet ready was asked for.
    boot: float
    loads: list[Load]
    boot_is_measured: bool = True
    leaving_jobs: int = 0  # Those that run on workers which are being removed.

    @property
    def workers(self) -> int:
        return self.ready + len(self.booting)

    @property
    def waiting(self) -> int:
        return sum(count(load.ready) for load in self.loads)

    @property
    def running(self) -> int:
        return sum(count(load.running) for load in self.loads)

    def holding(self, load: Load) -> int:
        """About how many of a queue's running jobs hold a slot in a worker that is staying."""
        running = count(load.running)
        if not running or not self.leaving_jobs:
            return running
        return max(0, running - round(self.leaving_jobs * running / self.running))


class Decision(NamedTuple):
    workers: int
    reason: str


class Boots(Struct):
    """Learns how long a worker takes from being asked for to being ready."""

    pending: dict[str, float] = {}
    measured: list[float] = []
    looked_at: float = 0.0
    crashed_at: float | None = None  # A boot that had begun by then may have been a crash loop.

    def update(self, now: float, tick: float, ready: Mapping[str, bool]) -> None:
        began = [since for name, since in self.pending.items() if ready.get(name)]
        times = [now - it for it in began if self.crashed_at is None or it > self.crashed_at]
        # After a gap in watching, a time is only an upper bound. That can still correct a guess.
        unbroken, self.looked_at = now - self.looked_at <= 2 * tick, now
        if times and (unbroken or max(times) < self.estimate):
            # Workers asked for together are one measurement, or one burst would be all of them.
            self.measured = [*self.measured[1 - _BOOTS_REMEMBERED :], max(times)]
        self.pending = {name: self.pending.get(name, now) for name, up in ready.items() if not up}

    @property
    def estimate(self) -> float:
        """The upper quartile: a boot that is slower than planned makes jobs late."""
        return sorted(self.measured)[len(self.measured) * 3 // 4] if self.measured else DEFAULT_BOOT


def observe(
    now: float,
    tick: float,
    concurrency: int,
    workers: Mapping[str, bool],
    boots: Boots,
    loads: list[Load],
) -> Observation:
    """`workers` says whether each is ready, and leaves out those being removed."""
    boots.update(now, tick, workers)
    booting = sorted(boots.pending.values())
    ready, is_measured = len(workers) - len(booting), bool(boots.measured)
    return Observation(now, tick, concurrency, ready, booting, boots.estimate, loads, is_measured)


def count(slices: Sequence[Slice]) -> int:
    return sum([size for _, size in slices])
