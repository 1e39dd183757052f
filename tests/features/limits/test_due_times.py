"""A job is due from when its limits would have let it start, had there been workers enough."""

import json

import pytest

from duly import Concurrency, Rate
from duly.admin.overview import queue_overviews
from duly.admin.statistics import report
from duly.features.limits import demand
from tests.support.commands import Commands

pytestmark = pytest.mark.parametrize("make_store", ["sqlite"], indirect=True)
STEP = 0.25


def play(desk, enqueue, *, slots, run_time, seconds, each_step=1, backlog=0):
    """A worker with so many slots. Returns the tasks that it started."""
    desk.keeps_history, started, running = True, [], {}
    for n in range(backlog):
        enqueue(n)
    for _ in range(int(seconds / STEP)):
        for n in range(each_step):
            enqueue(n)
        ended = [task for task, at in running.items() if at <= desk.clock()]
        for task in ended:
            task.finished = task.started + run_time
            del running[task]
        desk.finish(*ended)
        for task in desk.claim(slots - len(running)):
            running[task] = desk.clock() + run_time
            started.append(task)
        desk.clock.advance(STEP)
    return started


def latency(desk):
    return max(it.queue.latency for it in queue_overviews(desk.core, desk.store.stats()))


def owed(desk):
    found = demand.owed_by_queue(desk.store, desk.scheduler.limits, desk.store.stats())
    return sum(map(len, found.values()))


@pytest.mark.parametrize("limit", [Rate(5, per="1s"), Concurrency(12)], ids=repr)
def test_a_limit_that_never_binds_hides_no_wait_and_no_demand(desk, limit):
    job = desk.job(within="10s", limits=[limit])
    last = play(desk, job.enqueue, slots=2, run_time=2, seconds=24)[-1]
    real_wait = last.job.at - last.job.enqueued
    assert real_wait > 15
    assert last.wait == pytest.approx(real_wait, abs=1.5)
    assert latency(desk) == pytest.approx(real_wait, abs=3)
    assert owed(desk) >= 50
    [figures] = report(desk.core, 3600).queues
    assert figures.on_time < 0.65
    assert figures.limit_wait.p95 < 1.5


@pytest.mark.parametrize("limit", [Rate(2, per="1s"), Concurrency(2)], ids=repr)
def test_a_limit_that_binds_makes_no_job_late_and_no_demand(desk, limit):
    job = desk.job(limits=[limit])
    started = play(desk, job.enqueue, slots=10, run_time=1, seconds=20, each_step=0, backlog=200)
    assert len(started) == 40
    assert (max(task.wait for task in started), latency(desk), owed(desk)) == (0, 0, 0)
    [figures] = report(desk.core, 3600).queues
    assert (figures.on_time, figures.limit_wait.max) == (1, 18)


def test_latency_shows_even_just_after_a_rates_permits_are_spent(desk):
    job = desk.job(limits=[Rate(2, per="1s")])
    desk.app.enqueue_many(map(job.prepare, range(100)))
    desk.run_tasks()
    assert len(desk.claim(2, after=20)) == 2
    assert latency(desk) == 19


def test_only_what_a_limit_would_have_admitted_is_demand(desk):
    job = desk.job(within="1m", limits=[Rate(2, per="1s")])
    play(desk, job.enqueue, slots=1, run_time=1, seconds=20, each_step=0, backlog=500)
    ready = desk.store.stats().queues["within_1_minute"].counts.get("ready", 0)
    assert owed(desk) + ready == pytest.approx(20, abs=3)
    assert latency(desk) == pytest.approx(10, abs=1.5)


def test_a_groups_next_job_is_due_from_when_the_last_could_have_ended(desk):
    job = desk.job().with_options(group="a")
    job.enqueue(0), job.enqueue(1)
    desk.run_tasks()
    [first] = desk.claim(1, after=60)
    desk.clock.advance(7)
    desk.finish(first)
    [second] = desk.claim(1)
    assert (first.wait, second.wait, second.limit_wait) == (60, 60, 7)


def test_after_an_outage_a_backlog_is_soon_on_time_again(desk):
    job = desk.job(limits=[Rate(1, per="1s")])
    desk.app.enqueue_many(map(job.prepare, range(100)))
    desk.run_tasks(), desk.clock.advance(12)
    waits = [it.wait for it in play(desk, None, slots=5, run_time=0, seconds=15, each_step=0)]
    assert waits[0] == 12
    assert max(waits[10:]) < 5


