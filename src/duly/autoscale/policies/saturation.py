"""Noticing that more workers don't help, because the jobs all wait on one slow resource.

While every slot is busy, throughput is slots over run time. If a fleet several times the size
makes each job take several times as long, the extra workers bought nothing.
"""

import math
from collections.abc import Collection

from msgspec import Struct, field
from msgspec.structs import replace

from duly.autoscale.policies.estimates import Estimates
from duly.autoscale.policies.observation import AIM, Decision, Observation

_FEWEST_JOBS = 5
_ROUNDS = 4  # Each slot must run this many jobs before a new size is judged.
_TRIAL_GROWTH = 4
_CLEAR_SLOWDOWN = 3  # Real traffic often turns twice as slow by itself.
_TRIAL_SLACK = 10  # In boot times. A trial takes three, which the other work must make up.
_LONGEST_TRIAL = 60.0
_SLACK_TICKS = 3
_SAME_MIX = 0.7  # The share of their time that two samples must have spent on the same job names.
_RETRY_AFTER = 600.0
_PROOF_LASTS = 120.0  # After a backlog ends. The next one may have different jobs.


class Sample(Struct, omit_defaults=True):
    """The time that a pool spent at one size with every slot busy."""

    at: float
    spent: float = 0.0
    finished: int = 0
    offered: float = 0.0  # Slot-seconds, of which `spent` went on jobs and the rest on the store.
    by_name: dict[str, float] = {}  # What `spent` went on.

    def has_jobs_like(self, other: "Sample") -> bool:
        ours, theirs = sum(self.by_name.values()), sum(other.by_name.values())
        if not (ours and theirs):
            return True
        shares = (
            (self.by_name[it] / ours, other.by_name.get(it, 0) / theirs) for it in self.by_name
        )
        return sum(map(min, shares)) > _SAME_MIX

    @property
    def use(self) -> float:
        return min(1.0, self.spent / self.offered) if self.spent and self.offered else 1.0

    @property
    def run_time(self) -> float:
        return self.spent / max(self.finished, 1)


class Saturation(Struct):
    """The size beyond which more workers were found not to help."""

    workers: int
    at: float
    throughput: float  # Jobs a second, in the larger fleet that was found useless.
    why: str


class Scalability(Struct):
    samples: dict[int, Sample] = field(default_factory=dict, name="stints")  # By pool size.
    ready: int = 0
    proven: bool = False  # Adding workers has lately been seen to help.
    doubted: bool = False  # The latest evidence is that it does not.
    waiting_at: float = 0.0
    slack_ticks: int = 0  # In a row, with jobs waiting beside free slots in a fleet of one size.
    saturation: Saturation | None = field(default=None, name="ceiling")


def update(old: Scalability, seen: Observation, estimates: Collection[Estimates]) -> Scalability:
    new = replace(old, ready=seen.ready, waiting_at=seen.now if seen.waiting else old.waiting_at)
    new.proven = old.proven and seen.now - old.waiting_at < _PROOF_LASTS
    # Another backlog may be other jobs, so sizes are compared within one only.
    new.samples = {
        n: s for n, s in old.samples.items() if seen.waiting and seen.now - s.at < _RETRY_AFTER
    }
    if new.saturation and seen.now - new.saturation.at > _RETRY_AFTER:
        new.saturation = None
    is_slack = seen.waiting and not _is_saturated(seen) and seen.ready <= old.ready
    new.slack_ticks = old.slack_ticks + 1 if is_slack else 0
    if not _is_saturated(seen) or old.ready not in (0, seen.ready):
        return new
    failed_fast = round(sum(estimate.failed_fast for estimate in estimates))
    before = new.samples.get(seen.ready) or Sample(seen.now)
    by_name = dict(before.by_name)
    for estimate in estimates:
        for name, known in estimate.names.items():
            if known.spent:
                by_name[name] = by_name.get(name, 0) + known.spent
    new.samples[seen.ready] = sample = Sample(
        seen.now,
        before.spent + sum(estimate.spent for estimate in estimates),
        before.finished + sum(load.recent.finished for load in seen.loads) - failed_fast,
        before.offered + seen.tick * old.ready * seen.concurrency,
        by_name,
    )
    if new.saturation:
        _recheck(new, new.saturation, sample, seen)
    elif base := _base(new, seen.ready / _TRIAL_GROWTH) or _base(new, seen.ready / 2):
        _compare(new, base, sample, seen)
    return new


