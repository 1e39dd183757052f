"""What a run amounts to, and who hears of it."""

import asyncio
import os
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import uuid4

import pytest

import duly
from duly.features import statistics
from tests.support.waiting import wait_until


def test_a_finished_job_leaves_no_result_unless_it_is_kept(project):
    gone, kept = project.shop.quick.enqueue(), project.shop.add.enqueue(40, 2)
    project.worker()
    assert kept.result("30s") == asyncio.run(kept.aresult()) == 42
    assert project.app.get(kept.id).result() == 42
    with pytest.raises(duly.Error, match="keep="):
        gone.result("30s")
    assert (gone.state(), project.store.job(gone.id)) == ("done", None)


def test_a_kept_job_leaves_the_store_when_its_time_is_up(project):
    shop = project.deploy("""
        @app.job(within="5s", keep=0.3)
        def brief():
            note("end")
    """)
    job = shop.brief.enqueue()
    project.worker()
    project.wait_for("end")
    wait_until(lambda: not project.store.stats().queues, "maintenance to purge it")
    assert (job.state(), project.store.job(job.id)) == ("done", None)


def test_values_keep_their_types_through_a_delay_and_a_retry(project):
    shop = project.deploy("""
        from datetime import datetime
        from decimal import Decimal
        from uuid import UUID

        Values = tuple[datetime, Decimal, UUID, tuple[int, str], dict[int, bytes], int]

        @app.job(within="5s", keep="1h", retry=duly.Retry(backoff=0.01))
        async def echo(a: datetime, b: Decimal, c: UUID, d: tuple[int, str], e: dict[int, bytes],
                       f: int) -> Values:
            if duly.current().attempt == 1:
                raise OSError
            return a, b, c, d, e, f
    """)
    moment = datetime(2027, 3, 1, 9, 30, 0, 123456, timezone(timedelta(hours=5.5)))
    values = (moment, Decimal("10.10"), uuid4(), (1, "a"), {7: b"\0\xff"}, 2**63 + 1)
    job = shop.echo.with_options(delay=0.05).enqueue(*values)
    project.worker()
    assert repr(job.result("30s")) == repr(values)
    assert project.charges(job) == (2, 0)


def test_a_job_that_keeps_failing_is_dead_with_its_history(project):
    job = project.shop.fail.enqueue("order 7")
    project.worker()
    with pytest.raises(duly.JobFailed, match="ValueError: no good: order 7"):
        job.result("30s")
    assert [start["attempt"] for start in project.events("start")] == [1, 2]
    first, last = project.meta(job).failures
    assert (first.attempt, last.attempt) == (1, 2)
    assert last.traceback.splitlines()[1].endswith("in fail")


def test_a_job_that_exits_is_dead_and_its_process_goes_on(local):
    shop = local.deploy("""
        @app.job(within="5s", retry=once)
        def plain():
            raise SystemExit(3)

        @app.job(within="5s", retry=once)
        async def asynchronous():
            raise SystemExit(3)
    """)
    local.worker()
    for job in (shop.plain.enqueue(), shop.asynchronous.enqueue()):
        local.wait_state(job, "dead")
        assert (local.charges(job), local.meta(job).error) == ((1, 0), "SystemExit: 3")


def test_snoozing_charges_no_attempt(project):
    shop = project.deploy("""
        @app.job(within="5s", keep="1h", retry=once)
        def drowsy():
            begin("drowsy")
            if not is_open("main"):
                raise duly.Snooze(0.05)
    """)
    job = shop.drowsy.enqueue()
    worker = project.worker()
    starts = project.wait_for("start", count=3)
    project.open_gate()
    job.result("30s")
    assert {start["attempt"] for start in starts} == {1}
    assert worker.wait_for("job snoozed")["retry_in"] == 0.05
    assert project.charges(job) == (1, 0)


def test_awkward_errors_and_results_are_still_saved(project):
    shop = project.deploy(r"""
        class Mute(Exception):
            def __str__(self):
                raise RuntimeError

        class Lookup(Exception):
            def __getattr__(self, key):
                return {}[key]

        @app.job(within="5s", keep="1h", retry=once)
        def awkward(how: str) -> str:
            if how == "result":
                return "a\0b"
            nul = ValueError("a\0b \ud800" * 100_000)
            raise {"nul": nul, "mute": Mute(), "key": Lookup(1)}[how]
    """)
    result, nul, mute, key = map(shop.awkward.enqueue, ("result", "nul", "mute", "key"))
    project.worker()
    assert result.result("30s") == "a\0b"
    for job, error in ((nul, r"ValueError: a\x00b \ud800"), (mute, "Mute"), (key, "Lookup")):
        project.wait_state(job, "dead")
        assert project.meta(job).error.startswith(error)
        assert len(project.store.job(job.id).meta) < 100_000


def test_an_async_function_behind_a_plain_decorator_still_runs(local):
    shop = local.deploy("""
        import functools

        async def hidden(n: int) -> int:
            await asyncio.sleep(0)
            return n + duly.current().attempt

        wrapped = app.job(within="5s", keep="1h")(functools.wraps(hidden)(lambda n: hidden(n)))
    """)
    local.worker()
    assert shop.wrapped.enqueue(1).result("30s") == 2


def test_progress_shows_while_a_job_runs_and_then_goes(project):
    shop = project.deploy("""
        @app.job(within="5s", keep="1h")
        def export():
            duly.current().progress(3, 10, "rows")
            pass_gate("main")
    """)
    job = shop.export.enqueue()
    project.worker()
    assert wait_until(job.progress, "progress") == duly.Progress(3, 10, "rows")
    project.open_gate()
    job.result("30s")
    assert job.progress() is None


