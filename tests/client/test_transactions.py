"""A job enqueued on a caller's connection exists if and only if the caller commits."""

import asyncio
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import sqlalchemy.orm

import duly
from duly.client.notices import NoticeReader
from duly.model.changes import Put, Remove, Revoke
from duly.model.jobs import State
from duly.model.signature import digest
from duly.stores.protocol import ClaimRequest, Lease
from tests.support.connections import Caller, django_settings
from tests.support.databases import MysqlServer, PostgresServer
from tests.support.servers import PASSWORD

DRIVERS = {"sqlite": "sqlite3", "postgres": "psycopg", "mysql": "pymysql"}
KINDS = [
    *DRIVERS.items(),
    *((store, "django") for store in DRIVERS),
    ("postgres", "psycopg async"),
    ("sqlite", "sqlalchemy pysqlite session"),
    ("sqlite", "sqlalchemy aiosqlite connection"),
    ("postgres", "sqlalchemy psycopg connection"),
    ("postgres", "sqlalchemy psycopg session async"),
    ("postgres", "sqlalchemy psycopg2 scoped"),
    ("postgres", "sqlalchemy asyncpg session"),
    ("postgres", "sqlalchemy asyncpg connection"),
    ("mysql", "sqlalchemy pymysql session"),
    ("mysql", "sqlalchemy aiomysql session"),
]
AWKWARD = "100% 'naïve' ? $1 :name \\ \0 😀"
# Every kind of connection gets the basic promise in the quick suite, and these get the rest too.
QUICK_KINDS = [
    ("sqlite", "sqlite3"),
    ("postgres", "psycopg"),
    ("postgres", "sqlalchemy asyncpg session"),
]
each_kind = pytest.mark.parametrize(
    ("store", "kind"),
    [it if it in QUICK_KINDS else pytest.param(*it, marks=pytest.mark.slow) for it in KINDS],
)
each_database = pytest.mark.parametrize("store", DRIVERS)
each_server = pytest.mark.parametrize(
    "store", ["postgres", pytest.param("mysql", marks=pytest.mark.slow)]
)


@pytest.fixture
def project(project_on, url_of, store):
    project = project_on(url_of(store))
    project.store.migrate()
    return project


@pytest.fixture
def connect():
    callers = []

    def open_caller(kind, url):
        callers.append(Caller(kind, url))
        return callers[-1]

    yield open_caller
    for caller in callers:
        caller.close()


@pytest.fixture
def caller(connect, project, store):
    return connect(DRIVERS[store], project.url)


def waiting(project):
    jobs = [job for page in project.store.pages(("within_5_seconds", State.READY)) for job in page]
    assert project.queue().ready == len(jobs)
    unpack = project.app._core.definition("shop.quick").signature.unpack
    return [[*args, *kwargs.values()][0] for args, kwargs in (unpack(j.payload) for j in jobs)]


@pytest.mark.parametrize(("store", "kind"), KINDS)
def test_only_a_commit_leaves_a_job(project, connect, kind):
    caller, quick = connect(kind, project.url), project.shop.quick
    lost = caller.enqueue(quick, "rolled back")
    caller.rollback()
    kept = caller.enqueue(quick, AWKWARD)
    caller.execute("SAVEPOINT inner_part")
    caller.enqueue(quick, "rolled back to a savepoint")
    caller.execute("ROLLBACK TO SAVEPOINT inner_part")
    assert (waiting(project), kept.state()) == ([], "unknown")
    caller.commit()
    assert (waiting(project), kept.state(), lost.state()) == ([AWKWARD], "ready", "unknown")


@each_kind
def test_many_jobs_share_the_transaction_however_many_batches_they_take(project, connect, kind):
    caller, keys = connect(kind, project.url), [str(n) for n in range(1100)]
    caller.enqueue_many(project.app, map(project.shop.quick.prepare, keys))
    caller.rollback()
    handles = caller.enqueue_many(project.app, map(project.shop.quick.prepare, keys))
    caller.commit()
    assert (len(handles), sorted(waiting(project))) == (1100, sorted(keys))


