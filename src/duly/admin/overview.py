"""Each queue's scaling, health and history, for the dashboard, alerts and metrics."""

from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import asdict

from duly.admin import pools, statistics
from duly.admin.blocked.queues import Blockages
from duly.admin.queues import DEADLOCK, QueueStatus, status
from duly.admin.results import NotFound
from duly.autoscale.controller import journal
from duly.client.core import Core
from duly.features import statistics as history
from duly.model.routes import split
from duly.model.statistics import Minute
from duly.model.units import plural
from duly.stores.protocol import Stats

Health = Literal["late", "stuck", "at risk", "paused", "on time", "idle"]
_BLOCKAGES_SHOWN = 5
_AT_RISK = 0.8  # Of the target.
_LONGEST_WITHOUT_WORKERS = 30
_SLOW_BOOT = 300  # Stands in for the target of a queue that has none.
_DECISIONS_SHOWN = 50
_RANK = {health: min(rank, 4) for rank, health in enumerate(get_args(Health))}


class QueueOverview(Struct):
    queue: QueueStatus
    pool: str | None
    decision: journal.Entry | None  # The latest, if an autoscaler manages the pool.
    stranded: bool  # Its running jobs belong to workers that are dead.

    @property
    def at_risk(self) -> bool:
        """An autoscaler with room to grow lets jobs wait on purpose, until just in time."""
        is_deliberate = self.decision and not self.at_max and not self.queue.drill
        return self.queue.is_late(_AT_RISK) and not is_deliberate

    @property
    def at_max(self) -> bool:
        it, is_waiting = self.decision, self.queue.ready or self.queue.latency
        return bool(it and is_waiting and (it.limit or min(it.current, it.workers) >= it.max))

    @property
    def lacks_workers(self) -> bool:
        queue, scaled = self.queue, self.decision and self.decision.max > 0
        if queue.workers or queue.paused or not (queue.ready or self.stranded):
            return False
        return not scaled or queue.latency > (queue.within or _SLOW_BOOT)

    @property
    def no_workers_delay(self) -> float:
        """How long it may lack workers, as in a restart, before an alert fires."""
        return min(_AT_RISK * (self.queue.within or _SLOW_BOOT), _LONGEST_WITHOUT_WORKERS)


def queue_overviews(core: Core, stats: Stats) -> list[QueueOverview]:
    catalog, found = core.catalog, []
    pool_of = {queue: pool.name for pool in catalog.pools() for queue in pool.queues}
    latest = journal.current_decisions(core, stats.now)
    dead_owners = [owner.id for owner in stats.owners if owner.running and not owner.alive]
    stranded = {job.queue for owner in dead_owners[:20] for job in core.store.jobs_of(owner)}
    for queue in status(core, stats):
        # No pool grows for jobs that are addressed to particular workers.
        served_as = catalog.queues.get(queue.name) or (
            None if split(queue.name)[1] else catalog.heir(queue.within)
        )
        pool = pool_of.get(served_as.name) if served_as else None
        found.append(QueueOverview(queue, pool, latest.get(pool or ""), queue.name in stranded))
    return found


def health(it: QueueOverview) -> Health:
    queue = it.queue
    trouble = (
        queue.trouble or queue.expiring or queue.crash or (it.decision and it.decision.trouble)
    )
    needs_person = any(each.fix for each in queue.blocked_by)
    cases: dict[Health, object] = {
        "late": queue.is_late(),
        "stuck": it.lacks_workers or needs_person or queue.held or queue.deadlocked or trouble,
        "at risk": it.at_risk,
        "paused": queue.paused,
        "on time": queue.ready or queue.running,
    }
    return next((name for name, applies in cases.items() if applies), "idle")


def why_waiting(it: QueueOverview) -> str:
    """Why its ready jobs are not running, if that needs saying."""
    queue, decision = it.queue, it.decision
    if queue.drill:
        return "A drill is holding it, and will let go by itself."
    if queue.paused:
        return "Paused: it accepts jobs and starts none."
    if queue.trouble:
        return f"Its broker can't be used. {queue.trouble}"
    if queue.deadlocked:
        return DEADLOCK
    if queue.crash:
        return f"Its workers are crashing. {queue.crash}"
    if not queue.workers and (address := split(queue.name)[1]):
        return f"Its jobs wait for a worker with the address {address}, and none is up."
    if not queue.workers and not decision:
        return "No workers serve it, and no autoscaler is running."
    if decision and decision.trouble:
        return f"Its pool can't be scaled. {decision.trouble}"
    if not (queue.ready or queue.latency or it.stranded):
        return ""
    if decision and decision.limit:
        return f"At the platform's limit. {decision.limit}"
    if decision and it.at_max:
        return f"At max: its pool may have no more than {plural(decision.max, 'worker')}."
    if decision and decision.workers > queue.workers:
        lacking = plural(decision.workers - queue.workers, "worker")
        stage = "Scaling up" if queue.workers else "No workers yet"
        return f"{stage}: waiting for {lacking} to boot."
    if not queue.workers:
        return "No workers: the autoscaler will start one when it is needed."
    if queue.is_late() or it.at_risk:
        return f"Too few workers{'' if decision else ', and no autoscaler is running'}."
    return ""


