import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import duly
from duly.model.changes import Append, Insert, Put, Remove
from duly.runtime import timing
from duly.stores import open_store
from duly.stores.mysql import crowding
from duly.stores.mysql.crowding import Crowding
from duly.stores.mysql.transaction import MysqlTransaction
from duly.stores.protocol import ClaimRequest, Lease
from duly.stores.workers import live_workers
from tests.support.databases import MysqlServer
from tests.support.load import refusal_in_time
from tests.support.manual import statements_in
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until


@pytest.fixture
def server(shared_mysql):
    return shared_mysql


def test_names_differ_by_case_accent_and_trailing_space(server, project_on):
    store, names = project_on(server.url).store, ["e", "E", "é", "e "]
    assert store.apply([*(Insert(n, n, "job") for n in names), *(Put(n, n) for n in names)])
    assert store.records("") == {name: name for name in names}
    assert sorted(store.stats().queues) == sorted(names)


@pytest.mark.parametrize(
    "query",
    [
        "useSSL=false&allowPublicKeyRetrieval=true&serverTimezone=UTC&characterEncoding=UTF-8",
        "connection_limit=5&pool_timeout=2&socket_timeout=1",
        "encoding=utf8mb4&pool=5&timeout=5000&checkout_timeout=5&strict=false",
        "serverVersion=8.0.32&charset=latin1",
        "parseTime=true&loc=UTC&multiStatements=false",
        "init_command=SET+sql_select_limit%3D0&sql_mode=ANSI&local_infile=1&ssl_disabled=true",
        "connectionLimit=10&timezone=Z&ssl=false&",
    ],
)
def test_other_clients_options_are_accepted(server, namespace, query):
    with closing(open_store(f"{server.url}?{query}", namespace)) as store:
        store.migrate()
        assert store.apply([Put("key", "😀")])
        assert store.records("") == {"key": "😀"}


def test_the_documented_grants_are_enough_to_work(server, project_on, namespace):
    server.sql(f"CREATE USER {namespace} IDENTIFIED BY '{PASSWORD}'")
    server.sql(f"GRANT CREATE VIEW ON shop.* TO {namespace}")
    project = project_on(server.url)
    project.connect_to(server.url.replace("//shop", f"//{namespace}"))
    project.deploy()
    with pytest.raises(duly.Error, match=r"docs/mysql\.md"):
        project.store.stats()
    server.sql(statements_in("mysql.md").replace("shop_worker", namespace))
    project.deploy()
    assert not project.cli("migrate").stderr
    project.worker()
    assert project.shop.add.enqueue(1, 2).result("30s") == 3
    assert project.store.apply([Append("a", b'["a"]')])
    project.store.history.trim(project.store.now() + 1)
    assert project.store.history.read(["a"]) == {}


def test_outcomes_do_not_wait_for_a_callers_enqueue_into_a_small_table(server, project_on):
    project = project_on(server.url)
    store = project.store
    store.apply([Insert(job_id, "q", "job") for job_id in "abcdefgh"])
    store.heartbeat([Lease("worker", 60, new=True)])
    jobs = store.exchange("worker", 1, [], ClaimRequest(8, [("q", 8)])).jobs
    with closing(server.connect()) as connection:
        project.shop.quick.with_options(connection=connection).enqueue()
        outcomes = [[Remove(job.id, job.version)] for job in jobs]
        assert store.exchange("worker", 2, outcomes, ClaimRequest(0, [])).refused == []
        assert store.jobs_of("worker") == []


def test_a_trim_and_a_writer_never_wait_for_each_other(server, project_on, namespace):
    store = project_on(server.url).store
    store.apply([Append("a", b'["a"]')])
    with closing(server.connect()) as other, other.cursor() as cursor:
        cursor.execute(f"SELECT * FROM duly_{namespace}_history_totals WHERE slot = 0 FOR UPDATE")
        assert store.apply([Append("b", b'["b"]')])
        assert (store.history.trim(store.now() + 1), store.history.extent().entries) == (False, 2)
        other.rollback()
        cursor.execute(f"INSERT INTO duly_{namespace}_history VALUES (1, '', 1, 1, '')")
        store.history.trim(store.now() + 1)
        assert store.history.extent().entries == 0


def test_the_server_may_end_a_stalled_transaction_well_within_a_lease(server, project_on):
    store = project_on(server.url).store
    assert store._run("write", lambda db: db.value("SELECT @@wait_timeout")) <= timing.LEASE / 2


@pytest.mark.slow
def test_a_process_frozen_inside_a_transaction_loses_its_locks_before_others_lose_leases(
    server, project_on
):
    project = project_on(server.url)
    script = """if True:
        import os, signal
        from shop import app
        def stall(db):
            db.rows("SELECT * FROM $records WHERE name = 'key' FOR UPDATE")
            print(flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
        app._core.store._run("write", stall)
    """
    project.store.apply([Put("key", "old")])
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE) as frozen:
        try:
            frozen.stdout.readline()
            refusal_in_time(lambda: project.store.apply([Put("key", "new")]))
            assert project.store.apply([Put("key", "new")])
        finally:
            frozen.send_signal(signal.SIGKILL)


