"""Following each job's whole life through the hooks of a real worker."""

import os
import signal

import pytest

from tests.support.waiting import wait_until

HOOKS = """
def tell(it):
    details = {"attempt": it.attempt, "error": it.error, "headers": dict(it.headers)}
    note("hook", it.id, kind=it.kind, arguments=it.arguments, expired=it.expired, **details)

for moment in ("enqueued", "started", "done", "retry", "dead", "cancelled"):
    app.on(moment)(tell)

twice = duly.Retry(attempts=2, backoff=0.01)
"""
PLACES = {
    "thread": ("def", None),
    "loop": ("async def", None),
    "process": ("def", "process"),
}


def life(project, job_id, length):
    return [it["kind"] for it in project.wait_for("hook", job_id, count=length)]


@pytest.mark.parametrize("place", PLACES)
def test_each_run_starts_before_its_outcome(local, place):
    define, isolation = PLACES[place]
    shop = local.deploy(f"""{HOOKS}
@app.job(within="5s", retry=twice, isolation={isolation!r})
{define} flaky(key: str, size: int = 3) -> None:
    assert duly.current().attempt == 2

@app.batch(within="5s", size=2, isolation={isolation!r})
{define} items(keys: list[str]) -> None: ...

@app.job(within="5s", isolation={isolation!r}, limits=duly.Concurrency(1))
{define} limited(key: str) -> None: ...

@app.job(within="5s", isolation={isolation!r}, keep="1h")
{define} parent() -> list[str]:
    calls = [add.prepare(1, n) for n in range(2)]
    {"await duly.current().agather" if place == "loop" else "duly.current().gather"}("sums", calls)
""")
    worker = local.worker()
    with shop.duly.log_context(request="r-1"):
        flaky = shop.flaky.enqueue("a")
    items = local.app.enqueue_many(map(shop.items.prepare, "xy"))
    limited, parent = shop.limited.with_options(group="g").enqueue("a"), shop.parent.enqueue()
    local.wait_for("hook", count=5 + 3 * 3 + 2 * 3 + 3)
    local.wait_state(parent, "done")
    wait_until(lambda: "done" in life(local, parent.id, 1), "the parent's hook")
    assert worker.stop() == 0
    lives = {}
    for it in local.events("hook"):
        lives.setdefault(it["key"], []).append(it)

    def in_worker(job_id):  # `enqueued` comes from another process, so at any time.
        kinds = [it["kind"] for it in lives[job_id]]
        kinds.remove("enqueued")
        return kinds

    assert in_worker(flaky.id) == ["started", "retry", "started", "done"]
    assert sorted(it["attempt"] for it in lives[flaky.id]) == [0, 1, 1, 2, 2]
    for it in lives[flaky.id]:
        assert (it["arguments"], it["headers"]) == ({"key": "a", "size": 3}, {"log.request": "r-1"})
    assert [it["arguments"] for it in lives[items[1].id]] == [{"keys": ["y"]}] * 3
    others = lives.keys() - {flaky.id, parent.id}
    assert limited.id in others
    assert [in_worker(it) for it in others] == [["started", "done"]] * 5
    assert "enqueued" not in in_worker(parent.id)


def test_arguments_are_there_after_a_crash_and_a_time_out(local):
    shop = local.deploy(f"""{HOOKS}
@app.job(within="5s", isolation="process")
def kill_self(key: str) -> None:
    os.kill(os.getpid(), signal.SIGKILL)

@app.job(within="5s", timeout=0.1, retry=once, isolation="thread")
def never_end(key: str) -> None:
    time.sleep(600)
""")
    local.worker()
    for job in (shop.kill_self, shop.never_end):
        handle = job.enqueue("a")
        wait_until(lambda it=handle: life(local, it.id, 1)[-1] == "dead", "its death", 60)
        events = local.events("hook", handle.id)
        assert "started" in [it["kind"] for it in events]
        assert all(it["arguments"] == {"key": "a"} for it in events)


