"""What can go wrong with a SQLite file."""

import contextlib
import sqlite3
import subprocess
import sys
import time
from unittest.mock import patch

import pytest

import duly
from duly.model.changes import Insert, Remove
from duly.stores.protocol import ClaimRequest, Lease
from duly.stores.sqlite.store import SqliteStore
from tests.support.waiting import wait_until


@pytest.fixture
def outsider(local):
    local.store.migrate()
    connection = sqlite3.connect(local.folder / "duly.db", isolation_level=None, timeout=30)
    yield connection
    connection.close()


def python(project, source):
    command = [sys.executable, "-c", source]
    return subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_many_writers_and_a_long_lock_cause_no_error_and_lose_no_lease(local, outsider):
    running = local.shop.gated.enqueue("long")
    local.worker()
    local.worker()
    local.wait_for("start")
    source = """
import shop
shop.note("writing")
shop.pass_gate("locked")
for n in range(100):
    shop.quick.enqueue()
"""
    writers = [python(local, source) for _ in range(8)]
    local.wait_for("writing", count=8)

    outsider.execute("BEGIN IMMEDIATE")
    local.open_gate("locked")
    time.sleep(3)  # The fault itself: a lock held for as long as the tests' short lease.
    outsider.execute("COMMIT")

    assert [writer.wait() for writer in writers] == [0] * 8
    local.wait_for("end", count=800)
    local.open_gate()
    running.result("30s")
    assert (local.charges(running), len(local.events("end"))) == ((1, 0), 801)


def test_many_processes_can_set_up_one_new_file_at_once(local):
    source = "import shop; shop.note('up'); shop.pass_gate('main'); shop.quick.enqueue()"
    writers = [python(local, source) for _ in range(6)]
    local.wait_for("up", count=6)
    local.open_gate()
    assert [writer.wait() for writer in writers] == [0] * 6
    assert local.queue().ready == 6


def test_a_writer_backs_off_and_then_raises_when_the_file_stays_locked(
    local, outsider, monkeypatch
):
    monkeypatch.setattr("duly.stores.sqlite.store._TIMEOUT", 1)
    outsider.execute("BEGIN IMMEDIATE")
    attempt = SqliteStore._attempt
    with (
        patch.object(SqliteStore, "_attempt", autospec=True, side_effect=attempt) as tries,
        pytest.raises(duly.Unavailable, match="Another writer held it") as caught,
    ):
        local.shop.quick.enqueue()
    outsider.execute("COMMIT")
    assert 1 < tries.call_count < 60  # Without backing off, it would be over 200.
    assert (caught.value.job_id, local.queue().ready) == (None, 0)


def test_a_lone_enqueue_is_one_statement_and_is_synced_even_after_a_write_that_was_not(local):
    store, statements = local.store, []
    store.purge()
    store._connection.set_trace_callback(statements.append)
    local.shop.quick.enqueue()
    assert statements[0] == "PRAGMA synchronous = FULL"
    assert {sql.split()[0] for sql in statements[1:]} <= {"INSERT", "--"}  # Those are triggers.
    assert (store._connection.in_transaction, local.queue().ready) == (False, 1)


def test_a_lone_insert_is_refused_if_its_id_is_taken_and_leaves_the_counts_alone(tmp_path):
    with contextlib.closing(SqliteStore(str(tmp_path / "duly.db"), "shop")) as store:
        store.migrate()
        assert [store.apply([Insert("a", "q", name)]) for name in ("old", "new")] == [True, False]
        assert [job.name for job in store.read(["a"])] == ["old"]
        assert store._read(lambda db: db.value("SELECT sum(jobs) FROM $counts")) == 1


def test_an_exchange_costs_no_more_with_a_hundred_times_the_backlog(tmp_path):
    def instructions(backlog):
        steps, request = [], ClaimRequest(16, [("q", 16)])
        with contextlib.closing(SqliteStore(str(tmp_path / f"{backlog}.db"), "shop")) as store:
            store.apply([Insert(f"{number:05}", "q", "job") for number in range(backlog)])
            store.heartbeat([Lease("owner", 60, "{}", new=True)])
            done = [
                [Remove(it.id, it.version)] for it in store.exchange("owner", 1, [], request).jobs
            ]
            store._connection.set_progress_handler(lambda: steps.append(1), 1)
            result = store.exchange("owner", 2, done, request)
        assert (result.refused, len(result.jobs)) == ([], 16)
        return len(steps)

    assert instructions(5000) <= instructions(50) * 1.1


def test_a_job_that_seizes_the_gil_in_a_busy_child_never_holds_the_files_lock(local):
    shop = local.deploy("""
        @app.job(within="5s")
        def churn():
            while not is_open("main"):
                app.enqueue_many(bulk.prepare() for _ in range(200))

        @app.job(within="5s")
        def seize():
            time.sleep(0.1)
            hold_gil("hog", 600)
    """)
    shop.churn.enqueue()
    shop.seize.enqueue()
    local.worker("-q", "within_5_seconds")
    local.wait_for("start", "hog")
    local.worker("-q", "within_5_seconds")
    assert shop.add.enqueue(1, 1).result("30s") == 2


def test_a_full_disk_refuses_the_job_and_loses_none(local):
    source = """
import resource, signal, duly, shop
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))
stored = 0
try:
    while shop.quick.enqueue("x" * 100_000):
        stored += 1
except duly.Unavailable as error:
    print(stored, error)
"""
    stored, message = python(local, source).communicate()[0].split(maxsplit=1)
    assert "not enqueued" in message
    assert "full" in message
    assert local.queue().ready == int(stored) > 0


def test_a_backup_in_progress_holds_up_neither_start_up_nor_work(local, outsider):
    job = local.shop.add.enqueue(1, 1)
    outsider.execute("BEGIN")
    outsider.execute("SELECT * FROM sqlite_master").fetchall()
    local.store.migrate()
    local.worker()
    assert job.result("30s") == 2


def test_damaged_cells_spoil_one_job_only(local, outsider, namespace):
    bad, good = local.shop.quick.enqueue(), local.shop.add.enqueue(1, 1)
    damage = "payload = 12, name = CAST(x'ff00' AS TEXT), trail = x'fe', enqueued = 'x', due = 'y'"
    outsider.execute(f'UPDATE "duly:{namespace}:jobs" SET {damage} WHERE id = ?', [bad.id])
    local.worker()
    assert good.result("30s") == 2
    wait_until(lambda: bad.state() == "dead", "the damaged job to be dead")


def test_a_newer_format_is_refused(local, outsider, namespace):
    outsider.execute(f'UPDATE "duly:{namespace}:format" SET version = 2')
    local.deploy()  # A new store, which has not checked the format yet.
    for call in (local.store.stats, local.store.migrate):
        with pytest.raises(duly.Error, match="format version 2"):
            call()
    assert "format version 2" in local.refusal("worker", status=1)


@pytest.mark.parametrize(
    ("path", "advice"), [("missing/duly.db", "folder exists"), ("shop.py", "sound SQLite file")]
)
def test_a_file_that_cannot_be_used_is_named(project_on, tmp_path, path, advice):
    with pytest.raises(duly.Unavailable, match=f"{path}.*{advice}"):
        project_on(f"sqlite:///{tmp_path / path}").store.stats()


def test_a_relative_path_is_fixed_when_the_app_is_made(tmp_path, monkeypatch):
    monkeypatch.delenv("DULY_URL", raising=False)
    with contextlib.chdir(tmp_path):
        app = duly.App()
    app.get("anything")
    assert (tmp_path / "duly.db").exists()
