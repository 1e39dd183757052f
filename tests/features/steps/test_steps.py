import asyncio
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

import duly
from duly.admin.dead_letters.actions import change_by_id
from duly.features.steps import journal
from duly.model.errors import Unavailable
from duly.model.jobs import meta_of
from duly.worker.maintenance import recovery

ONCE = duly.Retry(attempts=1)


@dataclass
class Charge:
    amount: Decimal
    on: date


class Declined(Exception):
    def __init__(self, code, *, card):
        super().__init__(f"declined: {code}")
        self.card = card


def charge() -> Charge:
    return Charge(Decimal("9.90"), date(2027, 1, 31))


def test_a_saved_step_is_not_run_again_after_a_crash_and_keeps_its_type(desk, runner, calls):
    def job():
        run = duly.current()
        calls.append(run.step("charge", charge))
        calls.append(run.step("untyped", lambda: (len(calls), uuid.UUID(int=7))))

    desk.job(job).enqueue()
    runner.crash_in()
    assert runner.drain() == ["done"]
    assert calls == [charge(), (1, uuid.UUID(int=7))] * 2
    assert desk.leftovers() == []


def test_a_retry_and_a_dead_retry_resume_at_the_step_that_failed(desk, runner, calls):
    def ship():
        calls.append("ship")
        if len(calls) < 4:
            raise OSError("down")

    def job():
        duly.current().step("charge", calls.append, "charge")
        duly.current().step("ship", ship)

    handle = desk.job(job, retry=duly.Retry(attempts=2)).enqueue()
    assert runner.drain() + runner.drain(after=60) == ["retry", "dead"]
    desk.scheduler.closer.tour()
    change_by_id(desk.core, "retry", [handle.id])
    assert runner.drain() == ["done"]
    assert calls == ["charge", "ship", "ship", "ship"]


@pytest.mark.parametrize("ending", ["cancel", "delete", "other code"])
def test_what_a_job_saved_is_deleted_however_it_ends(desk, runner, calls, ending):
    def job():
        if not calls:
            duly.current().step("a", calls.append, 1)
            raise OSError("down")

    handle = desk.job(job, retry=duly.Retry(attempts=1 if ending == "delete" else 2)).enqueue()
    runner.drain()
    assert desk.leftovers()
    if ending == "cancel":
        handle.cancel()
    elif ending == "delete":
        change_by_id(desk.core, "delete", [handle.id])
    runner.drain(after=60)
    assert desk.leftovers() == []


def test_a_worker_that_has_lost_its_job_saves_nothing_and_goes_no_further(desk, runner, calls):
    def job():
        run = duly.current()
        calls.append(run.step("first", lambda: len(calls)))
        run.step("second", calls.append, "second")

    desk.job(job, keep="1h").enqueue()
    [stale] = desk.claim()
    desk.crash()
    [current] = desk.claim()
    runner.execute(stale)
    assert calls == []
    assert desk.store.all_records("saved/") == {}
    runner.execute(current)
    assert runner.settle(current) == ["done"]


def test_each_step_has_a_key_of_its_own_that_is_the_same_in_every_run(desk, runner, calls):
    def note():
        calls.append(duly.current().idempotency_key)
        if len(calls) == 1:
            raise OSError("down")

    def job():
        duly.current().step("a", note)
        duly.current().step("b", note)
        note()

    handles = [desk.job(job).enqueue()]
    runner.drain()
    runner.drain(after=60)
    assert calls[0] == calls[1] != calls[2]
    assert uuid.UUID(calls[2])
    assert calls[3] == handles[0].id


