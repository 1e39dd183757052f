"""Upgrading a PostgreSQL store that an earlier release set up."""

import hashlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import duly
from duly.model.changes import Append, Insert
from duly.model.jobs import State
from duly.stores import open_store
from duly.stores.postgres import schema
from tests.support.connections import Caller
from tests.support.databases import Pgbouncer
from tests.support.manual import statements_in
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

RELEASED = (Path(__file__).parents[2] / "formats/version-1/postgres.sql").read_text()
LATEST = schema.LATEST_REVISION
# Of all the statements, as of each revision. Add a line for a new one, and never change a line.
DIGESTS = {
    2: "72c8a545c30286d4",
    3: "834772f3f74070ef",
    4: "b4bce07f54d4e702",
    5: "fde9c27e7efe3425",
}


@pytest.fixture
def server(shared_postgres):
    return shared_postgres


@pytest.fixture
def old(server, namespace):
    """A store at revision 1, with jobs in it."""
    dump = RELEASED.replace("duly_kept", f"duly_{namespace}")
    server.sql(f"SET check_function_bodies = false; {dump}")
    with closing(open_store(server.url, namespace)) as store:
        yield store


def definitions(server, namespace):
    dump = [server.program.with_name("pg_dump"), "--schema-only", f"--schema=duly_{namespace}"]
    text = subprocess.check_output([*dump, server.url], text=True).replace(namespace, "")
    return [line for line in text.splitlines() if not line.startswith("\\")]


def without_identity(server, namespace):
    return server.sql(
        """SELECT relname FROM pg_class WHERE relnamespace = %s::regnamespace AND relkind = 'r'
        AND relreplident <> 'f'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)""",
        f"duly_{namespace}",
    )


def test_no_statement_changes_without_a_new_revision():
    text = " ".join(" ".join(schema.statements("default")).split())
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == DIGESTS.get(LATEST), (
        "A store that is up to date would never get this change. Add a revision in schema.py."
    )


@pytest.mark.parametrize("how", ["migrate", "printed statements"])
def test_the_released_schema_and_its_migrations_add_up_to_a_fresh_one(server, namespace, old, how):
    jobs = f"SELECT * FROM duly_{namespace}.jobs ORDER BY id"
    before = server.sql(jobs)
    with closing(open_store(server.url, f"{namespace}_new")) as fresh:
        assert (fresh.revision(), old.revision()) == (0, 1)
        fresh.migrate()
    if how == "migrate":
        old.migrate()
    else:
        *changes, last = old.migration(1)
        server.sql(";".join(changes))
        assert old.revision() == 1
        server.sql(last)
    assert (old.revision(), old.migration(LATEST), server.sql(jobs)) == (LATEST, [], before)
    assert definitions(server, namespace) == definitions(server, f"{namespace}_new")
    assert without_identity(server, namespace) == []


def test_upgrades_at_the_same_moment_all_succeed_through_a_pooler(server, namespace, old):
    start = threading.Barrier(6)

    def migrate(url):
        with closing(open_store(url, namespace)) as store:
            start.wait()
            store.migrate()
            return store.apply([Insert("only", "q", "job")])

    with Pgbouncer(server) as pooler, ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(migrate, [pooler.url, server.url] * 3)) == 1


def test_a_later_revision_is_used_and_never_taken_back(server, namespace, old):
    with server.connect() as later, ThreadPoolExecutor(1) as thread:
        # The next release's migration, which commits while ours waits its turn.
        later.execute(
            "SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [f"duly_{namespace}"]
        )
        ours = thread.submit(old.migrate)
        wait_until(lambda: server.sql("SELECT 1 FROM pg_locks WHERE NOT granted"), "ours to wait")
        *changes, last = old.migration(1)
        later.execute(";".join(changes).replace("RETURN ended + lapsed", "RETURN 77"))
        later.execute(last.replace(f"SELECT {LATEST}", "SELECT 100"))
        later.commit()
        ours.result()
    old.migrate()
    assert (old.revision(), old.purge(), old.migration(100)) == (100, 77, [])


def test_a_newer_format_keeps_its_functions(server, namespace, old):
    server.sql(f"UPDATE duly_{namespace}.format SET version = 99")
    before = definitions(server, namespace)
    with pytest.raises(duly.Error, match="format version 99"):
        old.migrate()
    assert definitions(server, namespace) == before


def test_a_missing_revision_names_the_command_and_needs_no_restart_after(server, old, project_on):
    project = project_on(server.url, migrated=False)
    quick = project.shop.quick
    with closing(Caller("psycopg", server.url)) as caller:
        calls = [quick.enqueue, project.store.stats, lambda: caller.enqueue(quick)]
        for call in calls:
            with pytest.raises(duly.Error, match=r"revision 1.*Run `duly migrate`"):
                call()
        old.migrate()
        direct, _, transactional = (call() for call in calls)
        caller.commit()
    assert (direct.state(), transactional.state()) == ("ready", "ready")


@pytest.mark.slow
def test_an_upgrade_during_a_backup_stops_no_writer_and_is_finished_later(server, namespace, old):
    enqueue = f"SELECT duly_{namespace}.enqueue('w', %s, %s, 'q', 'job', '', '', 0, 0, 0, NULL)"
    with server.connect() as backup, ThreadPoolExecutor(1) as thread:
        for table in ("jobs", "records", "owners", "receipts", "counts"):
            backup.execute(f"LOCK duly_{namespace}.{table} IN ACCESS SHARE MODE")
        upgrade, sent = thread.submit(old.migrate), 0
        with server.connect(autocommit=True) as writer:
            while not upgrade.done():  # The function gives up on a lock after half a second.
                writer.execute(enqueue, [sent := sent + 1, f"job-{sent}"])
        upgrade.result()
        assert old.stats().queues["q"].count(State.READY) == sent
        [warning] = old.warnings()
        assert "Run `duly migrate`" in warning
    old.migrate()
    assert (old.warnings(), without_identity(server, namespace)) == ([], [])


def test_grants_made_before_an_upgrade_are_enough_after_it(server, namespace, old):
    server.sql(f"CREATE USER {namespace} PASSWORD '{PASSWORD}'")
    grants = statements_in("postgres.md").replace("shop_worker", namespace)
    server.sql(grants.replace("duly_default", f"duly_{namespace}"))
    with closing(open_store(server.url.replace("//shop", f"//{namespace}"), namespace)) as worker:
        with pytest.raises(duly.Error, match="as the owner"):
            worker.migrate()
        old.migrate()
        worker.migrate()
        assert worker.apply([Insert("new", "q", "job"), Append("old", b'["old"]')])
        assert worker.history.read(["old"]) == {"old": [b'["old"]']}
        worker.history.trim(worker.now() + 1)
        assert worker.history.extent().entries == 0


def test_history_can_be_trimmed_while_it_is_published_and_backed_up(server, namespace, old):
    old.migrate()
    tables = f"duly_{namespace}.history, duly_{namespace}.history_counts"
    server.sql(f"CREATE PUBLICATION {namespace} FOR TABLE {tables}")
    with server.connect() as backup:
        backup.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        backup.execute(f"LOCK {tables} IN ACCESS SHARE MODE; SELECT 1")
        for _ in range(2):
            assert old.apply([Append("a", b'["a"]')])
            old.history.trim(old.now() + 1)
            assert (old.history.read(["a"]), old.history.extent().size) == ({}, 0)
