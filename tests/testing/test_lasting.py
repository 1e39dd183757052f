"""The tools that users test their jobs that last with."""

import asyncio
import itertools
import select
import socket
import sqlite3
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
from starlette.testclient import TestClient

import duly
from duly.testing import Jobs, resuming

HOUR = timedelta(hours=1)


def after(last: int | None):
    return range(0 if last is None else last + 1, 3)


@pytest.fixture(params=["plain", "async"])
def order(request, job, ran):
    @job
    def double(number: int) -> int:
        ran.append(f"child {number}")
        return 2 * number

    def plain(leak: str = "") -> list[int]:
        run = duly.current()
        run.step("charge", ran.append, "charge")
        ran.extend([leak] * (leak == "early"))
        run.sleep("cool-off", "1h")
        try:
            run.receive("approval", bool, timeout="1d")
        except duly.Timeout:
            return []
        doubles = run.gather("parts", [double.prepare(n) for n in (1, 2)])
        for number in run.iterate("notify", after):
            ran.append(number)
        ran.extend([leak] * (leak == "late"))
        return doubles

    async def awaiting(leak: str = "") -> list[int]:
        run = duly.current()
        await run.astep("charge", ran.append, "charge")
        ran.extend([leak] * (leak == "early"))
        await run.asleep("cool-off", "1h")
        try:
            await run.areceive("approval", bool, timeout="1d")
        except duly.Timeout:
            return []
        doubles = await run.agather("parts", [double.prepare(n) for n in (1, 2)])
        async for number in run.aiterate("notify", after):
            ran.append(number)
        ran.extend([leak] * (leak == "late"))
        return doubles

    return job(plain if request.param == "plain" else awaiting)


WHOLE = ["charge", "child 1", "child 2", 0, 1, 2]
APPROVED = {"approval": True}


def waits(jobs):
    return [(it.state, it.waits_for, it.due - jobs.now) for it in jobs.enqueued()]


@pytest.mark.parametrize("in_transaction", [False, True])
def test_the_clock_and_a_signal_take_a_job_through_its_waits(jobs, order, ran, in_transaction):
    handle = order.enqueue()
    assert jobs.drain() == []
    assert waits(jobs) == [("scheduled", "the end of the sleep 'cool-off'", HOUR)]
    with pytest.raises(duly.Timeout, match=r"sleep 'cool-off', until 20.*over="):
        handle.result()
    jobs.advance("1h")
    assert waits(jobs) == [("ready", None, timedelta(0))]
    jobs.drain()
    assert waits(jobs) == [("blocked", "the signal 'approval'", 24 * HOUR)]
    with pytest.raises(duly.Timeout, match=r"waits for the signal 'approval'.*send\(\)"):
        handle.result()
    with closing(sqlite3.connect(":memory:")) as connection, connection:
        handle.send("approval", True, connection=connection if in_transaction else None)
    assert [event.kind for event in jobs.drain()] == ["done"] * 3
    assert (handle.result(), ran, jobs.enqueued()) == ([2, 4], WHOLE, [])


def test_a_time_out_comes_on_the_second(jobs, order):
    handle = order.enqueue()
    jobs.drain(over=25 * HOUR - timedelta(seconds=1))
    assert handle.state() == "blocked"
    jobs.advance("1s")
    jobs.drain()
    assert handle.result() == []


def test_an_async_test_does_the_same(jobs, order, ran):
    async def test():
        handle = await order.aenqueue()
        await handle.asend("approval", True)
        await jobs.adrain(over="1h")
        assert (await handle.aresult(), ran) == ([2, 4], WHOLE)
        await jobs.aassert_idempotent(order.prepare(), lambda: ran, signals=APPROVED)
        await jobs.aassert_resumable(
            order.prepare(), lambda: ran, reset=ran.clear, signals=APPROVED
        )

    asyncio.run(test())


@pytest.mark.parametrize("base", ["the test's clock", "the real one"])
def test_a_sleep_until_a_moment_follows_the_tests_clock(jobs, job, base):
    @job
    def remind():
        now = jobs.now if base == "the test's clock" else datetime.now(UTC).replace(microsecond=1)
        duly.current().sleep("until", now + HOUR)

    jobs.advance("30d")
    handle = remind.enqueue()
    jobs.drain(over="59m")
    assert handle.state() == "scheduled"
    jobs.drain(over="61s")
    assert handle.state() == "done"


