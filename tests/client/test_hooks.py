"""The hooks that run where a job is enqueued or cancelled."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from datetime import date
from itertools import permutations

import pytest
from msgspec.structs import replace

import duly
from duly.admin.moving.mover import move_jobs
from duly.features.broadcasts import cancel_stranded
from duly.model.changes import Remove
from duly.model.routes import process_address
from duly.stores.memory import MemoryStore
from tests.support.desk import Desk
from tests.support.manual import DOCS, blocks


def record(app, *moments):
    events = []
    for moment in moments:
        app.on(moment)(events.append)
    return events


def test_each_stored_job_is_announced_with_its_arguments_and_headers(desk):
    events = record(desk.app, "enqueued")
    job = desk.job()
    with duly.log_context(request="r-1"):
        first = job.enqueue("a")
    many = desk.app.enqueue_many(job.prepare(key, other=1) for key in "bc")
    assert [it.id for it in events] == [first.id, *(it.id for it in many)]
    assert [it.arguments for it in events[:2]] == [
        {"key": "a", "other": 0},
        {"key": "b", "other": 1},
    ]
    assert (events[0].job, events[0].attempt) == ("job", 0)
    assert events[0].headers == {"log.request": "r-1"}


@pytest.mark.parametrize("rule", [{"unique": True}, {"debounce": duly.Debounce("3s")}])
def test_a_duplicate_is_not_announced(desk, rule):
    events = record(desk.app, "enqueued")
    job = desk.job(**rule)
    desk.app.enqueue_many([job.prepare("a"), job.prepare("a")])
    assert [job.enqueue("a").id] == [it.id for it in events]


def test_a_repeated_key_is_not_announced(desk):
    events = record(desk.app, "enqueued")
    job = desk.job()
    for _ in range(2):
        handle = job.with_options(idempotency_key="k").enqueue()
        flow = desk.app.workflow("import", key="k")
        flow.add(job.prepare(), after=flow.add(job.prepare()))
        flow.start()
    assert [it.id for it in events] == [handle.id, *(step.id for step in flow.steps())]


@pytest.mark.parametrize("caller", ["plain", "async", "plain on a loop"])
def test_plain_and_async_hooks_have_run_when_any_caller_returns(tmp_path, caller):
    app, seen = duly.App(f"sqlite:///{tmp_path}/duly.db"), []
    job = app.job(within="5s", name="job")(lambda: None)

    @app.on("enqueued")
    def plain(event):
        with pytest.raises(RuntimeError):  # Django's ORM refuses to run on a loop.
            asyncio.get_running_loop()
        seen.append("plain")

    @app.on("enqueued")
    async def waits(event):
        await asyncio.sleep(0)
        seen.append(threading.current_thread())

    async def main():
        await job.aenqueue() if caller == "async" else job.enqueue()

    job.enqueue() if caller == "plain" else asyncio.run(main())
    assert len(seen) == 2
    assert (seen[1] is threading.main_thread()) == (caller == "async")


def test_a_hook_that_raises_fails_no_enqueue_and_logs_no_secret(desk, caplog):
    @desk.app.on("enqueued")
    def broken(event):
        raise ValueError(event.arguments["password"])

    events = record(desk.app, "enqueued")
    handle = desk.job(lambda password: None).enqueue("hunter2-hunter2")
    assert handle.state() == "ready"
    [line] = caplog.records
    assert line.fields["id"] == handle.id
    assert "hunter2" not in f"{vars(line)} {events[0]!r}"


def test_an_argument_that_cannot_be_decoded_is_plain_data(desk):
    class Row:
        pass

    def load(key):
        loaded.append(key)
        raise LookupError("deleted")

    def job(row: Row, day: date, *rest, size=3, **more): ...

    events, loaded = record(desk.app, "enqueued"), []
    desk.app.codec(Row, encode=lambda row: 17, decode=load)
    desk.job(job).enqueue(Row(), date(2027, 1, 2))
    assert not loaded  # A hook that reads no arguments costs no query.
    expected = {"row": 17, "day": date(2027, 1, 2), "rest": (), "size": 3, "more": {}}
    assert events[0].arguments == expected


def test_a_canceller_that_has_the_hook_calls_it_at_once_and_no_worker_repeats_it(desk):
    events, job = record(desk.app, "cancelled"), desk.job()
    handle, flow = job.enqueue("a"), desk.app.workflow()
    steps = [flow.add(job.prepare(str(n))) for n in range(150)]
    flow.start()
    assert handle.cancel("withdrawn")
    assert not handle.cancel()
    assert [(it.id, it.error, it.arguments["key"]) for it in events] == [
        (handle.id, "withdrawn", "a")
    ]
    assert asyncio.run(flow.acancel())
    desk.scheduler.notices.step()
    assert sorted(it.id for it in events[1:]) == sorted(it.id for it in steps)
    assert not any(it.expired for it in events)


def test_a_cancel_by_code_without_the_hook_is_told_once_by_a_scheduler(desk):
    kept, deleted = desk.app.enqueue_many(map(desk.job().prepare, "ab"))
    assert kept.cancel("one")
    assert deleted.cancel("two")
    desk.store.apply([Remove(deleted.id, desk.store.job(deleted.id).version)])
    workers = desk.another(), desk.another()
    events = [record(it.app, "cancelled") for it in workers]
    for worker in workers:
        worker.scheduler.notices.step()
    told = [(it.id, it.job, it.error, it.arguments) for it in events[0]]
    assert told == [(kept.id, "job", "one", {"key": "a"}), (deleted.id, "job", "two", {})]
    assert not events[1]


def test_a_cancel_that_a_worker_stores_leaves_no_notice(desk):
    desk.job(expires="1s").enqueue()
    desk.run(after=2)
    [event] = [it.event() for it in desk.settled]
    assert (event.kind, event.expired) == ("cancelled", True)
    assert not desk.store.all_records("notice/")


def test_a_notice_follows_a_move_to_another_store(desk, clock):
    handle, other = desk.job().enqueue(), Desk(MemoryStore(clock=clock), clock)
    handle.cancel()
    move_jobs(desk.store, other.store, lambda count: None)
    events = record(other.app, "cancelled")
    other.scheduler.notices.step()
    assert [it.id for it in events] == [handle.id]
    assert not desk.store.all_records("notice/")


def test_an_async_hook_that_lets_a_cancellation_out_fails_no_enqueue(tmp_path, caplog):
    app = duly.App(f"sqlite:///{tmp_path}/duly.db")
    job = app.job(within="5s", name="job")(lambda: None)

    @app.on("enqueued")
    async def broken(event):
        raise asyncio.CancelledError

    assert asyncio.run(job.aenqueue()).state() == "ready"
    assert "hook failed" in caplog.text


def test_the_manuals_table_survives_events_in_any_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = {"__name__": "manual"}
    for block in blocks(DOCS / "hooks.md", "python"):
        exec(block, page)
    life = [("enqueued", 0), ("started", 1), ("retry", 1), ("started", 2), ("done", 2)]
    for number, order in enumerate(permutations(life)):
        for count, (kind, attempt) in enumerate(order if number % 7 == 0 else (), 1):
            page["save"](duly.Event(kind, str(number), "index", "q", attempt))
            with closing(sqlite3.connect("tasks.db")) as db:
                row = db.execute("SELECT state, attempt FROM tasks WHERE id = ?", [str(number)])
                assert row.fetchall() == [max(order[:count], key=life.index)]


def test_a_cancels_reason_is_masked_even_if_its_job_has_been_deleted(desk):
    handle = desk.job(lambda password: None).enqueue("hunter2-hunter2")
    handle.cancel("hunter2-hunter2 was revoked")
    desk.store.apply([Remove(handle.id, desk.store.job(handle.id).version)])
    events = record(desk.app, "cancelled")
    desk.scheduler.notices.step()
    assert [it.error for it in events] == ["*** was revoked"]


def test_a_broadcast_to_a_process_that_has_stopped_is_told_as_cancelled(desk):
    job, events = desk.job(), record(desk.app, "cancelled")
    call = job.prepare("a")
    call = replace(call, _options=replace(call._options, to=process_address("gone")))
    [handle] = desk.app.enqueue_many([call])
    cancel_stranded(desk.store, desk.store.stats())
    desk.scheduler.notices.step()
    assert [(it.id, it.queue, it.arguments["key"]) for it in events] == [
        (handle.id, job.queue, "a")
    ]


def test_a_failed_hooks_traceback_is_printed_once_outside_a_worker(tmp_path):
    script = f"""if True:
        import duly
        app = duly.App("sqlite:///{tmp_path}/duly.db")
        app.on("enqueued")(lambda event: 1 / 0)
        app.job(within="5s", name="job")(lambda: None).enqueue()
    """
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stderr.count("Traceback (most recent call last)") == 1
