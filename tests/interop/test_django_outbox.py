"""Enqueueing in a Django transaction while the store is somewhere else."""

import json
import shutil
import signal
import textwrap

import pytest

from tests.support.databases import PostgresServer
from tests.support.sites import DjangoSite, database
from tests.support.waiting import wait_until

slow = pytest.mark.slow
DATABASES = ["sqlite", pytest.param("postgres", marks=slow), pytest.param("mysql", marks=slow)]
KILLED = -signal.SIGKILL
HELPERS = """
import os, signal, time
from django.db import connections
from duly.interop.django.models import OutboxRow

store, rows = app._core.store, OutboxRow.objects

def die():
    os.kill(os.getpid(), signal.SIGKILL)

@contextlib.contextmanager
def unrelayed(using="default"):
    "A transaction in which an earlier callback raises, so that Django skips Duly's."
    with pytest.raises(ZeroDivisionError), transaction.atomic(using):
        transaction.on_commit(lambda: 1 / 0, using)
        yield
"""


class Shop(DjangoSite):
    def script(self, source, **options):
        return super().script(HELPERS + textwrap.dedent(source), **options)

    def ledger(self):
        path = self.folder / "ledger"
        return path.read_text().split() if path.exists() else []

    def wait_until_idle(self):
        """Nothing is left in the outbox or the store, so the ledger is final."""
        self.script("""
            def is_idle():
                queues = [] if rows.exists() else [store.stats().queues.values()]
                live = "ready", "running", "blocked"
                return queues and not any(q.count(state) for q in queues[0] for state in live)

            wait_until(is_idle, "the outbox and the queues to empty", 60)
        """)

    def problems(self):
        report = json.loads(self.manage("duly", "doctor", "--json", status=1).stdout)
        return "\n".join(f"{it['problem']} {it['fix']}" for it in report["problems"])

    def add_database(self, alias="other"):
        shutil.copy(self.folder / "db.sqlite3", self.folder / f"{alias}.db")
        entry = database(f"sqlite:///{self.folder}/{alias}.db")
        self.append("settings.py", f"DATABASES[{alias!r}] = {entry!r}")


def wait_for_line(process, text):
    wait_until(lambda: text in process.log.read_text(), f"{text!r} in {process.log}", 60)


@pytest.fixture(scope="session")
def migrated_file(tmp_path_factory):
    with DjangoSite(folder := tmp_path_factory.mktemp("site")) as site:
        site.manage("migrate", DULY_URL=f"sqlite:///{folder}/duly.db")
        return site.folder / "db.sqlite3"


@pytest.fixture
def shop_on(request, tmp_path, namespace):
    """Its store is the shared Redis, unless another is given."""
    with Shop(tmp_path) as shop:

        def make(kind="sqlite", store=None, **entry):
            store = store or request.getfixturevalue("shared_redis").url
            shop.configure(DULY={"url": store, "namespace": namespace})
            if kind == "sqlite":
                shutil.copy(request.getfixturevalue("migrated_file"), tmp_path / "db.sqlite3")
            else:
                server = request.getfixturevalue(f"shared_{kind}")
                server.sql(f"CREATE DATABASE {namespace}")
                shop.configure(DATABASES={"default": database(server.url, NAME=namespace)})
                shop.manage("migrate")
            shop.append("settings.py", f"DATABASES['default'].update({entry!r})")
            return shop

        yield make


@pytest.fixture
def shop(shop_on):
    return shop_on()


