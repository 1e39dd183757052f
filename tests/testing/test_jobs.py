"""The tools that users test their own jobs with."""

import asyncio
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from unittest.mock import ANY

import pytest
from starlette.testclient import TestClient

import duly
from duly.testing import Jobs, draining

# What was enqueued


def test_each_use_has_a_fresh_store_and_the_apps_own_comes_back(tmp_path):
    app = duly.App(f"sqlite:///{tmp_path}/real.db")
    job = app.job(within="5m", name="job")(lambda: None)
    real = job.enqueue()
    for _ in range(2):
        with Jobs() as jobs:
            assert (jobs.enqueued(job), real.state()) == ([], "unknown")
            fake = job.enqueue()
            assert fake.state() == "ready"
    assert (real.state(), fake.state()) == ("ready", "unknown")


def test_waiting_jobs_are_listed_in_order_with_all_their_arguments(jobs, define, note):
    urgent = define(name="urgent", within="5s")
    later = note.with_options(delay="1h", priority=2).enqueue("a")
    urgent.enqueue("b", loud=True)
    first, second = jobs.enqueued()
    assert (first.id, first.state, first.priority) == (later.id, "scheduled", 2)
    assert (first.due, first.arguments) == (
        jobs.now + timedelta(hours=1),
        {"key": "a", "loud": False},
    )
    assert (second.job, second.queue) == ("urgent", "within_5_seconds")
    assert jobs.enqueued(urgent) == [second]


def test_an_assertion_matches_after_binding_and_shows_what_waits(jobs, note):
    with pytest.raises(AssertionError, match=r"was not enqueued\. Waiting: nothing"):
        jobs.assert_enqueued(note, "a")
    handle = note.enqueue("a")
    assert jobs.assert_enqueued(note, key="a", loud=False).id == handle.id
    jobs.assert_enqueued(note, ANY)
    with pytest.raises(AssertionError, match=r"(?s)key='b'.* not enqueued.*\n  note\(key='a'"):
        jobs.assert_enqueued(note, "b")
    note.enqueue("a")
    with pytest.raises(AssertionError, match="was enqueued 2 times"):
        jobs.assert_enqueued(note, "a")


