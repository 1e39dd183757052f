"""What holds on both PostgreSQL and MySQL."""

import json
import random
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

import duly
from duly.cli import cli
from duly.model.changes import Append, CountDown, Insert, Put, Remove
from duly.model.jobs import State
from duly.stores import open_store
from duly.stores.protocol import ClaimRequest, Lease
from tests.support.attempts import give_up_after
from tests.support.databases import MysqlServer, PostgresServer
from tests.support.load import Load, refusal_in_time
from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD, free_port
from tests.support.waiting import wait_until

KINDS = {"postgres": PostgresServer, "mysql": MysqlServer}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def server(request, kind):
    return request.getfixturevalue(f"shared_{kind}")


@pytest.fixture
def own_server(kind):
    with KINDS[kind]() as server:
        yield server


@pytest.fixture
def proxy(server):
    with closing(Proxy(server.port)) as proxy:
        proxy.url = server.url.replace(str(server.port), str(proxy.port))
        proxy.url += (
            "?sslmode=disable" if isinstance(server, PostgresServer) else "?ssl_mode=disabled"
        )
        yield proxy


def table(kind, namespace, name):
    return f'"duly_{namespace}".{name}' if kind == "postgres" else f"`duly_{namespace}_{name}`"


def test_a_worker_runs_and_retries_jobs_and_keeps_the_dead(server, project_on):
    project = project_on(server.url)
    failing = project.shop.fail.enqueue("bad")
    later = project.shop.add.with_options(delay=0.3).enqueue(1, 2)
    worker = project.worker()
    assert later.result("30s") == 3
    project.wait_state(failing, "dead")
    assert (project.charges(failing), worker.stop()) == ((2, 0), 0)
    assert [line for line in worker.lines() if "CAN LOSE" in line["message"]] == []


def test_an_unmigrated_database_names_the_command(server, project_on):
    project = project_on(server.url, migrated=False)
    with pytest.raises(duly.Error, match="Run `duly migrate`"):
        project.shop.quick.enqueue()
    project.store.migrate()
    assert project.shop.quick.enqueue().state() == "ready"


@pytest.mark.slow
def test_commands_and_workers_name_it_too(server, project_on):
    project = project_on(server.url, migrated=False)
    assert "Run `duly migrate`" in project.refusal("status", status=1)
    worker = project.start("worker")
    assert worker.wait() == 1
    assert "Run `duly migrate`" in worker.log.read_text()
    project.cli("migrate")
    assert project.shop.quick.enqueue().state() == "ready"


