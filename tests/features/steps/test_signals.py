import asyncio
from dataclasses import dataclass
from datetime import timedelta

import pytest

import duly
from duly.features.steps import sending
from duly.model.changes import Put
from duly.runtime.operations import run as perform


@dataclass
class Decision:
    by: str
    is_yes: bool


@pytest.fixture
def approval(desk, calls):
    def job():
        try:
            calls.append(duly.current().receive("approval", bool, timeout="1h"))
        except duly.Timeout:
            calls.append("timed out")
        duly.current().sleep("pause", "1m")

    return desk.job(job, retry=duly.Retry(attempts=2))


def test_a_job_is_blocked_until_its_signal_comes(desk, runner, approval, calls):
    handle = approval.enqueue()
    assert runner.drain() == ["waiting"]
    assert handle.state() == "blocked"
    handle.send("other", 1)
    assert runner.drain(after=600) == []
    desk.app.get(handle.id).send("approval", True)
    assert desk.store.job(handle.id).due == desk.clock()
    assert runner.drain() + runner.drain(after=60) == ["waiting", "done"]
    assert calls == [True, True]
    assert desk.leftovers() == []


def test_early_signals_are_kept_and_arrive_in_order_as_their_type(desk, runner, calls):
    def job():
        calls[:] = [duly.current().receive("vote", Decision) for _ in range(30)]

    handle, votes = (
        desk.job(job).enqueue(),
        [Decision("x" * 100 * n, n % 2 == 0) for n in range(30)],
    )
    for vote in votes[:15]:
        handle.send("vote", vote)
    assert runner.drain() == ["waiting"]
    for vote in votes[15:]:
        handle.send("vote", vars(vote))
    assert runner.drain() == ["done"]
    assert calls == votes
    assert desk.leftovers() == []


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ([Decision("a", True), None], list[Decision | None]),
        ({"k": (Decision("a", True),)}, dict[str, tuple[Decision, ...]]),
        ({"by": Decision("a", True), "n": 1}, dict[str, Decision | int]),
        ((1, b"x", {2}), object),
    ],
)
def test_a_signal_may_hold_the_apps_own_classes(desk, runner, calls, value, kind):
    desk.job(lambda: calls.append(duly.current().receive("it", kind))).enqueue().send("it", value)
    assert runner.drain() == ["done"]
    assert calls == [value]


def test_a_signal_that_comes_as_the_job_blocks_is_not_missed(desk, runner, approval, calls):
    handle = approval.enqueue()
    [task] = desk.claim()
    runner.execute(task)
    handle.send("approval", False)
    assert runner.settle(task) == ["waiting"]
    assert handle.state() == "ready"
    runner.drain()
    assert calls == [False]


def test_a_job_that_blocks_as_the_signal_comes_is_woken(desk, runner, approval):
    handle = approval.enqueue()
    [task] = desk.claim()
    runner.execute(task)
    seen, signal = (
        desk.store.job(handle.id),
        perform(sending.prepare(handle.id, "approval", "true"), desk.store),
    )
    runner.settle(task)
    perform(sending.deliver(signal, seen, False), desk.store)
    assert handle.state() == "ready"


@pytest.mark.parametrize("has_blocked", [False, True])
def test_a_scheduler_wakes_the_job_of_a_signal_that_was_only_stored(
    desk, runner, approval, calls, has_blocked
):
    handle = approval.enqueue()
    [task] = desk.claim()
    runner.execute(task)
    if has_blocked:
        runner.settle(task)
    desk.store.apply(perform(sending.prepare(handle.id, "approval", "true"), desk.store).records)
    desk.run_tasks()
    if not has_blocked:
        runner.settle(task)
    runner.drain()
    assert calls == [True]


def test_a_time_out_is_recorded_so_a_late_signal_changes_no_branch(desk, runner, approval, calls):
    handle, deadline = approval.enqueue(), desk.clock() + 3600
    runner.drain()
    assert desk.scheduler.upcoming(desk.clock()) == {approval.queue: [(deadline, 1)]}
    assert runner.drain(after=3599) == []
    desk.run_tasks(3)
    assert desk.store.job(handle.id).due == deadline
    assert runner.drain() == ["waiting"]
    handle.send("approval", True)
    assert runner.drain(after=60) == ["done"]
    assert calls == ["timed out"] * 2
    assert desk.leftovers() == []