@each_database
def test_options_hold_inside_a_transaction(project, caller):
    later = project.shop.quick.with_options(connection=caller.connection).with_options(
        delay="1h", priority=4
    )
    [handle] = project.app.enqueue_many([later.prepare("x" * 900_000)])
    caller.commit()
    job = project.store.job(handle.id)
    assert (job.state, job.priority, round(job.due - job.enqueued)) == ("scheduled", 4, 3600)
    assert (project.queue().scheduled, len(job.payload) > 900_000) == (1, True)


@each_database
@pytest.mark.slow
def test_a_job_runs_after_a_late_commit_and_others_go_on_meanwhile(project, caller, store):
    project.set_timing(LEASE=10)
    project.worker()
    caller.enqueue(project.shop.quick, "held")
    until, others = time.monotonic() + 5, 0
    while time.monotonic() < until:
        if store == "sqlite":  # It has one writer at a time.
            time.sleep(0.1)
        else:
            others += 1
            assert project.shop.add.enqueue(others, 1).result("30s") == others + 1
    assert not project.keys("end")
    caller.commit()
    project.wait_for("end", "held", timeout=10)


@each_server
def test_open_transactions_hold_up_neither_each_other_nor_claims_nor_counts(
    project, connect, store
):
    callers = [connect(DRIVERS[store], project.url) for _ in range(3)]
    for n, caller in enumerate(callers * 80):
        caller.enqueue(project.shop.quick, str(n))
    callers[2].commit()
    project.store.heartbeat([Lease("worker", 60, new=True)])
    claimed = project.store.exchange(
        "worker", 1, [], ClaimRequest(500, [("within_5_seconds", 500)])
    )
    project.store.apply([Remove(job.id, job.version) for job in claimed.jobs])
    project.store.apply([Revoke("worker", force=True)])
    assert (len(claimed.jobs), project.queue().ready) == (80, 0)
    callers[0].commit()
    callers[1].rollback()
    assert sorted(map(int, waiting(project))) == list(range(0, 240, 3))


@each_database
def test_djangos_atomic_blocks_decide(project, store):
    script = f"""
        import contextlib, django, pymysql
        from django.conf import settings
        from django.db import connection, transaction
        from shop import quick

        pymysql.install_as_MySQLdb()
        settings.configure(DATABASES={{"default": {django_settings(project.url)}}})
        enqueue = quick.with_options(connection=connection).enqueue
        with transaction.atomic():
            enqueue("outer")
            with contextlib.suppress(KeyError), transaction.atomic():
                enqueue("inner")
                raise KeyError
        with contextlib.suppress(KeyError), transaction.atomic():
            enqueue("failed")
            raise KeyError
        enqueue("with no transaction")
    """
    subprocess.run([sys.executable, "-c", f"if True:{script}"], cwd=project.folder, check=True)
    assert waiting(project) == ["outer", "with no transaction"]


def test_the_first_job_in_a_sqlite_file_may_come_inside_a_transaction(local, connect):
    caller = connect("sqlite3", local.url)
    caller.execute("CREATE TABLE orders (id INTEGER)")
    caller.execute("INSERT INTO orders VALUES (1)")
    caller.enqueue(local.shop.quick, "first")
    caller.commit()
    assert waiting(local) == ["first"]


@pytest.mark.parametrize(
    ("store", "other", "message"),
    [
        ("sqlite", "postgres", "is a PostgreSQL connection, and this app keeps its jobs in SQLite"),
        ("postgres", "mysql", "is a MySQL connection, and this app keeps its jobs in PostgreSQL"),
        ("mysql", "sqlite", "is a SQLite connection, and this app keeps its jobs in MySQL"),
        ("redis", "postgres", "store is not a SQL database"),
    ],
)
def test_a_connection_to_another_kind_of_store_is_refused(project, connect, url_of, other, message):
    with pytest.raises(duly.InvalidArguments, match=message):
        connect(DRIVERS[other], url_of(other)).enqueue(project.shop.quick)


