"""The hooks that run where a job is enqueued or cancelled."""

import asyncio
import threading

import pytest

import duly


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