def test_hooks_hear_of_the_workers_life_and_of_each_outcome(project):
    shop = project.deploy("""
        app.on("worker_start")(lambda: note("hook", "start"))
        app.on("done")(lambda event: 1 / 0)
        app.on("done")(lambda event: note("hook", f"done {event.job} {event.result}"))
        app.on("retry")(lambda event: note("hook", f"retry {event.attempt} {event.exception!r}"))

        @app.on("dead")
        async def bury(event):
            note("hook", f"dead {event.attempt} {event.error}")

        @app.on("worker_stop")
        async def close():
            note("hook", "stop")
    """)
    shop.add.enqueue(1, 2)
    shop.fail.enqueue("x")
    worker = project.worker("-c", 1)
    project.wait_for("hook", count=4)
    worker.stop()
    assert project.keys("hook") == [
        "start",
        "done shop.add 3",
        "retry 1 ValueError('no good: x')",
        "dead 2 ValueError: no good: x",
        "stop",
    ]
    assert "ZeroDivisionError" in worker.wait_for("hook failed")["error"]


def test_stop_hooks_run_even_when_a_job_has_to_be_handed_back(local):
    local.deploy("app.on('worker_stop')(lambda: note('hook', 'stop'))").gated.enqueue("deaf")
    worker = local.worker("-t", 0)
    local.wait_for("start")
    worker.stop()
    assert local.keys("hook") == ["stop"]


def test_a_start_hook_that_raises_stops_the_worker_before_any_job(local):
    job = local.deploy("app.on('worker_start')(lambda: 1 / 0)").quick.enqueue()
    assert "worker_start hook raised ZeroDivisionError" in local.cli("worker", status=1).stderr
    assert job.state() == "ready"


def test_middleware_wraps_enqueue_and_run_for_plain_and_async_jobs(project):
    shop = project.deploy("""
        from contextlib import contextmanager
        from contextvars import ContextVar

        request = ContextVar("request", default="none")

        class CarryRequest(duly.Middleware):
            @contextmanager
            def enqueue(self, outgoing):
                outgoing.headers["request"] = request.get()
                yield

            @contextmanager
            def run(self, run):
                request.set(run.headers["request"])
                try:
                    yield
                except OSError:
                    note("saw error", run.job)
                    raise

        app.use(CarryRequest())
        job = app.job(within="5s", keep="1h", retry=duly.Retry(backoff=0))

        @job
        def plain() -> str:
            if duly.current().attempt == 1:
                raise OSError
            return request.get()

        @job
        async def asynchronous() -> str:
            return plain()
    """)
    token = shop.request.set("r-1")
    jobs = [shop.plain.enqueue(), asyncio.run(shop.asynchronous.aenqueue())]
    jobs += shop.app.enqueue_many([shop.plain.prepare()])
    shop.request.reset(token)
    project.worker()
    assert [job.result("30s") for job in jobs] == ["r-1"] * 3
    assert sorted(project.keys("saw error")) == ["shop.asynchronous", "shop.plain", "shop.plain"]


def test_a_job_can_enqueue_and_its_app_can_use_the_store_at_import(project):
    shop = project.deploy("""
        app.get("opens a connection before any child exists")

        @app.job(within="5s", keep="1h")
        def fan_out() -> list[str]:
            return [add.enqueue(n, n).id for n in range(3)]
    """)
    project.worker("--processes", 2)
    ids = shop.fan_out.enqueue().result("30s")
    assert [project.app.get(job_id).result("30s") for job_id in ids] == [0, 2, 4]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_processes_each_use_their_own_connection(project):
    quick = project.shop.quick
    quick.enqueue("before")
    children = []
    for child in range(3):
        if pid := os.fork():
            children.append(pid)
            continue
        try:
            for n in range(20):
                quick.enqueue(f"{child}-{n}")
        finally:
            os._exit(0)
    for n in range(20):
        quick.enqueue(f"parent-{n}")
    for pid in children:
        os.waitpid(pid, 0)

    project.worker()
    assert len({end["key"] for end in project.wait_for("end", count=81)}) == 81


def test_logs_are_json_with_the_jobs_details_on_its_own_lines_too(local):
    shop = local.deploy("""
        import logging

        @app.job(within="5s")
        def chatty():
            logging.getLogger("shop").info("charged %s", "100%")
    """)
    job = shop.chatty.enqueue()
    worker = local.worker()
    details = {"id": job.id, "job": "shop.chatty", "queue": "within_5_seconds", "attempt": 1}
    assert worker.wait_for("charged 100%").items() >= details.items()
    assert worker.wait_for("job done").items() >= details.items()
    assert worker.wait_for("job done")["wait"] > 0
    assert len(worker.lines()) == len(worker.log.read_text().splitlines())


def test_workers_record_each_queues_history_by_the_minute(project):
    shop = project.shop
    project.app.enqueue_many(shop.quick.prepare() for _ in range(30))
    shop.fail.enqueue("x")
    shop.quick.with_options(at=datetime(2001, 1, 1, tzinfo=UTC)).enqueue()
    workers = [project.worker(), project.worker()]
    wait_until(lambda: project.queue().dead and len(project.events("end")) == 31, "all to finish")

    def minutes():
        return statistics.read(project.store, "within_5_seconds", 0)

    wait_until(lambda: any(minute.workers == 2 for minute in minutes()), "both to be counted")
    for worker in workers:
        worker.stop()
    total, *others = minutes()
    for minute in others:
        total.merge(minute)
    quick, fail = total.jobs["shop.quick"], total.jobs["shop.fail"]
    assert (quick.done, quick.waits.count, quick.runs.count) == (31, 31, 31)
    assert (fail.done, fail.retried, fail.dead) == (0, 1, 1)
    assert quick.waits.most < 3600, "a job dated in the past waits from its enqueue"
    assert total.memory > 2**20
