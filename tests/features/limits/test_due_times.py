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