def test_a_delay_or_a_retry_is_not_time_spent_waiting_for_a_limit(desk):
    desk.job(limits=[Concurrency(1)]).with_options(delay=90).enqueue()
    desk.run_tasks()
    [first] = desk.claim(after=90)
    desk.finish(first, error=OSError())
    desk.run_tasks()
    [second] = desk.claim(after=3600)
    assert (first.limit_wait, second.limit_wait) == (0, 0)


def test_stats_shows_the_wait_for_a_limit_apart(desk):
    job = desk.job(limits=[Rate(1, per="4s")])
    play(desk, job.enqueue, slots=5, run_time=0, seconds=5, each_step=0, backlog=2)
    [row] = json.loads(Commands(desk.app).cli("stats", "--json").stdout)["jobs"]
    assert (row["wait"]["max"], row["limit_wait"]["max"]) == (0, 4)
    assert "limit wait p95" in Commands(desk.app).cli("stats").stdout.lower()


@pytest.mark.parametrize("limit", [Rate(1, per="1s"), Concurrency(1)], ids=repr)
def test_lateness_is_kept_if_another_look_finds_the_free_permit_first(desk, limit):
    job = desk.job(within="5m", limits=[limit], fair_by="key")
    desk.app.enqueue_many(map(job.prepare, "ababab"))
    for seconds in (60, 1):
        desk.run_tasks()
        desk.finish(*desk.claim(after=seconds))
    if limit.per:
        desk.run_tasks()
    desk.clock.advance(1)
    desk.scheduler.sweep.step()
    [third] = desk.claim()
    assert third.wait >= 60
    desk.finish(third)
    assert [len(desk.run(after=1)) for _ in range(4)] == [1, 1, 1, 0]
    assert desk.leftovers(after=2) == []


def test_lateness_is_kept_if_a_period_is_over_before_the_limiter_looks(desk):
    job = desk.job(within="5m", limits=[Rate(1, per="50ms")])
    desk.app.enqueue_many(map(job.prepare, range(2)))
    desk.run_tasks()
    desk.finish(*desk.claim(after=60))
    assert desk.claim(after=0.1)[0].wait >= 60


@pytest.mark.parametrize(("slots", "run_time"), [(12, 3.75), (16, 5)])
def test_workers_that_are_a_little_too_few_for_a_rate_hide_no_wait(desk, slots, run_time):
    job = desk.job(limits=[Rate(4, per="1s")])
    last = play(desk, job.enqueue, slots=slots, run_time=run_time, seconds=50)[-1]
    real_wait = last.job.at - last.job.enqueued
    assert real_wait > 7
    assert last.wait == pytest.approx(real_wait, abs=1.5)


@pytest.mark.parametrize("limit", [Rate(2, per="1s"), Concurrency(2)], ids=repr)
def test_a_limit_in_full_use_is_no_demand_however_late_its_backlog(desk, limit):
    job = desk.job(limits=[limit])
    desk.app.enqueue_many(map(job.prepare, range(100)))
    desk.run_tasks(), desk.clock.advance(60)
    started = play(desk, None, slots=10, run_time=1, seconds=4.5, each_step=0)
    assert (started[-1].wait > 50, owed(desk)) == (True, 0)


@pytest.mark.parametrize(("limit", "slots"), [(Rate(2, per="1s"), 10), (Concurrency(2), 2)])
def test_a_backlog_does_not_stay_at_risk_after_an_outage(desk, limit, slots):
    job = desk.job(limits=[limit])
    desk.app.enqueue_many(map(job.prepare, range(100)))
    desk.run_tasks(), desk.clock.advance(12)
    started = play(desk, None, slots=slots, run_time=1, seconds=15, each_step=0)
    assert started[-1].wait < 2.5


@pytest.mark.parametrize(
    "wide", [Rate(50, per="1s"), Rate(1000, per="1h"), Concurrency(900, name="wide")]
)
@pytest.mark.parametrize("order", [1, -1])
def test_demand_is_what_the_tightest_limit_would_have_admitted(desk, wide, order):
    job = desk.job(within="1m", limits=[Concurrency(2), wide][::order])
    play(desk, job.enqueue, slots=1, run_time=1, seconds=20, each_step=0, backlog=500)
    assert owed(desk) == pytest.approx(19, abs=3)


def test_a_loose_rate_makes_no_demand_of_jobs_that_a_concurrency_limit_holds(desk):
    job = desk.job(limits=[Concurrency(2), Rate(50, per="1s")])
    desk.app.enqueue_many(map(job.prepare, range(300)))
    desk.run_tasks(), desk.run_tasks(20)
    assert owed(desk) == 0