def test_a_deploy_may_add_drop_and_reorder_steps(desk, runner, calls):
    names = ["a", "b", "c"]

    def job():
        for name in names:
            duly.current().step(name, calls.append, name)
        duly.current().sleep("pause", "1m")

    desk.job(job).enqueue()
    runner.drain()
    names[:] = ["new", "c", "a"]
    assert runner.drain(after=60) == ["done"]
    assert calls == ["a", "b", "c", "new"]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_step_may_enqueue_and_returns_the_same_handles_in_every_run(
    desk, runner, calls, is_wrapped
):
    def job():
        def step(name, function, *args):
            if is_wrapped:
                return duly.current().step(name, lambda: function(*args))
            return duly.current().step(name, function, *args)

        (flow := desk.app.workflow()).add(other.prepare("flow"))
        one = step("one", other.enqueue, "one")
        many = step("many", desk.app.enqueue_many, [other.prepare("many")] * 2)
        calls.append([one, *many, *step("flow", flow.start).steps()])
        duly.current().sleep("pause", 1)

    other = desk.job(name="other", keep="1h")
    desk.job(job).enqueue()
    assert runner.drain() + runner.drain(after=1) == ["waiting", *["done"] * 5]
    assert calls[0] == calls[1]
    assert [handle.result() for handle in calls[1]] == ["one", "many", "many", "flow"]


def test_a_step_that_is_sent_to_a_thread_keeps_its_type(desk, runner, calls):
    async def job():
        calls.append(await duly.current().astep("charge", asyncio.to_thread, charge))

    desk.job(job).enqueue()
    assert runner.drain() == ["done"]
    assert calls == [charge()]


def twice(run):
    run.step("a", int)
    run.sleep("a", 1)


async def unawaited():
    raise AssertionError


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (twice, "The name 'a' is used twice in one run"),
        (lambda run: run.step("a", run.step, "b", int), "step('b') was called inside step('a')"),
        (lambda run: run.step("a", run.sleep, "b", 1), "sleep('b') was called inside step('a')"),
        (lambda run: run.step("a", object), "step('a') ran, but its result can't be stored"),
        (lambda run: run.step("a", lambda: "x" * 2**20), "and the limit is 1,048,576"),
        (lambda run: run.step("a", unawaited), "Await astep instead"),
        (lambda run: run.step("a", 7), "needs a function, and was given a int"),
        (lambda run: run.step(charge, int), "can't name a step"),
        (lambda run: run.step("a\tb", int), "can't name a step"),
        (lambda run: run.receive("a", "1d"), "can't use '1d' as its signal's type"),
    ],
)
def test_a_misused_step_is_dead_at_once_and_says_why(desk, runner, body, message):
    handle = desk.job(lambda: body(duly.current())).enqueue()
    assert runner.drain() == ["dead"]
    assert message in runner.error_of(handle)


def test_a_saved_result_that_no_longer_fits_waits_for_code_that_it_does(desk, runner, calls):
    def as_text() -> str:
        calls.append("ran")
        return "seven"

    def as_number() -> int:
        raise AssertionError

    functions = [as_text]

    def job():
        calls.append(duly.current().step("a", functions[-1]))
        duly.current().sleep("pause", 1)

    handle = desk.job(job).enqueue()
    runner.drain()
    functions.append(as_number)
    assert runner.drain(after=1) == ["dead"]
    assert "What step('a') saved no longer fits int" in runner.error_of(handle)
    functions.pop()
    change_by_id(desk.core, "retry", [handle.id])
    assert runner.drain() == ["done"]
    assert calls == ["ran", "seven", "seven"]


@pytest.mark.parametrize(("limit", "value"), [("MOST_STEPS", 2), ("MOST_SAVED_BYTES", 1500)])
def test_a_step_past_a_limit_is_refused_before_it_runs(
    desk, runner, calls, monkeypatch, limit, value
):
    monkeypatch.setattr(journal, limit, value)

    def job():
        for name in "abc":
            duly.current().step(name, lambda name=name: calls.append(name) or "x" * 800)

    handle = desk.job(job).enqueue()
    assert runner.drain() == ["dead"]
    assert calls == ["a", "b"]
    assert "a job may" in runner.error_of(handle)


