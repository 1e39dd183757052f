"""Jobs that catch what a step raised, and go on."""

import asyncio
from contextlib import suppress
from contextvars import copy_context

import pytest

import duly
from duly.admin.dead_letters.actions import change_by_id
from duly.model.errors import Refused


@pytest.fixture
def flaky(calls):
    def work(name):
        """Fails the first time."""
        calls.append(name)
        if calls.count(name) == 1:
            raise OSError(name)

    return work


@pytest.mark.parametrize("ending", ["crash", "failure", "wrapped failure"])
def test_a_job_that_paid_another_way_does_not_try_the_first_again(
    desk, runner, calls, flaky, ending
):
    def ship():
        if ending == "crash" and "ship" not in calls:
            calls.append("ship")
            raise SystemExit
        flaky("ship")

    def job():
        run = duly.current()
        try:
            run.step("card", flaky, "card")
        except OSError:
            run.step("wallet", calls.append, "wallet")
            try:
                run.step("ship", ship)
            except OSError as error:
                if ending == "wrapped failure":
                    raise duly.RetryIn(1) from error
                raise

    desk.job(job).enqueue()
    runner.crash_in() if ending == "crash" else runner.drain()
    assert runner.drain(after=60) == ["done"]
    assert calls == ["card", "wallet", "ship", "ship"]
    assert desk.leftovers() == []


def test_a_crash_inside_the_other_branch_resumes_in_it(desk, runner, calls, flaky):
    def wallet():
        calls.append("wallet")
        if calls.count("wallet") == 1:
            desk.crash()

    def job():
        try:
            duly.current().step("card", flaky, "card")
        except OSError:
            duly.current().step("wallet", wallet)

    desk.job(job).enqueue()
    runner.execute(*desk.claim())
    assert runner.drain() == ["done"]
    assert calls == ["card", "wallet", "wallet"]


@pytest.mark.parametrize("how", ["its own", "the first", "a group"])
def test_a_job_that_raises_after_catching_has_those_steps_run_again(
    desk, runner, calls, flaky, how
):
    def job():
        errors = []
        for name in "abc":
            try:
                duly.current().step(name, calls.append if name == "b" else flaky, name)
            except OSError as error:
                errors.append(error)
        if errors and how == "a group":
            raise ExceptionGroup("some failed", errors)
        if errors:
            raise errors[0] if how == "the first" else RuntimeError("some failed")

    desk.job(job).enqueue()
    assert runner.drain() + runner.drain(after=60) == ["retry", "done"]
    assert "".join(calls) == "abcac"


def test_a_branch_that_has_waited_outlasts_an_error_of_the_jobs_own(desk, runner, calls, flaky):
    def job():
        try:
            duly.current().step("card", flaky, "card")
        except OSError:
            duly.current().step("wallet", calls.append, "wallet")
        duly.current().sleep("pause", 1)
        flaky("own")

    desk.job(job).enqueue()
    assert [runner.drain(after=60) for _ in range(3)] == [["waiting"], ["retry"], ["done"]]
    assert calls == ["card", "wallet", "own", "own"]


def test_one_retry_runs_all_the_concurrent_steps_that_failed(desk, runner, calls, flaky):
    def job():
        with suppress(OSError):  # As a future that is never asked for its result does.
            copy_context().run(duly.current().step, "a", flaky, "a")
        copy_context().run(duly.current().step, "b", flaky, "b")
        assert calls.count("a") == 2

    desk.job(job).enqueue()
    assert runner.drain() + runner.drain(after=60) == ["retry", "done"]


class Slotted(Exception):
    __slots__ = ("code",)

    def __init__(self):
        self.code = 51


class Fussy(Exception):
    def __new__(cls, *args, code=None):
        if code is None:
            raise ValueError("it needs a code")
        return super().__new__(cls)

    def __init__(self, *, code):
        self.code = code


class Holding(Exception):
    def __init__(self):
        self.code, self.response = 51, object()


@pytest.mark.parametrize("make", [Slotted, lambda: Fussy(code=51), Holding])
def test_an_exception_that_cannot_be_copied_is_raised_afresh_and_the_log_says_so(
    desk, runner, calls, caplog, make
):
    def pay():
        raise make()

    def job():
        try:
            duly.current().step("pay", pay)
        except Exception as error:
            calls.append(error.code)
        duly.current().sleep("pause", 1)

    desk.job(job).enqueue()
    assert runner.drain() + runner.drain(after=1) == ["waiting", "done"]
    assert calls == [51, 51]
    assert "a caught exception can't be saved" in caplog.text


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_that_ran_and_cannot_be_saved_is_not_taken_for_one_that_failed(
    desk, runner, calls, is_async
):
    def card():
        calls.append("card")
        return object()

    def plain():
        try:
            duly.current().step("card", card)
        except Exception:
            duly.current().step("wallet", calls.append, "wallet")

    async def awaiting():
        await asyncio.gather(duly.current().astep("card", card), return_exceptions=True)
        await duly.current().astep("wallet", calls.append, "wallet")

    handle = desk.job(awaiting if is_async else plain).enqueue()
    assert runner.drain() == ["dead"]
    assert calls == ["card"]
    assert "step('card') ran, but its result can't be stored" in runner.error_of(handle)


def test_a_job_that_catches_its_own_mistake_is_dead_all_the_same(desk, runner, calls):
    names = ["mail"] * 3

    def job():
        for user, name in enumerate(names):
            with suppress(Exception):
                duly.current().step(name, calls.append, user)

    handle = desk.job(job).enqueue()
    assert runner.drain() == ["dead"]
    assert "is used twice" in runner.error_of(handle)
    names[1:] = "mail-1", "mail-2"
    change_by_id(desk.core, "retry", [handle.id])
    assert runner.drain() == ["done"]
    assert calls == [0, 1, 2]


def test_a_save_that_the_store_refused_is_not_taken_for_the_steps_failure(
    desk, runner, calls, monkeypatch
):
    def refuse(groups):
        monkeypatch.undo()
        raise Refused("it is out of memory")

    def card():
        calls.append("card")
        monkeypatch.setattr(desk.store, "apply_each", refuse)

    def job():
        try:
            duly.current().step("card", card)
        except Exception:
            duly.current().step("wallet", calls.append, "wallet")

    desk.job(job).enqueue()
    assert runner.drain() + runner.drain(after=60) == ["retry", "done"]
    assert calls == ["card"]
