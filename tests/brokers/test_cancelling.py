"""A cancel tells the truth about a job that went by a broker, of which the store has no row."""

import json
import signal
import time
from contextlib import closing

import pytest

from duly.brokers import delivered
from duly.client.handle import Handle
from duly.features import cancel, statistics
from duly.model.changes import Drop, Insert, Put
from duly.model.ids import broker_id, made_at, new_id
from duly.model.statistics import minute_of
from duly.stores.memory import MemoryStore
from duly.stores.protocol import Lease
from duly.stores.records import dump
from duly.stores.workers import Worker, live_workers
from tests.support.sqs import SqsServer
from tests.support.waiting import wait_until

QUEUE = "within_5_seconds"


@pytest.mark.parametrize(("history", "gone"), [(86400, "done"), (None, "unknown")])
def test_a_job_that_has_run_is_never_called_cancelled(brokered, history, gone):
    brokered.deploy(f"""
        app._core.history = {history}

        @app.job(within="5s")
        def long(key: str) -> None:
            gated(key)

        @app.job(within="5s", keep=0.01)
        def brief(key: str) -> None:
            note("end", key)
    """)
    shop, worker = brokered.shop, brokered.worker()
    handed_off = shop.long.enqueue("long")
    brokered.wait_state(handed_off, "running")
    brokered.open_gate()
    kept, short, brief = shop.add.enqueue(1, 2), shop.quick.enqueue("a"), shop.brief.enqueue("b")
    brokered.wait_for("end", count=3)
    kept.result(timeout=30)
    for handle in (handed_off, brief):
        wait_until(lambda it=handle: not brokered.store.job(it.id), "it to leave the store")
    # With a backlog, the broker's count can't say that they have gone.
    brokered.cli("pause", QUEUE)
    waiting = brokered.app.enqueue_many(shop.quick.prepare("waiting") for _ in range(40))
    for handle in (kept, short, handed_off, brief):
        assert not handle.cancel()
    brokered.refusal("jobs", "cancel", short.id, status=1)
    assert waiting[-1].cancel()
    assert worker.stop() == 0
    assert not short.cancel()
    assert brokered.app.get(short.id) == (short if history else None)
    states = [
        it.state() for it in (kept, short, handed_off, brief, brokered.app.get(waiting[-1].id))
    ]
    assert states == ["done", gone, gone, gone, "cancelled"]


@pytest.mark.slow
def test_each_answer_is_true_while_workers_race_the_cancels(brokered):
    brokered.deploy("""
        @app.job(within="5s")
        def paced(key: str) -> None:
            begin(key)
            time.sleep(0.05)
    """)
    brokered.worker("-c", "2")
    handles = brokered.app.enqueue_many(brokered.shop.paced.prepare(str(n)) for n in range(150))
    brokered.wait_for("start", count=4)
    answers = {}
    for n in (0, 1, 149, 148, *range(10, 140, 9)):
        answers[n] = handles[n].cancel(), str(n) in brokered.keys("start")
    assert (answers[0], answers[149]) == ((False, True), (True, False))
    wait_until(lambda: brokered.queue().ready == brokered.queue().running == 0, "an empty queue")
    for n, (cancelled, had_started) in answers.items():
        assert (str(n) in brokered.keys("start")) == had_started
        assert cancelled or had_started
        if cancelled:
            brokered.wait_state(handles[n], "cancelled")
        else:
            brokered.wait_state(handles[n], "done")


@pytest.mark.slow
def test_a_job_is_not_called_cancelled_while_a_worker_cannot_answer(
    project_on, url_of, put_on, broker_url, monkeypatch
):
    local = project_on(url_of("redis"))  # On SQLite, a frozen worker could hold the lock.
    monkeypatch.setattr(cancel, "ANSWER_WITHIN", 0.3)
    put_on(local, broker_url("sqs")).set_timing(LEASE=60)
    local.cli("pause", QUEUE)
    worker = local.worker()
    wait_until(lambda: local.queue().workers, "the worker")
    worker.signal(signal.SIGSTOP)
    monkeypatch.setattr(cancel, "_SEARCHED", 0)  # As if it were deep in a backlog.
    handle = local.shop.quick.enqueue("x")
    assert (handle.cancel(), handle.state()) == (False, "unknown")
    worker.signal(signal.SIGCONT)
    local.cli("resume", QUEUE)
    local.wait_state(handle, "cancelled")
    assert local.keys("end") == []


def test_a_worker_that_does_not_answer_leaves_a_cancel_unconfirmed(brokered, monkeypatch):
    monkeypatch.setattr(cancel, "ANSWER_WITHIN", 0.05)
    monkeypatch.setattr(cancel, "_SEARCHED", 0)
    answered, unanswered = brokered.shop.quick.enqueue(), brokered.shop.quick.enqueue()
    assert answered.cancel()
    brokered.store.heartbeat(
        [Lease("mute", 60, dump(Worker("mute", "host", 1, [QUEUE])), new=True)]
    )
    assert (unanswered.cancel(), unanswered.state()) == (False, "unknown")


