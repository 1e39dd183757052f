"""Jobs that last, on a queue whose jobs travel as a broker's messages."""

import pytest

import duly
from duly.model.changes import Insert
from duly.model.ids import broker_id, new_id
from tests.support.waiting import wait_until

JOBS = """
    @app.job(within="5s")
    def listen(key: str) -> None:
        begin(key)
        pass_gate("main")
        run = duly.current()
        run.step("work", note, "work", key)
        sums = run.gather("sums", [add.prepare(1, 2), add.prepare(3, 4)])
        note("end", [key, sums, run.receive("word", str)])
"""


def test_a_signal_reaches_a_job_that_is_a_message_or_has_just_begun(brokered):
    brokered.set_timing(HEARTBEAT=5, LEASE=30)  # So that no job is handed off for taking long.
    listen = brokered.deploy(JOBS).listen
    waiting, running = listen.enqueue("waiting"), listen.enqueue("running")
    assert brokered.app.get(waiting.id).state() == "unknown"
    brokered.app.get(waiting.id).send("word", "early")
    brokered.worker()
    brokered.wait_for("start", "running")
    assert brokered.store.job(running.id) is None
    brokered.app.get(running.id).send("word", "meanwhile")
    brokered.open_gate()
    brokered.wait_for("end", count=2)
    ends = [["running", [3, 7], "meanwhile"], ["waiting", [3, 7], "early"]]
    assert sorted(brokered.keys("end")) == ends


def test_a_job_that_has_left_its_broker_is_not_taken_to_be_on_it(brokered):
    brokered.deploy("app._core.history = None")
    handle = brokered.shop.quick.enqueue()
    worker = brokered.worker()
    brokered.wait_for("end")
    assert worker.stop() == 0
    long_ago = broker_id("0" * 22, "within_5_seconds")
    for job_id in handle.id, long_ago, broker_id(new_id(), "another app's"), new_id():
        assert brokered.app.get(job_id) is None
    with pytest.raises(duly.JobEnded, match="there is no job"):
        handle.send("word")


@pytest.mark.slow
def test_a_message_that_is_delivered_twice_repeats_no_saved_step(brokered):
    listen, core = brokered.deploy(JOBS).listen, brokered.app._core
    handle = listen.enqueue("x")

    def repeat():
        copy = Insert(handle.id, listen.queue, listen.name, listen.prepare("x")._payload)
        core.brokers.send(core.store, [copy])

    repeat()
    brokered.workers(2, "--concurrency", 1)
    brokered.wait_for("start")
    brokered.open_gate()
    wait_until(lambda: (it := core.store.job(handle.id)) and "word" in it.lane, "it to wait")
    repeat()
    brokered.shop.add.enqueue(1, 1).result("30s")
    wait_until(lambda: brokered.queue().ready == brokered.queue().running == 0, "an empty queue")
    handle.send("word", "once")
    brokered.wait_for("end")
    assert (brokered.keys("work"), brokered.keys("end")) == (["x"], [["x", [3, 7], "once"]])


@pytest.mark.slow
def test_a_job_that_waits_keeps_its_turn_in_a_fifo_group(local, broker_url, put_on):
    listen = put_on(local, broker_url("fifo")).deploy(JOBS).listen
    first, second = (listen.with_options(group="g").enqueue(key) for key in "ab")
    local.app.get(second.id).send("word", "early")
    local.open_gate()
    local.worker()
    wait_until(lambda: (it := local.store.job(first.id)) and "word" in it.lane, "it to wait")
    wait_until(lambda: local.store.job(second.id), "the next to leave the broker")
    assert (local.keys("work"), second.state()) == (["a"], "blocked")
    first.send("word", "late")
    local.wait_for("end", count=2)
    assert local.keys("end") == [["a", [3, 7], "late"], ["b", [3, 7], "early"]]