def test_resuming_takes_one_read_however_many_steps_are_saved(desk, runner, monkeypatch, calls):
    def job():
        for number in range(150):
            duly.current().step(str(number), int)
        duly.current().sleep("pause", 1)

    desk.job(job).enqueue()
    runner.drain()
    [task] = desk.claim(after=1)
    with monkeypatch.context() as patch:
        for name in ("records_under", "read_records", "read", "apply_each", "now"):
            method = getattr(desk.store, name)
            patch.setattr(desk.store, name, lambda *a, n=name, m=method: calls.append(n) or m(*a))
        runner.execute(task)
    assert calls == ["records_under"]
    assert runner.settle(task) == ["done"]


def test_a_step_outlasts_an_outage_of_the_store(desk, runner, monkeypatch, calls):
    monkeypatch.setattr(journal, "_RETRY", 0)
    apply_each, outage = desk.store.apply_each, [Unavailable("down")] * 2

    def flaky(groups):
        if outage:
            raise outage.pop()
        return apply_each(groups)

    desk.job(lambda: duly.current().step("a", calls.append, 1)).enqueue()
    monkeypatch.setattr(desk.store, "apply_each", flaky)
    assert runner.drain() == ["done"]
    assert calls == [1]


def test_a_step_that_was_cut_short_is_not_saved_and_one_that_ended_is(desk, runner, calls):
    def work(name):
        calls.append(name)
        task.stop("halted")
        return name == "short" and duly.current().stopping

    def job():
        duly.current().step("whole", work, "whole")
        duly.current().step("short", work, "short")

    desk.job(job).enqueue()
    for _ in range(3):
        [task] = desk.claim()
        runner.execute(task)
        assert runner.settle(task) == ["handed back"]
    assert calls == ["whole", "short", "short"]


def test_a_caught_failure_takes_the_same_branch_after_a_wait(desk, runner, calls):
    def pay():
        calls.append("pay")
        if calls.count("pay") < 3:
            raise Declined(51, card="visa")

    def job():
        run = duly.current()
        for number in range(5):
            try:
                run.step("pay", pay)
                break
            except Declined as error:
                caught.add((str(error), error.card))
                run.sleep(f"pause-{number}", "1m")

    caught = set()
    desk.job(job).enqueue()
    assert [runner.drain(after=60) for _ in range(3)] == [["waiting"], ["waiting"], ["done"]]
    assert caught == {("declined: 51", "visa")}
    assert calls == ["pay"] * 3


def test_a_failure_that_ends_the_run_after_a_wait_is_tried_again(desk, runner, calls):
    def pay():
        calls.append("pay")
        if len(calls) == 1:
            raise OSError(111, "refused")

    def job():
        try:
            duly.current().step("pay", pay)
        except OSError as error:
            duly.current().sleep("pause", "1m")
            raise RuntimeError(error.errno) from error

    handle = desk.job(job).enqueue()
    assert runner.drain() + runner.drain(after=60) == ["waiting", "retry"]
    assert runner.error_of(handle) == "RuntimeError: 111"
    assert runner.drain(after=60) == ["done"]


def test_a_sleep_is_scheduled_spends_no_attempt_and_does_not_expire(desk, runner, calls):
    def job():
        run = duly.current()
        run.sleep("first", "10m")
        run.sleep("second", datetime.fromtimestamp(began + 900, UTC))
        run.sleep("past", 0)
        calls.append(run.attempt)

    began = desk.clock()
    handle = desk.job(job, retry=ONCE, expires="1m").enqueue()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.time", desk.clock)
        assert runner.drain() == ["waiting"]
        assert (handle.state(), desk.store.job(handle.id).due) == ("scheduled", began + 600)
        assert runner.drain(after=599) == []
        assert runner.drain(after=1) == ["waiting"]
        assert runner.drain(after=300) == ["done"]
    assert calls == [1]


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_job_cannot_swallow_its_suspension(desk, runner, calls, caught):
    def job():
        with suppress(caught):
            duly.current().sleep("pause", "1m")
        with suppress(caught):
            duly.current().step("after", calls.append, desk.clock())

    desk.job(job).enqueue()
    assert runner.drain() + runner.drain(after=60) == ["waiting", "done"]
    assert calls == [desk.clock()]