@pytest.mark.parametrize("attempts", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_migrations_at_the_same_moment_all_succeed(server, namespace, attempts):
    for attempt in range(attempts):
        stores = [open_store(server.url, f"{namespace}-{attempt}") for _ in range(8)]
        start = threading.Barrier(len(stores))

        def migrate(store, start=start):
            start.wait()
            store.migrate()
            added = store.apply([Insert("only", "q", "job")])
            store.close()
            return added

        with ThreadPoolExecutor(len(stores)) as threads:
            assert sum(threads.map(migrate, stores)) == 1


def test_the_printed_statements_set_a_database_up_and_need_no_connection(
    server, kind, project_on, namespace, monkeypatch
):
    project = project_on(server.url, migrated=False)
    offline = duly.App(server.url.replace(str(server.port), str(free_port())), namespace=namespace)
    monkeypatch.setitem(sys.modules, "offline", SimpleNamespace(app=offline))
    give_up_after(1, monkeypatch)
    command = ["migrate", "--sql", "--app", "offline:app"]
    script = CliRunner().invoke(cli, command).stdout
    statements = json.loads(CliRunner().invoke(cli, [*command, "--json"]).stdout)["statements"]
    assert all(statement.strip() in script for statement in statements)
    if kind == "postgres":
        client = [
            server.program.with_name("psql"),
            "--set=ON_ERROR_STOP=1",
            "-1",
            "-f-",
            server.url,
        ]
    else:
        client = ["mysql", "--no-defaults", "-h127.0.0.1", f"-P{server.port}", "-ushop"]
        client += [f"-p{PASSWORD}", "shop"]
    subprocess.run(client, input=script, text=True, check=True)
    assert project.shop.quick.enqueue().state() == "ready"


def test_there_are_no_statements_to_print_for_redis(project_on, shared_redis):
    assert "not a SQL database" in project_on(shared_redis.url).refusal("migrate", "--sql")


def test_the_applications_own_tables_and_other_namespaces_are_left_alone(server, namespace):
    for name in ("jobs", "records"):
        server.sql(f"CREATE TABLE IF NOT EXISTS {name} AS SELECT 7 AS own")
    first, second = (open_store(server.url, name) for name in (namespace, f"{namespace}_jobs"))
    for store in (first, second):
        store.migrate()
        assert store.apply([Insert("same", "q", "job"), Put("key", "", expect=None)])
    first.erase()
    assert second.job("same").state is State.READY
    assert server.sql("SELECT * FROM jobs, records") == [(7, 7)]
    second.close()


def test_a_newer_format_is_refused(server, kind, project_on):
    project = project_on(server.url)
    server.sql(f"UPDATE {table(kind, project.namespace, 'format')} SET version = 99")
    project.deploy()  # A new store, which has not checked the format yet.
    for call in (project.store.migrate, project.store.stats, project.shop.quick.enqueue):
        with pytest.raises(duly.Error, match="format version 99"):
            call()


@pytest.mark.parametrize("worker", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_starting_up_during_a_backup_waits_for_no_lock(server, kind, project_on, worker):
    project = project_on(server.url)
    waiting = project.shop.add.enqueue(1, 2)
    with closing(server.connect()) as backup:
        for name in ("jobs", "records", "owners", "receipts", "counts", "format"):
            # A read keeps the same share lock that a dump does, until its transaction ends.
            backup.cursor().execute(f"SELECT * FROM {table(kind, project.namespace, name)}")
        project.deploy()
        project.store.migrate()
        assert project.shop.quick.enqueue().state() == "ready"
        if worker:
            project.worker()
            assert waiting.result("30s") == 3


def test_urls_work_as_other_tools_write_them(server, kind, namespace):
    rest = server.url.partition("://")[2]
    spellings = {
        "postgres": [
            f"postgres://{rest}",
            f"postgresql+psycopg2://{rest}?sslmode=prefer",
            f"postgresql+asyncpg://{rest}?ssl=prefer",
            f" PostgreSQL://{rest}\n",
            f"postgresql:///postgres?host=127.0.0.1&port={server.port}&user=shop&password={PASSWORD}",
        ],
        "mysql": [
            f"mysql+pymysql://{rest}?charset=utf8mb4",
            f"mysql2://{rest}?reconnect=true",
            f"mariadb+mariadbconnector://{rest}",
            f"mysql://{rest}?ssl-mode=PREFERRED",
            f"mysql://{rest.replace('-', '%2D')}",
        ],
    }[kind]
    with closing(open_store(server.url, namespace)) as store:
        store.migrate()
        store.apply([Insert("known", "q", "job")])
    for url in spellings:
        app = duly.App(url, namespace=namespace)
        assert app.get("known").state() == "ready"
        app._core.store.close()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("@", "-wrong@", "Check the URL's user, password and database"),
        ("$", "-gone", "Check the URL's user, password and database"),
        ("@", "/more@", "escape any"),
        ("$", "?colour=blue", "options"),
        (r":\d+/", ":port/", "can't be read"),
    ],
)
def test_a_mistaken_url_is_explained_without_its_password(server, old, new, message):
    with pytest.raises(duly.Error, match=message) as caught:
        duly.App(re.sub(old, new, server.url, count=1)).get("id")
    assert PASSWORD not in str(caught.value)


def test_a_store_opens_three_connections_at_most_for_any_number_of_threads(proxy, namespace):
    with closing(open_store(proxy.url, namespace)) as store, ThreadPoolExecutor(20) as threads:
        store.migrate()
        assert all(threads.map(lambda n: store.apply([Put(str(n), "")]), range(60)))
        ports = [it.raddr.port for it in psutil.Process().net_connections() if it.raddr]
        assert 1 <= ports.count(proxy.port) <= 3