def test_a_failure_that_a_retry_got_past_is_not_raised_while_the_job_waits(jobs, job):
    @job
    def flaky():
        if duly.current().attempt == 1:
            raise OSError("down")
        duly.current().receive("go")

    handle = flaky.enqueue()
    assert [event.kind for event in jobs.drain(over="1h")] == ["retry"]
    assert handle.state() == "blocked"


def test_steps_beside_one_that_fails_are_saved_as_in_a_worker(jobs, job, ran):
    async def slow():
        ran.append("slow")
        await asyncio.sleep(0.05)

    async def failing():
        if duly.current().attempt == 1:
            await asyncio.sleep(0.01)
            raise OSError("down")

    @job
    async def both():
        run = duly.current()
        await asyncio.gather(run.astep("slow", slow), run.astep("failing", failing))

    both.enqueue()
    jobs.drain(over="1h")
    assert ran == ["slow"]


@pytest.mark.parametrize("error", [None, KeyError, pytest.fail.Exception])
def test_a_task_group_hides_no_failure_and_lets_no_suspension_out(jobs, job, error):
    async def beside():
        try:
            await asyncio.Event().wait()
        finally:
            if error:
                raise error("beside")

    @job
    async def grouped():
        async with asyncio.TaskGroup() as group:
            group.create_task(beside())
            group.create_task(duly.current().areceive("go"))

    handle = grouped.enqueue()
    if error:
        with pytest.raises(error, match="beside"):
            jobs.drain()
    else:
        assert (jobs.drain(), handle.state()) == ([], "blocked")


def test_a_suspension_from_another_run_is_an_ordinary_error(jobs, job, ran):
    @job
    def keeps_its_run():
        ran.append(duly.current())
        ran[0].sleep("nap", "1s")

    keeps_its_run.enqueue()
    with pytest.raises(duly.Error, match="a run that is not its own"):
        jobs.drain(over="1s")


def test_a_job_with_steps_and_waits_can_be_checked_for_idempotence(jobs, order, ran):
    jobs.assert_idempotent(order.prepare(), lambda: ran, signals=APPROVED)
    assert (ran, jobs.enqueued()) == (WHOLE, [])
    with pytest.raises(AssertionError, match="not idempotent"):
        jobs.assert_idempotent(order.prepare("late"), lambda: ran, signals=APPROVED)


def test_a_sound_job_is_crashed_at_every_point_and_passes(jobs, order, ran, monkeypatch):
    crashes, reach = [], resuming.Crashes.reach

    def spy(self, point):
        crashes.extend([point] * (is_crash := reach(self, point)))
        return is_crash

    monkeypatch.setattr(resuming.Crashes, "reach", spy)
    earlier, now = order.enqueue(), jobs.now
    jobs.assert_resumable(order.prepare(), lambda: ran, reset=ran.clear, signals=APPROVED)
    assert crashes == [
        "just after step('charge') was saved",
        "as it begins to wait for the end of the sleep 'cool-off'",
        "as it begins to wait for the signal 'approval'",
        "just after receive('approval') was saved",
        "as it begins to wait for its children in 'parts'",
        "just after gather('parts') was saved",
        *(f"just after item {n} of iterate('notify') was saved" for n in (1, 2, 3)),
        "just after iterate('notify') was saved",
        "as it ends",
    ]
    assert (ran, earlier.state(), jobs.now) == (WHOLE, "ready", now)


@pytest.mark.parametrize(
    ("leak", "point"), [("early", "as it begins to wait for .*'cool-off'"), ("late", "as it ends")]
)
def test_a_side_effect_outside_a_step_is_caught(jobs, order, ran, leak, point):
    with pytest.raises(AssertionError, match=rf"a crash {point}. What observe\(\) returns differs"):
        jobs.assert_resumable(order.prepare(leak), lambda: ran, reset=ran.clear, signals=APPROVED)


