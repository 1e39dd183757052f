import contextlib
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import bson
import dns.exception
import dns.name
import dns.resolver
import pytest
from pymongo.errors import OperationFailure

import duly
from duly.model.changes import Append, CountDown, Drop, Insert, Move, Put, Remove, Revoke
from duly.model.jobs import State
from duly.model.terms import Term
from duly.runtime import timing
from duly.stores import open_store
from duly.stores.backoff import WriteNumbers
from duly.stores.mongodb import stalled_transactions, terms
from duly.stores.mongodb.reader import MongoReader
from duly.stores.mongodb.store import MongoStore
from duly.stores.protocol import ClaimRequest, Lease
from tests.support.load import Load, refusal_in_time
from tests.support.mongo import Mongod, MongoServer, ReplicaSet
from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

WRITE_CONFLICT = 112
TOO_LARGE_FOR_CACHE = 388


@pytest.fixture
def server(shared_mongodb):
    return shared_mongodb


@pytest.fixture
def own_server():
    with MongoServer() as server:
        yield server


@pytest.fixture
def database(server):
    with server.connect() as client:
        yield client.shop


@pytest.fixture
def store(server, namespace, clock):
    with closing(MongoStore(server.url, namespace, clock)) as store:
        store.migrate()
        yield store


@pytest.fixture
def proxy(server):
    with closing(Proxy(server.port)) as proxy:
        proxy.url = server.url.replace(str(server.port), str(proxy.port)) + "?directConnection=true"
        yield proxy


def test_a_worker_runs_and_retries_jobs_and_keeps_the_dead(server, project_on):
    project = project_on(server.url)
    failing = project.shop.fail.enqueue("bad")
    later = project.shop.add.with_options(delay=0.3).enqueue(1, 2)
    worker = project.worker()
    assert later.result("30s") == 3
    project.wait_state(failing, "dead")
    assert (project.charges(failing), worker.stop(), project.store.warnings()) == ((2, 0), 0, [])


def test_an_unmigrated_database_and_a_newer_format_are_refused(server, database, namespace):
    with closing(open_store(server.url, namespace)) as store:
        calls = [
            store.now,
            store.stats,
            lambda: store.exchange("a", 1, [], ClaimRequest(1, [("q", 1)])),
        ]
        for call in calls:
            with pytest.raises(duly.Error, match="Run `duly migrate`"):
                call()
        store.migrate()
        database[f"duly_{namespace}.format"].update_one({}, {"$set": {"version": 99}})
        for call in (*calls, store.migrate):
            with pytest.raises(duly.Error, match="format version 99"):
                call()


def test_migrations_at_the_same_moment_all_succeed(server, namespace):
    stores = [open_store(server.url, namespace) for _ in range(8)]
    start = threading.Barrier(len(stores))

    def migrate(store):
        with closing(store):
            start.wait()
            store.migrate()
            return store.apply([Insert("only", "q", "job")])

    with ThreadPoolExecutor(len(stores)) as threads:
        assert sum(threads.map(migrate, stores)) == 1


def test_a_standalone_server_is_told_how_to_become_a_replica_set():
    with Mongod() as server, closing(open_store(server.url, "default")) as store:
        for call in (store.migrate, store.now, lambda: store.apply([Put("key", "")])):
            with pytest.raises(duly.Error, match=r"standalone.*--replSet rs0.*rs\.initiate\(\)"):
                call()


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "query"), [([], "?replicaSet=rs0"), (["replSet=rs0"], "")])
def test_so_is_one_that_is_half_way_there(settings, query):
    with Mongod(*settings) as server, closing(open_store(server.url + query, "default")) as store:
        assert "rs.initiate()" in str(refusal_in_time(store.migrate))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("@", "-wrong@", "Check the URL's user, password and authSource"),
        ("//.*@", "//", "a user with the readWrite role"),
        ("/shop$", "/other?authSource=shop", "a user with the readWrite role"),
        ("@", "/more@", "escape any"),
        ("@", "@more@", "escape any"),
        ("@.*", "", "can't be read"),
        (r":\d+/", ":port/", "can't be read"),
        ("$", "?colour=blue", "options"),
        ("$", f"?tlsCAFile=missing.pem&tlsCertificateKeyFilePassword={PASSWORD}", "options"),
    ],
)
def test_a_mistaken_url_is_explained_without_its_password(server, old, new, message):
    with pytest.raises(duly.Error, match=message) as caught:
        duly.App(re.sub(old, new, server.url, count=1)).get("id")
    assert PASSWORD not in "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.slow