@pytest.mark.slow
def test_a_worker_keeps_to_its_few_connections_whatever_its_concurrency(server, kind, project_on):
    project = project_on(server.url)
    project.deploy("""
        @app.job(within="5s")
        def busy(key: str) -> None:
            for n in range(5):
                duly.current().progress(n, 5)
                quick.enqueue("child")
                app.get(duly.current().id)
    """)
    project.app.enqueue_many(project.shop.busy.prepare(str(n)) for n in range(200))
    worker, most = project.worker("-c", 100), 0

    def done():
        nonlocal most
        processes = map(psutil.Process, [worker.pid, *worker.children()])
        sockets = [it for p in processes for it in p.net_connections() if it.raddr]
        most = max(most, sum(it.raddr.port == server.port for it in sockets))
        return len(project.events("end")) >= 1000

    wait_until(done, "every job", 120)
    assert 2 <= most <= {"postgres": 7, "mysql": 6}[kind]


def test_a_forked_process_leaves_its_parents_connections_alone(server, project_on):
    project = project_on(server.url)
    script = """if True:
        import os, sys
        from shop import quick
        quick.enqueue()
        children = [os.fork() or sys.exit(not [quick.enqueue() for _ in range(50)]) for _ in "abc"]
        [quick.enqueue() for _ in range(50)]
        assert not any(os.waitpid(child, 0)[1] for child in children)
        quick.enqueue()
    """
    subprocess.run([sys.executable, "-c", script], cwd=project.folder, check=True)
    assert project.queue().ready == 202


def test_a_commit_whose_reply_is_lost_is_applied_once(proxy, namespace):
    with closing(open_store(proxy.url, namespace)) as store:
        store.migrate()
        store.apply([Put("count", "5"), Insert("a", "q", "job"), Insert("b", "q", "job")])
        store.heartbeat([Lease("worker", 60, new=True)])
        proxy.lose_reply_to(b"COMMIT")
        assert store.apply([Insert("c", "q", "job"), CountDown("count"), Append("x", b'["x",1]')])
        proxy.lose_reply_to(b"COMMIT")
        ended = [[Append("x", b'["x",2]')]]
        claimed = store.exchange("worker", 1, ended, ClaimRequest(2, [("q", 2)])).jobs
        assert store.history.read(["x"]) == {"x": [b'["x",1]', b'["x",2]']}
        assert (proxy.lost, store.record("count")) == (2, "4")
        assert (
            [job.id for job in claimed] == [job.id for job in store.jobs_of("worker")] == ["a", "b"]
        )


def test_a_job_that_ran_before_its_enqueue_was_answered_is_not_added_again(
    server, proxy, namespace
):
    with closing(open_store(proxy.url, namespace)) as store:
        store.migrate()
        elsewhere = open_store(server.url, namespace)
        for n in range(130):  # Quickly and often, so as to take each way that a job is added.
            job = Insert(f"job-{n}-", "q", "job")

            def run(job=job):
                wait_until(lambda: elsewhere.apply([Remove(job.id, 1)]), "the commit")

            if n % 16 in (0, 15):
                marker = job.id.encode() if isinstance(server, PostgresServer) else b"COMMIT"
                proxy.lose_reply_to(marker, before_cutting=run)
            assert store.apply([job])
        assert (proxy.lost, store.stats().queues["q"].count(State.READY)) == (17, 113)
        elsewhere.close()


def test_an_enqueue_that_is_never_answered_gives_the_jobs_id(proxy, project_on, monkeypatch):
    project = project_on(proxy.url)
    project.shop.bulk.enqueue()
    give_up_after(3, monkeypatch)
    proxy.lose_reply_to(b"COMMIT", times=1000)
    error = refusal_in_time(project.shop.quick.enqueue)
    proxy.lose_reply_to(None)
    assert (project.app.get(error.job_id).state(), project.queue().ready) == ("ready", 1)


def test_a_killed_server_refuses_calls_and_has_its_jobs_once_it_is_back(
    own_server, project_on, monkeypatch
):
    project = project_on(own_server.url)
    accepted = project.shop.quick.enqueue()
    own_server.kill()
    with monkeypatch.context() as patch:
        give_up_after(3, patch)
        error = refusal_in_time(project.shop.quick.enqueue)
    assert ("can't be reached" in str(error), error.job_id) == (True, None)
    assert own_server.start()
    assert (accepted.state(), project.queue().ready) == ("ready", 1)