@each_database
def test_a_connection_to_another_database_is_refused_and_stays_usable(project, connect, store):
    name = {"sqlite": "other.db", "postgres": "template1", "mysql": "mysql"}[store]
    caller = connect(DRIVERS[store], f"{project.url.rpartition('/')[0]}/{name}")
    with pytest.raises(duly.InvalidArguments, match=f"leads to .*{name}") as caught:
        caller.enqueue(project.shop.quick)
    assert PASSWORD not in str(caught.value)
    caller.execute("SELECT 1")


@pytest.mark.slow
@pytest.mark.parametrize(("store", "kind"), [("postgres", PostgresServer), ("mysql", MysqlServer)])
def test_a_connection_to_the_same_database_on_another_server_is_refused(
    project, connect, store, kind
):
    with kind() as other:
        duly.App(other.url, namespace=project.namespace)._core.store.migrate()
        with pytest.raises(duly.InvalidArguments, match="leads to another server"):
            connect(DRIVERS[store], other.url).enqueue(project.shop.quick)


@each_server
def test_an_unmigrated_database_is_named_without_spoiling_the_transaction(project, caller):
    project.store.erase()
    with pytest.raises(duly.Error, match="duly migrate"):
        caller.enqueue(project.shop.quick)
    caller.execute("SELECT 1")


def test_what_is_not_a_connection_is_refused_without_showing_it(local):
    engine = sqlalchemy.create_engine(f"postgresql+psycopg://shop:{PASSWORD}@127.0.0.1/shop")
    for wrong, message in [
        (engine, "can't be a sqlalchemy.engine.base.Engine"),
        (f"postgresql://shop:{PASSWORD}@127.0.0.1/shop", "can't be a builtins.str"),
        (False, "can't be a builtins.bool"),
        (sqlalchemy.orm.Session(), "no one engine"),
    ]:
        with pytest.raises(duly.InvalidArguments, match=message) as caught:
            local.shop.quick.with_options(connection=wrong).enqueue()
        assert PASSWORD not in str(caught.value)
    assert not waiting(local)


def test_a_connection_must_be_as_async_as_the_call(local, connect):
    plain = connect("sqlite3", local.url).connection
    with pytest.raises(duly.InvalidArguments, match="Call enqueue"):
        asyncio.run(local.shop.quick.with_options(connection=plain).aenqueue())
    session = connect("sqlalchemy aiosqlite session", local.url).connection
    with pytest.raises(duly.InvalidArguments, match="Await aenqueue"):
        local.shop.quick.with_options(connection=session).enqueue()


@pytest.mark.parametrize("order", [1, -1])
def test_a_batch_with_mixed_connections_is_refused_whole(local, order):
    with closing(sqlite3.connect(local.folder / "duly.db")) as connection:
        inside = local.shop.quick.with_options(connection=connection)
        with pytest.raises(duly.InvalidArguments, match="same connection="):
            local.app.enqueue_many([inside.prepare(), local.shop.quick.prepare()][::order])
        connection.commit()
    assert not waiting(local)


@each_database
def test_middleware_adds_its_headers_inside_a_transaction_too(project, caller):
    class Tag(duly.Middleware):
        @contextmanager
        def enqueue(self, job):
            job.headers["request"] = "é 7"
            yield

    project.app.use(Tag())
    handle = caller.enqueue(project.shop.quick)
    caller.commit()
    assert project.meta(handle).headers == {"request": "é 7"}