@pytest.mark.parametrize(("sent_after", "seen"), [(3600, True), (3601, "timed out")])
def test_when_a_signal_was_sent_decides_and_not_when_the_job_resumed(
    desk, runner, approval, calls, sent_after, seen
):
    handle = approval.enqueue()
    runner.drain()
    desk.clock.advance(sent_after)
    handle.send("approval", True)
    runner.drain(after=500)
    assert calls == [seen]


def test_a_signal_of_the_wrong_type_fails_one_attempt_and_is_kept(desk, runner, calls):
    kinds = [bool]
    job = desk.job(lambda: calls.append(duly.current().receive("approval", kinds[-1])))
    mended_by_signal, mended_by_deploy = job.enqueue(), job.enqueue()
    for handle in (mended_by_signal, mended_by_deploy):
        handle.send("approval", "yes")
    assert runner.drain() == ["retry"] * 2
    assert "A signal 'approval' does not fit bool" in runner.error_of(mended_by_signal)
    assert runner.drain(after=60) == ["waiting"] * 2
    mended_by_signal.send("approval", True)
    assert runner.drain() == ["done"]
    kinds.append(str)
    mended_by_deploy.send("approval", "again")
    assert runner.drain() == ["done"]
    assert calls == [True, "yes"]


@pytest.mark.parametrize("state", ["done", "dead", "cancelled"])
def test_sending_to_a_job_that_has_ended_says_so(desk, state):
    handle = desk.job(retry=duly.Retry(attempts=1)).enqueue()
    if state == "cancelled":
        handle.cancel()
    desk.run(error=OSError() if state == "dead" else None)
    with pytest.raises(duly.JobEnded, match=f"has ended, and is {state}"):
        handle.send("approval", True)
    assert desk.leftovers() == []


def test_a_bad_signal_is_refused_and_so_is_one_too_many(desk, monkeypatch):
    monkeypatch.setattr(sending, "MOST_UNREAD", 2)
    handle = desk.job().enqueue()
    for name, value, message in [
        ("", 1, "can't name"),
        ("a", object(), "its value can't be stored"),
        ("a", "x" * 2**20, "the limit is"),
    ]:
        with pytest.raises(duly.InvalidArguments, match=message):
            handle.send(name, value)
    handle.send("a")
    handle.send("b")
    with pytest.raises(duly.InvalidArguments, match="has 2 unread"):
        handle.send("c")
    with pytest.raises(duly.JobEnded, match="there is no job"):
        duly.Handle(desk.core, "0" * 22).send("a")


def test_signals_to_a_job_that_never_receives_are_deleted_after_it_ends(desk):
    handle = desk.job().enqueue()
    handle.send("approval", True)
    desk.scheduler.closer.tour()
    assert desk.store.all_records("saved/")
    desk.run()
    desk.scheduler.closer.tour()
    assert desk.leftovers() == []


def test_cancelling_a_waiting_job_deletes_its_time_out(desk, runner, approval):
    handle = approval.enqueue()
    runner.drain()
    assert handle.cancel()
    assert desk.leftovers() == []


def test_a_damaged_wake_up_does_not_hold_up_the_others(desk, runner, approval, calls):
    approval.enqueue()
    runner.drain()
    desk.store.apply([Put("wait-ends/0000000000001/x", "{")])
    runner.drain(after=3600)
    assert calls == ["timed out"]


def test_concurrent_async_calls_each_take_a_signal_of_their_own(desk, runner, calls):
    async def job():
        run = duly.current()
        calls[:] = await asyncio.gather(*(run.areceive("n", int) for _ in range(5)))

    async def send():
        await asyncio.gather(*(handle.asend("n", number) for number in range(5)))

    handle = desk.job(job).enqueue()
    assert runner.drain() == ["waiting"]
    asyncio.run(send())
    assert runner.drain() == ["done"]
    assert sorted(calls) == [*range(5)]


@pytest.mark.parametrize("unit", [float, lambda left: timedelta(seconds=left)])
def test_a_wait_for_what_is_left_of_a_deadline_ends_once_that_has_passed(desk, runner, calls, unit):
    def job(start: float):
        duly.current().sleep("until the start", unit(start - desk.clock()))
        try:
            duly.current().receive("bid", timeout=unit(start + 60 - desk.clock()))
        except duly.Timeout as error:
            calls.append(str(error))

    desk.job(job).enqueue(desk.clock() + 60)
    kinds = runner.drain() + runner.drain(after=61) + runner.drain(after=61)
    assert (kinds, calls) == (["waiting", "waiting", "done"], ["No signal 'bid' came in time."])