@pytest.mark.slow
def test_a_server_that_is_frozen_or_gone_fails_every_caller_in_time(own_server, project_on):
    project = project_on(own_server.url)
    calls = [project.shop.quick.enqueue, project.store.stats] * 6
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
        for n in range(4):
            load.flow()
            own_server.shut_down() if n % 2 else own_server.kill()
            if n == 2:  # This outage outlasts a call, and every lease.
                seen = len(load.refused)
                wait_until(lambda seen=seen: len(load.refused) > seen, "an enqueue to be refused")
            assert own_server.start()
        load.flow()
    project.open_gate()
    long.result("30s")
    load.check()
    assert project.keys("start") == ["long"]
    assert load.kept_its_processes()


@pytest.mark.slow
def test_a_batch_and_a_claim_of_very_large_jobs_both_get_through(server, project_on):
    project = project_on(server.url)
    project.deploy("""
        @app.job(within="5s", keep="1h")
        def echo(text: str) -> str:
            return text
    """)
    text = random.Random(1).randbytes(480_000).hex()
    handles = project.app.enqueue_many([project.shop.echo.prepare(text)] * 250)
    project.set_timing(LEASE=10)
    project.worker("-c", 250)
    assert all(handle.result("120s") == text for handle in handles)


def test_a_deadlock_is_tried_again_unseen(server, kind, project_on):
    project = project_on(server.url)
    project.store.apply([Put(key, "old") for key in "abcdefgh"])
    records = table(kind, project.namespace, "records")
    with closing(server.connect()) as rival, ThreadPoolExecutor(1) as thread:
        # It has written more, so MySQL will choose the other as the victim.
        rival.cursor().execute(f"UPDATE {records} SET value = 'rival' WHERE name > 'a'")
        written = thread.submit(project.store.apply, [Put("a", "new"), Put("b", "new")])
        free = f"SELECT name FROM {records} WHERE name = 'a' FOR UPDATE SKIP LOCKED"
        wait_until(lambda: not server.sql(free), "the first lock to be taken")
        rival.cursor().execute(f"UPDATE {records} SET value = 'rival' WHERE name = 'a'")
        rival.commit()
        assert written.result()
    assert list(project.store.records("").values())[:3] == ["new", "new", "rival"]


CROWD = """
import json, sys
from shop import app
from duly.model.changes import CountDown, Insert, Put, Remove
from duly.stores.protocol import Lease, ClaimRequest

store, me, outcomes, claimed = app._core.store, sys.argv[1], [], []
store.heartbeat([Lease(me, 600, new=True)])
for turn in range(1, 10**6):
    if turn <= 20:
        jobs = [Insert(f"{me}-{turn}-{n}", "q", "job", delay=0.05 * (n % 2)) for n in range(4)]
        # Half of the processes take these locks in the other order.
        counts = [CountDown("left"), CountDown("right")][:: int(me) % 2 or -1]
        assert store.apply(counts + jobs)
    answer = store.exchange(me, turn, outcomes, ClaimRequest(3, [("q", 3)]))
    assert not answer.refused
    outcomes = [[Remove(job.id, job.version)] for job in answer.jobs]
    claimed += [job.id for job in answer.jobs]
    if turn > 20 and not outcomes and not store.wait(ClaimRequest(1, [("q", 1)]), 0.3):
        break
print(*claimed)
"""


@pytest.mark.slow
def test_a_crowd_of_processes_never_sees_a_deadlock_or_claims_twice(server, project_on):
    project, processes = project_on(server.url), 16
    project.store.apply([Put("left", "1000"), Put("right", "1000")])
    crowd = [
        subprocess.Popen(
            [sys.executable, "-c", CROWD, str(n)], cwd=project.folder, stdout=subprocess.PIPE
        )
        for n in range(processes)
    ]
    claimed = [job for member in crowd for job in member.communicate()[0].split()]
    assert [member.returncode for member in crowd] == [0] * processes
    assert len(claimed) == len(set(claimed)) == 80 * processes
    assert set(project.store.records("").values()) == {str(1000 - 20 * processes)}
    assert not project.store.stats().queues
