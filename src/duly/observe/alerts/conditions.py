"""What is worth an alert. There is at most one of each kind for a queue, however many jobs."""

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from duly.admin.blocked.queues import Blockages
from duly.admin.overview import QueueOverview, why_waiting
from duly.admin.queues import DEADLOCK
from duly.autoscale.controller import journal
from duly.client.extensions import AlertKind
from duly.model.changes import Put
from duly.model.jobs import State, meta_of, storable
from duly.model.keys import ALERT_LAST_DEAD
from duly.model.secrets import scrub, secrets_in
from duly.model.units import plural, spell
from duly.runtime import timing
from duly.stores.protocol import ServerMetrics, Store
from duly.stores.records import parse

NEVER = float("inf")
STUCK_AT_MAX = 300
DEAD_QUIET = 900  # An incident is over once no job has died for this long.
NEARLY_FULL = 0.9
LONG_MOVE = 300  # A move that is running has some jobs blocked all the while.
_WARNINGS = "at_risk", "at_max", "dead", "held_flow", "failed_flow", "retries_held", "moving"


class Condition(Struct):
    kind: AlertKind
    queue: str | None
    summary: str
    delay: float = 0  # How long it must last to fire. With NEVER, it only keeps an incident open.

    @property
    def severity(self) -> Literal["warning", "critical"]:
        return "warning" if self.kind in _WARNINGS else "critical"

    @property
    def masked_summary(self) -> str:
        return scrub(self.summary.strip())


def of_queue(store: Store, it: QueueOverview, now: float) -> Iterator[Condition]:
    queue, name = it.queue, it.queue.name
    oldest = f"the oldest of {plural(queue.ready, 'waiting job')}" if queue.ready else "a job"
    waited = f"{oldest} has waited {spell(queue.latency)}"
    against = f"{waited}, and its target is {spell(queue.within or 0)}. {why_waiting(it)}"
    if queue.trouble:
        summary = f"The broker of {name} can't be used. {queue.trouble}"
        yield Condition("unreachable", name, summary, timing.ALERT_CALM)
    if queue.expiring:
        yield Condition("expiring", name, f"{name} is losing jobs, or about to. {queue.expiring}")
    if queue.deadlocked and queue.should_alert:
        yield Condition("deadlock", name, f"{name} is stuck. {DEADLOCK}")
    if queue.crash:
        summary = f"The workers of {name} are crashing. {queue.crash}"
        yield Condition("crashing", name, summary, timing.ALERT_CALM)
    if queue.failed_flow:
        yield Condition("failed_flow", name, queue.failed_flow)
    if queue.is_late():
        yield Condition("late", name, f"{name} is late: {against}")
    if queue.is_late() or it.at_risk:
        summary = f"{name} is about to be late: {against}"
        yield Condition("at_risk", name, summary, NEVER if queue.is_late() else 0)
    if it.lacks_workers:
        summary = f"{name} has work and no worker. {why_waiting(it)}"
        yield Condition("no_workers", name, summary, it.no_workers_delay)
    if (decision := it.decision) and it.at_max and not queue.paused and decision.policy != "fixed":
        changes = journal.latest(store, decision.pool, 1, changes_only=True)
        steady = now - changes[0].at if changes else STUCK_AT_MAX
        if queue.is_late() or (
            steady >= STUCK_AT_MAX and queue.latency > (queue.within or 600) / 2
        ):
            most = plural(decision.max, "worker")
            bound = "the platform's limit" if decision.limit else f"its maximum of {most}"
            summary = f"{name} is stuck at {bound}: {waited}. {decision.limit}"
            yield Condition("at_max", name, summary, timing.ALERT_CALM)
    if decision and decision.trouble and decision.queues[0].name == name:
        summary = f"The pool {decision.pool} can't be scaled. {decision.trouble}"
        yield Condition("platform", name, summary, timing.ALERT_CALM)


def of_blocked(it: QueueOverview, blockages: Blockages) -> Iterator[Condition]:
    queue = it.queue
    # A deploy parks jobs for a moment, and a breaker may close at its first probes.
    passing = max(it.no_workers_delay, timing.ALERT_CALM)
    delays: dict[AlertKind, float] = {
        "parked": passing,
        "retries_held": passing,
        "held_flow": timing.ALERT_CALM,
        "moving": LONG_MOVE,
        "overdue_wait": timing.ALERT_CALM,
    }
    found = blockages.needing_a_person(queue.name, queue.blocked) if queue.should_alert else []
    for kind, delay in delays.items():
        if same := [each for each in found if each.reason == kind]:
            more = f" So are jobs of {plural(len(same) - 1, 'other name')}." if same[1:] else ""
            stuck = f"{queue.name} has jobs that are stuck, of {queue.blocked:,} blocked in all."
            summary = f"{stuck} {same[0]}{more} {same[0].fix}"
            yield Condition(kind, queue.name, summary, delay)


def of_dead(
    store: Store, it: QueueOverview, now: float, seen: Mapping[str, str]
) -> tuple[list[Condition], list[Put]]:
    """Also gives the record to write once it is reported, so that none is reported twice."""
    name, key = it.queue.name, ALERT_LAST_DEAD + it.queue.name
    for job in store.scan((name, State.DEAD), limit=1, backwards=True) if it.queue.dead else ():
        fresh = job.at > (parse(key, seen.get(key), float) or 0)
        if fresh or now - job.at < DEAD_QUIET:
            meta = meta_of(job)
            error = scrub(meta.error or "", secrets_in(job.payload, meta.headers))
            error = storable(error.partition("\n")[0], 200)
            count = plural(it.queue.dead, "dead letter")
            summary = f"{name} has {count}. The latest is {job.name}: {error}"
            marks = [Put(key, str(job.at))] if fresh else []
            return [Condition("dead", name, summary, 0 if fresh else NEVER)], marks
    return [], []


def of_server(server_metrics: ServerMetrics) -> Iterator[Condition]:
    used, limit = server_metrics.memory, server_metrics.memory_limit
    if used and limit and used >= NEARLY_FULL * limit:
        share = f"{used / limit:.0%} of its {limit / 2**20:,.0f} MB"
        summary = f"The store uses {share} of memory. At the limit, enqueues fail."
        yield Condition("memory", None, summary)