@pytest.mark.slow
def test_an_unusual_server_changes_nothing(project_on):
    settings = [
        "sql-mode=ANSI,NO_BACKSLASH_ESCAPES",
        "transaction-isolation=SERIALIZABLE",
        "character-set-server=latin1",
        "default-time-zone=+09:00",
        "log-bin=changes",
        "server-id=1",
        "sync-binlog=1",
    ]
    with MysqlServer(*settings) as server:
        server.sql("SET GLOBAL autocommit = 0")
        project, key = project_on(server.url), "it's \\' 100% 😀"
        failing = project.shop.fail.enqueue(key)
        project.worker()
        project.wait_state(failing, "dead")
        assert key in project.meta(failing).failures[0].error
        assert abs(project.store.now() - project.events("start")[0]["at"]) < 60


def test_counts_that_cannot_be_compacted_are_still_right_and_it_is_logged(
    shared_mysql, project_on, caplog
):
    project = project_on(shared_mysql.url)
    table = f"duly_{project.namespace}_counts"
    shared_mysql.sql(
        f"""CREATE TRIGGER keep_{project.namespace} BEFORE DELETE ON {table} FOR EACH ROW
        SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'no deleting'"""
    )
    rows = ",".join(["('within_5_seconds', 'dead', 1)"] * 300)
    shared_mysql.sql(f"INSERT INTO {table} (queue, state, jobs) VALUES {rows}")
    assert (project.queue().dead, project.queue().dead) == (300, 300)
    assert caplog.text.count("can't be compacted") == 1


def test_claims_take_turns_only_while_they_are_much_slower_than_they_have_been():
    near, far = Crowding("shop"), Crowding("shop")
    for took, is_crowded in (0.002, False), (0.02, False), (0.3, True), (0.01, False):
        near.note(took)
        far.note(took + 0.2)
        assert (near.is_crowded, far.is_crowded) == (is_crowded, False)


def test_a_crowded_claim_holds_a_turn_and_goes_ahead_if_none_comes(server, project_on, monkeypatch):
    monkeypatch.setattr(crowding, "AT_ONCE", 1)
    project = project_on(server.url)
    store, other = project.store, Crowding(project.namespace)
    store.heartbeat([Lease("owner", 60, new=True)])
    store.apply([Insert(name, "q", "job") for name in "ab"])

    def claim(turn):
        store._crowding.is_crowded = True
        return [
            job.id for job in store.exchange("owner", turn, [], ClaimRequest(1, [("q", 1)])).jobs
        ]

    def take():
        return other._take(connection, "q")

    with closing(store._server._connect()) as connection:
        assert claim(1) == ["a"]
        connection.deadline = time.monotonic() + 30
        assert take(), "The first claim kept its turn."
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(claim, 2)
            waiting = "SELECT 1 FROM information_schema.processlist WHERE state = 'User lock'"
            wait_until(lambda: server.sql(waiting), "the claim to wait for its turn")
            assert second.result() == ["b"]


def test_a_process_that_stalls_after_its_commit_holds_no_turn(server, project_on, monkeypatch):
    monkeypatch.setattr(crowding, "AT_ONCE", 1)
    project = project_on(server.url)
    store, taken = project.store, []
    store.heartbeat([Lease("owner", 60, new=True)])

    def commit_and_stall(*arguments, commit=MysqlTransaction.commit):
        commit(*arguments)
        with closing(store._server._connect()) as connection:
            connection.deadline = time.monotonic() + 30
            taken.append(bool(Crowding(project.namespace)._take(connection, "q")))

    store._crowding.is_crowded = True
    with monkeypatch.context() as patch:
        patch.setattr(MysqlTransaction, "commit", commit_and_stall)
        store.exchange("owner", 1, [], ClaimRequest(1, [("q", 1)]))
    assert taken == [True]


def test_an_idle_worker_does_not_claim_and_still_finds_a_job_for_its_own_host(server, project_on):
    project = project_on(server.url)
    project.worker("--name", "only")
    wait_until(lambda: any(it.slots for it in live_workers(project.store.stats()).values()), "it")

    def owner():
        return server.sql(f"SELECT turn, expires FROM duly_{project.namespace}_owners")[0]

    turn, expires = owner()
    wait_until(lambda: owner()[1] > expires + 4500, "five heartbeats")
    assert owner()[0] <= turn + 2
    project.store.apply([Insert("a", "within_5_minutes@host:only", "unknown")])
    wait_until(lambda: project.store.job("a").state != "ready", "the job to be claimed")