def test_a_waiting_job_keeps_its_unique_key_and_gives_back_its_permits(desk, runner):
    def body(key):
        duly.current().sleep("pause", "1m")
        duly.current().receive("go")

    job = desk.job(body, unique=True, limits=duly.Concurrency(1))
    first, second = job.enqueue(1), job.enqueue(2)
    assert runner.drain() == ["waiting", "waiting"]
    assert (first.state(), second.state()) == ("scheduled", "scheduled")
    due = desk.store.job(first.id).due
    assert job.enqueue(1) == first
    assert desk.store.job(first.id).due == due
    assert runner.drain(after=60) == ["waiting", "waiting"]
    assert job.enqueue(1) == first
    for handle in (first, second):
        handle.send("go")
    [task] = desk.claim() or desk.claim()
    assert desk.claim() == []
    runner.execute(task)
    assert runner.settle(task) + runner.drain() == ["done", "done"]
    assert desk.leftovers() == []


def test_a_job_that_is_unique_until_it_starts_has_started_while_it_sleeps(desk, runner):
    job = desk.job(lambda: duly.current().sleep("a", "1m"), unique=duly.Unique(until="start"))
    first = job.enqueue()
    runner.drain()
    assert job.enqueue() != first


def test_crashes_on_either_side_of_a_wait_do_not_add_up(desk, runner):
    handle = desk.job(lambda: duly.current().sleep("a", "1m")).enqueue()
    runner.crash_in()
    runner.drain()
    assert meta_of(desk.store.job(handle.id)).crashes == 0


@pytest.mark.parametrize("in_group", [False, True])
def test_an_async_wait_lets_concurrent_steps_finish_first(desk, runner, calls, in_group):
    async def slow() -> Charge:
        calls.append("slow")
        while not duly.current()._open().journal.wait:
            await asyncio.sleep(0)
        return charge()

    async def pause():
        while not calls:
            await asyncio.sleep(0)
        await duly.current().asleep("pause", "1m")

    async def job() -> Charge:
        step = duly.current().astep("slow", slow)
        if not in_group:
            return (await asyncio.gather(step, pause()))[0]
        async with asyncio.TaskGroup() as group:
            task = group.create_task(step)
            group.create_task(pause())
        return task.result()

    handle = desk.job(job, keep="1h").enqueue()
    assert runner.drain() + runner.drain(after=60) == ["waiting", "done"]
    assert (calls, handle.result()) == (["slow"], charge())


@pytest.mark.parametrize("is_loop", [False, True])
@pytest.mark.parametrize("in_process_slot", [False, True])
def test_only_crashes_with_no_progress_between_them_add_up(
    desk, runner, calls, monkeypatch, is_loop, in_process_slot
):
    def work(number):
        calls.append(number)
        if calls.count(number) == 1 or number == 5:
            raise SystemExit

    def job():
        run = duly.current()
        if is_loop:
            for number in run.iterate("all", lambda last: range((last or 0) + 1, 9)):
                work(number)
        for number in range(1, 9):
            run.step(str(number), work, number)

    monkeypatch.setattr(recovery, "QUARANTINED", "")  # As if each run had a process of its own.
    handle = desk.job(job).enqueue()
    while tasks := desk.claim():
        runner.execute(task := tasks[0])
        if in_process_slot:
            task.crash = "it was killed"
            runner.settle(task)
        else:
            desk.cycle.write_deferred()
            desk.settle()
            desk.crash()
    assert handle.state() == "dead"
    assert calls == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 5]