def why_late(it: QueueOverview) -> str:
    return f"{it.queue.name} is late. {why_waiting(it)}".rstrip()


def explain(it: QueueOverview) -> list[str]:
    """A sentence for each thing that is keeping its jobs from running, or has lately done so."""
    queue = it.queue
    shown = queue.blocked_by[:_BLOCKAGES_SHOWN]
    held = set(queue.held) - {each.job for each in shown if each.reason == "retries_held"}
    causes = [
        why_waiting(it),
        queue.expiring,
        *(f"{each} {each.fix}".rstrip() for each in shown),
        held and f"Retries are held, since nearly every run of {_first_few([*held])} fails.",
        queue.failed_flow,
        queue.estimated
        and "Its latency is an estimate, since its broker doesn't give the jobs' ages.",
        not queue.declared and "It is no longer in the code.",
    ]
    return [cause for cause in causes if isinstance(cause, str) and cause]


def _first_few(names: list[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")


class Point(Struct):
    start: float
    latency: float
    depth: int
    workers: int


class QueueReport(QueueStatus, kw_only=True):
    health: Health
    causes: list[str]
    on_time: float | None
    pool: str | None
    desired_workers: int | None
    history: list[Point]


class QueueDetails(Struct):
    now: float
    queue: QueueReport
    bounds: pools.Bounds | None
    decision: journal.Entry | None
    changes: list[journal.Entry]


def list_reports(core: Core, stats: Stats) -> list[QueueReport]:
    """Of the last hour. Queues in trouble come first, and the rest go by urgency."""
    blockages = Blockages(core)
    reports = [_report(core, stats, it, blockages, 3600) for it in queue_overviews(core, stats)]
    return sorted(reports, key=lambda report: _RANK[report.health])


def queue_details(core: Core, name: str, span: float) -> QueueDetails:
    statistics.check_span(span)
    stats = core.metrics.stats()
    if not (it := next((it for it in queue_overviews(core, stats) if it.queue.name == name), None)):
        raise NotFound(f"{core.system.name} has no queue {name!r} that is declared or holds jobs.")
    changes = journal.latest(core.store, it.pool or "", _DECISIONS_SHOWN, changes_only=True)
    return QueueDetails(
        now=stats.now,
        queue=_report(core, stats, it, Blockages(core), span),
        bounds=pools.bounds_of(core, core.catalog.pool(it.pool)) if it.pool else None,
        decision=it.decision,
        changes=[change for change in changes if change.at >= stats.now - span],
    )


def _report(
    core: Core, stats: Stats, it: QueueOverview, blockages: Blockages, span: float
) -> QueueReport:
    name, grain = it.queue.name, statistics.grain_for(span)
    it.queue.blocked_by = blockages.of(name, it.queue.blocked)
    spans = {each.start: each for each in history.read(core.store, name, stats.now - span, grain)}
    first, last = (history.start_of(grain, at) for at in (stats.now - span, stats.now))
    now = Minute(name, last, {}, it.queue.ready, it.queue.workers, 0, it.queue.latency)
    spans.setdefault(last, Minute(name, last)).merge(now)
    late = statistics.overdue(stats, name, it.queue.within)
    starts = range(first, last + 1, history.LENGTHS[grain])
    return QueueReport(
        **asdict(it.queue),
        health=health(it),
        causes=explain(it),
        on_time=statistics.share_on_time(spans.values(), late) if core.system.has_jobs else None,
        pool=it.pool,
        desired_workers=it.decision.workers if it.decision else None,
        history=[_point(spans.get(start) or Minute(name, start)) for start in starts],
    )


def _point(span: Minute) -> Point:
    latency = max([span.latency, *(tally.waits.most for tally in span.jobs.values())])
    return Point(span.start, latency, span.depth, span.workers)