@pytest.mark.parametrize("url", ["sqs://jobs", "amqp://127.0.0.1:1", "redis://127.0.0.1:1"])
def test_no_broker_is_reached(jobs, app, note, ran, url):
    app.queue(within="5m", url=url)
    note.enqueue("a")
    note.with_options(to="tag:eu").enqueue("b")
    note.with_options(to="tag:eu").broadcast("c")
    assert [it.queue for it in jobs.enqueued()] == ["within_5_minutes"] * 3
    jobs.drain()
    assert sorted(ran) == ["a", "b", "c"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_store_outlasts_a_fork(jobs, note):
    note.enqueue()
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    jobs.assert_enqueued(note)


# Draining


def test_jobs_run_in_this_thread_on_copies_that_went_through_json(jobs, app):
    seen, request = [], ContextVar("request", default=None)

    @app.job(within="5m", keep="1h")
    def total(prices: list[Decimal]) -> Decimal:
        seen.append((threading.current_thread(), request.get(), duly.current().attempt))
        return sum(prices)

    request.set("leaked")
    handle = total.enqueue(prices := [Decimal("1.10"), Decimal("2.20")])
    prices.clear()
    [event] = jobs.drain()
    assert (event.kind, event.result, handle.result()) == ("done", *[Decimal("3.30")] * 2)
    assert seen == [(threading.current_thread(), None, 1)]
    assert jobs.drain() == []


def test_the_most_urgent_goes_first_even_if_a_job_enqueued_it(jobs, app, define, note, ran):
    urgent = define(name="urgent", within="5s")
    app.job(within="5m", name="parent")(lambda: urgent.enqueue("child")).enqueue()
    note.enqueue("plain")
    note.with_options(priority=1).enqueue("high")
    jobs.drain()
    assert ran == ["high", "child", "plain"]


def test_an_exception_is_raised_with_its_frames_once_the_others_have_run(jobs, app, note, ran):
    @app.job(within="5s", name="broken")
    def broken() -> None:
        raise KeyError("card")

    handle = broken.enqueue()
    note.enqueue("other")
    with pytest.raises(KeyError, match=r"From broken, in attempt 1\. It waits") as caught:
        jobs.drain()
    assert caught.traceback[-1].name == "broken"
    assert (handle.state(), ran) == ("scheduled", ["other"])
    with pytest.raises(KeyError, match=r"attempt 10\. It is dead"):
        jobs.drain(over="3h")
    assert handle.state() == "dead"


def test_a_failure_that_a_retry_mends_is_only_reported(jobs, app):
    @app.job(within="5m")
    def flaky() -> None:
        if duly.current().attempt < 3:
            raise OSError

    flaky.enqueue()
    assert [event.kind for event in jobs.drain(over="1m")] == ["retry", "retry", "done"]


def test_a_result_that_could_not_be_kept_fails_the_test(jobs, app):
    @app.job(within="5m", keep="1h")
    def wrong() -> int:
        return object()

    wrong.enqueue()
    with pytest.raises(duly.JobFailed, match="result was not kept"):
        jobs.drain()


def test_a_job_may_cancel_itself(jobs, app):
    handle = app.job(within="5m", name="job")(lambda: handle.cancel()).enqueue()
    jobs.drain()
    assert handle.state() == "cancelled"


def test_a_job_that_enqueues_itself_for_ever_is_named(jobs, app, monkeypatch):
    monkeypatch.setattr(draining, "MOST_AT_ONCE", 5)
    loop = app.job(within="5m", name="loop")(lambda: loop.enqueue())
    loop.enqueue()
    with pytest.raises(duly.Error, match="the last was loop"):
        jobs.drain()


def test_a_rate_holds_by_the_clock(jobs, app):
    began, starts = jobs.now, []
    rated = app.job(within="5m", name="rated", limits=duly.Rate(2, per="1m"))(
        lambda: starts.append((jobs.now - began).total_seconds())
    )
    app.enqueue_many(rated.prepare() for _ in range(5))
    assert len(jobs.drain()) == 2
    assert {it.state for it in jobs.enqueued()} == {"blocked"}
    jobs.drain(over="1h")
    assert starts == [0, 0, 60, 60, 120]


def test_concurrency_limits_and_groups_drain_at_once(jobs, define, note, ran):
    single = define(name="single", limits=duly.Concurrency(1))
    for key in "abc":
        single.enqueue(key)
        note.with_options(group="g").enqueue(key.upper())
    jobs.drain()
    assert sorted(ran, key=str.isupper) == [*"abcABC"]


def test_a_workflow_passes_results_on_through_a_limited_step(jobs, app, note, ran):
    @app.job(within="5m", limits=duly.Concurrency(1))
    def join() -> None:
        ran.append(list(duly.current().inputs))

    flow = app.workflow()
    flow.add(join.prepare(), after=[flow.add(note.prepare(key)) for key in "ab"])
    handle = flow.start()
    jobs.drain()
    assert (ran, handle.state()) == (["a", "b", ["a", "b"]], "done")


@pytest.mark.parametrize(("fails", "state"), [(False, "done"), (True, "failed")])
def test_a_drain_takes_a_workflow_down_one_branch(jobs, app, note, ran, fails, state):
    @app.job(within="5m")
    def load() -> None:
        if fails:
            raise duly.Abort("bad file")

    flow = app.workflow(key="file-17")
    published = flow.add(note.prepare("publish"), after=flow.add(load.prepare()))
    restored = flow.add(note.prepare("restore"), after=published, on_failure=True)
    flow.add(note.prepare("tidy"), after=[published, restored], always=True)
    flow.start()
    with pytest.raises(duly.Abort) if fails else nullcontext():
        jobs.drain()
    assert (ran, flow.state()) == (["restore" if fails else "publish", "tidy"], state)


def test_hooks_and_middleware_surround_plain_and_async_jobs(app, note, ran):
    class Around(duly.Middleware):
        @contextmanager
        def run(self, run):
            ran.append("(")
            yield
            ran.append(")")

    @app.job(within="5m")
    async def slow() -> None:
        await asyncio.sleep(0)
        ran.append(duly.current().queue)

    async def stop():
        ran.append("stop")

    app.use(Around())
    app.on("worker_start")(lambda: ran.append("start"))
    app.on("worker_stop")(stop)
    app.on("done")(lambda event: ran.append(event.kind))
    with Jobs() as jobs:
        note.enqueue("a")
        slow.enqueue()
        jobs.drain()
    assert " ".join(ran) == "start ( a ) done ( within_5_minutes ) done stop"


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_async_test_runs_jobs_on_its_own_loop(jobs, app, ran):
    @app.job(within="5m")
    async def look() -> None:
        ran.append(asyncio.get_running_loop())

    async def main():
        await look.aenqueue()
        with pytest.raises(duly.Error, match="Await adrain"):
            jobs.drain()
        await look.aenqueue()
        await jobs.adrain()
        await jobs.aassert_idempotent(look.prepare(), lambda: set(map(id, ran)))
        assert ran == [asyncio.get_running_loop()] * 3

    asyncio.run(main())


# The clock


def test_a_delay_ends_only_when_the_clock_is_moved(jobs, note, ran):
    note.with_options(delay="1h").enqueue("delay")
    note.with_options(at=datetime.now(UTC) + timedelta(hours=1)).enqueue("at")
    note.with_options(delay="1h", expires="30m").enqueue("expired")
    jobs.advance("59m58s")
    assert jobs.drain() == []
    jobs.advance("2s")
    jobs.drain()
    assert (sorted(ran), jobs.enqueued()) == (["at", "delay"], [])


def test_a_time_from_either_clock_is_that_far_ahead_once_it_has_moved(jobs, note, ran):
    jobs.advance("1d")
    exact = jobs.now + timedelta(hours=1, milliseconds=500)
    note.with_options(at=exact).enqueue("ours")
    note.with_options(at=datetime.now(UTC) + timedelta(hours=1)).enqueue("real")
    for now in jobs.now, datetime.now(UTC):
        note.with_options(delay="10m", expires=now + timedelta(minutes=5)).enqueue("expired")
        note.with_options(delay="10m", expires=now + timedelta(minutes=15)).enqueue("in time")
    assert jobs.assert_enqueued(note, "ours").due == exact
    jobs.drain(over="59m")
    assert ran == ["in time"] * 2
    jobs.drain(over="61s")
    assert ran[2:] == ["real", "ours"]


def test_waiting_for_a_result_says_to_drain(jobs, note):
    with pytest.raises(duly.Timeout, match=r"jobs\.drain"):
        note.enqueue().result()


def test_the_dashboard_works_on_a_tests_store(jobs, app, note):
    note.enqueue()
    client = TestClient(duly.dashboard(app, auth=lambda request: True))
    assert "within_5_minutes" in client.get("/").text
    assert client.get("/workers").status_code == 200


def test_what_cant_be_compared_is_refused_and_what_is_lazy_is_read(jobs, note, ran):
    with pytest.raises(duly.InvalidArguments, match="equal only to itself"):
        jobs.assert_idempotent(note.prepare(), lambda: [object()])
    jobs.assert_idempotent(note.prepare(), lambda: iter(set(ran)))
    with pytest.raises(AssertionError, match="not idempotent"):
        jobs.assert_idempotent(note.prepare(), lambda: iter(ran))


def test_the_clock_never_goes_back(jobs):
    jobs.advance(soon := jobs.now + timedelta(days=1))
    assert jobs.now == soon
    for wrong in (soon - timedelta(seconds=1), soon.replace(tzinfo=None)):
        with pytest.raises(duly.InvalidArguments, match="can't move"):
            jobs.advance(wrong)


def test_only_a_started_schedule_ticks(jobs, app, define, note):
    hours = []
    daily = app.job(within="5m", name="daily", cron="0 9 * * *")(
        lambda: hours.append(jobs.now.hour)
    )
    other = define(name="other", cron="0 * * * *")
    jobs.start_cron(daily)
    jobs.drain(over="3d")
    assert hours == [9, 9, 9]
    jobs.start_cron(app)
    jobs.advance("2d")
    assert sorted(it.job for it in jobs.enqueued()) == [daily.name, other.name]
    with pytest.raises(duly.InvalidArguments, match="no schedule"):
        jobs.start_cron(note)


def test_a_schedule_added_in_the_test_ticks(jobs, app, note, ran):
    app.schedule("mine", note.prepare("tick"), "*/10 * * * *")
    jobs.drain(over="1h")
    assert ran == ["tick"] * 6


# Running twice


def test_a_second_run_must_change_nothing(jobs, app, note, ran):
    charges = {}
    charge = app.job(within="5m", name="charge")(
        lambda: charges.setdefault(duly.current().idempotency_key, 10)
    )
    jobs.assert_idempotent(charge.prepare(), lambda: charges)
    with pytest.raises(AssertionError, match=r"one run:  \['a'\]\n.*two runs: \['a', 'a'\]"):
        jobs.assert_idempotent(note.prepare("a"), lambda: ran)


def test_a_second_run_must_enqueue_nothing(jobs, app, note):
    @app.job(within="5m")
    def pay(keyed: bool) -> None:
        key = duly.current().idempotency_key if keyed else None
        note.with_options(idempotency_key=key).enqueue("receipt")

    jobs.assert_idempotent(pay.prepare(keyed=True), lambda: None)
    with pytest.raises(AssertionError, match=r"second run enqueued:\n  note\(key='receipt'"):
        jobs.assert_idempotent(pay.prepare(keyed=False), lambda: None)


def test_a_second_run_must_not_fail(jobs, app):
    rows = {"order": 1}
    remove = app.job(within="5m", name="remove")(lambda: rows.pop("order"))
    with pytest.raises(KeyError, match="second run of remove"):
        jobs.assert_idempotent(remove.prepare(), lambda: rows)


# As a user meets it


def test_pytest_shows_the_jobs_own_line_and_none_of_dulys(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import duly\n"
        "@duly.App().job(within='5s')\n"
        "def split(people: int):\n"
        "    return 100 / people\n"
        "def test_it(jobs):\n"
        "    split.enqueue(0)\n"
        "    jobs.drain()\n"
    )
    command = [sys.executable, "-m", "pytest", "--tb=short", "-q"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "return 100 / people" in shown
    assert "From test_it.split, in attempt 1" in shown
    assert "src/duly" not in shown
    assert not (tmp_path / "duly.db").exists()
