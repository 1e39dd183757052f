import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

import duly
from duly.model.changes import Admit, Insert, Move, Put, Remove
from duly.model.jobs import State
from duly.model.terms import Term
from duly.stores import open_store
from duly.stores.backoff import Backoff
from duly.stores.postgres import notifier
from duly.stores.postgres.connection import PostgresConnection
from duly.stores.postgres.notifier import Listener, Notifier
from duly.stores.postgres.options import read_url
from duly.stores.protocol import ClaimRequest, Lease
from tests.support.connections import Caller
from tests.support.databases import Pgbouncer, PostgresServer
from tests.support.load import Load, refusal_in_time
from tests.support.manual import statements_in
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

LISTENERS = "SELECT pid FROM pg_stat_activity WHERE strpos(query, %s) = 1"


@pytest.fixture
def server(shared_postgres):
    return shared_postgres


@pytest.fixture
def store(server, namespace):
    with closing(open_store(server.url, namespace)) as store:
        store.migrate()
        yield store


def listeners(server, namespace):
    return [pid for (pid,) in server.sql(LISTENERS, f'LISTEN "duly_{namespace}"')]


def stop_retrying(monkeypatch):
    monkeypatch.setattr("duly.stores.server._BACKOFF", Backoff((0,), max_attempts=1))


@pytest.mark.slow
def test_everything_works_through_pgbouncer(server, project_on):
    with Pgbouncer(server, connections=3) as pooler:
        project = project_on(pooler.url)
        failing = project.shop.fail.enqueue("bad")
        with Load(project) as load:
            load.flow(300)
            with closing(Caller("psycopg", pooler.url)) as caller:
                for _ in range(10):  # More than psycopg runs a statement before preparing it.
                    added = caller.enqueue(project.shop.add, 1, 2)
                    caller.commit()
            assert added.result("30s") == 3
        project.wait_state(failing, "dead")
        assert project.json("dead", "purge", "--all")
        load.check()
        assert (load.errors, load.repeats()) == ([], 0)
        project.shop.quick.enqueue("found by polling")
        project.wait_for("end", "found by polling")
        # What Duly left on a pooled connection would reach the application's own queries.
        left = """SELECT (SELECT count(*) FROM pg_listening_channels())
            + (SELECT count(*) FROM pg_prepared_statements)
            + (SELECT count(*) FROM pg_settings WHERE source = 'session'
                AND name NOT IN ('application_name', 'client_encoding'))"""
        assert [pooler.sql(left) for _ in range(9)] == [[(0,)]] * 9


@pytest.mark.slow
def test_restarting_pgbouncer_under_load_loses_no_job(server, project_on):
    with Pgbouncer(server) as pooler:
        project = project_on(pooler.url)
        with Load(project) as load:
            for _ in range(3):
                load.flow()
                pooler.kill()
                assert pooler.start()
            load.flow()
        load.check()
        assert (load.repeats(), load.kept_its_processes()) == (0, True)


def test_a_waiter_polls_while_the_listener_is_dead_and_it_comes_back(
    server, store, namespace, monkeypatch
):
    monkeypatch.setattr(notifier, "_RECONNECT", 600)
    wanted = ClaimRequest(1, [("q", 1)])
    assert not store.wait(wanted, 0)
    [first] = listeners(server, namespace)
    server.sql("SELECT pg_terminate_backend(%s)", first)
    wait_until(lambda: not listeners(server, namespace), "the listener to die")
    store.apply([Insert("a", "q", "job", delay=0.2)])
    assert (store.wait(wanted, 30), listeners(server, namespace)) == (True, [])

    store._listener._connect_at = 0
    store.wait(wanted, 0)
    assert len(listeners(server, namespace)) == 1


def test_an_enqueue_wakes_a_listener_of_its_queue_only(server, store, namespace):
    listener = Listener(
        "test", lambda: PostgresConnection(read_url(server.url)), f"duly_{namespace}"
    )
    with closing(listener), listener.listening(["q"]) as wait:
        store.apply([Insert("a", "other", "job")])
        assert not wait(0.05)
        store.apply([Insert("b", "q", "job")])
        assert wait(30)