CONTROLLED = """
    @app.job(within="5s", unique=True, limits=[duly.Concurrency(1)], fair_by="key")
    def guarded(key: str) -> None:
        note("end", key)

    @app.job(within="5s", unique=duly.Unique(until="start"))
    def reindex(key: str) -> None:
        note("end", key)
"""


@each_kind
def test_a_workflows_key_commits_or_rolls_back_with_the_caller(project, connect, kind):
    shop, caller = project.deploy(CONTROLLED), connect(kind, project.url)

    def start():
        flow = shop.app.workflow("import", key="file-17")
        step = flow.add(shop.quick.prepare("child"), after=flow.add(shop.quick.prepare("parent")))
        begin = flow.astart if caller.is_async else flow.start
        return caller.finish(begin(connection=caller.connection)).id, step.id

    undone, _ = start(), caller.rollback()
    first = start()
    assert start() == first != undone
    caller.commit()
    assert start() == first
    caller.commit()
    assert (project.queue().ready, project.queue().blocked) == (1, 1)


@each_kind
def test_keys_and_workflows_commit_or_roll_back_with_the_caller(project, connect, kind):
    shop, caller = project.deploy(CONTROLLED), connect(kind, project.url)
    once, earlier = shop.quick.with_options(idempotency_key=AWKWARD[:20]), shop.guarded.enqueue("a")

    def enqueue_all():
        assert caller.enqueue(shop.guarded, "a") == earlier
        handles = caller.enqueue_many(shop.app, map(shop.guarded.prepare, "bb"))
        assert handles[0] == handles[1] == caller.enqueue(shop.guarded, "b")
        paid = caller.enqueue(once, "paid")
        assert caller.enqueue(once, "paid") == paid
        flow = shop.app.workflow()
        flow.add(shop.quick.prepare("child"), after=flow.add(shop.guarded.prepare("parent")))
        caller.finish(
            (flow.astart if caller.is_async else flow.start)(connection=caller.connection)
        )
        return handles[0], paid, flow

    before = project.store.all_records("")
    enqueue_all(), caller.rollback()
    assert (project.store.all_records(""), project.queue().blocked) == (before, 1)
    unique, paid, flow = enqueue_all()
    caller.commit()
    assert (shop.guarded.enqueue("b"), once.enqueue("again")) == (unique, paid)
    project.worker()
    project.wait_clean()
    assert (sorted(project.keys("end")), flow.state()) == (
        ["a", "b", "child", "paid", "parent"],
        "done",
    )


@each_server
@pytest.mark.parametrize("commits", [True, False])
def test_of_two_transactions_with_one_key_the_second_waits_for_the_first(
    project, connect, caller, store, commits
):
    job, rival = project.deploy(CONTROLLED).guarded, connect(DRIVERS[store], project.url)
    rival.execute("SELECT 1")
    first = caller.enqueue(job, "a")
    with ThreadPoolExecutor() as pool:
        second = pool.submit(job.with_options(connection=rival.connection).enqueue, "a")
        assert not wait([second], 0.3).done
        caller.commit() if commits else caller.rollback()
        assert (second.result() == first) == commits
    rival.commit()
    assert project.queue().blocked == 1


@each_server
def test_a_job_that_is_unique_until_its_start_waits_for_the_commit(project, caller):
    shop = project.deploy(CONTROLLED)
    assert shop.reindex.enqueue("a") == caller.enqueue(shop.reindex, "a")
    project.worker()
    assert (shop.add.enqueue(1, 2).result("30s"), project.keys("end")) == (3, [])
    caller.commit()
    project.wait_for("end")


@each_server
def test_an_open_transaction_that_met_a_unique_job_holds_up_no_worker(project, caller):
    shop = project.deploy(CONTROLLED)
    assert shop.guarded.enqueue("a") == caller.enqueue(shop.guarded, "a")
    project.worker()
    project.wait_for("end")
    assert shop.add.enqueue(1, 2).result("30s") == 3
    project.wait_clean()


