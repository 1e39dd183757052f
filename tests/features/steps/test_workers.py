"""Real workers, on threads, on the event loop and in process slots."""

import signal

import pytest

from duly.model.changes import Put
from duly.model.keys import QUIET
from duly.stores.workers import live_workers
from tests.support.waiting import wait_until

JOBS = """
    def work(key: str, gate: str = "") -> str:
        note("work", key)
        if gate:
            pass_gate(gate)
        return key

    def numbers_after(last: int | None):
        return range(0 if last is None else last + 1, 10**9)

    def plain() -> list[object]:
        run = duly.current()
        first = run.step("first", work, "first")
        run.step("gated", work, "gated", "main")
        run.sleep("pause", 0.05)
        try:
            run.receive("never", timeout=0.05)
        except duly.Timeout:
            return [first, run.receive("word", str), run.gather("sums", [add.prepare(1, 2)] * 2)]

    async def awaiting() -> list[object]:
        run = duly.current()
        first = await run.astep("first", work, "first")
        await run.astep("gated", asyncio.to_thread, work, "gated", "main")
        await run.asleep("pause", 0.05)
        try:
            await run.areceive("never", timeout=0.05)
        except duly.Timeout:
            word = await run.areceive("word", str)
            return [first, word, await run.agather("sums", [add.prepare(1, 2)] * 2)]

    def backfill():
        for number in duly.current().iterate("all", numbers_after):
            note("item", number, attempt=duly.current().attempt)
            if number == 20:
                pass_gate("main")
            time.sleep(0.002)

    def declare(function, **options):
        return app.job(within="5s", keep="1h", retry=once, **options)(function)

    lasting = {
        "thread": declare(plain),
        "loop": declare(awaiting),
        "process": declare(plain, name="isolated", isolation="process"),
    }
    loops = {
        "thread": declare(backfill),
        "process": declare(backfill, name="isolated backfill", isolation="process"),
    }

    @app.job(within="5s", keep="1h", retry=duly.Retry(attempts=2, backoff=0.01))
    async def half_fails():
        async def slow():
            note("work", "slow")
            await asyncio.sleep(0.2)

        async def failing():
            if duly.current().attempt == 1:
                raise OSError("down")

        run = duly.current()
        await asyncio.gather(run.astep("slow", slow), run.astep("failing", failing))
"""


def outlast_a_kill(project, place):
    handle = project.deploy(JOBS).lasting[place].enqueue()
    worker = project.worker("--concurrency", 1)
    project.wait_for("work", "gated")
    worker.signal(signal.SIGKILL, everyone=True)
    project.open_gate()
    project.worker("--concurrency", 1)
    wait_until(lambda: project.store.job(handle.id).lane.endswith("/word"), "it to wait")
    handle.send("word", "yes")
    assert handle.result(timeout=60) == ["first", "yes", [3, 3]]
    assert project.keys("work") == ["first", "gated", "gated"]
    project.wait_clean()


@pytest.mark.slow
@pytest.mark.parametrize("place", ["thread", "loop", "process"])
def test_a_job_lasts_through_a_kill_and_every_kind_of_wait(project, place):
    outlast_a_kill(project, place)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["thread", "process"])
def test_it_does_so_from_a_broker_too(brokered, place):
    outlast_a_kill(brokered, place)


@pytest.mark.parametrize("place", ["thread", pytest.param("process", marks=pytest.mark.slow)])
@pytest.mark.parametrize("how", ["term", pytest.param("scale-in", marks=pytest.mark.slow)])
def test_a_loop_stops_between_items_and_resumes_elsewhere_uncharged(local, place, how):
    handle = local.deploy(JOBS).loops[place].enqueue()
    local.open_gate()
    worker = local.worker("--grace", 600)
    local.wait_for("item", 30)
    if how == "term":
        assert worker.stop() == 0
    else:
        local.store.apply([Put(QUIET + name, "") for name in live_workers(local.store.stats())])
    local.wait_state(handle, "ready")
    done = len(local.keys("item"))
    local.worker()
    local.wait_for("item", done + 5)
    items = local.events("item")
    assert [(it["key"], it["attempt"]) for it in items] == [(n, 1) for n in range(len(items))]
    assert local.charges(handle) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["thread", "process"])
def test_a_cursor_is_stored_while_a_later_item_is_still_at_work(local, place):
    handle = local.deploy(JOBS).loops[place].enqueue()
    worker = local.worker()
    local.wait_for("item", 20)

    def is_stored():
        return any(
            '"count":20' in it for it in local.store.all_records(f"saved/{handle.id}").values()
        )

    wait_until(is_stored, "the cursor to be stored")
    worker.signal(signal.SIGKILL, everyone=True)
    local.worker()
    local.wait_for("item", 20, count=2)
    assert local.keys("item") == [*range(21), 20]


def test_a_step_is_saved_though_a_concurrent_one_fails_the_run(local):
    handle = local.deploy(JOBS).half_fails.enqueue()
    local.worker()
    handle.result(timeout=60)
    assert local.keys("work") == ["slow"]