@pytest.mark.parametrize("kind", DATABASES)
def test_jobs_survive_a_kill_at_the_commit_and_not_one_before_it(shop_on, kind):
    shop = shop_on(kind)
    shop.script(
        """
        with transaction.atomic():
            transaction.on_commit(die)
            jobs.note.enqueue("plain")
            async_to_sync(jobs.note.aenqueue)("async")
            app.enqueue_many(map(jobs.note_once.prepare, ["unique", "unique", "many"]))
            for what in ("key", "same-key"):
                jobs.note.with_options(idempotency_key="k").enqueue(what)
            flow = app.workflow()
            flow.add(jobs.note.prepare("child"), after=flow.add(jobs.note.prepare("parent")))
            flow.start()
            tasks.echo.enqueue(1)
            with contextlib.suppress(KeyError), transaction.atomic():
                jobs.note.enqueue("savepoint")
                raise KeyError
        """,
        status=KILLED,
    )
    shop.script(
        """
        with transaction.atomic():
            jobs.note.enqueue("uncommitted")
            die()
        """,
        status=KILLED,
    )
    worker = shop.worker()
    shop.wait_until_idle()
    ran = shop.ledger()
    assert sorted(ran) == ["async", "child", "key", "many", "parent", "plain", "unique"]
    assert ran.index("parent") < ran.index("child")
    wait_for_line(worker, "shop.tasks.echo")


@pytest.mark.parametrize("kind", DATABASES)
def test_a_kill_between_storing_and_deleting_repeats_no_finished_job(shop_on, kind):
    shop = shop_on(kind)
    shop.script(
        """
        def die_at_delete(execute, sql, *rest):
            return die() if sql.startswith("DELETE") else execute(sql, *rest)

        with connection.execute_wrapper(die_at_delete), transaction.atomic():
            jobs.note.enqueue("plain")
            jobs.note_once.enqueue("unique")
        """,
        status=KILLED,
    )
    shop.script("assert rows.update(retry_at=time.time() + 3600) == 2")  # Until the jobs are gone.
    shop.worker()
    shop.script("""
        ids = list(rows.values_list("key", flat=True))
        wait_until(lambda: not store.read(ids), "the jobs to end and leave no record", 60)
        rows.update(retry_at=0)
    """)
    shop.wait_until_idle()
    assert sorted(shop.ledger()) == ["plain", "unique"]


@slow
@pytest.mark.parametrize("kind", DATABASES)
def test_racing_relays_run_each_job_once_and_a_group_in_order(shop_on, kind):
    shop = shop_on(kind)
    shop.worker()
    shop.script("""
        from concurrent.futures import ThreadPoolExecutor
        from duly.interop.django.outbox.relay import Relay

        def relay(_):
            while Relay(app._core).move_page("default"):
                pass

        with unrelayed():
            for n in range(250):
                (jobs.note if n % 7 else jobs.note_once).enqueue(f"loose-{n}")
                if n % 2:
                    (jobs.note if n % 5 else jobs.note_once).with_options(group="g").enqueue(str(n))
        list(ThreadPoolExecutor(4).map(relay, range(4)))
    """)
    shop.wait_until_idle()
    ran = shop.ledger()
    assert len(ran) == len(set(ran)) == 375
    assert [int(it) for it in ran if it.isdigit()] == list(range(1, 250, 2))


def test_a_job_is_stored_at_the_commit_and_leaves_nothing_lasting(shop):
    shop.script("""
        with transaction.atomic():
            handles = app.enqueue_many(jobs.note.prepare("x" * 3000) for _ in range(2500))
            handles = [*handles, *(jobs.note.enqueue("x") for _ in range(150))]
        assert len(store.read([handle.id for handle in handles])) == 2650
        assert not rows.exists()
        markers = store.all_records("once/").values()
        assert markers and all(float(it.split()[1]) < time.time() + 3600 for it in markers)
    """)


def test_an_equal_job_that_has_already_run_stands_for_no_later_one(shop):
    shop.script("""
        from duly.interop.django.outbox.relay import Relay
        from duly.model.changes import Remove

        with unrelayed():
            first = jobs.note_once.enqueue("a")
        left_by_a_crash, relay = rows.get(), Relay(app._core)
        relay.move_page("default")
        assert store.apply([Remove(first.id, store.job(first.id).version)])
        left_by_a_crash.save()
        with unrelayed():
            second, third = jobs.note_once.enqueue("a"), jobs.note_once.enqueue("a")
        relay.move_page("default")
        assert [it.state() for it in (first, second, third)] == ["unknown", "ready", "ready"]
        assert app.get(third.id) == second
        assert not rows.exists()
    """)