def test_a_writer_notifies_only_a_queue_that_it_has_left_alone_for_a_moment(monkeypatch, clock):
    monkeypatch.setattr(notifier, "time", SimpleNamespace(monotonic=clock))
    writer = Notifier("channel")

    def notified(pause, *queues):
        clock.advance(pause)
        with writer.requests({*queues}) as requests:
            return [queue for _, (_, queue) in requests]

    assert notified(0, "q") == ["q"]
    assert [notified(0.01, "q") for _ in range(5)] == [[]] * 5
    assert notified(0.01, "q", "other") == ["other"]
    assert notified(0.05, "q") == ["q"]


def test_a_notification_that_fails_is_logged_once_and_costs_no_job(store, caplog):
    store._notifier._channel = "too long" * 10  # So that every NOTIFY fails.
    assert store.apply([Insert("a", "q", "job")])
    assert store.apply([Insert("b", "other", "job")])
    assert [job.state for job in store.read(["a", "b"])] == [State.READY] * 2
    [message] = caplog.messages
    assert "channel name too long" in message


def test_a_lock_that_is_soon_let_go_is_waited_out_and_one_that_stays_is_named(
    server, store, namespace, monkeypatch
):
    with server.connect() as holder:
        holder.execute(f'LOCK "duly_{namespace}".records IN EXCLUSIVE MODE')
        stop_retrying(monkeypatch)
        error = refusal_in_time(lambda: store.apply([Put("key", "")]))
        monkeypatch.undo()
        assert ("pg_locks" in str(error), error.uncertain) == (True, False)
        threading.Timer(0.7, holder.rollback).start()  # After one attempt has timed out.
        assert store.apply([Put("key", "")])


def test_an_optional_admission_is_refused_behind_a_job_that_is_not_due(store):
    store.apply(
        [Insert("a", "q", "job", lane="lane"), Insert("b", "q", "job", lane="lane", delay=60)]
    )
    admits = [[Admit("lane", (f"permit-{n}",), optional=True)] for n in range(3)]
    assert store.apply_each(admits) == [True, False, False]


def test_terms_are_found_beside_any_bytes_and_in_large_payloads(store):
    payloads = {
        "accent": "é123 Straße".encode(),
        "escape": b"\\303\\251 4123",
        "large": b"x" * 2**20 + b"\xff123 STRA\xc3\x9fE",
        "zero": b"\x00123",
    }
    store.apply([Insert(job_id, "q", "job", payload) for job_id, payload in payloads.items()])

    def passed_by_the_server(term):
        jobs = store._read(lambda db: list(db.find_matching([*payloads], [term])))
        return sorted(job.id for job in jobs)

    assert passed_by_the_server(Term("123", whole=True)) == ["accent", "large", "zero"]
    assert passed_by_the_server(Term("straße", whole=True)) == ["accent", "large"]
    assert passed_by_the_server(Term("é")) == ["accent"]
    assert passed_by_the_server(Term("3\\251")) == ["escape"]
    choices = Term("é123", whole=True), Term("412", whole=True), Term("X" * 150)
    assert passed_by_the_server(Term("123", one_of=choices)) == ["accent", "large"]
    choices = Term("123 straße", whole=True), Term("absent")
    assert passed_by_the_server(Term("123", one_of=choices)) == ["accent", "large"]


def churn(store):
    for turn in range(1, 21):
        store.apply([Insert(f"{turn}-{n}", "q", "job") for n in range(500)])
        jobs = store.exchange("worker", 2 * turn, [], ClaimRequest(500, [("q", 500)])).jobs
        outcomes = [[Remove(job.id, job.version)] for job in jobs]
        store.exchange("worker", 2 * turn + 1, outcomes, ClaimRequest(0, []))


