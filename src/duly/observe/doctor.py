"""What about an app and its store will cause trouble, each with its fix."""

import time
from collections.abc import Iterator
from itertools import islice

from msgspec import Struct

from duly.admin import statistics
from duly.admin.overview import QueueOverview, queue_overviews, why_late
from duly.admin.queues import explained_status
from duly.autoscale.controller.journal import current_decisions
from duly.autoscale.policies.rules import URGENT, Rules, read_override, rules_for
from duly.brokers.registry import stray_overrides
from duly.client.core import Core
from duly.features import isolation
from duly.features.cron import schedules
from duly.model.queues import DEFAULT_MAX_WORKERS
from duly.model.units import plural, spell
from duly.observe.alerts import conditions
from duly.stores.server import WORKER_CONNECTIONS

_SKEW = 2
_MOST_POOLS = 10
_MOST_AT_ONCE = 3
_PROCESS_SLOT = "isolation='process'"
_BLOCKERS = {
    "loop": (
        "blocking job",
        "blocks the event loop{}, and every other async job waits meanwhile",
        f"Await an async call there, use asyncio.to_thread, or give it {_PROCESS_SLOT}.",
    ),
    "gil": (
        "blocking job",
        "holds the GIL in one long call{}, and every other job in its process waits meanwhile",
        f"Give it {_PROCESS_SLOT}.",
    ),
    "cpu": (
        "cpu-bound job",
        "is CPU-bound{}, so it shares one core with the other jobs in its process",
        f"Give it {_PROCESS_SLOT}.",
    ),
}


class Finding(Struct):
    check: str
    problem: str
    fix: str


def examine(core: Core) -> list[Finding]:
    rules = {}
    for pool in core.catalog.pools():
        override = read_override(core.store, pool.name)
        rules[pool.name] = rules_for(core.catalog, pool, DEFAULT_MAX_WORKERS, override)
    return [
        *_server(core),
        *(Finding("settings", *stray) for stray in stray_overrides(core.catalog)),
        *_connections(core, rules),
        *_pools(core, rules),
        *_platform(core),
        *_blocked(core),
        *_jobs(core),
        *_neighbours(core),
        *_cron(core),
    ]


def _server(core: Core) -> Iterator[Finding]:
    store, durability = core.store, core.backends.durability()
    risks = [*durability.risks, *durability.unknown]
    for text in (*risks, *core.backends.warnings(), *store.advice()):
        problem, _, fix = text.rpartition(". ")
        yield Finding("server", f"{problem}.", fix)
    for condition in conditions.of_server(core.store.server_metrics()):
        yield Finding("memory", condition.summary, "Raise the limit, or drain the largest queue.")
    before, theirs, after = time.time(), core.store.now(), time.time()
    if (skew := max(before - theirs, theirs - after)) > _SKEW:
        yield Finding(
            "clock",
            f"This machine's clock is {spell(skew)} {'behind' if theirs > after else 'ahead of'} "
            "the store's, so a time given with at= or expires= is off by as much.",
            "Run NTP on both.",
        )