def test_an_srv_url_finds_its_hosts_once_the_name_server_answers(
    server, store, namespace, monkeypatch
):
    def look_up(name, kind, **_):
        if not answering:
            raise dns.exception.Timeout
        if kind != "SRV":
            raise dns.resolver.NoAnswer
        return [SimpleNamespace(target=dns.name.from_text("a.shop.test"), port=server.port)]

    answering, addresses = False, socket.getaddrinfo
    monkeypatch.setattr(dns.resolver, "resolve", look_up)
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: addresses("127.0.0.1", *a, **k))
    store.apply([Put("key", "value")])
    url = f"mongodb+srv://shop:{PASSWORD}@db.shop.test/shop?tls=false"
    with closing(duly.App(url, namespace=namespace)._core.store) as found:
        assert "can't be reached" in str(refusal_in_time(found.now))
        answering = True
        assert found.record("key") == "value"


def test_only_a_user_who_may_monitor_gets_the_servers_metrics(server, store, namespace):
    url = server.add_user(namespace, "read", {"role": "clusterMonitor", "db": "admin"})
    with closing(open_store(url, namespace)) as monitor:
        server_metrics = monitor.server_metrics()
        assert 0 < server_metrics.clients < server_metrics.client_limit
        error = refusal_in_time(lambda: monitor.apply([Insert("a", "q", "job", b"private")]))
    assert (store.server_metrics().clients, error.uncertain) == (None, False)
    assert "readWrite" in str(error)


def test_a_write_waits_for_a_majority_and_the_journal_whatever_the_url_says(proxy, namespace):
    url = f"{proxy.url}&w=0&journal=false&readPreference=secondary"
    with closing(open_store(url, namespace)) as store:
        store.migrate()
        proxy.lose_reply_to(bson.encode({"writeConcern": {"j": True, "w": "majority"}})[4:-1])
        assert store.apply([Insert("a", "q", "job")])
        assert (proxy.lost, store.job("a").state) == (1, "ready")


def test_a_forked_process_leaves_its_parents_connections_alone(server, project_on):
    project = project_on(server.url)
    script = """if True:
        import os, sys
        from shop import quick
        quick.enqueue()
        children = [os.fork() or sys.exit(not [quick.enqueue() for _ in range(20)]) for _ in "abc"]
        [quick.enqueue() for _ in range(20)]
        assert not any(os.waitpid(child, 0)[1] for child in children)
        quick.enqueue()
    """
    subprocess.run([sys.executable, "-c", script], cwd=project.folder, check=True)
    assert project.queue().ready == 82


def test_a_commit_whose_reply_is_lost_is_applied_once(proxy, store, namespace):
    store.apply([Put("count", "5"), Insert("a", "q", "job", enqueued=1)])
    with closing(open_store(proxy.url, namespace)) as far:
        far.heartbeat([Lease("worker", 60, new=True)])

        def run_it():
            wait_until(lambda: store.apply([Remove("b", 1)]), "the commit")

        proxy.lose_reply_to(b"commitTransaction", before_cutting=run_it)
        assert far.apply([Insert("b", "q", "job"), CountDown("count"), Append("x", b'["x",1]')])
        proxy.lose_reply_to(b"commitTransaction")
        ended = [[Append("x", b'["x",2]')]]
        claimed = far.exchange("worker", 1, ended, ClaimRequest(2, [("q", 2)])).jobs
    assert store.history.read(["x"]) == {"x": [b'["x",1]', b'["x",2]']}
    assert (proxy.lost, store.record("count"), store.job("b")) == (2, "4", None)
    assert [job.id for job in claimed] == [job.id for job in store.jobs_of("worker")] == ["a"]


@pytest.mark.parametrize("can_convert", [True, False])
def test_a_search_filters_in_the_server_if_that_can_read_payloads(store, monkeypatch, can_convert):
    if not can_convert:  # A server before 8.0 refuses `format` as this one refuses any other name.
        unknown = {"$convert": {"input": "$payload", "to": "string", "no_such_argument": 1}}
        monkeypatch.setattr(terms, "_PAYLOAD", unknown)
    store.apply([Insert(f"j{n}", "q", "job", b"[%d]" % n) for n in range(20)])
    with patch.object(MongoReader, "job", autospec=True, side_effect=MongoReader.job) as loaded:
        found = store.search(("q", State.READY), [Term("7", whole=True)]).jobs
    assert ([job.id for job in found], loaded.call_count) == (["j7"], 1 if can_convert else 20)


