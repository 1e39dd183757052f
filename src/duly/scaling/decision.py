"""From an observation to a count: the policy's advice, then the cooldown, then the bounds."""

import math

from msgspec import Struct
from msgspec.structs import replace

from duly.model.policies import Deadline, Depth, Policy
from duly.model.queues import DEFAULT_CONCURRENCY, Catalog, Pool
from duly.model.units import plural, spell
from duly.scaling import classic, deadline
from duly.scaling.deadline import Advice
from duly.scaling.estimates import Estimates, learn
from duly.scaling.observation import Observation


class Rules(Struct, frozen=True):
    policy: Policy
    min_workers: int
    max_workers: int
    concurrency: int
    thrifty: bool = True  # Whether it is worth making jobs wait to save a worker's time.


def rules_for(catalog: Catalog, pool: Pool, default_max: int) -> Rules:
    sizing, within = pool.sizing, catalog.tightest(pool).within
    policy = sizing.scaling or (Depth() if within is None else Deadline())
    urgent = within is not None and within < 60
    least = int(urgent) if sizing.min_workers is None else sizing.min_workers
    fixed = int(policy.threshold or 0) if policy.kind == "fixed" else 0
    most = sizing.max_workers or max(default_max, least, fixed)
    return Rules(policy, least, most, sizing.concurrency or DEFAULT_CONCURRENCY)


class Memory(Struct):
    """All that a pool's policy carries from one tick to the next."""

    estimates: dict[str, Estimates] = {}
    scaled_in_at: float | None = None
    wanted_at: list[tuple[float, int]] = []  # Recent advice that was higher than any since.


class Decision(Struct):
    workers: int
    reason: str


def decide(seen: Observation, rules: Rules, memory: Memory) -> tuple[Decision, Memory]:
    """A pure function: the same in the live loop and in the simulator."""
    estimates = {}
    for load in seen.loads:
        estimate = learn(memory.estimates.get(load.name) or Estimates(), load, seen)
        if deadline.needs_headroom(load, seen):
            estimate.peaks = deadline.note_burst(estimate, load, seen)
        estimates[load.name] = estimate
    memory = replace(memory, estimates=estimates)

    policy = rules.policy
    workers, why = _advise(seen, rules, memory)
    if policy.kind in ("depth", "latency") or not rules.thrifty:
        # These can't see what is coming, so they wait for a whole cooldown of less demand.
        recent = [
            (at, n) for at, n in memory.wanted_at if n > workers and seen.now - at < policy.cooldown
        ]
        memory.wanted_at = [*recent, (seen.now, workers)]
        if recent and workers < seen.workers and policy.kind != "latency":
            workers = min(seen.workers, recent[0][1])
            why += f", but more were needed {spell(seen.now - recent[0][0])} ago"
    since = math.inf if memory.scaled_in_at is None else seen.now - memory.scaled_in_at
    if workers < seen.workers and since < policy.cooldown and policy.kind != "fixed":
        workers, why = seen.workers, f"{why}, but it scaled in {spell(since)} ago"
    bound = ""
    if workers > rules.max_workers:
        workers, bound = rules.max_workers, f", the maximum ({workers:,} wanted)"
    elif workers < rules.min_workers:
        workers, bound = rules.min_workers, ", the minimum"
    if workers < seen.workers:
        memory.scaled_in_at = seen.now
    return Decision(workers, f"{why}: {plural(workers, 'worker')}{bound}"), memory


def _advise(seen: Observation, rules: Rules, memory: Memory) -> Advice:
    policy = rules.policy
    match policy.kind:
        case "deadline":
            return deadline.advise(seen, memory.estimates, rules.thrifty)
        case "depth":
            return classic.by_depth(seen, policy.threshold or 10)
        case "latency":
            return classic.by_latency(seen, policy.threshold)
        case "fixed":
            return Advice(int(policy.threshold or 0), "fixed")