def test_a_late_relay_keeps_a_jobs_options_and_counts_from_its_enqueue(shop):
    shop.script("""
        from django.db.models import F
        from duly.model.jobs import meta_of

        with unrelayed(), duly.log_context(request="r7"):
            options = jobs.note.with_options(delay="1h", priority=3, expires="2h")
            handles = options.enqueue("a"), options.with_options(group="g").enqueue("b")
        rows.update(created=F("created") - 600)
        [feed] = app._core.feeds
        assert feed() == 0
        for job in store.read([handle.id for handle in handles]) or [None]:
            assert job.due == pytest.approx(time.time() + 3000, abs=60)
            assert job.enqueued + meta_of(job).expires == pytest.approx(job.due + 3600, abs=1)
            assert job.priority == 3
            assert "r7" in str(meta_of(job).headers)
    """)


def test_no_job_passes_one_of_its_group_that_is_still_in_an_outbox(shop):
    shop.add_database()
    shop.script("""
        import asyncio

        def enqueue(what):
            jobs.note.with_options(group="g").enqueue(what)

        async def from_async_code(what):
            enqueue(what)

        with unrelayed():
            enqueue("1")
        enqueue("2")
        with unrelayed("other"):
            enqueue("3")
        with transaction.atomic():
            enqueue("4")
        with unrelayed():
            enqueue("5")
        asyncio.run(from_async_code("6"))
    """)
    shop.worker()
    shop.wait_until_idle()
    assert shop.ledger() == list("123456")


@pytest.mark.parametrize("fault", ["down", pytest.param("not durable", marks=slow)])
def test_a_store_that_takes_no_job_fails_no_request_and_loses_none(shop_on, own_redis, fault):
    server = own_redis()
    shop = shop_on(store=server.url)
    if fault == "down":
        server.stop()
    else:
        server.client().config_set("appendonly", "no")
        refusal = shop.manage("migrate", status=1).stderr
        assert "durable=false" in refusal
        assert "DULY['url']" in refusal
        assert "Traceback" not in refusal
    said = shop.script("""
        later = []
        with transaction.atomic():
            jobs.note.enqueue("a")
            transaction.on_commit(lambda: later.append("ran"))
            jobs.note.enqueue("b")
        assert later and rows.update(created=time.time() - 60) == 2
    """).stderr
    assert "waiting in the outbox" in said
    if fault == "down":
        server.start()
        assert "holds 2 jobs" in shop.problems()
        shop.worker()
    else:
        wait_for_line(shop.worker(), "waiting in the outbox")
        assert not shop.ledger()
        server.client().config_set("appendonly", "yes")
    shop.wait_until_idle()
    assert sorted(shop.ledger()) == ["a", "b"]


@pytest.mark.parametrize("kind", DATABASES)
def test_with_autocommit_off_a_job_follows_commit_and_rollback(shop_on, kind):
    shop = shop_on(kind, AUTOCOMMIT=False)
    said = shop.script("""
        first = jobs.note.enqueue("before any query")
        transaction.rollback()
        Group.objects.create(name="a")
        bare = jobs.note.enqueue("bare")
        with transaction.atomic():
            nested = jobs.note.enqueue("nested")
        assert bare.state() == nested.state() == "unknown"
        transaction.commit()
        assert [it.state() for it in (first, bare, nested)] == ["unknown", "ready", "ready"]
        assert not rows.exists()
    """).stderr
    assert not said
    assert "never committed" in shop.script("jobs.note.enqueue('abandoned')").stderr
    shop.script(
        """
        jobs.note.enqueue("killed")
        connection.connection.commit()
        die()
        """,
        status=KILLED,
    )
    shop.manage("duly", "enqueue", "shop.jobs.note", "command")
    shop.worker()
    shop.append(
        "settings.py", "import sys\nDATABASES['default']['AUTOCOMMIT'] = 'script' in sys.argv[0]"
    )
    shop.wait_until_idle()
    assert sorted(shop.ledger()) == ["bare", "command", "killed", "nested"]


