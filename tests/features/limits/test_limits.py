import os
import signal
from itertools import accumulate

import pytest

import duly
from duly import Concurrency, Rate
from duly.admin.dead_letters.actions import retry_dead
from duly.admin.queues import pause
from duly.features.history.reading import record_of
from duly.model.changes import Move
from duly.model.jobs import State
from tests.support.desk import keys_of
from tests.support.waiting import wait_until


def fill(desk, job, keys):
    return desk.app.enqueue_many(map(job.prepare, keys))


def test_a_limited_job_is_blocked_keeps_its_order_and_is_passed_by_others(desk):
    limited, free = desk.job(limits=[Concurrency(2)]), desk.job(name="free")
    handles = fill(desk, limited, range(5))
    assert handles[0].state() == "blocked"
    running = desk.claim()
    free.enqueue("free")
    assert (keys_of(running), desk.run(after=3600)) == ([0, 1], ["free"])
    assert [(j.state, j.version) for j in desk.store.read([h.id for h in handles[2:]])] == [
        (State.BLOCKED, 1)
    ] * 3
    desk.finish(running[1])
    assert [desk.run() for _ in range(4)] == [[2], [3], [4], []]
    desk.finish(running[0])
    assert desk.leftovers() == []


def test_a_rate_holds_in_every_span_of_its_period(desk):
    job = desk.job(limits=[Rate(3, per="1m")])
    job.enqueue(0)
    assert desk.run() == [0]
    fill(desk, job, range(1, 7))
    runs = [desk.run(after=gap) for gap in (50, 9.9, 0.2, 49.8, 0.2, 10)]
    assert runs == [[1, 2], [], [3], [], [4, 5], [6]]
    assert desk.leftovers(after=60) == []


def test_a_rate_holds_after_the_workers_were_down(desk):
    fill(desk, desk.job(limits=[Rate(3, per="1s")]), range(9))
    for _ in range(10):
        desk.run_tasks(3600)
    assert [desk.run(after=gap) for gap in (0, 0.9, 0.2)] == [[0, 1, 2], [], [3, 4, 5]]


def test_a_large_limit_is_used_in_full(desk):
    fill(desk, desk.job(limits=[Concurrency(450)]), range(500))
    running = desk.claim(1000)
    assert len(running) == 450
    desk.finish(*running[200:230])
    assert keys_of(desk.claim(1000)) == list(range(450, 480))