def test_a_job_that_a_released_worker_ran_is_not_called_cancelled(brokered):
    ran = brokered.shop.quick.enqueue()
    # Such a worker adds to the queue's history, and lists no ids.
    with closing(brokered.app._core.brokers.of(QUEUE).receiver(10)) as receiver:
        receiver.ack(receiver.receive(1))
    entry = json.dumps([{"queue": QUEUE, "start": minute_of(time.time()), "workers": 1}])
    brokered.store.apply([Put(f"history-entry/{new_id()}", entry)])
    assert_only_the_waiting_job_is_cancelled(brokered, ran)
    statistics.fold(brokered.store)
    assert_only_the_waiting_job_is_cancelled(brokered, ran)


def test_a_job_that_a_killed_worker_ran_is_not_called_cancelled(brokered):
    brokered.deploy("app._core.history = None")  # As if it died before it wrote the record.
    brokered.set_timing(LEASE=2)
    worker, ran = brokered.worker(), brokered.shop.quick.enqueue("a")
    wait_until(lambda: worker.lines("job done") and not brokered.queue().running, "the job to end")
    worker.kill()
    # As if that came before it listed the job, however slow this machine is.
    brokered.store.apply([Drop(key) for key in brokered.store.all_records("history-delivered/")])
    wait_until(lambda: not live_workers(brokered.store.stats()), "its lease to lapse")
    assert_only_the_waiting_job_is_cancelled(brokered, ran)


def assert_only_the_waiting_job_is_cancelled(project, ran):
    project.shop.quick.enqueue("other")  # A killed worker's last long poll may still take this.
    waiting = project.shop.quick.enqueue("waiting")
    assert (ran.cancel(), ran.state()) == (False, "unknown")
    assert (waiting.cancel(), waiting.state()) == (True, "cancelled")


def test_a_job_deep_in_a_backlog_is_cancelled_after_its_workers_have_stopped(brokered):
    worker = brokered.worker()
    brokered.shop.quick.enqueue("a")
    brokered.wait_for("end")
    assert worker.stop() == 0
    last = brokered.app.enqueue_many(brokered.shop.quick.prepare("b") for _ in range(150))[-1]
    assert (last.cancel(), last.state()) == (True, "cancelled")


def test_a_job_far_behind_its_queues_front_is_taken_to_have_run(local, put_on, broker_url):
    shop = put_on(local, broker_url("redis")).shop
    ran, other = shop.quick.enqueue(), broker_id(new_id(), "within_5_minutes")
    local.app._core.brokers.send(local.store, [Insert(other, "within_5_minutes", "x", b"{}")])
    delivered.trim(local.store, QUEUE, time.time() + 3600)
    assert (ran.cancel(), ran.state()) == (False, "unknown")
    assert Handle(local.app._core, other).cancel()


def test_only_the_ids_near_the_front_are_kept(monkeypatch):
    store, start, ids = MemoryStore(), time.time(), []
    with monkeypatch.context() as patch:
        patch.setattr("duly.model.ids._sequence.last", 0)
        for minute in range(30):
            patch.setattr(time, "time_ns", lambda m=minute: int((start + 60 * m) * 1e9))
            ids.append(broker_id(new_id(), "mail"))
    assert made_at(ids[3]) == pytest.approx(start + 180, abs=0.01)
    store.apply(delivered.entries("mail", ids))
    delivered.trim(store, "mail", made_at(ids[-1]))
    listed = [delivered.is_listed(store, "mail", it) for it in ids]
    assert (any(listed[:18]), all(listed[19:])) == (False, True)
    assert delivered.cutoff(store, "mail") == pytest.approx(made_at(ids[19]), abs=0.01)


def test_a_count_that_lags_decides_nothing(local, put_on, monkeypatch):
    with SqsServer() as sqs:
        sqs.apply(monkeypatch)
        sqs.create("jobs")
        shop = put_on(local, sqs.url_of("jobs"), [QUEUE.upper()]).shop
        lagging = property(lambda _: 0)
        monkeypatch.setattr(type(sqs.queue("jobs")), "approximate_number_of_messages", lagging)
        gone = shop.quick.enqueue()
        receiver = local.app._core.brokers.of(QUEUE).receiver(10)
        receiver.ack(receiver.receive(1))  # As by a worker that died before it listed the job.
        assert (gone.cancel(), gone.state()) == (False, "unknown")
        waiting = [shop.quick.enqueue() for _ in range(2)]
        assert [(it.cancel(), it.state()) for it in reversed(waiting)] == [(True, "cancelled")] * 2


def test_the_hooks_hear_once_of_a_message_that_was_cancelled(brokered):
    shop = brokered.deploy("""
        for moment in ("enqueued", "started", "done", "cancelled"):
            app.on(moment)(lambda it: note("hook", it.arguments["key"], kind=it.kind))
    """)
    assert shop.quick.enqueue("cancelled").cancel()
    shop.quick.enqueue("run")
    worker = brokered.worker()
    brokered.wait_for("hook", count=5)
    assert worker.stop() == 0
    kinds = {
        key: [it["kind"] for it in brokered.events("hook", key)] for key in ("cancelled", "run")
    }
    assert kinds == {"cancelled": ["enqueued", "cancelled"], "run": ["enqueued", "started", "done"]}
