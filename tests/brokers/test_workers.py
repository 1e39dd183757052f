"""The guarantees, for jobs that come by a broker."""

import signal
import time

import pytest

import duly
from duly.admin.queues import resume
from duly.model.jobs import State
from tests.support.project import is_gone
from tests.support.waiting import wait_until


def test_a_backlog_runs_once_each_and_leaves_nothing(brokered):
    brokered.app.enqueue_many(brokered.shop.quick.prepare(str(n)) for n in range(300))
    workers = brokered.workers(2)
    brokered.wait_for("end", count=300)
    assert [worker.stop() for worker in workers] == [0, 0]
    assert sorted(brokered.keys("end"), key=int) == [str(n) for n in range(300)]
    wait_until(lambda: brokered.queue().ready == brokered.queue().running == 0, "an empty queue")
    brokered.wait_clean()


def test_a_kept_job_has_a_state_all_the_way_and_a_result(brokered):
    handle = brokered.shop.add.enqueue(2, 3)
    assert brokered.store.job(handle.id) is None
    assert brokered.app.get(handle.id).state() == "ready"
    with pytest.raises(duly.Timeout):
        handle.result(timeout=0.01)
    brokered.worker()
    assert handle.result(timeout=30) == 5
    brokered.wait_clean()


def test_a_failure_is_retried_and_then_dead_and_can_be_revived(brokered):
    handle = brokered.shop.fail.enqueue("x")
    brokered.worker()
    brokered.wait_state(handle, "dead")
    assert [event["attempt"] for event in brokered.events("start")] == [1, 2]
    assert [job["id"] for job in brokered.json("dead", "list")] == [handle.id]
    brokered.open_gate()
    brokered.cli("dead", "retry", handle.id)
    brokered.wait_for("end")


def test_a_job_that_crashes_its_process_is_dead_after_three_and_spares_its_neighbour(brokered):
    neighbour = brokered.shop.gated.enqueue("neighbour")
    poison = brokered.shop.segfault.enqueue("poison", company=1)
    brokered.worker()
    brokered.wait_state(poison, "dead")
    assert brokered.charges(poison) == (0, 3)
    assert len(brokered.events("start", "poison")) == 3
    brokered.open_gate()
    neighbour.result(timeout=30)


def test_a_killed_worker_s_job_runs_again_with_the_crash_noted(brokered):
    brokered.set_timing(HEARTBEAT=1)  # So that it is killed before it hands the job to the store.
    worker, handle = brokered.worker(), brokered.shop.gated.enqueue("x")
    brokered.wait_for("start")
    worker.signal(signal.SIGKILL, everyone=True)
    brokered.open_gate()
    brokered.worker()
    handle.result(timeout=60)
    assert brokered.charges(handle) == (1, 1)


@pytest.mark.slow
def test_a_job_that_holds_the_gil_past_every_lease_runs_once(brokered):
    brokered.workers(2)
    brokered.shop.hold_gil.enqueue("x", 5).result(timeout=60)
    assert brokered.keys("start") == ["x"]


@pytest.mark.slow
def test_a_time_out_holds_in_c(brokered):
    handle = brokered.shop.stuck.enqueue("x", in_c=True)
    brokered.worker()
    brokered.wait_state(handle, "dead")
    assert "timed out" in brokered.meta(handle).error
    assert is_gone(brokered.events("start")[0]["pid"])


def test_a_stopping_worker_hands_back_what_it_ran_and_what_it_had_fetched(brokered):
    handles = brokered.app.enqueue_many(brokered.shop.polite.prepare(str(n)) for n in range(12))
    worker = brokered.worker("-c", "2", "--grace", "0")
    brokered.wait_for("start", count=2)
    assert worker.stop() == 0
    wait_until(lambda: brokered.queue().ready == 12, "all to be waiting")
    brokered.open_gate()
    brokered.worker()
    for handle in handles:
        handle.result(timeout=30)
        assert brokered.charges(handle) == (1, 0)


@pytest.mark.slow
def test_a_full_worker_keeps_no_job_from_one_that_has_room(brokered):
    brokered.worker("-c", "1")
    brokered.app.enqueue_many(brokered.shop.gated.prepare(str(n)) for n in range(4))
    brokered.wait_for("start")
    brokered.worker("-c", "3")
    brokered.wait_for("start", count=4)
    wait_until(lambda: (brokered.queue().ready, brokered.queue().running) == (0, 4), "exact counts")