def test_a_commit_that_the_driver_gave_up_on_is_not_applied_again(server, store):
    store.apply([Put("count", "5")])
    fault = {"code": 11601, "errmsg": "interrupted"}
    data = {"failCommands": ["commitTransaction"], "writeConcernError": fault}
    server.command("configureFailPoint", "failCommand", mode={"times": 1}, data=data)
    assert store.apply([Insert("a", "q", "job"), CountDown("count")])
    assert store.record("count") == "4"


@pytest.mark.slow
def test_an_enqueue_that_is_never_answered_gives_the_jobs_id(proxy, project_on):
    project = project_on(proxy.url)
    proxy.lose_reply_to(b"commitTransaction", times=10**6)
    error = refusal_in_time(project.shop.quick.enqueue)
    proxy.lose_reply_to(None)
    assert (project.app.get(error.job_id).state(), project.queue().ready) == ("ready", 1)


@pytest.mark.parametrize(
    ("change", "rival"),
    [
        (Put("key", "same", expect="same"), Drop("key")),
        (Drop("absent", expect=None), Put("absent", "")),
        (Move("a", 1, State.RUNNING, owner="worker"), Revoke("worker", force=True)),
    ],
)
def test_a_condition_still_holds_at_the_commit(store, change, rival):
    store.apply([Put("key", "same"), Insert("a", "q", "job")])
    store.heartbeat([Lease("worker", 60, new=True)])
    rivals = [[rival]]

    def overtaken(db):
        while rivals:  # After the snapshot was taken.
            assert store.apply(rivals.pop())
        return db.apply_each([[change]])

    assert store._write(overtaken) == [False]


