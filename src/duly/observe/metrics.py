"""Prometheus metrics. All are read from the store, so one scrape covers every worker."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from duly.admin.blocked.queues import Blockages
from duly.admin.overview import QueueOverview, queue_overviews
from duly.autoscale.controller.recommender import Recommender
from duly.client.core import Core
from duly.features import statistics
from duly.model.errors import Error, Unavailable
from duly.model.statistics import Histogram, Tally
from duly.stores.protocol import ServerMetrics, Stats
from duly.stores.workers import live_workers

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BOUNDS = (0.01, 0.05, 0.25, 1, 2, 5, 10, 30, 60, 300, 900, 3600, 21600)
_STATES = ("ready", "running", "scheduled", "blocked", "dead")

Family = type[GaugeMetricFamily | CounterMetricFamily]
Samples = Iterable[tuple[Iterable[str], float | None]]


def scrape(core: Core, recommender: Recommender) -> bytes:
    try:
        stats = core.metrics.stats()
        queues = queue_overviews(core, stats)
        found = [
            *_queues(queues),
            _stuck(Blockages(core), queues),
            *_pools(core, recommender, stats),
            *(_jobs(core) if core.system.has_jobs else ()),
            *_server(core.store.server_metrics()),
        ]
    except Error:
        found = []
    up = _gauge("store_up", "Whether the store answered.", [], [([], bool(found))])
    return generate_latest(SimpleNamespace(collect=lambda: [up, *found]))


def _family(kind: Family, name: str, meaning: str, labels: list[str], samples: Samples) -> Metric:
    family = kind(f"duly_{name}", meaning, labels=labels)
    for values, value in samples:
        if value is not None:
            family.add_metric(list(values), value)
    return family


_gauge = partial(_family, GaugeMetricFamily)
_counter = partial(_family, CounterMetricFamily)


def _queues(found: list[QueueOverview]) -> Iterator[Metric]:
    for name, meaning, field in (
        ("latency_seconds", "How long the oldest ready job has waited.", "latency"),
        ("target_seconds", "How soon a job must start.", "within"),
        ("workers", "Workers that take its jobs.", "workers"),
    ):
        samples = [([it.queue.name], getattr(it.queue, field)) for it in found]
        yield _gauge(f"queue_{name}", meaning, ["queue"], samples)
    paused = [([it.queue.name], not it.queue.should_alert) for it in found]
    yield _gauge("queue_paused", "Whether it is paused, other than by a drill.", ["queue"], paused)
    depths = [([it.queue.name, s], getattr(it.queue, s)) for it in found for s in _STATES]
    yield _gauge("queue_jobs", "Jobs in each state.", ["queue", "state"], depths)


def _stuck(blockages: Blockages, found: list[QueueOverview]) -> Metric:
    queues = [it.queue for it in found]
    samples = [([it.name], bool(blockages.needing_a_person(it.name, it.blocked))) for it in queues]
    return _gauge("queue_stuck", "Whether it has jobs that wait for a person.", ["queue"], samples)


def _pools(core: Core, recommender: Recommender, stats: Stats) -> Iterator[Metric]:
    decisions = {}
    with suppress(Unavailable):
        decisions = recommender.decisions()
    workers = live_workers(stats).values()
    actual = [
        ([pool.name], sum(any(map(worker.serves, pool.queues)) for worker in workers))
        for pool in core.catalog.pools()
    ]
    desired = [([pool], it.workers) for pool, it in decisions.items()]
    most = [([pool], it.max) for pool, it in decisions.items()]
    yield _gauge("pool_workers", "Workers that are up.", ["pool"], actual)
    yield _gauge("pool_desired_workers", "Workers that its policy asks for.", ["pool"], desired)
    yield _gauge("pool_max_workers", "The most that it may have.", ["pool"], most)


def _jobs(core: Core) -> Iterator[Metric]:
    # From zero, or Prometheus would miss each one's first rise. It keeps `job` for its own label.
    tallies = {(job.queue, job.name): Tally() for job in core.definitions.values()}
    for queue in statistics.queues(core.store):
        for total in statistics.read(core.store, queue, 0, "total"):
            tallies |= {(queue, name): it for name, it in total.jobs.items() if it != Tally()}
    labels, each = ["queue", "name"], tallies.items()
    yield _counter("jobs_started", "Runs started.", labels, [(k, t.waits.count) for k, t in each])
    on_time = [(k, t.on_time) for k, t in each]
    yield _counter("jobs_on_time", "Runs started in time.", labels, on_time)
    outcomes = [((*k, o), getattr(t, o)) for k, t in each for o in ("done", "retried", "dead")]
    yield _counter("jobs_finished", "Runs by their outcome.", [*labels, "outcome"], outcomes)
    waits = HistogramMetricFamily("duly_job_wait_seconds", "From due to started.", labels=labels)
    runs = HistogramMetricFamily("duly_job_run_seconds", "From started to finished.", labels=labels)
    for key, tally in each:
        waits.add_metric(key, _buckets(tally.waits), tally.waits.total)
        runs.add_metric(key, _buckets(tally.runs), tally.runs.total)
    yield from (waits, runs)


def _buckets(times: Histogram) -> list[tuple[str, float]]:
    below = [(str(float(bound)), times.at_most(bound)) for bound in _BOUNDS]
    return [*below, ("+Inf", times.count)]


def _server(server: ServerMetrics) -> Iterator[Metric]:
    for name, meaning, value in (
        ("memory_bytes", "Memory that the server uses.", server.memory),
        ("memory_limit_bytes", "Memory that it may use.", server.memory_limit),
        ("disk_bytes", "Disk that Duly's tables take.", server.disk),
        ("clients", "Open connections.", server.clients),
        ("clients_limit", "Connections that it allows.", server.client_limit),
    ):
        yield _gauge(f"store_{name}", meaning, [], [([], value)])
    yield _counter("store_evictions", "Keys dropped to free memory.", [], [([], server.evictions)])
