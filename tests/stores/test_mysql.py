import signal
import subprocess
import sys
from contextlib import closing

import pytest
import trustme

import duly
from duly.stores import open_store
from duly.stores.changes import Insert, Put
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


def test_the_documented_grants_are_enough_to_work(server, project_on, namespace):
    server.sql(f"CREATE USER {namespace} IDENTIFIED BY '{PASSWORD}'")
    server.sql(f"GRANT CREATE VIEW ON shop.* TO {namespace}")
    project = project_on(server.url)
    project.connect_to(server.url.replace("//shop", f"//{namespace}"))
    assert "docs/mysql.md" in project.refusal("status", status=1)
    server.sql(statements_in("mysql.md").replace("shop_worker", namespace))
    project.deploy()
    project.cli("migrate")
    project.worker()
    assert project.shop.add.enqueue(1, 2).result("30s") == 3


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
def test_an_unusual_server_changes_nothing_and_unsynced_commits_are_named(project_on):
    settings = [
        "sql-mode=ANSI,NO_BACKSLASH_ESCAPES",
        "transaction-isolation=SERIALIZABLE",
        "character-set-server=latin1",
        "default-time-zone=+09:00",
        "log-bin=changes",
        "server-id=1",
        "innodb-flush-log-at-trx-commit=2",
    ]
    with MysqlServer(*settings) as server:
        server.sql("SET GLOBAL autocommit = 0")
        project, key = project_on(server.url), "it's \\' 100% 😀"
        failing = project.shop.fail.enqueue(key)
        worker = project.worker()
        project.wait_state(failing, "dead")
        assert key in project.trail(failing).failures[0].error
        assert abs(project.store.now() - project.events("start")[0]["at"]) < 60
        wait_until(lambda: "innodb_flush_log_at_trx_commit" in worker.log.read_text(), "a warning")


@pytest.mark.slow
def test_tls_is_verified_when_an_authority_is_given(tmp_path, namespace):
    authority, server = trustme.CA(), MysqlServer("ssl-cert=../own.pem", "ssl-key=../own.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(server.folder / "own.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "stranger.pem")
    with server:
        server.sql("ALTER USER shop REQUIRE SSL")
        for query in (f"ssl_ca={tmp_path}/ca.pem", "ssl-mode=REQUIRED"):
            with closing(open_store(f"{server.url}?{query}", namespace)) as store:
                store.migrate()
                assert store.apply([Put("key", query)])
        for query, message in [
            (f"ssl_ca={tmp_path}/stranger.pem", "authority's certificate"),
            ("ssl_ca=missing.pem", "certificate files"),
            ("ssl_mode=disabled", "Access denied"),
        ]:
            with pytest.raises(duly.Error, match=message):
                open_store(f"{server.url}?{query}", namespace).now()


@pytest.mark.slow
def test_required_tls_never_falls_back_to_plain_text():
    with MysqlServer("skip-ssl") as server, pytest.raises(duly.Unavailable, match=r"SSL|TLS"):
        open_store(f"{server.url}?ssl_mode=required", "default").migrate()