def _is_saturated(seen: Observation) -> bool:
    # More jobs than slots means that workers on their way out are still contending.
    slots = seen.ready * seen.concurrency
    return bool(seen.waiting and slots and 0.75 * slots <= seen.running <= 1.25 * slots)


def _base(known: Scalability, at_most: float) -> int:
    sizes = (size for size, it in known.samples.items() if it.finished >= _FEWEST_JOBS and it.spent)
    return max((size for size in sizes if size <= at_most), default=0)


def _compare(known: Scalability, base: int, sample: Sample, seen: Observation) -> None:
    small = known.samples[base]
    if sample.spent < small.run_time * max(20, _ROUNDS * seen.ready * seen.concurrency):
        return
    if not sample.has_jobs_like(small):
        del known.samples[base]
        return
    growth, slowdown = seen.ready / base, sample.run_time / small.run_time
    gain = growth / slowdown
    chance = math.sqrt(1 / small.finished + 1 / max(sample.finished, 1))
    # Slots that wait on a slow store don't contend, and get no more done either.
    busier = sample.use / small.use
    if gain * max(1.0, busier) < 0.6:
        # A shared resource would leave throughput flat. These are slower jobs.
        known.samples, known.proven = {}, not known.doubted
    elif slowdown < _CLEAR_SLOWDOWN:
        if gain * min(1.0, busier) > 1.5:
            known.proven, known.doubted = True, False
    elif math.log(slowdown) > 2 * chance:
        before = base * seen.concurrency / small.run_time
        after = seen.ready * seen.concurrency / sample.run_time
        why = (
            f"more workers don't raise throughput ({seen.ready} finished {after:.3g} jobs "
            f"a second, and {base} finished {before:.3g}), so the jobs wait on something shared"
        )
        useful = base if gain < 1.5 else math.ceil(1.1 * base * gain)
        known.saturation, known.samples = Saturation(useful, seen.now, after, why), {}
        known.proven, known.doubted = False, True


def _recheck(known: Scalability, saturation: Saturation, sample: Sample, seen: Observation) -> None:
    """Drops the limit if throughput fell when the pool shrank: the jobs had only got slower."""
    expected = saturation.throughput * sample.spent / (seen.ready * seen.concurrency)
    is_shrunk = seen.ready <= saturation.workers
    if is_shrunk and sample.finished < 0.7 * expected - 2 * math.sqrt(expected):
        known.saturation, known.proven, known.doubted = None, True, False


def limit_growth(
    wanted: Decision, known: Scalability, seen: Observation, run_time: float, cost_aware: bool
) -> Decision:
    """Caps growth at fourfold until more workers have been seen to raise throughput."""
    sizes = [size for size, sample in known.samples.items() if sample.finished >= _FEWEST_JOBS]
    if sizes:  # Contention inflates the run time, so the smallest fleet's is the true one.
        run_time = known.samples[min(sizes)].run_time
    if known.proven or not run_time or not seen.waiting:
        return wanted
    deadline = min(load.ready[0][0] + AIM * load.target for load in seen.loads if load.ready)
    slack = deadline - seen.now
    # One observation may catch workers between jobs, or before their first.
    measurable = known.slack_ticks < _SLACK_TICKS or seen.booting or not seen.ready
    # A trial costs a boot, which is next to nothing for local workers, and otherwise needs slack.
    costly = cost_aware and slack < _TRIAL_SLACK * seen.boot and seen.boot > 2 * seen.tick
    if not measurable or ((costly or _ROUNDS * run_time > _LONGEST_TRIAL) and not known.doubted):
        return wanted
    most = max(seen.workers, 1, _TRIAL_GROWTH * min(sizes, default=0))
    if wanted.workers <= most:
        return wanted
    return Decision(most, f"{wanted.reason}, but first checking that more workers raise throughput")