def test_so_are_a_result_an_enqueue_and_an_error_that_a_crash_brings(jobs, job, ran):
    @job
    def mail(): ...

    @job
    def careless(fault: str) -> int:
        ran.append(fault)
        if fault == "enqueue":
            mail.enqueue()
        if fault == "error" and len(ran) > 1:
            raise duly.Abort("already there")
        duly.current().step("save", int)
        return len(ran) if fault == "result" else 0

    def check(fault):
        jobs.assert_resumable(careless.prepare(fault), list, reset=ran.clear)

    with pytest.raises(AssertionError, match=r"after step\('save'\) was saved. Its result differs"):
        check("result")
    with pytest.raises(AssertionError, match=r"(?s)it enqueued.*'mail\(\)': 1.*'mail\(\)': 2"):
        check("enqueue")
    with pytest.raises(duly.Abort, match=r"(?s)already there.*crash just after step\('save'\)"):
        check("error")


def test_another_jobs_failure_is_raised_unless_its_parent_deals_with_it(jobs, job):
    @job
    def broken():
        raise duly.Abort("broken")

    @job
    def starter(as_child: bool):
        if not as_child:
            duly.current().step("start", broken.enqueue)
        with suppress(duly.JobFailed):
            duly.current().gather("all", [broken.prepare()])

    for check in jobs.assert_resumable, jobs.assert_idempotent:
        check(starter.prepare(True), list)
        with pytest.raises(duly.Abort, match="From broken"):
            check(starter.prepare(False), list)


def test_a_crash_inside_a_step_repeats_it_under_the_same_key(jobs, job, ran):
    @job
    def pay():
        with suppress(BaseException):  # Which can't save it from a crash.
            duly.current().step("charge", lambda: ran.append(duly.current().idempotency_key))

    jobs.assert_resumable(pay.prepare(), lambda: ran, reset=ran.clear)
    jobs.assert_resumable(pay.prepare(), lambda: set(ran), reset=ran.clear, inside_steps=True)
    with pytest.raises(AssertionError, match=r"(?s)inside step\('charge'\).*idempotency_key"):
        jobs.assert_resumable(pay.prepare(), lambda: ran, reset=ran.clear, inside_steps=True)


def test_a_crash_inside_a_loop_repeats_an_item(jobs, job, ran):
    @job
    def backfill():
        for number in duly.current().iterate("all", after):
            ran.append(number)

    with pytest.raises(AssertionError, match=r"(?s)inside item 1 of.*\[0, 0, 1, 2\]"):
        jobs.assert_resumable(backfill.prepare(), lambda: ran, reset=ran.clear, inside_steps=True)


def test_a_check_that_cant_be_made_says_why(jobs, job, ran, monkeypatch):
    tickets = itertools.count()

    @job
    def votes(count: int = 2, is_random: bool = False):
        for _ in range(count):
            duly.current().receive("vote", int)
        duly.current().step("note", ran.append, next(tickets) if is_random else 0)

    def check(*arguments, signals=(("vote", 1), ("vote", 2)), reset=ran.clear):
        jobs.assert_resumable(votes.prepare(*arguments), lambda: ran, reset=reset, signals=signals)

    check()
    with pytest.raises(AssertionError, match=r"waits for the signal 'vote'.*signals="):
        check(3)
    with pytest.raises(AssertionError, match="the signal 'vote' was not sent"):
        check(1)
    with pytest.raises(duly.InvalidArguments, match="signals= takes"):
        check(signals=["vote"])
    with pytest.raises(duly.InvalidArguments, match="Give reset="):
        check(reset=None)
    with pytest.raises(duly.InvalidArguments, match="two runs with no crash are unlike"):
        check(2, True)
    monkeypatch.setattr(resuming, "MOST_POINTS", 3)
    with pytest.raises(duly.InvalidArguments, match="over 3 points"):
        check()


@pytest.fixture
def untouched_broker():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"redis://127.0.0.1:{server.getsockname()[1]}"
        assert select.select([server], [], [], 0)[0] == [], "Something connected to the broker."


@pytest.mark.parametrize("path", ["/metrics", "/api/scale/on_a_broker"])
def test_a_scrape_leaves_no_thread_that_could_reach_the_real_store(app, untouched_broker, path):
    app.queue("on_a_broker", within="5s", url=untouched_broker)
    client = TestClient(duly.dashboard(app, auth=lambda request: True))
    before = set(threading.enumerate())
    for _ in range(2):  # A dashboard often lasts longer than a test.
        with Jobs():
            answer = client.get(path)
        assert (answer.status_code, "on_a_broker" in answer.text) == (200, True)
    started = {thread.name for thread in set(threading.enumerate()) - before}
    assert not [name for name in started if "autoscaler" in name or "upkeep" in name]
