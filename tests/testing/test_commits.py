"""In a test too, what is written with `connection=` exists if and only if the caller commits."""

import sqlite3
from contextlib import closing, suppress

import psycopg
import pytest
import sqlalchemy.orm

import duly
from tests.client.test_transactions import KINDS, QUICK_KINDS
from tests.support.connections import Caller

QUICK = [*QUICK_KINDS, *(it for it in KINDS if it[0] == "sqlite"), ("postgres", "psycopg async")]
each_kind = pytest.mark.parametrize(
    ("store", "kind"),
    [it if it in QUICK else pytest.param(*it, marks=pytest.mark.slow) for it in KINDS],
)


@pytest.fixture
def caller(url_of, store, kind):
    yield (caller := Caller(kind, url_of(store)))
    caller.close()


def keys(jobs):
    return [it.arguments["key"] for it in jobs.enqueued()]


@each_kind
def test_a_rollback_drops_a_job_and_a_commit_keeps_it(jobs, app, note, caller):
    dropped = caller.enqueue(note, "rolled back")
    caller.rollback()
    caller.execute("SAVEPOINT early")
    caller.enqueue(note, "after an early savepoint")
    caller.execute("ROLLBACK TO SAVEPOINT early")
    kept = caller.enqueue(note, "a")
    caller.execute("SAVEPOINT inner_part")
    caller.enqueue_many(app, map(note.prepare, "xy"))
    caller.execute("ROLLBACK TO SAVEPOINT inner_part")
    caller.enqueue(note, "b")
    caller.execute("RELEASE SAVEPOINT inner_part")
    caller.execute("SAVEPOINT late")
    caller.enqueue(note, "z")
    caller.execute("ROLLBACK TO SAVEPOINT late")
    assert (keys(jobs), kept.state()) == ([], "unknown")
    with pytest.raises(AssertionError, match="wait for a commit"):
        jobs.assert_enqueued(note, "a")
    with pytest.raises(duly.Error, match="wait for a commit"):
        kept.result()
    caller.commit()
    caller.enqueue(note, "never committed")
    caller.close()
    assert (keys(jobs), kept.state(), dropped.state()) == (["a", "b"], "ready", "unknown")


@each_kind
@pytest.mark.duly(eager=True)
def test_an_eager_job_and_its_signals_wait_for_the_commit(job, ran, caller, kind):
    @job
    def listen() -> None:
        ran.append(duly.current().receive("word", str))

    handle = caller.enqueue(listen)
    caller.commit()
    caller.send(handle, "word", "rolled back")
    caller.rollback()
    caller.send(handle, "word", "a")
    caller.send(caller.enqueue(listen), "word", "b")
    assert ran == []
    caller.commit()
    if kind == "sqlite3":
        assert handle.state() == "done"
    assert sorted(ran) == ["a", "b"]


@pytest.mark.parametrize(
    ("store", "kind"),
    [
        ("sqlite", "sqlite3 autocommit"),
        ("sqlite", "django autocommit"),
        ("sqlite", "sqlalchemy pysqlite session autocommit"),
        ("postgres", "psycopg autocommit"),
        pytest.param("mysql", "pymysql autocommit", marks=pytest.mark.slow),
    ],
)
def test_in_autocommit_a_job_is_stored_at_once(jobs, note, caller):
    caller.enqueue(note, "a")
    assert keys(jobs) == ["a"]


def test_a_duplicate_names_the_first_job_and_a_rollback_frees_its_key(jobs, define):
    unique = define(unique=True)
    stored = unique.enqueue("stored")
    with closing(sqlite3.connect(":memory:")) as connection:
        enqueue = unique.with_options(connection=connection).enqueue
        dropped = enqueue("a")
        connection.rollback()
        with connection:
            first, second, third = map(enqueue, ["a", "a", "stored"])
    assert (first, third) == (second, stored)
    assert (first.state(), dropped.state(), keys(jobs)) == ("ready", "unknown", ["stored", "a"])


@pytest.mark.parametrize(("store", "kind"), [("sqlite", "sqlite3"), ("postgres", "psycopg")])
def test_a_commit_that_fails_keeps_nothing(jobs, note, caller, store):
    if store == "sqlite":
        caller.execute("PRAGMA foreign_keys = ON")
    caller.execute(
        "CREATE TEMPORARY TABLE tree (id INT PRIMARY KEY, "
        "parent INT REFERENCES tree DEFERRABLE INITIALLY DEFERRED)"
    )
    caller.execute("INSERT INTO tree VALUES (1, 2)")
    caller.enqueue(note)
    with pytest.raises((sqlite3.IntegrityError, psycopg.IntegrityError)):
        caller.commit()
    caller.rollback()
    assert keys(jobs) == []


@pytest.mark.duly(eager=True)
def test_a_session_inside_a_tests_own_transaction_commits_and_a_job_may_use_it(job, ran, url_of):
    @job
    def query(key: str) -> None:
        ran.append((key, session.scalar(sqlalchemy.text("SELECT 1"))))

    engine = sqlalchemy.create_engine(url_of("postgres").replace("://", "+psycopg://"))
    with engine.connect() as connection, connection.begin():
        session = sqlalchemy.orm.Session(connection, join_transaction_mode="create_savepoint")
        with session.begin():
            query.with_options(connection=session).enqueue("kept")
            with suppress(KeyError), session.begin_nested():
                query.with_options(connection=session).enqueue("dropped")
                raise KeyError
        assert ran == [("kept", 1)]
        session.close()
    engine.dispose()


@pytest.mark.duly(eager=True)
def test_psycopgs_blocks_count_and_a_job_may_use_the_connection(job, ran, url_of):
    @job
    def query(key: str) -> None:
        ran.append(connection.execute("SELECT %s::text", [key]).fetchone()[0])

    with psycopg.connect(url_of("postgres"), autocommit=True) as connection:
        with connection.transaction():
            query.with_options(connection=connection).enqueue("kept")
            with connection.transaction():
                query.with_options(connection=connection).enqueue("dropped")
                raise psycopg.Rollback
            assert ran == []
        assert ran == ["kept"]


@pytest.mark.slow
@pytest.mark.parametrize(("store", "kind"), [("mysql", "pymysql autocommit")])
def test_mysql_ends_a_transaction_by_a_statement_or_by_beginning_another(jobs, note, caller):
    for key, end in ("a", "COMMIT"), ("dropped", "ROLLBACK"), ("b", "DO 0"):
        caller.connection.begin()
        caller.enqueue(note, key)
        caller.execute(end)
    caller.connection.begin()
    assert keys(jobs) == ["a", "b"]
