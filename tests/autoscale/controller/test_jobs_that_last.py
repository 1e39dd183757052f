"""Waiting jobs are not demand, and a pool at zero wakes in time for the end of their waits."""

import pytest

import duly
from duly.autoscale.controller.autoscaler import Autoscaler
from duly.autoscale.controller.recommender import Recommender
from duly.features.steps import inbox, sending, waking
from duly.model.changes import Insert, Revoke
from duly.runtime.operations import run
from duly.stores.memory import MemoryStore
from tests.autoscale.controller.test_demand import BULK, URGENT, decided
from tests.features.steps.conftest import Runner
from tests.support.reconcilers import Counts
from tests.support.waiting import wait_until


@pytest.fixture(params=["memory"])
def make_store():
    """Nothing here depends on the kind of store."""
    return MemoryStore


def recommended(desk, pool):
    recommender = Recommender(desk.core)
    try:
        return recommender.decisions()[pool]
    finally:
        recommender._stop.set()


@pytest.fixture(params=["once", "dry run", "KEDA"])
def decide(request, desk):
    desk.app.queue(within="5s", min_workers=0)
    if request.param == "KEDA":
        return lambda pool=URGENT: recommended(desk, pool)
    return lambda pool=URGENT: decided(desk, pool, dry_run=request.param == "dry run")


def run_one(desk):
    """In a worker that then leaves, so that its pool is at zero."""
    desk.crash()
    kinds = Runner(desk).once(slots=1)
    desk.store.apply_each([[Revoke(it.id, force=True)] for it in desk.store.stats().owners])
    return kinds


def waiting(desk, wait):
    handle = desk.job(lambda: wait(duly.current())).enqueue()
    assert run_one(desk) == ["waiting"]
    return handle


@pytest.mark.parametrize(
    "wait",
    [lambda it: it.sleep("nap", "1d"), lambda it: it.receive("word", timeout="1d")],
    ids=["sleep", "time-out"],
)
def test_a_pool_stays_at_zero_until_a_wait_is_about_to_end(desk, decide, wait):
    waiting(desk, wait)
    desk.clock.advance(86400 - 1800)
    [queue] = (decision := decide()).queues
    assert (decision.workers, queue.waiting, queue.latency) == (0, 0, 0)
    desk.clock.advance(1795)
    [queue] = (decision := decide()).queues
    assert (decision.workers > 0, queue.waiting) == (True, 0)


def test_a_pool_wakes_for_a_time_out_that_passed_while_nothing_ran(desk, decide):
    waiting(desk, lambda it: it.receive("word", timeout="1h"))
    desk.clock.advance(86400)
    assert decide().workers > 0


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_pool_wakes_for_the_signal_that_a_job_awaits(desk, decide, in_transaction):
    def send(name):
        if in_transaction:
            desk.store.apply(run(sending.prepare(handle.id, name, "1"), desk.store).records)
        else:
            handle.send(name, 1)

    handle = waiting(desk, lambda it: it.receive("word"))
    desk.clock.advance(86400), send("another")
    assert decide().workers == 0
    send("word")
    [queue] = (decision := decide()).queues
    assert (decision.workers > 0, queue.latency) == (True, 0)


def test_a_pool_wakes_for_a_parent_whose_children_ended_in_another(desk, decide):
    child = desk.job(name="child", within="5m")
    waiting(desk, lambda it: it.gather("parts", [child.prepare()]))
    desk.clock.advance(86400)
    assert (decide().workers, decide(BULK).workers) == (0, 1)
    assert run_one(desk) == ["done"]
    [queue] = (decision := decide()).queues
    assert (decision.workers > 0, queue.waiting, queue.latency) == (True, 1, 0)


def test_a_decision_reads_no_more_for_more_waiting_jobs(desk, monkeypatch):
    def add(numbers):
        for job_id in map(str, numbers):
            desk.store.apply(
                [
                    Insert(job_id, URGENT, "job", lane=inbox.lane_of(job_id, "word")),
                    Insert(f"asleep {job_id}", URGENT, "job", delay=86400),
                    inbox.time_out(job_id, "word", URGENT, desk.clock() + 1800),
                    *inbox.revised(job_id),
                ]
            )

    def rows_read():
        rows, scaler = [], Autoscaler(desk.core, Counts(), tick=5)
        with monkeypatch.context() as patch:
            for name in "records", "read", "scan", "lanes":
                real = getattr(desk.store, name)

                def counted(*arguments, real=real, **options):
                    rows.extend(found := real(*arguments, **options))
                    return found

                patch.setattr(desk.store, name, counted)
            scaler.step(), scaler.release()
        return len(rows)

    monkeypatch.setattr(waking, "_FORESEEN", 200)
    desk.job(), add(range(250)), rows_read()
    before = rows_read()
    add(range(250, 1000))
    assert 200 <= rows_read() < before + 50  # Each decision adds a few records of its own.


@pytest.mark.slow
def test_duly_run_takes_a_job_through_its_waits_from_zero(local):
    shop = local.deploy("""
        for within in "5s", "5m":
            app.queue(within=within, min_workers=0, scaling=duly.Deadline(cooldown=0))

        @app.job(within="5m", keep="1h")
        def lasting() -> list[object]:
            run = duly.current()
            return [run.receive("word", str), run.gather("sums", [add.prepare(1, 2)])]
    """)
    handle = shop.lasting.enqueue()
    local.start("run", "--tick", 0.3)
    local.wait_state(handle, "blocked")
    wait_until(lambda: not local.queue(BULK).workers, "its pool to reach zero")
    handle.send("word", "yes")
    assert handle.result(timeout=60) == ["yes", [3]]
