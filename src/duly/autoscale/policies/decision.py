"""From an observation to a count: the policy, then the cooldown, then the bounds."""

import math

from msgspec import Struct, field
from msgspec.structs import replace

from duly.autoscale.policies import deadline, readiness, saturation
from duly.autoscale.policies.estimates import Estimates, learn
from duly.autoscale.policies.observation import Decision, Observation
from duly.autoscale.policies.rules import Rules
from duly.autoscale.policies.saturation import Scalability
from duly.model.units import plural, spell


class Memory(Struct):
    """All that a pool's policy carries from one tick to the next."""

    estimates: dict[str, Estimates] = {}
    scalability: Scalability = field(default_factory=Scalability)
    scaled_in_at: float | None = None
    needed_at: float | None = None  # When all of the pool's workers were last wanted.
    by_hand_at: float | None = None  # When somebody else last changed the count.


def decide(seen: Observation, rules: Rules, memory: Memory) -> tuple[Decision, Memory]:
    """A pure function, and the same one in the live loop and in the simulator."""
    known, blank = memory.estimates, Estimates(since=seen.now, found=seen.workers)
    estimates = {load.name: learn(known.get(load.name, blank), load, seen) for load in seen.loads}
    memory = replace(memory, estimates=estimates)
    memory.scalability = saturation.update(memory.scalability, seen, estimates.values())

    workers, why = _ask_policy(seen, rules, memory)
    if workers >= seen.workers or memory.needed_at is None:
        memory.needed_at = seen.now
    if max(workers, rules.min_workers) < seen.workers and (
        blocker := _scale_in_blocker(seen, rules, memory)
    ):
        workers, why = seen.workers, f"{why}, but {blocker}"

    wanted, bound = workers, ""
    if workers < rules.min_workers:
        workers, bound = rules.min_workers, ", the minimum"
    if workers > rules.max_workers:
        workers, bound = rules.max_workers, f", the maximum ({wanted:,} wanted)"
    if rules.budget is not None and workers > rules.budget:
        workers, bound = rules.budget, f", all that max_connections allows ({workers:,} wanted)"
    if rules.cap is not None and workers > max(rules.cap, seen.workers):
        bound = f", all that the platform allows ({workers:,} wanted)"
        workers = max(rules.cap, seen.workers)
    if workers < seen.workers:
        memory.scaled_in_at = seen.now
    return Decision(workers, f"{why}: {plural(workers, 'worker')}{bound}"), memory


def _ask_policy(seen: Observation, rules: Rules, memory: Memory) -> Decision:
    policy = rules.policy
    match policy.kind:
        case "deadline":
            return _by_deadline(seen, memory, rules.cost_aware)
        case "depth":
            return _by_depth(seen, policy.threshold or 10)
        case "latency":
            return _by_latency(seen, policy.threshold)
        case "fixed":
            return Decision(int(policy.threshold or 0), "fixed")


def _by_deadline(seen: Observation, memory: Memory, cost_aware: bool) -> Decision:
    learned, known = memory.estimates, memory.scalability
    slowest = max((e.run_time for e in learned.values() if e.run_time), default=0.0)
    wanted = max(
        deadline.for_deadlines(seen, learned, cost_aware),
        deadline.for_current_work(seen, learned, cost_aware),
        readiness.for_bursts(seen, learned),
        deadline.for_warm_up(seen, learned),
        key=lambda need: need.workers,
    )
    if known.saturation and wanted.workers >= known.saturation.workers and seen.waiting:
        return Decision(known.saturation.workers, known.saturation.why)
    return saturation.limit_growth(wanted, known, seen, slowest, cost_aware)


def _by_depth(seen: Observation, threshold: float) -> Decision:
    why = f"{seen.waiting:,} waiting, {seen.running:,} running, {threshold:g} to a worker"
    return Decision(max(math.ceil(seen.waiting / threshold), _still_needed(seen)), why)


def _by_latency(seen: Observation, threshold: float | None) -> Decision:
    """Half as many again while over the threshold, and one fewer when under half of it."""
    waits = [
        (seen.now - load.ready[0][0], threshold or load.target) for load in seen.loads if load.ready
    ]
    latency, limit = max(waits, key=lambda pair: pair[0] / pair[1], default=(0.0, math.inf))
    least = max(_still_needed(seen), int(bool(waits)))
    why = f"latency {spell(latency)}"
    step = -1 if latency < limit / 2 else 0
    if latency > limit:
        why += f", over {spell(limit)}"
        step = 0 if seen.booting else math.ceil(seen.workers / 2)
    return Decision(max(seen.workers + step, least), why)


def _still_needed(seen: Observation) -> int:
    """Busy workers are kept, and a pool at zero wakes in time for a scheduled job."""
    horizon = seen.now + seen.boot + seen.tick
    coming = any(load.scheduled and load.scheduled[0][0] <= horizon for load in seen.loads)
    return max(int(coming), min(seen.workers, math.ceil(seen.running / seen.concurrency)))


def _scale_in_blocker(seen: Observation, rules: Rules, memory: Memory) -> str | None:
    """Why the pool may not scale in yet."""
    kind, cooldown = rules.policy.kind, rules.policy.cooldown
    if memory.by_hand_at is not None and seen.now - memory.by_hand_at < cooldown:
        return f"it was scaled by hand {spell(seen.now - memory.by_hand_at)} ago"
    if kind == "fixed":
        return None
    if memory.scaled_in_at is not None and seen.now - memory.scaled_in_at < cooldown:
        return f"it scaled in {spell(seen.now - memory.scaled_in_at)} ago"
    # Depth and latency can't show what is coming, and on one's own machine idling is free.
    keeps_idle = kind != "deadline" or not (rules.cost_aware or memory.scalability.saturation)
    if keeps_idle and memory.needed_at is not None and seen.now - memory.needed_at < cooldown:
        return f"they were all needed {spell(seen.now - memory.needed_at)} ago"
    return None
