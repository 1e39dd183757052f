"""Debounced jobs with real workers, other enqueuers and callers' transactions."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

import pytest

from duly.model.changes import Move
from duly.model.jobs import State, meta_of
from duly.stores.protocol import ClaimRequest, Lease
from tests.support import release
from tests.support.connections import Caller
from tests.support.project import json_lines
from tests.support.waiting import wait_until

slow = pytest.mark.slow
SHOP = """
    @app.job(within="5s", keep="1h", debounce=duly.Debounce("0.2s", key="product"))
    def reindex(title: str, product: int = 1) -> str:
        begin(title)
        pass_gate("main")
        note("end", title)
        return title

    @app.job(within="5s", keep="1h", debounce=duly.Debounce("1h", key="product"), fair_by="shop")
    def patient(title: str, product: int = 1, shop: str = "a") -> None: ...

    @app.job(within="5s", keep="1h", debounce=duly.Debounce("0.2s", key="product"),
             limits=[duly.Concurrency(1, key="shop")])
    def limited(title: str, product: int = 1, shop: str = "a") -> str:
        begin(title)
        pass_gate(shop)
        return title
"""
KINDS = [
    ("sqlite", "sqlite3"),
    ("postgres", "psycopg"),
    pytest.param("postgres", "sqlalchemy asyncpg session", marks=slow),
    pytest.param("postgres", "django", marks=slow),
    pytest.param("mysql", "pymysql", marks=slow),
]
SERVERS = [("postgres", "psycopg"), ("mysql", "pymysql")]


@pytest.fixture
def sql(project_on, url_of, database):
    project = project_on(url_of(database))
    project.store.migrate()
    project.deploy(SHOP)
    return project


@pytest.fixture
def caller(sql, kind):
    with closing(Caller(kind, sql.url)) as caller:
        yield caller


def title_of(project, handle):
    signature = project.shop.patient._definition.signature
    return signature.values(project.store.job(handle.id).payload)["title"]


@pytest.mark.parametrize(("database", "kind"), KINDS)
def test_an_edit_counts_if_and_only_if_its_transaction_commits(sql, caller):
    job, store = sql.shop.patient, sql.store
    undone = caller.enqueue(job, "undone")
    assert caller.enqueue(job, "undone too") == undone
    caller.rollback()
    assert (undone.state(), store.all_records("debounce"), store.all_records("turn")) == (
        ("unknown", {}, {})
    )

    first = job.enqueue("v1")
    before = store.job(first.id), store.all_records("")
    assert caller.enqueue(job.with_options(idempotency_key="k"), "undone") == first
    caller.rollback()
    assert (store.job(first.id), store.all_records("")) == before

    once, awkward = job.with_options(idempotency_key="k", priority=3), "100% 'é' ? \\ \0"
    calls = [job.prepare("new", 2), job.prepare("v2"), once.prepare(awkward, 1, "b")]
    other, *merged = caller.enqueue_many(sql.app, [*calls, once.prepare("repeat")])
    assert caller.enqueue(job, "newer", 2, "b") == other
    caller.commit()
    assert (merged, once.enqueue("repeat"), sql.queue().scheduled) == ([first] * 3, first, 2)
    assert (title_of(sql, first), title_of(sql, other)) == (awkward, "newer")
    after = store.job(first.id)
    assert (after.priority, after.tenant) == (3, store.job(other.id).tenant)
    assert (after.due > before[0].due, meta_of(after).calls) == (True, 3)


@slow
@pytest.mark.parametrize(("database", "kind"), SERVERS)
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_an_open_transaction_holds_back_its_own_job_and_stalls_no_worker(sql, caller, ending):
    job, is_kept = sql.shop.reindex, ending == "commit"
    pinned, running = job.enqueue("old", 1), job.enqueue("running", 2)
    assert caller.enqueue(job, "new", 1) == pinned
    sql.worker()
    sql.wait_for("start", "running")
    behind = caller.enqueue(job, "behind", 2)
    sql.open_gate()
    running.result("30s"), job.enqueue("other", 3).result("30s")
    assert sql.keys("start") == ["running", "other"]
    getattr(caller, ending)()
    assert pinned.result("30s") == ("new" if is_kept else "old")
    assert behind.result("30s") == "behind" if is_kept else behind.state() == "unknown"
    sql.wait_clean()


@slow
@pytest.mark.parametrize(("database", "kind"), SERVERS)
def test_an_edit_that_waited_for_a_transaction_comes_after_it(sql, caller):
    job = sql.shop.patient
    first = job.enqueue("v1")
    caller.enqueue(job, "v2")
    apply_each, writing = sql.store.apply_each, []
    sql.store.apply_each = lambda groups: writing.append(1) or apply_each(groups)
    with ThreadPoolExecutor(1) as pool:
        later = pool.submit(job.enqueue, "v3")
        wait_until(lambda: writing, "the edit to have read the job")
        caller.commit()
    assert (later.result(), title_of(sql, first)) == (first, "v3")


@pytest.mark.parametrize(("database", "kind"), [KINDS[0], *KINDS[-2:]])
def test_a_rollback_leaves_a_running_job_able_to_take_edits_when_it_retries(sql, caller):
    job, store = sql.shop.reindex, sql.store
    first = job.enqueue("v1")
    store.heartbeat([Lease("owner", 60, new=True)])
    sql.wait_state(first, "ready")
    [claimed] = store.exchange("owner", 1, [], ClaimRequest(1, [(job.queue, 1)])).jobs
    assert caller.enqueue(job, "undone") != first
    caller.rollback()
    store.apply([Move(first.id, claimed.version, State.READY, 3600)])
    assert caller.enqueue(job, "v2") == first
    caller.commit()
    assert (job.enqueue("v3"), title_of(sql, first)) == (first, "v3")
    assert (first.cancel(), store.all_records("debounce")) == (True, {})


@slow
@pytest.mark.parametrize(("database", "kind"), [KINDS[0], *SERVERS])
def test_a_transaction_takes_a_job_to_the_limit_of_its_new_arguments(sql, caller):
    job = sql.shop.limited
    sql.worker(), sql.open_gate("b")
    busy = job.enqueue("busy", 9, "a")
    sql.wait_for("start", "busy")
    waiting = job.enqueue("for a", 1, "a")
    assert caller.enqueue(job, "for b", 1, "b") == waiting
    fresh = caller.enqueue(job, "fresh", 2, "b")
    caller.commit()
    assert (waiting.result("30s"), fresh.result("30s")) == ("for b", "fresh")
    sql.open_gate("a"), busy.result("30s"), sql.wait_clean()


def test_fifty_racing_threads_make_one_job(project):
    job, line = project.deploy(SHOP).patient, Barrier(50)

    def race(number):
        line.wait()
        return job.enqueue(str(number))

    with ThreadPoolExecutor(50) as pool:
        assert len(set(pool.map(race, range(50)))) == 1
    assert project.queue().scheduled == 1


RACED = """
    import random

    @app.job(within="5s", keep="1h", retry=duly.Retry(attempts=100, backoff=0.01),
             debounce=duly.Debounce(0.01, key="product", max_wait=0.03),
             limits=[duly.Concurrency(2, key="shop")] * LIMITED)
    def save(product: int, version: int, shop: int) -> int:
        note("start", product, version=version)
        time.sleep(random.random() / 50)
        note("end", product, version=version)
        if random.random() < 0.2:
            raise OSError
        note("saved", product, version=version)
        return version
