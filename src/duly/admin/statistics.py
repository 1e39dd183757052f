"""Counts, wait times and run times for each queue and job name."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from duly.admin.queues import check_queue
from duly.client.core import Core
from duly.features import statistics
from duly.features.statistics import Grain
from duly.model.errors import InvalidArguments
from duly.model.jobs import State
from duly.model.queues import target_of
from duly.model.statistics import Histogram, Minute, Tally
from duly.stores.protocol import JobStore, Stats

_SAMPLE, _SAMPLE_BYTES = 200, 2**20
_COUNTS = "job", "started", "overdue", "on_time", "done", "failed", "retried", "dead"
_TIMES = "wait", "run", "limit_wait"


class Distribution(Struct):
    min: float
    mean: float
    p50: float
    p95: float
    p99: float
    max: float


class Figures(Struct):
    queue: str
    job: str | None
    start: float
    started: int
    overdue: int  # Still waiting, and already past the target.
    on_time: float | None  # As a share of the started and overdue jobs.
    done: int
    failed: int
    retried: int
    dead: int
    wait: Distribution | None
    run: Distribution | None
    limit_wait: Distribution | None  # For a limit or a group, before the job was due.


class Report(Struct):
    queues: list[Figures] = []
    jobs: list[Figures] = []


def check_span(span: float, by: Grain | None = None) -> None:
    if span > (days := 90 if by in (None, "day") else 7) * 86400:
        raise InvalidArguments(f"Those figures are kept for {days} days. Ask for {days}d or less.")


def grain_for(span: float) -> Grain:
    return "minute" if span <= 3 * 3600 else "hour" if span <= 7 * 86400 else "day"


def overdue(stats: Stats, queue: str, within: float | None) -> int:
    found = stats.queues.get(queue)
    late = found.ready if found and within is not None else ()
    return sum(size for at, size in late if stats.now - at > (within or 0))


def share_on_time(spans: Iterable[Minute], late: int) -> float | None:
    tallies = [tally for span in spans for tally in span.jobs.values()]
    due = sum(tally.waits.count for tally in tallies) + late
    return sum(tally.on_time for tally in tallies) / due if due else None


def report(core: Core, span: float, by: Grain | None = None, only: str | None = None) -> Report:
    """With `by`, there is a row for each minute, hour or day, and the last has the overdue jobs."""
    check_span(span, by)
    store, catalog = core.store, core.catalog
    stats, found, grain = core.metrics.stats(), Report(), by or grain_for(span)
    since = statistics.start_of(grain, stats.now - span)
    latest = statistics.start_of(grain, stats.now) if by else since
    names = [*(it.name for it in catalog.by_urgency()), *stats.queues, *statistics.queues(store)]
    if only is not None and only not in names:
        check_queue(core, only)
    for queue in [only] if only else dict.fromkeys(names):
        within = catalog.queues[queue].within if queue in catalog.queues else target_of(queue)
        late = _by_name(store, queue, overdue(stats, queue, within))
        spans = {latest: Minute(queue, latest, {name: Tally() for name in late})} if late else {}
        for each in (statistics.read if by else statistics.covering)(store, queue, since, grain):
            start = each.start if by else since
            spans.setdefault(start, Minute(queue, start)).merge(each)
        for start, total in sorted(spans.items()):
            waiting = late if start == latest else Counter()
            rows = [
                _figures(total, name, tally, waiting[name])
                for name, tally in sorted(total.jobs.items())
                if tally != Tally() or waiting[name]
            ]
            found.jobs += rows
            found.queues += [_figures(total, None, total.total(), waiting.total())] if rows else []
    return found


def in_order(found: Report, sort: str) -> Report:
    """By a field such as `failed` or `run.p99`, with a minus for the highest first."""
    name, _, figure = sort.removeprefix("-").partition(".")
    if not sort:
        return found
    if not (
        name in _TIMES and figure in Distribution.__struct_fields__ if figure else name in _COUNTS
    ):
        raise InvalidArguments(
            f"Statistics can't be sorted by {sort!r:.60}. Use one of {', '.join(_COUNTS)}, or a "
            "time like wait.p50, run.p99 or limit_wait.max. A minus puts the highest first."
        )

    def value(row: Figures) -> Any:
        field = getattr(row, name)
        return getattr(field, figure) if figure and field else field

    def ordered(rows: list[Figures]) -> list[Figures]:
        known = [row for row in rows if value(row) is not None]
        known.sort(key=value, reverse=sort.startswith("-"))
        return known + [row for row in rows if value(row) is None]

    return Report(ordered(found.queues), ordered(found.jobs))


def _by_name(store: JobStore, queue: str, count: int) -> Counter[str]:
    """How many of the `count` oldest ready jobs have each name, scaled up from a sample."""
    size = min(count, _SAMPLE)
    oldest = store.scan((queue, State.READY), limit=size, load=_SAMPLE_BYTES) if count else []
    names: Counter[str] = Counter()
    for position, job in enumerate(oldest):
        names[job.name] += (count + position) // len(oldest)
    return names


def _figures(span: Minute, job: str | None, tally: Tally, late: int) -> Figures:
    due = tally.waits.count + late
    return Figures(
        queue=span.queue,
        job=job,
        start=span.start,
        started=tally.waits.count,
        overdue=late,
        on_time=tally.on_time / due if due else None,
        done=tally.done,
        failed=tally.retried + tally.dead,
        retried=tally.retried,
        dead=tally.dead,
        wait=_distribution(tally.waits),
        run=_distribution(tally.runs),
        limit_wait=_distribution(tally.limit_waits),
    )


def _distribution(times: Histogram) -> Distribution | None:
    values = times.least, times.mean, *times.percentiles((0.5, 0.95, 0.99)), times.most
    return Distribution(*(round(value, 6) for value in values)) if times.count else None