def test_a_job_of_two_databases_runs_once_if_both_commit(shop):
    shop.add_database()
    shop.script(
        """
        with transaction.atomic("other"), transaction.atomic():
            transaction.on_commit(die)
            jobs.note.enqueue("half")
        """,
        status=KILLED,
    )
    shop.worker()
    shop.script(
        """
        with transaction.atomic("other"):
            transaction.on_commit(die, "other")
            with transaction.atomic():
                handle = jobs.note.enqueue("both")
            wait_until(lambda: not rows.filter(retry_at=0), "a relay to see the first copies", 60)
            assert handle.state() == "unknown" and not os.path.exists("ledger")
        """,
        status=KILLED,
    )
    shop.script("""
        wait_until(lambda: not rows.using("other").exists(), "the relay")
        wait_until(lambda: rows.count() < 2, "it to delete the job's second copy")
        assert rows.update(created=0, retry_at=0) == 1  # The copy that was left alone grows old.
    """)
    shop.wait_until_idle()
    assert shop.ledger() == ["both"]


def test_a_row_that_cannot_be_read_is_seen_and_holds_up_no_other(shop):
    shop.script("""
        with unrelayed():
            for what in ("garbled", "newer", "sound"):
                jobs.note.with_options(group="g").enqueue(what)
        garbled, newer, _ = rows.order_by("id")
        rows.filter(id=garbled.id).update(body=b"{\\xff")
        rows.filter(id=newer.id).update(version=99)
    """)
    worker = shop.worker()
    wait_until(shop.ledger, "the sound job to run", 60)
    for text in (worker.log.read_text(), shop.problems()):
        assert "Row 1 of duly_outbox" in text
        assert "needs a later release" in text
    assert shop.ledger() == ["sound"]


def test_a_row_of_the_first_version_is_read(shop):
    shop.script("""
        body = b'''{"entries": [{"id": "j1", "insert": {"op": "Insert", "id": "j1", "queue": "big",
            "name": "shop.jobs.note_later", "payload": "eyJ3aGF0IjoiYSJ9", "priority": 2}}]}'''
        rows.create(
            key="j1", namespace=app._core.namespace, alias="since-renamed", created=time.time(),
            jobs=1, size=len(body), version=1, body=body,
        )
        rows.create(key="j2", namespace="other", created=0, jobs=1, size=0, version=1)
        app._core.feeds[0]()
        assert (store.job("j1").payload, store.job("j1").priority) == (b'{"what":"a"}', 2)
        assert list(rows.values_list("key", "error")) == [("j2", "")]
    """)


@slow
def test_the_autoscaler_relays_for_a_pool_at_zero(shop):
    shop.script("with unrelayed(): jobs.note_later.enqueue('a')")
    shop.start("manage.py", "duly", "run")
    wait_until(shop.ledger, "the job to run", 90)


def test_a_brokers_job_is_sent_once_and_waits_out_an_outage_alone(shop, own_redis):
    broker = own_redis()
    shop.environment["DULY_QUEUE_BIG_URL"] = broker.url
    shop.script("""
        with unrelayed():
            jobs.note_later.enqueue("sent")
        left_by_a_crash, [feed] = rows.get(), app._core.feeds
        feed()
        left_by_a_crash.save()
        feed()
        assert not rows.exists()
    """)
    assert shop.ready() == 1
    broker.stop()
    shop.script("""
        with transaction.atomic():
            waiting, local = jobs.note_later.enqueue("waited"), jobs.note.enqueue("local")
        assert store.job(local.id) and rows.get().key == waiting.id
    """)