"""
# Each product is locked as its row would be, so its versions are enqueued in order.
EDITOR = """
import fcntl, random, shop
for _ in range(80):
    product = random.randrange(3)
    with (shop.HERE / f"product-{product}").open("a") as row:
        fcntl.flock(row, fcntl.LOCK_EX)
        version = row.seek(0, 2) + row.write("x")
        handle = shop.save.enqueue(product, version, random.randrange(2))
        shop.note("edit", product, version=version, id=handle.id)
        row.flush()
    shop.time.sleep(random.random() / 30)
"""


@slow
@pytest.mark.parametrize("limited", [False, True])
def test_racing_processes_lose_no_edit_and_never_save_an_older_one(project, limited):
    project.deploy(RACED.replace("LIMITED", str(limited)))
    project.workers(2)
    command = [sys.executable, "-c", EDITOR]
    editors = [subprocess.Popen(command, cwd=project.folder) for _ in range(3)]
    assert [editor.wait(100) for editor in editors] == [0] * 3
    for product in range(3):
        edits = project.events("edit", product)
        assert project.app.get(edits[-1]["id"]).result("60s") == len(edits)
        events = [it for it in json_lines(project.folder / "ledger") if it["key"] == product]
        runs = [it for it in events if it["event"] in ("start", "end")]
        assert [it["event"] for it in runs] == ["start", "end"] * (len(runs) // 2)
        assert (versions := [it["version"] for it in runs]) == sorted(versions)
        for job_id, version in {it["id"]: it["version"] for it in edits}.items():
            job = project.store.job(job_id)
            if job.state is State.DONE:
                assert meta_of(job).result == str(version)
            else:
                assert "replaced it with a later call" in meta_of(job).cancel.reason
    assert 3 < len(project.events("saved")) < 240


@slow
def test_the_run_of_a_killed_worker_is_repeated_before_the_next(local):
    job = local.deploy(SHOP).reindex
    job.enqueue("v1")
    doomed = local.worker()
    local.wait_for("start")
    second = job.enqueue("v2")
    doomed.signal(signal.SIGKILL, everyone=True)
    local.open_gate(), local.worker()
    assert (second.result("30s"), local.keys("end")) == ("v2", ["v1", "v2"])
    local.wait_clean()


@slow
def test_on_a_brokers_queue_the_job_waits_in_the_store(brokered):
    job = brokered.deploy(SHOP.replace(', fair_by="shop"', "")).reindex
    [handle] = set(brokered.app.enqueue_many(job.prepare(f"v{n}") for n in range(12)))
    brokered.worker()
    brokered.wait_for("start")
    second = job.enqueue("later")
    brokered.open_gate()
    assert (handle.result("30s"), second.result("30s")) == ("v11", "later")
    assert brokered.keys("start") == ["v11", "later"]


@slow
def test_check_sees_the_last_arguments(local):
    job = local.deploy(SHOP).patient
    job.enqueue("v1"), job.enqueue("v2", shop="b")
    assert local.json("check")["problems"] == []
    local.deploy(SHOP.replace(', fair_by="shop"', "").replace(', shop: str = "a") -> None', ")"))
    [problem] = local.json("check", status=1)["problems"]
    assert (problem["kind"], problem["counts"]) == ("arguments", {"scheduled": 1})


@slow
def test_a_worker_of_the_last_release_loses_no_edit_and_keeps_the_order(local, tmp_path_factory):
    job = local.deploy(SHOP).reindex
    local.deploy(re.sub(r", debounce=duly.Debounce\(.*?\)", "", SHOP))
    paths = local.folder / "site", release.unpack(tmp_path_factory.mktemp("release"))
    [first] = {job.enqueue(f"v{number}") for number in range(3)}
    local.start("worker", PYTHONPATH=os.pathsep.join(map(str, paths)))
    local.wait_for("start")
    second = job.enqueue("later")
    wait_until(lambda: local.store.job(second.id).due < local.store.now(), "the next to be due")
    assert second.state() == "blocked"
    local.open_gate()
    assert (first.result("30s"), second.result("30s")) == ("v2", "later")
    assert local.keys("end") == ["v2", "later"]


def test_a_lock_that_loses_to_a_claim_is_not_kept(project_on, shared_postgres):
    project = project_on(shared_postgres.url)
    job = project.deploy(SHOP).patient
    first = job.enqueue("v1")
    jobs = f'"duly_{project.namespace}".jobs'
    with (
        closing(Caller("psycopg", project.url)) as claimant,
        closing(Caller("psycopg", project.url)) as caller,
        ThreadPoolExecutor(1) as pool,
    ):
        claimant.execute(f"UPDATE {jobs} SET state = 'running', owner = 'worker'")
        edit = pool.submit(caller.enqueue, job, "v2")
        blockers = f"SELECT pg_blocking_pids({caller.connection.info.backend_pid}) AS pids"
        wait_until(lambda: claimant.connection.execute(blockers).fetchone()["pids"], "the edit")
        claimant.commit()
        assert edit.result() != first
        claimant.execute(f"SELECT FROM {jobs} FOR UPDATE NOWAIT")