def test_each_value_of_a_key_has_a_limit_of_its_own(desk):
    job = desk.job(limits=[Concurrency(1, key="other")])
    desk.app.enqueue_many(job.prepare(n, n // 3) for n in range(6))
    assert [desk.run() for _ in range(3)] == [[0, 3], [1, 4], [2, 5]]


def test_jobs_share_a_limit_by_name_and_the_nearest_deadline_goes_first(desk):
    bank = Concurrency(1, name="bank")
    jobs = desk.job(limits=[bank]), desk.job(name="refund", within="5m", limits=[bank])
    for n in range(4):
        jobs[n in (0, 3)].enqueue(n)
        desk.clock.advance(1)
    assert [desk.run() for _ in range(4)] == [[1], [2], [0], [3]]


def test_a_job_takes_all_its_limits_or_none(desk):
    busy, spare = Concurrency(1, name="busy"), Rate(1, per="1h", name="spare")
    desk.job(name="first", limits=[busy]).enqueue("first")
    both, other = desk.job(name="both", limits=[spare, busy]), desk.job(limits=[spare])
    [first] = desk.claim()
    both.enqueue("both"), desk.run_tasks(1), other.enqueue("other")
    assert desk.run(after=1) == ["other"]
    desk.finish(first)
    assert (desk.run(after=1), desk.run(after=3600)) == ([], ["both"])


def test_priority_and_delay_hold_among_limited_jobs(desk):
    job = desk.job(limits=[Concurrency(1)])
    job.with_options(delay="1m", priority=9).enqueue("later")
    job.enqueue("plain"), job.with_options(priority=5).enqueue("urgent")
    assert (desk.drain(), desk.run(after=60)) == (["urgent", "plain"], ["later"])


@pytest.mark.parametrize("error", [OSError(), duly.Snooze("1m"), duly.Abort()], ids=repr)
def test_a_run_that_goes_wrong_frees_its_permit_and_needs_another(desk, error):
    first, _ = fill(desk, desk.job(limits=[Concurrency(1)]), range(2))
    desk.run(error=error)
    [second] = desk.claim()
    retry_dead(desk.store, desk.store.read([first.id]))
    assert desk.run(after=100) == []
    desk.finish(second)
    assert (desk.drain(), desk.leftovers()) == ([0], [])


def test_a_crashed_holder_goes_first_and_its_late_release_adds_no_slot(desk):
    fill(desk, desk.job(limits=[Concurrency(1)]), range(3))
    [stale] = desk.claim(after=1)
    desk.crash()
    [again] = desk.claim(after=1)
    desk.finish(stale)
    assert (keys_of([again]), desk.run(after=1)) == ([0], [])
    desk.finish(again), desk.finish(again)
    assert (keys_of(desk.claim(after=1)), desk.run(after=1)) == ([1], [])


def test_cancelling_frees_a_permit_but_not_before_the_run_stops(desk):
    handles = fill(desk, desk.job(limits=[Concurrency(1)]), range(3))
    desk.run_tasks()
    handles[0].cancel()
    assert keys_of(desk.claim(after=1)) == [1]
    handles[1].cancel()
    assert desk.run(after=1) == []
    desk.crash()
    assert (desk.run(after=1), desk.leftovers()) == ([2], [])


@pytest.mark.parametrize("to", [None, "tag:eu"])
def test_a_paused_queue_takes_no_shared_permit(desk, to):
    bank = Concurrency(1, name="bank")
    refund = desk.job(name="refund", within="5m", limits=[bank])
    desk.job(limits=[bank]).with_options(to=to).enqueue("paused")
    pause(desk.store, "within_5_seconds")
    desk.run_tasks(1)
    refund.enqueue("refund")
    assert desk.run(after=1) == ["refund"]


def test_a_deploy_may_add_change_or_drop_a_limit(desk):
    fill(desk, desk.job(), range(9))
    for limits, expected in ([Concurrency(1)], 1), ([Concurrency(3)], 3), ([], 5):
        new = desk.another()
        new.job(limits=limits)
        assert len(new.run() or new.run()) == expected
    assert new.leftovers() == []


def test_tenants_take_turns_at_a_limit(desk):
    job = desk.job(limits=[Concurrency(1)], fair_by="other")
    desk.app.enqueue_many(job.prepare(f"a{n}", 1) for n in range(5))
    desk.run(after=1), job.enqueue("b", 2)
    assert "b" in desk.drain()[:2]


@pytest.mark.slow
def test_one_holder_among_eight_workers_and_a_killed_one_is_replaced(project):
    shop = project.deploy("""
        @app.job(within="5s", limits=[duly.Concurrency(1)])
        def alone(key: str) -> None:
            note("start", key, parent=os.getppid())
            pass_gate("main")
            note("end", key)
    """)
    project.workers(8, "-c", 2)
    shop.app.enqueue_many(shop.alone.prepare(str(n)) for n in range(16))
    [holder] = project.wait_for("start")
    assert shop.add.enqueue(1, 2).result("30s") == 3
    assert (project.queue().blocked, project.keys("start")) == (15, ["0"])
    for pid in (holder["parent"], holder["pid"]):
        os.kill(pid, signal.SIGKILL)
    project.wait_for("start", count=2, timeout=15)
    project.open_gate()
    ends = project.wait_for("end", count=16)
    starts = project.events("start")[1:]
    assert [start["key"] for start in starts] == [str(n) for n in range(16)]
    moments = sorted([(e["at"], 1) for e in starts] + [(e["at"], -1) for e in ends])
    assert max(accumulate(step for _, step in moments)) == 1
    project.wait_clean()


@pytest.mark.slow
def test_eight_workers_keep_to_one_rate_and_spend_no_attempts(project):
    shop = project.deploy("""
        @app.job(within="5s", keep="1h", limits=[duly.Rate(10, per="1s")])
        def metered(key: str) -> None:
            begin(key)
    """)
    project.workers(8, "-c", 2)
    handles = shop.app.enqueue_many(shop.metered.prepare(str(n)) for n in range(50))
    starts = project.wait_for("start", count=50)
    assert {start["attempt"] for start in starts} == {1}
    for handle in handles:
        handle.result("30s")
    # When each was claimed, by the store's clock. Its due time may be dated back.
    times = sorted(record_of(project.store, handle.id).started for handle in handles)
    assert min(b - a for a, b in zip(times, times[10:], strict=False)) >= 1000
    project.wait_clean()


def test_throttled_jobs_are_not_demand_and_a_pool_at_zero_wakes_for_the_rest(local):
    shop = local.deploy("""
        @app.job(within="5m", limits=[duly.Rate(2, per="1h")])
        def metered(key: int) -> None:
            note("end")
    """)
    shop.app.enqueue_many(map(shop.metered.prepare, range(5000)))
    runner = local.start("run", "--tick", 0.3)
    local.wait_for("end", count=2)
    wait_until(lambda: not local.queue("within_5_minutes").running, "them to end")
    row = local.queue("within_5_minutes")
    assert (row.blocked, row.latency) == (4998, 0)
    assert max(line["to"] for line in runner.lines("scaling up")) == 1


@pytest.mark.slow
def test_a_pool_grows_for_jobs_that_a_rate_would_have_let_start(local):
    shop = local.deploy("""
        app.queue(within="5s", concurrency=2, max_workers=4)

        @app.job(within="5s", limits=[duly.Rate(2, per="1s")])
        def metered(key: int) -> None:
            gated(str(key))
    """)
    shop.app.enqueue_many(map(shop.metered.prepare, range(100)))
    local.start("run", "--tick", 0.3)
    local.wait_for("start", count=8)
    wait_until(lambda: local.queue().latency > 5, "the wait to show")
    local.open_gate()


def test_jobs_with_no_tenant_take_turns_at_a_shared_limit_too(desk):
    bank = Concurrency(1, name="bank")
    fill(desk, desk.job(limits=[bank]), range(5))
    fill(desk, desk.job(name="fair", limits=[bank], fair_by="other"), "ab")
    assert {"a", "b"} <= set(desk.drain()[:4])


def test_a_lowered_limit_waits_for_the_runs_above_it(desk):
    fill(desk, desk.job(limits=[Concurrency(3)]), range(4))
    new, running = desk.another(), desk.claim()
    new.job(limits=[Concurrency(1)])
    new.run_tasks()
    for task, expected in zip(running, ([], [], [3]), strict=True):
        desk.finish(task)
        assert new.run(after=1) == expected


def test_a_delayed_limited_job_is_coming_work(desk):
    desk.job(limits=[Concurrency(1)]).with_options(delay=90).enqueue()
    desk.run_tasks()
    assert desk.scheduler.upcoming(desk.clock()) == {"within_5_seconds": [(desk.clock() + 90, 1)]}


def test_a_corrupt_limited_job_goes_to_the_dead_letters_and_frees_its_key(desk):
    handle = desk.job(limits=[Concurrency(1)], unique=True).enqueue()
    lane = desk.store.job(handle.id).lane
    desk.store.apply([Move(handle.id, 1, State.BLOCKED, lane=lane, meta="{")])
    assert (desk.run(), handle.state(), desk.leftovers()) == ([], "dead", [])