@slow
def test_a_brokers_job_is_sent_once_and_its_outage_holds_up_no_other(shop, own_redis):
    broker = own_redis()
    shop.environment["DULY_QUEUE_BIG_URL"] = broker.url
    shop.script(
        """
        def die_at_delete(execute, sql, *rest):
            return die() if sql.startswith("DELETE") else execute(sql, *rest)

        with connection.execute_wrapper(die_at_delete), transaction.atomic():
            jobs.note_later.enqueue("sent")
        """,
        status=KILLED,
    )
    assert shop.ready() == 1
    shop.script("assert not app._core.store.stats().queues and rows.update(retry_at=1e12) == 1")
    worker = shop.worker()
    worker.wait_for("job done")
    worker.stop()
    broker.stop()
    shop.script("""
        rows.update(retry_at=0)
        with transaction.atomic():
            jobs.note_later.enqueue("waited")
            local = jobs.note.enqueue("local")
        assert local.state() == "ready"
    """)
    broker.start()
    shop.worker()
    shop.wait_until_idle()
    assert sorted(shop.ledger()) == ["local", "sent", "waited"]


@pytest.mark.parametrize("kind", DATABASES)
def test_a_missing_table_names_the_command_that_makes_it(shop_on, kind):
    shop = shop_on(kind)
    shop.manage("migrate", "duly", "zero")
    shop.script("""
        with pytest.raises(duly.Error, match="manage.py migrate"), transaction.atomic():
            Group.objects.create(name="a")
            jobs.note.enqueue("a")
        assert not Group.objects.exists()
        assert jobs.note.with_options(group="g").enqueue("a").state() == "blocked"
    """)
    assert "manage.py migrate" in shop.problems()


def test_routers_and_replicas_neither_divert_nor_strand_a_job(shop):
    for alias in ("replica", "legacy"):
        shop.add_database(alias)
    shop.append(
        "settings.py",
        """
        DATABASES["replica"]["TEST"] = {"MIRROR": "default"}

        class Router:
            def db_for_read(self, model, **_):
                return "replica"

            def db_for_write(self, model, **_):
                return "legacy"

            def allow_migrate(self, db, app_label, **_):
                return db == "default"

        DATABASE_ROUTERS = [Router()]
        """,
    )
    shop.script("""
        with transaction.atomic("replica"), transaction.atomic():
            handle = jobs.note.enqueue("a")
            assert rows.using("default").count() == 1
        assert handle.state() == "ready"
    """)


ROUTER = """
class Router:
    def allow_migrate(self, db, app_label, **_):
        return db != {!r}

DATABASE_ROUTERS = [Router()]
"""
ORDER = """
from django.test import Client

answer = Client(SERVER_NAME="127.0.0.1").post("/orders/{}")
assert answer.status_code == 200 and store.job(answer.content.decode())
"""


@pytest.mark.parametrize("legacy", ["excluded", "never migrated"])
@pytest.mark.parametrize("store", ["default", "redis"])
def test_atomic_requests_on_a_database_without_an_outbox_fail_no_request(shop_on, store, legacy):
    shop = shop_on(ATOMIC_REQUESTS=True)
    if store == "default":
        shop.configure(DULY={})
    entry = database(f"sqlite:///{shop.folder}/legacy.db", ATOMIC_REQUESTS=True)
    shop.append("settings.py", f"DATABASES['legacy'] = {entry!r}")
    if legacy == "excluded":
        shop.append("settings.py", ROUTER.format("legacy"))
        shop.manage("check", "--fail-level=WARNING")
    assert not shop.script("store.migrate()" + ORDER.format("a")).stderr

    shop.append("settings.py", "DATABASES['default']['ATOMIC_REQUESTS'] = False")
    assert "--database=legacy" in shop.script(ORDER.format("b")).stderr
    if legacy == "excluded":
        assert "duly.W002" in shop.manage("check").stderr