def test_a_job_handed_back_behind_the_dead_rows_of_an_old_snapshot_is_not_starved(server, store):
    store.heartbeat([Lease("worker", 600, new=True)])
    with server.connect() as report:
        report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        store.apply([Insert("first", "q", "job")])
        [first] = store.exchange("worker", 1, [], ClaimRequest(1, [("q", 1)])).jobs
        churn(store)
        turns = iter(range(100, 10**6))

        def claim():
            store.apply([Insert(f"new-{next(turns)}-{n}", "q", "job") for n in range(2)])
            return store.exchange("worker", next(turns), [], ClaimRequest(1, [("q", 1)])).jobs[0].id

        wait_until(lambda: claim() and store._cursors.floors(), "claims to skip the dead rows")
        store.apply([Insert("urgent", "q", "job", priority=1)])
        assert claim() == "urgent"
        store.apply([Move(first.id, first.version, State.READY)])
        wait_until(lambda: claim() == "first", "the job that was handed back")


@pytest.mark.slow
def test_an_old_snapshot_is_named_and_the_tables_level_off_once_it_ends(project_on):
    with PostgresServer("autovacuum_naptime=1") as server:
        project = project_on(server.url)
        project.set_timing(HEALTH_CHECK=0.2)
        worker, store, schema = project.worker(), project.store, f'"duly_{project.namespace}"'
        with server.connect(application_name="yearly-report") as report:
            report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            # Ten minutes' worth of transactions, without the ten minutes.
            server.sql("""DO $$ BEGIN FOR n IN 1..110000 LOOP
                PERFORM txid_current(), set_config('synchronous_commit', 'off', true); COMMIT;
                END LOOP; END $$""")
            for n in range(1, 21):
                project.app.enqueue_many(project.shop.quick.prepare() for _ in range(1000))
                wait_until(lambda: not store.stats().queues, f"batch {n} to drain")
            [warning] = [line for line in worker.lines() if "old snapshot" in line["message"]]
            assert "yearly-report" in warning["message"]
        vacuumed = f"""SELECT n_dead_tup < 2500 FROM pg_stat_user_tables
            WHERE relid = '{schema}.jobs'::regclass"""
        sizes = []
        for _ in range(4):
            wait_until(lambda: server.sql(vacuumed) == [(True,)], "a vacuum", 60)
            sizes += server.sql(f"SELECT pg_relation_size('{schema}.jobs')")
            project.app.enqueue_many(project.shop.quick.prepare() for _ in range(5000))
            wait_until(lambda: not store.stats().queues, "the batch to drain")
        assert (len(set(sizes)), store.warnings()) == (1, [])


@pytest.mark.slow
def test_the_documented_grants_are_enough_to_work(server, project_on, namespace):
    server.sql(f"CREATE USER {namespace} PASSWORD '{PASSWORD}'")
    project = project_on(server.url)
    project.connect_to(server.url.replace("//shop", f"//{namespace}"))
    assert "docs/postgres.md" in project.refusal("status", status=1)
    grants = statements_in("postgres.md").replace("shop_worker", namespace)
    server.sql(grants.replace("duly_default", f"duly_{namespace}"))
    project.deploy()
    project.cli("migrate")
    project.worker()
    assert project.shop.add.enqueue(1, 2).result("30s") == 3


def test_a_read_only_server_is_named(server, store, namespace, monkeypatch):
    stop_retrying(monkeypatch)
    url = f"{server.url}?options=-cdefault_transaction_read_only%3Don"
    with closing(open_store(url, namespace)) as replica:
        error = refusal_in_time(lambda: replica.apply([Put("key", "")]))
        assert ("read-only" in str(error), replica.stats().queues) == (True, {})


def test_a_database_whose_encoding_would_refuse_text_is_refused(server, namespace):
    server.sql(f"CREATE DATABASE {namespace} ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(duly.Error, match="UTF8"):
        open_store(f"{server.url.rpartition('/')[0]}/{namespace}", namespace).migrate()


def test_a_claim_gives_a_job_as_it_is_stored_whatever_its_text(store):
    odd = '["\\,\n\té]'
    job = Insert(odd, "q", odd, bytes(range(256)), priority=-3, tenant=odd, meta=odd)
    store.apply([job])
    store.heartbeat([Lease("owner", 60, new=True)])
    claimed = store.exchange("owner", 1, [], ClaimRequest(1, [("q", 1)])).jobs
    assert (len(claimed), claimed) == (1, store.read([odd]))