@each_server
def test_a_transaction_that_takes_a_running_jobs_key_or_pins_a_limited_one_stalls_nothing(
    project, caller
):
    shop = project.deploy("""
        @app.job(within="5s", keep="1h", unique=duly.Unique(until="start"),
                 limits=[duly.Concurrency(1, key="key")])
        def reindex(key: str) -> None:
            begin(key)
            pass_gate("main")
    """)
    pinned, running = shop.reindex.enqueue("pinned"), shop.reindex.enqueue("running")
    assert caller.enqueue(shop.reindex, "pinned") == pinned
    project.worker()
    project.wait_for("start", "running")
    again = caller.enqueue(shop.reindex, "running")
    project.open_gate()
    running.result("30s"), shop.reindex.enqueue("other").result("30s")
    assert pinned.state() == "blocked"
    caller.commit()
    pinned.result("30s"), again.result("30s"), project.wait_clean()


@each_kind
def test_the_earlier_time_wins_in_a_transaction_if_it_commits(project, connect, kind):
    shop, caller = project.deploy(CONTROLLED), connect(kind, project.url)
    first = shop.reindex.with_options(delay="2d", expires="3d").enqueue("a")
    assert caller.enqueue(shop.reindex, "a") == first
    caller.rollback()
    assert first.state() == "scheduled"
    assert caller.enqueue(shop.reindex.with_options(delay="1d"), "a") == first
    assert caller.enqueue(shop.reindex, "a") == first
    calls = shop.reindex.with_options(delay="2d").prepare("b"), shop.reindex.prepare("b")
    second, same = caller.enqueue_many(shop.app, calls)
    caller.commit()
    assert (first.state(), second.state(), same) == ("ready", "ready", second)
    assert (project.queue().ready, project.queue().scheduled) == (2, 0)
    assert project.meta(first).expires is None


