import asyncio
from datetime import date, timedelta

import pytest

import duly
from duly.admin.dead_letters.actions import change_by_id
from duly.runtime.run import running

FIRST = date(2027, 1, 1)


def numbers_after(last: int | None):
    """A page at a time."""
    first = 0 if last is None else last + 1
    return range(first, min(first + 4, 10))


def test_a_retry_resumes_at_the_item_that_failed_and_a_finished_loop_is_skipped(
    desk, runner, calls
):
    def job():
        for number in duly.current().iterate("all", numbers_after):
            calls.append(number)
            if calls.count(5) == 1:
                raise OSError("down")
        duly.current().sleep("pause", 1)

    desk.job(job).enqueue()
    assert [runner.drain(after=60) for _ in range(3)] == [["retry"], ["waiting"], ["done"]]
    assert calls == [0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9]
    assert desk.leftovers() == []


def test_a_crash_repeats_the_items_since_the_cursor_was_stored_and_skips_none(desk, runner, calls):
    def days_after(last: date | None):
        first = FIRST if last is None else last + timedelta(1)
        return ({"day": first + timedelta(n)} for n in range(7 - first.day))

    def job():
        for item in duly.current().iterate("all", days_after, key=lambda it: it["day"]):
            calls.append(item["day"].day)
            if len(calls) == 3:
                desk.cycle.write_deferred()
                desk.settle()
            if len(calls) == 5:
                raise SystemExit

    desk.job(job).enqueue()
    runner.crash_in()
    assert runner.drain() == ["done"]
    assert calls == [1, 2, 3, 4, 5, 3, 4, 5, 6]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_draining_worker_stops_between_items_and_charges_nothing(
    desk, runner, calls, monkeypatch, is_async
):
    monkeypatch.setattr(running, "is_draining", lambda: len(calls) % 4 == 0)

    def plain():
        for number in duly.current().iterate("all", numbers_after):
            calls.append((number, duly.current().attempt))

    async def source(last: int | None):
        await asyncio.sleep(0)
        return numbers_after(last)

    async def awaiting():
        async for number in duly.current().aiterate("all", source):
            calls.append((number, duly.current().attempt))

    desk.job(awaiting if is_async else plain).enqueue()
    assert runner.drain() == ["waiting", "waiting", "done"]
    assert calls == [(number, 1) for number in range(10)]


def test_a_loop_gives_up_its_slot_before_its_time_out(desk, runner, calls):
    def job():
        for number in duly.current().iterate("all", numbers_after):
            calls.append(number)
            if number == 6:
                duly.current()._control.deadline = 0

    desk.job(job, retry=duly.Retry(attempts=1)).enqueue()
    assert runner.drain() == ["waiting", "done"]
    assert calls == [*range(10)]


def test_an_item_that_saw_the_stop_is_done_again(desk, runner, calls):
    def job():
        for number in duly.current().iterate("all", numbers_after):
            calls.append(number)
            if calls == [0, 1]:
                task.stop("halted")
                assert duly.current().stopping

    desk.job(job).enqueue()
    [task] = desk.claim()
    runner.execute(task)
    assert runner.settle(task) + runner.drain() == ["handed back", "done"]
    assert calls == [0, 1, *range(1, 10)]


@pytest.mark.parametrize("is_async", [False, True])
def test_names_belong_to_their_item_until_the_loop_is_left(desk, runner, calls, is_async):
    def plain():
        run = duly.current()
        for number in run.iterate("all", numbers_after):
            run.step("note", calls.append, (number, run.receive("word", str)))
            if number == 2:
                break
        run.step("note", calls.append, run.receive("word", str))
        run.sleep("pause", 1)

    async def awaiting():
        run = duly.current()
        async for number in run.aiterate("all", numbers_after):
            await run.astep("note", calls.append, (number, await run.areceive("word", str)))
            if number == 2:
                break
        await run.astep("note", calls.append, await run.areceive("word", str))
        await run.asleep("pause", 1)

    handle = desk.job(awaiting if is_async else plain).enqueue()
    for word in "abcd":
        runner.drain()
        handle.send("word", word)
    assert runner.drain() + runner.drain(after=1) == ["waiting", "done"]
    assert calls == [(0, "a"), (1, "b"), (2, "c"), "d"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda last: [1, 2, 3], "met the same key twice"),
        (lambda last: [n for n in (1, 2, 3) if n >= (last or 0)], "met the same key twice"),
        (lambda last: [1, 2, 2], "met the same key twice"),
        (lambda last: [None], "has the key None"),
        (lambda last: [object()], "Give a key="),
        ([1, 2, 3], "needs a function, and was given a list"),
    ],
)
def test_a_source_that_could_skip_or_never_end_is_refused(desk, runner, calls, source, message):
    handle = desk.job(lambda: calls.extend(duly.current().iterate("all", source))).enqueue()
    assert runner.drain() == ["dead"]
    assert message in runner.error_of(handle)
    assert len(calls) == len(set(calls))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_break_leaves_the_item_though_the_job_still_holds_the_iterator(
    desk, runner, calls, is_async
):
    def pending(last: int | None):
        return [len(calls)]  # Another item in each run.

    def plain():
        items = duly.current().iterate("all", pending)
        for _ in items:
            break
        duly.current().step("after", calls.append, "after")
        duly.current().sleep("pause", 1)

    async def awaiting():
        items = duly.current().aiterate("all", pending)
        async for _ in items:
            break
        await duly.current().astep("after", calls.append, "after")
        await duly.current().asleep("pause", 1)

    desk.job(awaiting if is_async else plain).enqueue()
    assert runner.drain() + runner.drain(after=1) == ["waiting", "done"]
    assert calls == ["after"]


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_step_that_outlives_its_item_is_refused_and_no_item_is_skipped(
    desk, runner, calls, has_begun
):
    async def send(number):
        while not is_mended and not has_ended:
            await asyncio.sleep(0)
        calls.append(number)

    async def job():
        run = duly.current()
        async with asyncio.TaskGroup() as group:
            async for number in run.aiterate("all", numbers_after):
                task = group.create_task(run.astep(f"send-{number}", send, number))
                if is_mended:
                    await task
                elif has_begun:
                    await asyncio.sleep(0)
            has_ended.append(True)

    is_mended, has_ended = False, []
    handle = desk.job(job).enqueue()
    assert runner.drain() == ["dead"]
    assert "went on to its next item" in runner.error_of(handle)
    is_mended = True
    change_by_id(desk.core, "retry", [handle.id])
    assert runner.drain() == ["done"]
    assert {*calls} == {*range(10)}
