"""Runs that have been overtaken by another of the same job, and don't yet know."""

import time

import pytest
from msgspec import Raw

import duly
from duly.brokers.message import Message
from duly.runtime import timing
from tests.support.waiting import wait_until

PAYING = """
    @app.job(within="5s")
    def pay():
        try:
            duly.current().step("pay", note, "paid", "")
        finally:
            note("left", "")
"""


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_run_that_was_held_up_does_not_repeat_its_successors_step(
    desk, runner, calls, monkeypatch, has_begun
):
    def job():
        run = duly.current()
        if has_begun:
            run.step("first", int)
        if not calls:
            calls.append("held up")
            desk.crash()
            assert runner.once() == ["done"]
        run.step("pay", calls.append, "paid")

    monkeypatch.setattr(timing, "HEARTBEAT", -1)  # So that any delay counts as a long one.
    desk.job(job).enqueue()
    [stale] = desk.claim()
    runner.execute(stale)
    assert calls == ["held up", "paid"]
    assert desk.leftovers() == []


@pytest.mark.slow
def test_a_message_that_comes_again_after_its_job_is_done_repeats_no_step(brokered):
    job = brokered.deploy(PAYING).pay
    handle, worker = job.enqueue(), brokered.worker()
    wait_until(lambda: handle.state() == "done", "the job to end")
    queue = "within_5_seconds"
    twin = Message(1, handle.id, f"{brokered.namespace}/{queue}", job.name, time.time(), Raw(b"{}"))
    brokered.app._core.brokers.of(queue).send([twin])
    brokered.wait_for("left", count=2)
    assert worker.stop() == 0
    assert len(brokered.events("paid")) == 1
    assert brokered.store.job(handle.id) is None
    assert brokered.queue().ready == 0
    brokered.wait_clean()