def _connections(core: Core, rules: dict[str, Rules]) -> Iterator[Finding]:
    budget, limit = core.max_connections, core.store.server_metrics().client_limit
    least = sum(pool.min_workers * pool.concurrency for pool in rules.values())
    if budget is not None and least > budget:
        yield Finding(
            "connections",
            f"The pools' minimums need {least:,} slots, and max_connections is {budget:,}.",
            "Raise it, or lower concurrency or min_workers.",
        )
    workers = sum(pool.max_workers for pool in rules.values())
    slots = sum(pool.max_workers * pool.concurrency for pool in rules.values())
    if budget is not None and budget < slots:
        slots, workers = budget, min(workers, budget // min(p.concurrency for p in rules.values()))
    if limit and slots + WORKER_CONNECTIONS * workers > limit:
        yield Finding(
            "connections",
            f"At full size, {plural(workers, 'worker')} may open {WORKER_CONNECTIONS * workers:,} "
            f"connections, and their jobs {slots:,} more if each uses the same server. "
            f"It allows {limit:,}.",
            "Set duly.App(max_connections=...) lower, lower max_workers, or use a pooler.",
        )


def _pools(core: Core, rules: dict[str, Rules]) -> Iterator[Finding]:
    for it in queue_overviews(core, core.metrics.stats()):
        queue = it.queue
        if queue.crash:
            yield Finding(
                "crashing",
                f"The workers of {queue.name} are crashing. {queue.crash}",
                "Fix that, or roll the deploy back. A worker's own log may say more.",
            )
        elif not queue.declared and queue.ready + queue.scheduled + queue.blocked:
            yield Finding(
                "no pool",
                f"{queue.name} holds jobs and has no pool of its own, since it is not in the code.",
                "Declare it again until it has drained, and stop whatever enqueues to it.",
            )
        elif queue.ready and not (queue.workers or it.decision or queue.paused):
            yield Finding(
                "no pool",
                f"{queue.name} has work, and no worker or autoscaler serves it.",
                f"Start `duly run`, or `duly worker -q {queue.name}`.",
            )
        elif queue.is_late() and not queue.drill and not _is_platforms_fault(it):
            yield Finding("late", why_late(it), _catch_up(it))
    for pool in core.catalog.pools():
        within = core.catalog.tightest(pool).within
        if not rules[pool.name].max_workers:
            fix = f"Run `duly policy set -q {pool.name} --max 10`."
            yield Finding("no pool", f"{pool.name} may have no workers.", fix)
        elif within and within < URGENT and not rules[pool.name].min_workers:
            yield Finding(
                "scaled to zero",
                f"{pool.name} can scale to zero, and a worker may not boot in its {spell(within)}.",
                "Give it min_workers=1, or a longer target.",
            )
    if len(rules) > _MOST_POOLS:
        yield Finding(
            "too many queues",
            f"{len(rules)} queues each have a pool, and each pool idles on its own.",
            "Keep to a few targets, like 5s, 5m and 1h, or share workers with app.pool.",
        )


def _is_platforms_fault(it: QueueOverview) -> bool:
    return bool(it.decision and (it.decision.trouble or it.decision.limit))


def _catch_up(it: QueueOverview) -> str:
    if not it.decision:
        return "Start more workers, raise their --concurrency, or let `duly run` scale them."
    if it.at_max:
        return f"Raise the maximum with `duly policy set -q {it.pool} --max N`."
    return "If this is frequent, raise min_workers, or look for a slow job in `duly stats`."


def _platform(core: Core) -> Iterator[Finding]:
    for pool, decision in current_decisions(core, core.metrics.now()).items():
        if decision.trouble:
            yield Finding(
                "platform",
                f"The pool {pool} can't be scaled. {decision.trouble}",
                "Fix that. The autoscaler tries again within a minute, and its log may say more.",
            )
        elif decision.limit:
            yield Finding(
                "platform",
                f"The pool {pool} can't get all the workers that it wants. {decision.limit}",
                "Fix that on the platform. If it is a limit, raise it, or lower max_workers.",
            )


def _blocked(core: Core) -> Iterator[Finding]:
    for queue in explained_status(core, is_thorough=True):
        for it in queue.blocked_by:
            if it.fix:
                yield Finding(it.reason.replace("_", " "), f"{queue.name}: {it}", it.fix)


def _jobs(core: Core) -> Iterator[Finding]:
    for row in statistics.report(core, 86400).jobs:
        within = (queue := core.catalog.queues.get(row.queue)) and queue.within
        if within and within <= URGENT and row.run and row.run.p95 > within:
            yield Finding(
                "long job",
                f"{row.job} often runs for {spell(row.run.p95)} on {row.queue}. A few at once "
                "fill its slots for longer than the others may wait.",
                "Give it a longer within=, or split it into shorter jobs.",
            )


def _neighbours(core: Core) -> Iterator[Finding]:
    asks = {
        job.name: isolation.declared_isolation(core.catalog, job)
        for job in core.definitions.values()
    }
    isolated = {
        name: why
        for name, why in isolation.isolated_jobs(core.store).items()
        if name in asks and asks[name] is None
    }
    for name, why in isolated.items():
        yield Finding(
            "isolated job",
            f"Workers run {name} in process slots, because {why.reason}{_at(why.line)}.",
            f"Say so with {_PROCESS_SLOT}. Or fix it, and undo this with isolation='thread'.",
        )
    for name, blocker in isolation.blockers(core.store).items():
        if not name:
            yield Finding(
                "blocking job",
                f"A hook or callback blocks the event loop{_at(blocker.line)}, and every async "
                "job waits meanwhile.",
                "Await an async call there, or use asyncio.to_thread. A hook can be a plain def.",
            )
        elif name in asks and asks[name] != "process" and name not in isolated:
            check, problem, fix = _BLOCKERS[blocker.kind]
            yield Finding(check, f"{name} {problem.format(_at(blocker.line))}.", fix)


def _at(line: str) -> str:
    return line and f", at {line}"


def _cron(core: Core) -> Iterator[Finding]:
    now = core.store.now()
    moments: dict[float, list[str]] = {}
    for name, schedule in schedules.load(core.store, core.definitions).items():
        if not schedule.enabled:
            continue
        for tick in islice(schedule.cron._after(now), 0 if schedule.cron.spread else 60):
            moments.setdefault(tick, []).append(name)
        within = (queue := core.catalog.queues.get(schedule.queue)) and queue.within
        if within and within < URGENT:
            yield Finding(
                "urgent cron",
                f"The schedule {name} runs on {schedule.queue}, and competes with urgent work.",
                "Give its job a longer within=.",
            )
    if len(together := max(moments.values(), key=len, default=[])) >= _MOST_AT_ONCE:
        yield Finding(
            "cron storm",
            f"{len(together):,} schedules fire together, among them {', '.join(together[:3])}.",
            "Scatter them with duly.Cron(line, spread='10m').",
        )