def test_check_refuses_routers_that_leave_the_default_database_no_place_for_a_job(shop):
    shop.append("settings.py", ROUTER.format("default"))
    assert "allow_migrate" in shop.manage("check", status=1).stderr
    shop.configure(DULY={})  # As the store, it needs no outbox.
    shop.manage("check")


@pytest.mark.parametrize("kind", DATABASES)
def test_a_database_that_was_only_read_with_autocommit_off_holds_up_no_job(shop_on, kind):
    shop = shop_on(kind)
    shop.append("settings.py", "DATABASES['other'] = {**DATABASES['default'], 'AUTOCOMMIT': False}")
    said = shop.script("""
        Group.objects.using("other").count()
        with transaction.atomic():
            handle = jobs.note.enqueue("in a block")
        assert store.job(handle.id)
        assert store.job(jobs.note.enqueue("in none").id)

        transaction.set_autocommit(False)
        Group.objects.create(name="a")
        handle = jobs.note.enqueue("by hand")
        transaction.commit()
        assert store.job(handle.id)
        transaction.set_autocommit(True)

        if connection.vendor != "mysql":  # Which can't tell a read from a write.
            Group.objects.using("other").create(name="b")
            handle = jobs.note.enqueue("after a write")
            assert handle.state() == "unknown"
            transaction.commit("other")
            assert store.job(handle.id)
    """).stderr
    assert not said


def test_a_dump_loads_and_replays_no_job(shop):
    shop.script("""
        from django.contrib.auth.models import Permission
        from django.core.management import call_command

        granted = Permission.objects.filter(content_type__app_label="duly")
        Group.objects.create(name="ops").permissions.set(granted)
        with unrelayed():
            jobs.note.enqueue("old")
        natural = "--natural-foreign", "--natural-primary"
        call_command("dumpdata", *natural, output="plain.json")
        call_command("dumpdata", *natural, "--all", output="all.json")
        for dump in ("plain.json", "all.json"):
            call_command("flush", interactive=False)
            call_command("loaddata", dump)
            names = Group.objects.get().permissions.values_list("codename", flat=True)
            assert set(names) == {"view_dashboard", "change_dashboard"}
            assert not rows.exists()
        call_command("migrate", "duly", "zero")
        call_command("dumpdata", output="before-an-upgrade.json")
    """)


@pytest.mark.parametrize("kind", DATABASES)
def test_a_handle_follows_a_job_that_is_still_in_the_outbox(shop_on, kind):
    shop = shop_on(kind)
    shop.script("""
        import asyncio

        with unrelayed():
            _, found = app.enqueue_many(map(jobs.find.prepare, "ab"))
            later = jobs.note.with_options(delay="1h").enqueue("later")
            task = tasks.echo.enqueue(1)
            assert found.state() == "unknown"
        assert (found.state(), later.state()) == ("ready", "scheduled")
        assert app.get(found.id) == found and app.get(found.id[:-2] + "__") is None
        task.refresh()
        assert (task.status, task.args) == ("READY", [1])
        with pytest.raises(duly.Timeout):
            found.result(timeout="10ms")

        async def from_async_code():
            assert found.state() == "ready"
            with pytest.raises(duly.Timeout):
                await found.aresult(timeout="10ms")

        asyncio.run(from_async_code())
        assert rows.count() == 3
    """)


def test_a_job_that_is_cancelled_in_the_outbox_never_runs(shop):
    shop.script("""
        grouped = jobs.note.with_options(group="g")
        with unrelayed():
            _, plain = app.enqueue_many(map(jobs.note.prepare, ["kept", "plain"]))
            grouped.enqueue("1")
            in_group, _ = app.enqueue_many(map(grouped.prepare, ["in-group", "2"]))
            flows = app.workflow(), app.workflow()
            for flow in flows:
                flow.add(jobs.note.prepare("step"))
                flow.start()
        with transaction.atomic():
            assert plain.cancel()
        assert in_group.cancel() and flows[0].cancel() and app.get_workflow(flows[1].id).cancel()
        assert plain.state() == in_group.state() == "cancelled"
        assert not plain.cancel()
    """)
    shop.worker()
    shop.wait_until_idle()
    assert [it for it in shop.ledger() if it != "kept"] == ["1", "2"]
    assert "kept" in shop.ledger()


