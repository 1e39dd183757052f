"""Batches in real workers."""

import signal

import pytest

from duly.model.batches import batches
from duly.model.jobs import State
from tests.support import release
from tests.support.connections import Caller
from tests.support.waiting import wait_until

JOBS = """
    def work(keys):
        note("call", keys)
        if "gated" in keys:
            while not (is_open("main") or duly.current().stopping):
                time.sleep(0.02)
        if "bad" in keys:
            raise ValueError("no good")
        if "crash" in keys:
            os.kill(os.getpid(), signal.SIGKILL)
        if "hang" in keys:
            time.sleep(600)
        if not duly.current().stopping:
            for key in keys:
                note("end", key)

    @app.batch(within="5s", size=10, retry=once, {options})
    def record(keys: list[str]) -> None:
        work(keys)

    @app.batch(within="5s", size=10, retry=once, {options})
    async def arecord(keys: list[str]) -> None:
        work(keys)

    @app.on("done")
    def on_done(event):
        note("hook", event.id)
"""
GOOD = [f"good {number}" for number in range(9)]
slow = pytest.mark.slow


def add(project, keys, job="record"):
    """In calls that are too small to form batches of their own."""
    calls = batches(map(getattr(project.shop, job).prepare, keys), 9)
    return [handle for some in calls for handle in project.app.enqueue_many(some)]


def wait_for_only(project, bad, handles):
    project.wait_state(bad, "dead")
    for handle in handles:
        project.wait_state(handle, "done")
    assert project.queue().dead == 1
    assert set(project.keys("end")) == set(GOOD)


def test_one_slot_runs_batches_beside_plain_jobs_and_finds_the_bad_item(project):
    shop = project.deploy(JOBS.format(options=""))
    worker = project.worker("-c", "1")
    bad, *good = add(project, ["bad", *GOOD])
    assert shop.add.enqueue(1, 2).result("30s") == 3
    wait_for_only(project, bad, good)
    assert project.keys("call")[0] == ["bad", *GOOD]
    assert {it["key"] for it in project.wait_for("hook", count=10)} >= {it.id for it in good}
    assert worker.stop() == 0
    assert sorted(project.keys("end")) == GOOD
    assert [it["reason"] for it in worker.lines("job split")] == ["ValueError: no good"] * 4
    assert sum(it.get("items", 1) for it in worker.lines("job done")) == 10


@slow
def test_a_trickle_shares_calls_and_no_item_is_late(local):
    shop = local.deploy(JOBS.format(options=""))
    worker = local.worker()
    handles = [shop.arecord.enqueue(key) for key in GOOD[:3]]
    local.wait_state(handles[-1], "done")
    assert local.keys("call") == [GOOD[:3]]
    assert 2.5 <= worker.wait_for("job done")["wait"] < 5


@pytest.mark.parametrize(
    ("poison", "job", "options"),
    [
        ("bad", "arecord", "isolation='process'"),
        pytest.param("crash", "record", "isolation='process'", marks=slow),
        pytest.param("crash", "record", "", marks=slow),
        pytest.param("hang", "record", "isolation='process', timeout='1s'", marks=slow),
        pytest.param("hang", "record", "timeout='1s'", marks=slow),
    ],
)
def test_only_the_poison_item_is_blamed(local, poison, job, options):
    local.deploy(JOBS.format(options=options))
    bad, *good = add(local, [poison, *GOOD], job)
    local.worker()
    wait_for_only(local, bad, good)
    assert local.charges(bad) == ((0, 3) if poison == "crash" else (1, 0))


@slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_worker_that_is_stopped_or_killed_loses_no_item_and_charges_none(project, number):
    project.deploy(JOBS.format(options="keep='1h'"))
    handles = add(project, ["gated", *GOOD])
    first = project.worker("--grace", "0.1")
    project.wait_for("call")
    assert (handles[3].state(), project.queue().running) == ("running", 1)
    first.signal(number, everyone=number == signal.SIGKILL)
    first.wait()
    project.open_gate()
    project.worker()
    for handle in handles:
        project.wait_state(handle, "done")
    assert sorted(project.keys("end")) == ["gated", *GOOD]
    assert {project.charges(handle) for handle in handles} == {(1, 0)}


@slow
def test_several_workers_run_each_item_once(project):
    project.deploy(JOBS.format(options=""))
    project.workers(3)
    keys = [f"{number:04}" for number in range(1000)]
    add(project, keys)
    project.wait_for("hook", count=1000)
    assert sorted(project.keys("end")) == keys
    assert {len(call) for call in project.keys("call")} == {10}


@slow
def test_items_of_a_queue_that_has_a_broker_are_batched(brokered):
    brokered.deploy(JOBS.format(options=""))
    bad, *good = add(brokered, ["bad", *GOOD])
    brokered.worker()
    wait_for_only(brokered, bad, good)
    assert brokered.keys("call")[0] == ["bad", *GOOD]


@pytest.mark.parametrize(
    ("store", "kind"),
    [pytest.param(*it, marks=slow) for it in [("postgres", "psycopg"), ("mysql", "pymysql")]],
)
def test_an_item_in_an_open_transaction_holds_up_no_batch(project_on, url_of, store, kind):
    project = project_on(url_of(store))
    shop, caller = project.deploy(JOBS.format(options="")), Caller(kind, project.url)
    project.worker()
    held = caller.enqueue(shop.record, "held")
    add(project, [*GOOD, "tenth"])
    assert project.wait_for("call")[0]["key"] == [*GOOD, "tenth"]
    caller.commit()
    caller.close()
    project.wait_state(held, "done")


@slow
def test_a_pool_at_zero_wakes_for_a_batch_that_is_filling(local):
    local.deploy(JOBS.format(options="") + "\n    app.queue(within='5s', min_workers=0)")
    add(local, GOOD[:3])
    local.start("autoscale", "--platform", "local")
    assert local.wait_for("call")[0]["key"] == GOOD[:3]


@slow
def test_a_worker_of_the_last_release_loses_no_item(local, tmp_path_factory):
    source = release.unpack(tmp_path_factory.mktemp("release"))
    old = local.start("worker", PYTHONPATH=f"{source}:{local.folder / 'site'}")
    old.wait_for("worker started")
    local.deploy(JOBS.format(options=""))
    handles = add(local, [*GOOD, "tenth"])
    local.start("worker", "-q", "within_5_minutes")
    wait_until(lambda: local.store.lanes("parked/"), "the old worker to park the batch")
    assert old.stop() == 0
    local.worker()
    local.wait_state(handles[0], "done")
    assert local.keys("call") == [[*GOOD, "tenth"]]
    assert local.store.scan(("within_5_seconds", State.BLOCKED)) == []