@pytest.mark.parametrize(
    "store", ["sqlite", *(pytest.param(it, marks=pytest.mark.slow) for it in ("postgres", "mysql"))]
)
def test_a_unique_job_can_enqueue_its_successor_in_a_transaction(project, store):
    shop = project.deploy(f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})

        @app.job(within="5s", unique=True)
        def poll() -> None:
            from tests.support.connections import Caller

            note("end")
            if (HERE / "ledger").read_text().count("\\n") < 3:
                caller = Caller({DRIVERS[store]!r}, SETTINGS["url"])
                caller.enqueue(poll), caller.commit(), caller.close()
    """)
    shop.poll.enqueue()
    project.worker()
    project.wait_for("end", count=3)
    project.wait_clean()


REFUSALS = {
    "sqlite": [
        """CREATE TRIGGER refuse BEFORE INSERT ON "duly:{0}:jobs"
        BEGIN SELECT RAISE(ABORT, 'disk full'); END""",
        "DROP TRIGGER refuse",
    ],
    "postgres": [
        "ALTER TABLE duly_{0}.jobs ADD CONSTRAINT refuse CHECK (false) NOT VALID",
        "ALTER TABLE duly_{0}.jobs DROP CONSTRAINT refuse",
    ],
    "mysql": [
        """CREATE TRIGGER refuse_{0} BEFORE INSERT ON duly_{0}_jobs FOR EACH ROW
        SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'disk full'""",
        "DROP TRIGGER refuse_{0}",
    ],
}


@each_kind
@pytest.mark.parametrize("mode", ["autocommit", "transaction"])
def test_a_failed_enqueue_leaves_no_key_whatever_the_caller_commits(
    project, connect, store, kind, mode
):
    admin, caller = connect(DRIVERS[store], project.url), connect(f"{kind} {mode}", project.url)
    refuse, allow = (sql.format(project.namespace) for sql in REFUSALS[store])
    once = project.shop.quick.with_options(idempotency_key="ride-7")
    admin.execute(refuse), admin.commit()
    with pytest.raises(Exception, match=r"disk full|refuse"):
        caller.enqueue(once, "lost")
    caller.commit()
    admin.execute(allow), admin.commit()
    handle = caller.enqueue(once, "paid")
    if mode == "transaction":
        caller.commit()
    assert (handle.state(), waiting(project)) == ("ready", ["paid"])


@each_database
def test_a_begin_on_a_connection_in_autocommit_is_a_transaction(project, connect, store):
    caller = connect(f"{DRIVERS[store]} autocommit", project.url)
    caller.execute("BEGIN")
    caller.enqueue(project.shop.quick.with_options(idempotency_key="k"), "undone")
    caller.execute("ROLLBACK")
    assert (waiting(project), project.store.all_records("once/")) == ([], {})


def test_an_interrupted_enqueue_leaves_the_connection_in_autocommit(local, connect, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    caller = connect("sqlite3 autocommit", local.url)
    monkeypatch.setattr("duly.stores.sql.writer.insertion", interrupt)
    with pytest.raises(KeyboardInterrupt):
        caller.enqueue(local.shop.quick.with_options(idempotency_key="k"))
    assert (caller.connection.in_transaction, local.store.all_records("once/")) == (False, {})


@pytest.mark.parametrize("store", ["mysql"])
@pytest.mark.parametrize(
    "setting",
    ["sql_mode = 'ORACLE'", "sql_mode = 'EMPTY_STRING_IS_NULL'", "sql_select_limit = 0"],
)
def test_a_callers_session_settings_change_nothing(project, caller, shared_mysql, setting):
    if "sql_mode" in setting and not shared_mysql.is_mariadb:
        pytest.skip("only MariaDB has this mode")
    once = project.shop.quick.with_options(idempotency_key="k")
    project.store.apply([Put(f"once/shop.quick/{digest({'': 'k'}, None)}", "lapsed", ttl=0)])
    caller.execute(f"SET {setting}")
    handle = caller.enqueue(once, "first")
    caller.commit()
    assert (once.enqueue("again"), waiting(project)) == (handle, ["first"])


@each_kind
def test_an_enqueue_that_is_interrupted_leaves_no_key(project, connect, kind, monkeypatch):
    def interrupt(*_):
        raise TimeoutError

    caller, once = connect(kind, project.url), project.shop.quick.with_options(idempotency_key="k")
    with monkeypatch.context() as patch:
        patch.setattr(type(project.store._transactional()), "add", interrupt)
        with pytest.raises(TimeoutError):
            caller.enqueue(once, "lost")
    caller.commit()
    assert (once.enqueue("paid").state(), waiting(project)) == ("ready", ["paid"])


@pytest.mark.slow
def test_in_autocommit_an_enqueue_is_flushed_whatever_the_server_says(project_on, connect):
    with PostgresServer("synchronous_commit=off", "wal_writer_delay=10s") as server:
        project = project_on(server.url)
        caller = connect("psycopg autocommit", server.url)
        for number in range(20):
            caller.enqueue(project.shop.quick, str(number))
        server.kill(), server.start()
        assert len(waiting(project)) == 20


@each_kind
def test_a_worker_announces_each_committed_job_once(project, connect, kind):
    caller, core, events = connect(kind, project.url), project.app._core, []
    project.app.on("enqueued")(events.append)
    quick, keys = project.shop.quick, [AWKWARD, "x" * 900_000, "b"]
    caller.enqueue(quick, "rolled back")
    caller.rollback()
    calls = [quick.with_options(idempotency_key=key[:1]).prepare(key) for key in [*keys, "b"]]
    handles = caller.enqueue_many(project.app, calls)
    caller.commit()
    for _ in range(2):
        NoticeReader(core).step()
    assert [(it.id, it.arguments["key"]) for it in events] == [
        (handle.id, key) for handle, key in zip(handles, keys, strict=False)
    ]
    assert not project.store.all_records("notice/")
