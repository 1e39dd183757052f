import pytest

import duly
from duly.features import statistics
from duly.model.changes import Insert
from duly.model.statistics import Histogram, Minute, Tally, minute_of
from duly.observe.doctor import examine
from duly.stores.memory import MemoryStore
from tests.support.clock import MovableClock
from tests.support.desk import Desk
from tests.support.waiting import wait_until


def long_job(desk):
    tally = Tally(runs=Histogram.of([40]))
    minute = Minute("within_5_seconds", minute_of(desk.clock()), {"job": tally})
    desk.store.apply([statistics.entry([minute])]), statistics.fold(desk.store)


def nightly(desk, spread):
    for name in "abc":
        desk.job(name=name, within="1h", cron=duly.Cron("@daily", spread=spread))


@pytest.mark.parametrize(
    ("cause", "checks"),
    [
        (lambda desk: nightly(desk, "10m"), []),
        (lambda desk: nightly(desk, 0), ["cron storm"]),
        (lambda desk: desk.job(name="tick", cron="* * * * *"), ["urgent cron"]),
        (lambda desk: desk.clock.advance(600), ["clock"]),
        (lambda desk: desk.app.queue(within="5s", min_workers=0), ["scaled to zero"]),
        (lambda desk: desk.store.apply([Insert("a", "gone", "job")]), ["no pool"]),
        (lambda desk: desk.job(name="other").enqueue(), ["no pool"]),
        (lambda desk: [desk.app.queue(f"q{n}") for n in range(10)], ["too many queues"]),
        (lambda desk: setattr(desk.core, "max_connections", 5), ["connections"]),
        (long_job, ["long job"]),
    ],
)
def test_each_problem_is_named_with_a_fix(cause, checks):
    clock = MovableClock()
    desk = Desk(MemoryStore(clock), clock)
    desk.job(), cause(desk)
    findings = examine(desk.core)
    assert [finding.check for finding in findings] == checks
    assert all(finding.fix for finding in findings)


def test_a_queue_that_is_late_for_want_of_workers(local):
    local.deploy("app.queue(within='0.1s')")
    for key in "ab":
        local.shop.gated.with_options(within="0.1s").enqueue(key)
    local.worker("-c", "1")
    queue = "within_100_milliseconds"
    wait_until(lambda: local.queue(queue).workers and local.queue(queue).is_late(), "lateness")
    cause = f"{queue} is late. Too few workers, and no autoscaler is running."
    assert cause in local.cli("status").stdout
    [finding] = local.json("doctor", status=1)["problems"]
    assert (finding["problem"], "Start more workers" in finding["fix"]) == (cause, True)


def test_a_redis_that_is_also_a_cache(project_on, own_redis):
    server = own_redis("--appendonly", "yes")
    project = project_on(server.url)
    project.shop.quick.with_options(delay="1h").enqueue()
    assert "no problems" in project.cli("doctor").stdout
    with server.client() as client:
        client.config_set("maxmemory-policy", "allkeys-lru"), client.config_set("appendonly", "no")
        for n in range(50):
            client.set(f"page:{n}", "", ex=600)
    said = project.cli("doctor", status=1).stdout
    for fix in ("maxmemory-policy to noeviction", "appendonly to yes", "a server of its own"):
        assert fix in said


@pytest.mark.parametrize("store", ["postgres", pytest.param("mysql", marks=pytest.mark.slow)])
def test_pools_that_could_outgrow_a_databases_connections(project_on, url_of, store):
    project = project_on(url_of(store))
    project.deploy("app.queue(within='5m', max_workers=500)")
    assert "connections" in [finding.check for finding in examine(project.app._core)]
    project.app._core.max_connections = 20
    assert "connections" not in [finding.check for finding in examine(project.app._core)]