def test_a_workflow_with_a_key_leaves_the_outbox_once(shop):
    shop.script("""
        def start(*steps):
            flow = app.workflow("import", key="file-17")
            handles = [flow.add(jobs.note.prepare(it)) for it in steps]
            return flow.start(), handles

        with contextlib.suppress(KeyError), transaction.atomic():
            start("rolled", "back")
            raise KeyError
        with transaction.atomic():
            (first, steps), (second, _) = start("a", "b"), start("c", "d")
        with unrelayed():
            (third, waiting), (other, strangers) = start("e", "f"), start("g")
        steps[1].cancel()
        assert [it.state() for it in waiting + strangers] == ["ready", "cancelled", "unknown"]
        assert app.get_workflow(second.id).id == first.id
        assert third.counts() == other.counts() == {"ready": 1, "cancelled": 1}
    """)
    shop.worker()
    shop.wait_until_idle()
    assert shop.ledger() == ["a"]


def test_the_handle_of_a_repeated_enqueue_follows_the_earlier_job(shop):
    shop.worker()
    shop.script("""
        once = jobs.find.with_options(idempotency_key="k")
        unique = jobs.note_once.with_options(delay="1h")
        with transaction.atomic():
            first, equal, merged = once.enqueue("a"), unique.enqueue("a"), unique.enqueue("a")
        with transaction.atomic():
            second, repeated = once.enqueue("a"), unique.enqueue("a")
        assert second.result(timeout="60s") is False
        from duly.model.changes import Drop

        store.apply([Drop(key) for key in store.all_records("once/(outbox)/")])  # They lapse first.
        assert [app.get(it.id) for it in (second, merged, repeated)] == [first, equal, equal]
        assert repeated.state() == "scheduled"
        assert repeated.cancel() and equal.state() == merged.state() == "cancelled"
    """)


def test_a_projects_first_migration_may_enqueue(shop):
    (shop.folder / "db.sqlite3").unlink()
    (folder := shop.folder / "shop" / "migrations").mkdir()
    (folder / "__init__.py").touch()
    shop.append(
        "shop/migrations/0001_initial.py",
        """
        from django.db import migrations
        from shop.jobs import note

        class Migration(migrations.Migration):
            run_before = [("duly", "0001_initial")]
            operations = [migrations.RunPython(lambda *_: note.enqueue("a"))]
        """,
    )
    shop.manage("migrate")
    assert shop.ready() == 1
    shop.manage("makemigrations", "--check", "--dry-run", "duly")


@slow
@pytest.mark.parametrize("kind", ["postgres", "mysql"])
def test_one_server_under_two_names_shares_the_transaction(shop_on, request, namespace, kind):
    server = request.getfixturevalue(f"shared_{kind}")
    url = f"{server.url.rpartition('/')[0]}/{namespace}".replace("127.0.0.1", "localhost")
    shop = shop_on(kind, store=url)
    shop.script(
        """
        with transaction.atomic():
            transaction.on_commit(die)
            assert jobs.note_once.enqueue("a") == jobs.note_once.enqueue("a")
            assert not rows.exists()
        """,
        status=KILLED,
    )
    assert shop.ready() == 1


@slow
def test_a_namesake_on_another_server_is_not_taken_for_the_store(shop_on, namespace):
    with PostgresServer() as server:
        server.sql(f"CREATE DATABASE {namespace}")
        shop = shop_on("postgres", store=f"{server.url.rpartition('/')[0]}/{namespace}")
        shop.script("""
            with transaction.atomic():
                handle = jobs.note.enqueue("a")
                assert rows.count() == 1
            assert handle.state() == "ready"
        """)