def test_each_way_to_be_cancelled_is_told_once(local):
    shop = local.deploy(f"""{HOOKS}
@app.job(within="5s")
def parent() -> None:
    duly.current().gather("later", [quick.with_options(delay="1h").prepare("child")])
""")
    later = shop.quick.with_options(delay="1h")
    expired = shop.quick.with_options(expires=0.001).enqueue("expired")
    running, by_hand, parent = (
        shop.polite.enqueue("running"),
        later.enqueue("cli"),
        shop.parent.enqueue(),
    )
    flow = local.app.workflow()
    flow.add(shop.quick.prepare("skipped"), after=flow.add(shop.add.prepare(1, 2)), on_failure=True)
    flow.start()
    orphan, worker = shop.gated.enqueue("orphan"), local.worker()
    [start] = local.wait_for("start", "orphan")
    local.wait_for("start", "running")
    local.wait_state(parent, "blocked")
    assert running.cancel()
    assert parent.cancel()
    local.cli("jobs", "cancel", by_hand.id)

    def cancelled():
        return [it for it in local.events("hook") if it["kind"] == "cancelled"]

    wait_until(lambda: len(cancelled()) == 6, "six cancels")
    assert orphan.cancel()
    os.kill(start["pid"], signal.SIGKILL)  # So its supervisor, which has no hooks, ends the job.
    wait_until(lambda: len(cancelled()) == 7, "the recovered job's cancel")
    assert worker.stop() == 0
    keys = sorted(it["arguments"].get("key", "") for it in cancelled())
    assert keys == ["", "child", "cli", "expired", "orphan", "running", "skipped"]
    assert [it["key"] for it in cancelled() if it["expired"]] == [expired.id]
    assert all(it["error"] for it in cancelled())
    assert life(local, running.id, 3) == ["enqueued", "started", "cancelled"]
    assert not local.store.all_records("notice/")


def test_an_on_dead_job_is_announced_with_the_dead_jobs_arguments(local):
    shop = local.deploy(f"""{HOOKS}
@app.job(within="5s")
def clean_up(key: str, size: int = 3) -> None: ...

@app.job(within="5s", retry=once, on_dead=clean_up)
def doomed(key: str, size: int = 3) -> None:
    raise ValueError
""")
    handle = shop.doomed.enqueue("a")
    local.worker()
    events = local.wait_for("hook", count=6)
    assert [it["kind"] for it in events if it["key"] != handle.id] == [
        "enqueued",
        "started",
        "done",
    ]
    assert all(it["arguments"] == {"key": "a", "size": 3} for it in events)


def test_a_hook_does_not_swallow_the_time_out_of_the_job_that_enqueues(local):
    shop = local.deploy("""
        @app.on("enqueued")
        def slow(event):
            if event.job == quick.name:
                time.sleep(600)

        @app.job(within="5s", isolation="process", timeout=0.5, retry=once)
        def sender() -> None:
            quick.enqueue()
            note("went on")
    """)
    handle = shop.sender.enqueue()
    local.worker()
    local.wait_state(handle, "dead")
    assert not local.events("went on")


def test_the_command_line_a_broadcast_and_a_tick_are_announced(local):
    shop = local.deploy(f"""{HOOKS}
@app.job(within="5s", cron=duly.Every("1s"))
def tick(key: str = "tick") -> None: ...
""")
    worker = local.worker()
    local.cli("enqueue", "shop.quick", "typed")
    shop.quick.broadcast("all")

    def keys(kind):
        return sorted(it["arguments"]["key"] for it in local.events("hook") if it["kind"] == kind)

    wait_until(lambda: set(keys("done")) == {"all", "tick", "typed"}, "each to run")
    assert worker.stop() == 0
    ids = [it["key"] for it in local.events("hook") if it["kind"] == "enqueued"]
    assert len(ids) == len(set(ids))
    assert set(keys("enqueued")) == {"all", "tick", "typed"}