def test_a_cancelled_job_never_starts(brokered):
    kept, unkept, by_hand = (
        brokered.shop.gated.enqueue("kept"),
        *(brokered.shop.quick.enqueue(k) for k in "ab"),
    )
    assert kept.cancel("no need")
    assert not kept.cancel()
    assert unkept.cancel()
    assert brokered.json("jobs", "cancel", by_hand.id)["cancelled"]
    assert kept.state() == unkept.state() == "cancelled"
    brokered.shop.quick.enqueue("after")
    brokered.worker()
    wait_until(lambda: all(brokered.store.job(it.id) for it in (kept, unkept, by_hand)), "them")
    brokered.wait_for("end", "after")
    brokered.wait_clean()
    with pytest.raises(duly.JobFailed, match="no need"):
        kept.result(timeout=30)
    assert (brokered.keys("start"), brokered.keys("end")) == ([], ["after"])


def test_a_running_job_hears_a_cancel(brokered):
    brokered.worker()
    handle = brokered.shop.polite.enqueue("x")
    brokered.wait_for("start")
    assert handle.cancel()
    brokered.wait_for("stopped")
    brokered.wait_clean()
    brokered.wait_state(handle, "cancelled")


def test_a_job_expires_on_its_broker(brokered):
    handle = brokered.shop.gated.with_options(expires=0.001).enqueue("x")
    brokered.worker()
    brokered.wait_state(handle, "cancelled")
    assert brokered.keys("start") == []


def test_a_paused_queue_gives_up_nothing_while_another_goes_on(brokered):
    brokered.worker()
    brokered.cli("pause", "within_5_seconds")
    brokered.shop.quick.enqueue("held")
    brokered.shop.bulk.enqueue("other")
    brokered.wait_for("end", "other")
    wait_until(lambda: brokered.queue().ready == 1, "the held job")
    assert brokered.keys("end") == ["other"]
    resume(brokered.store, "within_5_seconds")
    brokered.wait_for("end", "held")


@pytest.mark.slow
def test_a_job_that_this_code_doesn_t_know_is_parked_until_a_deploy(brokered):
    newer = """
        @app.job(within="5s", keep="1h")
        def novel() -> int:
            return 7
    """
    old = brokered.worker()
    handle = brokered.deploy(newer).novel.enqueue()
    brokered.wait_state(handle, "blocked")
    old.stop()
    brokered.worker()
    assert handle.result(timeout=30) == 7


def test_latency_is_measured_with_no_worker_and_nothing_is_lost_by_it(brokered):
    before = time.time()
    brokered.app.enqueue_many(brokered.shop.quick.prepare(str(n)) for n in range(5))
    after = time.time()
    brokered.web()

    def first_sent():
        found = brokered.app._core.metrics.stats().queues["within_5_seconds"]
        return found.count(State.READY) == 5 and before - 0.01 <= found.ready[0][0] <= after + 0.01

    wait_until(first_sent, "the first job's time to be known")
    assert len(brokered.store.scan(("within_5_seconds", State.READY))) <= 2
    brokered.worker()
    brokered.wait_for("end", count=5)


@pytest.mark.slow
def test_a_pool_wakes_from_zero_keeps_its_long_job_and_goes_back(brokered):
    brokered.deploy("""
        app.queue(within="5m", concurrency=1, scaling=duly.Depth(threshold=1, cooldown="5s"))

        @app.job(within="5m")
        def long(key: str) -> None:
            gated(key, key)
    """)
    autoscaler = brokered.start(
        "autoscale", "--only", "within_5_minutes", "--tick", 0.3, "--grace", 0
    )
    autoscaler.wait_for("running")
    brokered.app.enqueue_many(brokered.shop.long.prepare(key) for key in "ab")
    brokered.wait_for("start", count=2, timeout=60)
    for left, key in ((1, "a"), (0, "b")):
        brokered.open_gate(key)
        wait_until(lambda n=left: len(autoscaler.lines("worker stopped")) >= 2 - n, "a scale-in")
    assert sorted(brokered.keys("start")) == sorted(brokered.keys("end")) == ["a", "b"]


@pytest.mark.parametrize("urgent", ["WITHIN_5_SECONDS", "WITHIN_5_MINUTES"])
def test_the_urgent_queue_goes_first_whichever_has_the_broker(local, broker, put_on, urgent):
    shop = put_on(local, broker, [urgent]).shop
    local.app.enqueue_many(shop.bulk.prepare("bulk") for _ in range(600))
    local.app.enqueue_many(shop.quick.prepare("urgent") for _ in range(20))
    local.worker("-c", "2")
    local.wait_for("end", count=620, timeout=90)
    assert "urgent" not in local.keys("end")[500:]


def test_a_message_runs_in_a_process_slot_and_survives_that_slots_crash(brokered):
    shop = brokered.deploy("""
        @app.job(within="5s", isolation="process", keep="1h")
        def fragile() -> int:
            begin("fragile")
            if not is_open("main"):
                (HERE / "gate-main").touch()
                os._exit(3)
            return add.enqueue(1, 2).result("30s")
    """)
    job = shop.fragile.enqueue()
    brokered.worker()
    assert job.result("60s") == 3
    assert brokered.charges(job) == (1, 1)