@slow
def test_a_transaction_on_a_read_only_database_needs_no_outbox(shop_on):
    shop = shop_on("postgres")
    shop.append(
        "settings.py",
        """
        options = {"options": "-c default_transaction_read_only=on"}
        DATABASES["replica"] = {**DATABASES["default"], "OPTIONS": options}
        """,
    )
    shop.script("""
        with transaction.atomic("replica"):
            alone = jobs.note.enqueue("a")
            with transaction.atomic():
                both = jobs.note.enqueue("a")
            assert (alone.state(), both.state()) == ("unknown", "ready")
        assert alone.state() == "ready"
    """)


@slow
def test_one_process_of_many_polls_and_another_takes_over(shop_on, shared_postgres, namespace):
    shop = shop_on("postgres")
    first = shop.worker()
    sql = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND query LIKE '%%duly_outbox%%'"
    wait_until(lambda: shared_postgres.sql(sql, namespace), "a worker to poll", 60)
    shop.worker("-q", "big")
    shop.script("jobs.note_later.enqueue('up')")
    wait_until(shop.ledger, "a job to run", 60)
    wait_until(lambda: len(shared_postgres.sql(sql, namespace)) == 1, "only one to poll")

    first.signal(signal.SIGKILL, everyone=True)
    shop.script("with unrelayed(): jobs.note_later.enqueue('taken-over')")
    wait_until(lambda: "taken-over" in shop.ledger(), "the other worker to relay", 60)
    shared_postgres.sql(sql.replace("pid", "pg_terminate_backend(pid)"), namespace)
    shop.script("with unrelayed(): jobs.note_later.enqueue('reconnected')")
    wait_until(lambda: "reconnected" in shop.ledger(), "it to reconnect", 60)


def test_a_search_says_how_many_jobs_wait_in_the_outbox(shop):
    shop.script("""
        with unrelayed():
            app.enqueue_many(map(jobs.note.prepare, "ab"))
    """)
    said = shop.manage("duly", "jobs", "list", "--where", "a").stderr
    assert "2 jobs in the outbox can't be listed" in said


def test_debounced_calls_keep_their_order_through_the_outbox(shop):
    shop.script("""
        from duly.interop.django.outbox.relay import Relay

        @app.job(within="5s", name="reindex", debounce=duly.Debounce("1h", key=()))
        def reindex(title: str) -> None: ...

        with transaction.atomic():
            first, second = reindex.enqueue("v1"), reindex.enqueue("v2")
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            reindex.enqueue("undone"), 1 / 0
        assert (app.get(second.id), store.job(first.id).payload) == (first, b'{"title":"v2"}')
        assert store.job(first.id).due == pytest.approx(time.time() + 3600, abs=60)

        with unrelayed():
            reindex.enqueue("v3")
        left_by_a_crash = rows.get()
        last = reindex.enqueue("v4")
        left_by_a_crash.save()
        Relay(app._core).move_page("default")
        assert (app.get(last.id), store.job(first.id).payload) == (first, b'{"title":"v4"}')
        assert not rows.exists()
    """)


def test_a_debounced_call_joins_the_transaction_if_the_store_is_its_database(shop_on, tmp_path):
    shop = shop_on(store=f"sqlite:///{tmp_path}/db.sqlite3")
    shop.script("""
        @app.job(within="5s", name="reindex", debounce=duly.Debounce("1h", key=()))
        def reindex(title: str) -> None: ...

        first = reindex.enqueue("v1")
        with transaction.atomic():
            assert reindex.enqueue("v2") == first
            with pytest.raises(ZeroDivisionError), transaction.atomic():
                reindex.enqueue("undone"), 1 / 0
            assert not rows.exists()
        assert store.job(first.id).payload == b'{"title":"v2"}'
    """)