@pytest.mark.parametrize("writers", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_racing_writers_all_get_through_and_the_counts_stay_exact(
    store, database, clock, namespace, writers
):
    store.apply([Put("left", "1000"), Put("right", "1000")])

    def work(me):
        store.heartbeat([Lease(me, 60, new=True)])
        outcomes, claimed = [], []
        for turn in range(1, 11):
            jobs = [Insert(f"{me}-{turn}-{n}", "q", "job", tenant=me) for n in range(3)]
            assert store.apply([CountDown("left"), CountDown("right"), *jobs])
            answer = store.exchange(me, turn, outcomes, ClaimRequest(2, [("q", 2)]))
            outcomes = [[Move(job.id, job.version, State.DEAD)] for job in answer.jobs]
            claimed += [job.id for job in answer.jobs]
        assert store.apply([*(group[0] for group in outcomes), Revoke(me, force=True)])
        return claimed

    with ThreadPoolExecutor(writers) as threads:
        claimed = [job for some in threads.map(work, "abcdefgh"[:writers]) for job in some]
    left = str(1000 - 10 * writers)
    assert (len(set(claimed)), store.records("")) == (20 * writers, {"left": left, "right": left})
    clock.advance(3600)
    store.purge()
    assert store.stats().queues["q"].counts == {"ready": 10 * writers, "dead": 20 * writers}
    assert database[f"duly_{namespace}.receipts"].distinct("_id") == ["claims/q", "upkeep"]


def test_the_receipts_of_many_short_lived_producers_are_folded_with_no_worker(
    store, database, clock, namespace, monkeypatch
):
    monkeypatch.setattr("duly.stores.tables.store._MOST_SURPLUS_COUNTS", 5)
    for n in range(6):
        store._numbers = WriteNumbers()
        store.apply([Insert(str(n), "q", "job")])
    clock.advance(3600)
    assert [store.stats().queues["q"].counts for _ in "ab"] == [{"ready": 6}] * 2
    assert database[f"duly_{namespace}.receipts"].count_documents({}) == 1


def test_receipts_that_cannot_be_folded_are_logged_once(
    server, store, clock, namespace, monkeypatch, caplog
):
    monkeypatch.setattr("duly.stores.tables.store._MOST_SURPLUS_COUNTS", 0)
    store.apply([Insert("a", "q", "job")])
    clock.advance(3600)
    with closing(MongoStore(server.add_user(namespace, "read"), namespace, clock)) as reader:
        assert [reader.stats().queues["q"].counts for _ in "ab"] == [{"ready": 1}] * 2
    assert caplog.text.count("can't be compacted") == 1


def test_claims_and_stats_cost_no_more_with_twice_the_backlog_and_tenants(server, store):
    def examined(call):
        def total():
            counters = server.command("serverStatus")["metrics"]["queryExecutor"]
            return counters["scanned"] + counters["scannedObjects"]

        before = total()
        call()
        return total() - before

    store.heartbeat([Lease("worker", 60, new=True)])
    wanted, costs = ClaimRequest(5, [("q", 5)]), []
    for turn in (1, 2):
        store.apply(
            [Insert(f"{turn}r{n}", "q", "job", tenant=f"{turn}-{n}") for n in range(11_100)]
        )
        store.apply([Insert(f"{turn}b{n}", "q", "job", lane=f"l{n % 3}") for n in range(1000)])
        calls = [
            partial(store.exchange, "worker", turn, [], wanted),
            partial(store.wait, wanted, 0),
            partial(store.lanes, ""),
            partial(store.scan, ("q", State.READY), (store.now(), "1r5"), 5),
            partial(store.heartbeat, [Lease("worker", 60)]),
            store.stats,
        ]
        costs.append([examined(call) for call in calls])
    assert costs[1] == pytest.approx(costs[0], abs=50)
    assert max(costs[1][:-1]) < 100


def test_a_call_too_large_for_the_cache_is_split_between_groups_and_never_inside_one(server, store):
    def too_large(times):
        data = {"failCommands": ["insert"], "errorCode": TOO_LARGE_FOR_CACHE}
        server.command("configureFailPoint", "failCommand", mode={"times": times}, data=data)

    store.heartbeat([Lease("worker", 60, new=True)])
    too_large(1)
    error = refusal_in_time(lambda: store.apply([Insert(name, "q", "job") for name in "ab"]))
    assert ("cacheSizeGB" in str(error), error.uncertain, store.job("a")) == (True, False, None)
    too_large(1)
    assert store.apply_each([[Insert(name, "q", "job")] for name in "abac"]) == [1, 1, 0, 1]
    too_large(1)
    outcomes = [[Insert(name, "q", "job")] for name in "dcef"]
    for _ in range(2):
        answer = store.exchange("worker", 1, outcomes, ClaimRequest(1, [("q", 1)]))
        assert (answer.refused, [job.id for job in answer.jobs]) == ([1], ["a"])
    assert store.stats().queues["q"].counts == {"ready": 5, "running": 1}


STALLED_CLAIM = """
import os, signal
from shop import app
from duly.stores.mongodb.writer import MongoWriter
from duly.stores.protocol import Lease, ClaimRequest

def flush_and_freeze(db):
    flush(db)
    MongoWriter.flush = flush
    print(flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)

store, flush = app._core.store, MongoWriter.flush
store.heartbeat([Lease("stalled", 600, new=True)])
MongoWriter.flush = flush_and_freeze
print(len(store.exchange("stalled", 1, [], ClaimRequest(1, [("within_5_seconds", 1)])).jobs))
"""


@contextlib.contextmanager
def stalled_claim(project):
    """A process that has taken the first job, and is frozen just before its commit."""
    command = [sys.executable, "-c", STALLED_CLAIM]
    with subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def claim(store):
    store.heartbeat([Lease("live", 600, new=True)])
    return store.exchange("live", 1, [], ClaimRequest(1, [("within_5_seconds", 1)])).jobs


@pytest.mark.parametrize("killed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_client_that_stops_inside_a_transaction_holds_nobody_up_for_long(
    server, project_on, killed
):
    project = project_on(server.url)
    job = project.shop.quick.enqueue()
    with stalled_claim(project) as process:
        if killed:
            process.kill()
        # The call would raise after a few seconds, and the server would wait a minute.
        with patch.object(stalled_transactions, "_kill", wraps=stalled_transactions._kill) as kill:
            assert [found.id for found in claim(project.store)] == [job.id]
        assert kill.called
        process.send_signal(signal.SIGCONT)
        assert process.communicate()[0] == (b"" if killed else b"0\n")
    assert project.store.job(job.id).owner == "live"


def test_a_namespace_is_erased_though_a_killed_client_left_a_transaction_open(server, project_on):
    project = project_on(server.url)
    project.shop.quick.enqueue()
    with stalled_claim(project):
        pass
    project.store.erase()
    with server.connect() as client:
        assert not [n for n in client.shop.list_collection_names() if project.namespace in n]


@pytest.mark.slow
def test_the_documented_privileges_end_another_users_transaction(server, project_on, namespace):
    privileges = [
        {"resource": {"cluster": True}, "actions": ["inprog", "killAnySession", "impersonate"]}
    ]
    server.command("createRole", namespace, privileges=privileges, roles=[])
    url = server.add_user(namespace, "readWrite", {"role": namespace, "db": "admin"})
    project = project_on(server.url)
    job = project.shop.quick.enqueue()
    with stalled_claim(project), closing(open_store(url, namespace)) as other:
        assert [found.id for found in claim(other)] == [job.id]


@pytest.mark.slow
def test_the_jobs_of_a_worker_killed_inside_a_transaction_start_again(server, project_on):
    project = project_on(server.url)
    project.set_timing(LEASE=timing.LEASE, HEARTBEAT=timing.HEARTBEAT)
    project.shop.gated.enqueue("long")
    doomed = project.worker()
    project.wait_for("start", "long")

    def is_frozen_inside_one():
        project.shop.quick.enqueue()
        doomed.signal(signal.SIGSTOP)
        claims = {"_id": "claims/within_5_seconds"}, {"$inc": {"version": 1}}
        with client.start_session() as session:
            session.start_transaction()
            try:
                client.shop[f"duly_{project.namespace}.receipts"].update_one(
                    *claims, session=session
                )
            except OperationFailure as error:
                return error.code == WRITE_CONFLICT
        return doomed.signal(signal.SIGCONT)

    with server.connect() as client:
        wait_until(is_frozen_inside_one, "the worker to be caught claiming", 120)
    doomed.signal(signal.SIGKILL, everyone=True)
    project.worker()
    project.wait_for("start", "long", count=2, timeout=40)  # The server's own limit is 60 s.


def test_a_server_that_forbids_ending_transactions_is_named(server, store):
    data = {"failCommands": ["killSessions"], "errorCode": 8000}
    server.command("configureFailPoint", "failCommand", mode={"times": 1}, data=data)
    (warning,) = store.warnings()
    assert "transactionLifetimeLimitSeconds" in warning


@pytest.mark.slow
def test_a_server_that_is_frozen_or_gone_fails_every_caller_in_time(own_server, project_on):
    project = project_on(own_server.url)
    calls = [project.shop.quick.enqueue, project.store.stats, project.store.server_metrics] * 4
    for harm in (own_server.freeze, own_server.kill):
        harm()
        with ThreadPoolExecutor(len(calls)) as threads:
            errors = list(threads.map(refusal_in_time, calls))
        assert all("can't be reached" in str(error) for error in errors)
        assert not any(error.job_id for error in errors)


@pytest.mark.slow
def test_restarts_under_load_lose_no_job_and_restart_no_worker(own_server, project_on):
    project = project_on(own_server.url)
    long = project.shop.gated.enqueue("long")
    with Load(project) as load:
        for harm in (own_server.kill, own_server.shut_down, own_server.kill):
            load.flow(30)
            harm()
            assert own_server.start()
        load.flow(30)
    project.open_gate()
    long.result("30s")
    load.check()
    assert project.keys("start") == ["long"]
    assert load.kept_its_processes()


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["kill", "freeze", "shut_down"])
def test_a_failover_under_load_loses_no_job_and_restarts_no_worker(project_on, harm):
    with ReplicaSet() as members:
        members.wait_whole()
        project = project_on(members.url)
        assert project.store.warnings() == []
        long = project.shop.gated.enqueue("long")
        with Load(project) as load:
            load.flow()
            getattr(old := members.primary(), harm)()
            load.flow()
            assert members.primary() is not old
            old.thaw() if harm == "freeze" else old.start()
            members.wait_whole()
            load.flow()
        project.open_gate()
        long.result("30s")
        load.check()
        assert (project.keys("start"), load.repeats()) == (["long"], 0)
        assert load.kept_its_processes()


@pytest.mark.slow
def test_an_arbiter_is_warned_of_and_a_write_without_a_majority_is_in_doubt(project_on):
    with ReplicaSet(arbiter=True) as members:
        members.wait_whole()
        project = project_on(members.url)
        (warning,) = project.store.warnings()
        assert "Replace the arbiter" in warning
        primary = members.primary()
        next(member for member in members.members if member is not primary).kill()
        assert refusal_in_time(project.shop.quick.enqueue).job_id


@pytest.mark.slow
def test_more_large_jobs_and_results_than_fit_in_one_transaction_get_through(server, project_on):
    project = project_on(server.url)
    project.deploy("""
        @app.job(within="5s", keep="1h")
        def echo(text: str) -> str:
            return text
    """)
    text = random.Random(1).randbytes(480_000).hex()
    handles = [project.shop.echo.enqueue(text) for _ in range(100)]
    project.set_timing(LEASE=10)
    project.worker("-c", 100)
    assert all(handle.result("120s") == text for handle in handles)
