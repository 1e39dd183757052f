"""A Django project, used through manage.py, real workers and real web servers."""

import itertools
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import django
import httpx2
import pytest

from tests.support import release
from tests.support.manual import DOCS
from tests.support.servers import PASSWORD
from tests.support.sites import DjangoSite, Site, database
from tests.support.waiting import wait_until

slow = pytest.mark.slow


@pytest.fixture(scope="session")
def migrated_file(tmp_path_factory):
    with DjangoSite(tmp_path_factory.mktemp("site")) as site:
        assert "Duly's store is ready" in site.manage("migrate").stdout
        return site.folder / "db.sqlite3"


@pytest.fixture
def bare(tmp_path):
    with DjangoSite(tmp_path) as site:
        yield site


@pytest.fixture
def site(bare, migrated_file):
    with (
        closing(sqlite3.connect(migrated_file)) as source,
        closing(sqlite3.connect(bare.folder / "db.sqlite3")) as copy,
    ):
        source.backup(copy)
    return bare


@pytest.fixture
def site_on(request, namespace):
    def make(store, **entry):
        if store == "sqlite":
            return request.getfixturevalue("site")
        if store == "redis":
            site = request.getfixturevalue("site")
            url = request.getfixturevalue("shared_redis").url
            site.configure(DULY={"url": url, "namespace": namespace})
            return site
        site, server = map(request.getfixturevalue, ("bare", f"shared_{store}"))
        server.sql(f"CREATE DATABASE {namespace}")
        site.configure(DATABASES={"default": database(server.url, NAME=namespace, **entry)})
        output = site.manage("migrate").stdout
        assert f"/{namespace}" in output
        assert PASSWORD not in output
        return site

    return make


STORES = [
    "sqlite",
    pytest.param("redis", marks=slow),
    pytest.param("postgres", marks=slow),
    pytest.param("mysql", marks=slow),
]


@pytest.mark.parametrize("store", STORES)
def test_jobs_and_tasks_follow_atomic_blocks(site_on, store):
    site = site_on(store)
    site.configure(LOGGING={"version": 1})  # Which disables every logger that exists by then.
    worker = site.worker()
    site.script(f"""
        with transaction.atomic():
            kept = [jobs.find.enqueue("a"), async_to_sync(jobs.afind.aenqueue)("a")]
            kept += app.enqueue_many([jobs.find.prepare("a")])
            flow = app.workflow()
            kept.append(flow.add(jobs.find.prepare("a")))
            flow.start()
            task = tasks.count.enqueue("a")
            with contextlib.suppress(KeyError), transaction.atomic():
                dropped = [jobs.find.enqueue("b").id, tasks.count.enqueue("b").id]
                raise KeyError
            assert [handle.state() for handle in kept] == ["unknown"] * 4
            # With nothing left to do after the commit, no crash can part the jobs from the rows.
            assert bool(connection.run_on_commit) == {store == "redis"}
            Group.objects.create(name="a")
        with contextlib.suppress(KeyError), transaction.atomic():
            dropped.append(async_to_sync(jobs.afind.aenqueue)("b").id)
            raise KeyError
        kept.append(app.get(jobs.create.enqueue("c").result("60s")))

        assert [handle.result("60s") for handle in kept] == [True] * 5
        assert app.get(task.id).result("60s") == 1
        assert [app.get(job_id) for job_id in dropped] == [None] * 3
    """)
    assert worker.stop() == 0
    assert len(worker.lines("job done")) == 7


def test_a_job_waits_for_every_database_that_is_in_a_transaction(site):
    site.append("settings.py", "DATABASES['other'] = {**DATABASES['default'], 'NAME': 'other.db'}")
    site.manage("migrate", "duly", "--database=other")
    site.script("""
        with transaction.atomic("other"):
            with transaction.atomic():
                both = jobs.find.enqueue("a")
            with transaction.atomic():
                undone = jobs.find.enqueue("a")
                transaction.set_rollback(True)
            alone = jobs.find.enqueue("a")
            assert both.state() == alone.state() == "unknown"
        assert [h.state() for h in (both, alone, undone)] == ["ready", "ready", "unknown"]

        transaction.set_autocommit(False)
        by_hand = jobs.find.enqueue("a")
        transaction.rollback()
        assert by_hand.state() == "unknown"
    """)


@slow
def test_migrate_upgrades_a_project_of_the_last_release(
    bare, shared_postgres, namespace, tmp_path_factory
):
    shared_postgres.sql(f"CREATE DATABASE {namespace}")
    bare.configure(DATABASES={"default": database(shared_postgres.url, NAME=namespace)})
    bare.manage("migrate", PYTHONPATH=str(release.unpack(tmp_path_factory.mktemp("release"))))
    bare.script("assert app._core.store.revision() == 1 < app._core.store.latest_revision")
    bare.manage("migrate")
    bare.script("""
        from django.contrib.auth.models import Permission

        assert app._core.store.revision() == app._core.store.latest_revision
        found = Permission.objects.filter(content_type__app_label="duly")
        assert {it.codename for it in found} == {"view_dashboard", "change_dashboard"}
    """)


def test_tasks_keep_the_promises_of_djangos_api(site):
    site.worker()
    site.script("""
        def ended(result):
            wait_until(lambda: result.refresh() or result.is_finished, "the task to end", 60)
            return result.task.get_result(result.id)

        def signals(result):
            lines = map(json.loads, open("signals"))
            return sorted(f"{name} {status}" for of, name, status in lines if of == result.id)

        first = tasks.echo.using(priority=11, queue_name="slow").enqueue((1, 2), {3: 4}, 5, k=b"v")
        assert (first.status, first.attempts, first.started_at) == ("READY", 0, None)
        echo = ended(first)
        assert echo.return_value == [[1, 2], {"3": 4}, [5], {"k": "v"}]
        assert (echo.args, echo.kwargs) == (first.args, first.kwargs)
        assert (echo.task, echo.attempts, echo.errors) == (first.task, 1, [])
        assert echo.enqueued_at < echo.started_at == echo.last_attempted_at
        assert echo.finished_at >= echo.enqueued_at
        stored = app._core.store.job(echo.id)
        assert (stored.queue, stored.priority) == ("within_1_hour", 2)

        named = ended(async_to_sync(tasks.count.aenqueue)(name="a"))
        assert (named.args, named.kwargs, named.return_value) == ([], {"name": "a"}, 0)
        assert signals(named) == [
            "task_enqueued READY", "task_finished SUCCESSFUL", "task_started RUNNING"
        ]

        again = ended(tasks.second_time.enqueue("a"))
        assert again.return_value == [again.id, "RUNNING", ["a"], "builtins.KeyError"]
        assert again.attempts == 2 and again.started_at < again.last_attempted_at

        failed = ended(tasks.fail.enqueue())
        assert failed.status == "FAILED"
        assert [error.exception_class for error in failed.errors] == [tasks.OutOfStock] * 2
        assert all("none left" in error.traceback for error in failed.errors)
        assert signals(failed)[1:] == ["task_finished FAILED", *["task_started RUNNING"] * 2]

        unkept = ended(tasks.export.enqueue())
        assert (unkept.status, unkept.attempts, unkept.return_value) == ("SUCCESSFUL", 1, None)
        assert "its result was not kept" in unkept.errors[0].traceback

        lazy = ended(tasks.never_runs.enqueue())
        assert lazy.status == "FAILED" and "task_finished FAILED" in signals(lazy)

        tomorrow = echo.enqueued_at + datetime.timedelta(days=1)
        later = tasks.echo.using(run_after=tomorrow).enqueue(1)
        assert app.get(later.id).state() == "scheduled"
        app.get(later.id).cancel("not wanted")
        cancelled = ended(later)
        assert (cancelled.status, cancelled.task.run_after) == ("FAILED", tomorrow)
        assert cancelled.errors[0].exception_class is duly.JobFailed

        for unknown in ("nothing", jobs.find.enqueue("a").id):
            with pytest.raises(Exception, match="There is no task") as caught:
                tasks.echo.get_result(unknown)
            assert caught.typename == "TaskResultDoesNotExist"
        with pytest.raises(Exception, match="'mail' of shop.tasks.echo has no target"):
            tasks.echo.using(queue_name="mail")
        with pytest.raises(TypeError):
            tasks.echo.enqueue(object())
        with pytest.raises(duly.InvalidArguments, match="missing a required argument"):
            tasks.count.enqueue()
    """)


@slow
def test_history_follows_the_settings_and_knows_a_task(site):
    site.append("settings.py", "DULY = globals().get('DULY', {}) | {'history': '7d'}")
    site.script("""
        from duly.admin.job_details import details

        task = app.get(tasks.echo.enqueue(1).id)
        task.cancel()
        shown = details(app._core, app._core.run(app._core.find_record(task.id)).as_job())
        assert (shown.timeline[0].detail, shown.reach.kept) == ("Django's task API", 7 * 86400)
    """)


@slow
def test_a_project_without_time_zones_gets_local_times(site):
    site.configure(USE_TZ=False, TIME_ZONE="Asia/Tokyo")
    site.script("""
        soon = datetime.datetime.now() + datetime.timedelta(hours=1)
        result = tasks.echo.get_result(tasks.echo.using(run_after=soon).enqueue(1).id)
        assert app._core.store.job(result.id).due == pytest.approx(soon.timestamp(), abs=1)
        assert (soon - result.enqueued_at).total_seconds() == pytest.approx(3600, abs=60)
    """)


@slow
def test_manage_py_runs_workers_from_any_folder_with_any_settings(site, tmp_path_factory):
    site.append("other.py", "from settings import *\nDULY = {'namespace': 'other'}")
    site.manage("duly", "enqueue", "shop.tasks.echo", "1", "--settings", "other")
    elsewhere = tmp_path_factory.mktemp("elsewhere")

    worker = site.start(
        site.folder / "manage.py", "duly", "worker", "--settings=other", cwd=elsewhere
    )
    assert worker.wait_for("job done")["job"] == "shop.tasks.echo"


@slow
def test_the_commands_answer_as_dulys_own_do(site):
    assert "autoscale" in site.manage("help", "duly").stdout
    assert "--concurrency" in site.manage("duly", "worker", "--help").stdout
    refusal = site.manage("duly", "pause", "nowhere", status=2).stderr
    assert refusal.startswith("duly: There is no queue 'nowhere'")
    plain = "-m", "duly", "status", "--app", "duly.interop.django:app"
    assert "within_1_hour" in site.run(*plain, DJANGO_SETTINGS_MODULE="settings").stdout
    assert "set DJANGO_SETTINGS_MODULE" in site.run(*plain, status=1).stderr
    site.script("""
        import io
        from django.core.management import CommandError, call_command

        call_command("duly", "status", "--json", stdout=(output := io.StringIO()))
        assert "big" in [queue["name"] for queue in json.loads(output.getvalue())["queues"]]
        with pytest.raises(CommandError):
            call_command("duly", "pause", "nowhere")
    """)


@slow
@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("DULY = {'URL': 'redis://'}", "a dict of only url, database"),
        ("DULY = {'database': 'jobs'}", "an alias in DATABASES: default"),
        ("TASKS['default']['OPTIONS'] = {}", "put 'within': {'default': '5m'}"),
        ("TASKS['default']['OPTIONS'] = {'within': '5m'}", "like {'within': {'default'"),
        ("TASKS['default']['OPTIONS']['on_dead'] = 'x'", "no 'on_dead'. Declare"),
        ("TASKS['default']['OPTIONS']['within']['slow'] = 'soon'", "['OPTIONS'] can't be used"),
        ("DATABASES['default']['NAME'] = ':memory:'", "Or set DULY = {'url': ...}"),
    ],
)
def test_a_mistake_in_the_settings_stops_a_worker_with_its_fix(bare, line, advice):
    bare.append("settings.py", line)
    command = "-m", "duly", "worker", "--app", "duly.interop.django"
    error = bare.run(*command, status=1, DJANGO_SETTINGS_MODULE="settings").stderr
    assert advice in error
    assert "Traceback" not in error


@slow
def test_sharing_a_sqlite_file_carelessly_is_warned_of(bare):
    bare.append("settings.py", "DATABASES['default']['OPTIONS'] = {}")
    assert "duly.W001" in bare.manage("check").stderr
    assert not bare.manage("check", DULY_URL="sqlite:///apart.db").stderr


def test_a_url_is_made_of_each_kind_of_database_entry(bare):
    (bare.folder / "my.cnf").write_text("[client]\nuser = ann\npassword = 'p%#'\ndatabase = shop")
    bare.script("""
        from duly.interop.django.databases import is_same_database, url_of
        from duly.stores.mysql.options import read_url as mysql
        from duly.stores.postgres.options import read_url as postgres
        from duly.stores.urls import redact

        def read(reader, engine, **entry):
            url = url_of({"ENGINE": engine, **entry})
            assert "hunter" not in redact(url)
            return reader(url).items()

        odd = "hunter @/:?#%+é"
        options = {"sslmode": "require", "pool": True, "assume_role": "a b", "context": object()}
        assert read(
            postgres, "django.contrib.gis.db.backends.postgis",
            NAME="a b", USER="me@x", PASSWORD=odd, HOST="::1", PORT=6, OPTIONS=options,
        ) >= dict(
            dbname="a b", user="me@x", password=odd, host="::1", port="6", sslmode="require",
            options=r"-c role=a\\ b",
        ).items()
        assert read(postgres, "postgresql", NAME="a", PASSWORD=odd, HOST="/run/a:b") >= dict(
            host="/run/a:b", password=odd
        ).items()
        assert ("service", "s") in read(postgres, "postgresql", OPTIONS={"service": "s"})
        assert read(mysql, "mysql", NAME="a", USER="u", PASSWORD=odd, HOST="/run/s") >= dict(
            unix_socket="/run/s", password=odd.encode(), ssl=None
        ).items()
        filed = {"read_default_file": "my.cnf", "init_command": "SET x", "ssl_mode": "REQUIRED"}
        found = dict(read(mysql, "mysql", USER="bob", OPTIONS=filed))
        assert (found["user"], found["password"], found["database"]) == ("bob", b"p%#", "shop")
        assert found["ssl"]
        with pytest.raises(duly.Error, match="Use PostgreSQL, MySQL or SQLite"):
            url_of({"ENGINE": "django.db.backends.oracle"})

        assert is_same_database("postgresql://u:p@h/d?sslmode=require", "postgresql://u@h:5432/d")
        assert not is_same_database("postgresql://u@h/d", "postgresql://u@h/e")
        assert not is_same_database("postgresql:///d?host=/a", "postgresql:///d?host=/b")
        assert is_same_database("sqlite:////a/../b.db?durable=false", "sqlite:////b.db")
    """)


@pytest.mark.parametrize(
    ("store", "flags"),
    [
        ("sqlite", []),
        pytest.param("redis", ["--parallel=2"], marks=slow),
        pytest.param("postgres", [], marks=slow),
    ],
)
def test_djangos_tests_drain_jobs_and_never_reach_the_real_store(site_on, store, flags):
    site = site_on(store)
    site.append(
        "shop/jobs.py",
        """
        import os
        if "AT_IMPORT" in os.environ:
            find.enqueue("at import")
        """,
    )
    assert "Ran 8 tests" in site.run("manage.py", "test", *flags, AT_IMPORT="1").stderr
    assert site.ready() == 0


@slow
def test_another_test_runner_reaches_neither_the_store_nor_a_broker(site, own_redis):
    broker = own_redis()
    site.script(
        """
        from django.test.utils import setup_test_environment, teardown_test_environment

        real = jobs.find.with_options(delay="1h").enqueue("real")
        setup_test_environment()
        pretend = jobs.find.enqueue("pretend")
        assert (real.state(), pretend.state()) == ("unknown", "ready")
        teardown_test_environment()
        assert (real.state(), pretend.state()) == ("scheduled", "unknown")
        """,
        DULY_QUEUE_WITHIN_5_SECONDS_URL=broker.url,
    )
    assert broker.client().keys() == []


@slow
def test_a_worker_holds_no_connection_between_jobs(site_on, shared_postgres, namespace):
    site = site_on("postgres")
    site.worker()
    site.script("""
        handles = [job.enqueue() for job in (jobs.backend_pid, jobs.abackend_pid) * 3]
        assert len({handle.result("60s") for handle in handles}) == 6
        wait_until(lambda: Group.objects.count() == 3, "the hooks to use the ORM")
    """)
    sql = "SELECT 1 FROM pg_stat_activity WHERE datname = %s AND application_name = ''"
    wait_until(lambda: not shared_postgres.sql(sql, namespace), "Django's connections to close")


@slow
def test_a_lasting_connection_is_reused_until_it_breaks(site_on):
    site = site_on("postgres", CONN_MAX_AGE=600, CONN_HEALTH_CHECKS=True)
    worker = site.worker("-c", "1")
    site.script("""
        first, second = (jobs.backend_pid.enqueue().result("60s") for _ in range(2))
        assert first == second
        connection.cursor().execute("SELECT pg_terminate_backend(%s, 10000)", [first])
        assert jobs.backend_pid.enqueue().result("60s") != first
    """)
    assert not worker.lines("job retry")


@pytest.mark.parametrize(
    "command",
    [
        ("gunicorn", "django.core.wsgi:get_wsgi_application()"),
        pytest.param(("uvicorn", "--factory", "django.core.asgi:get_asgi_application"), marks=slow),
    ],
    ids=["wsgi", "asgi"],
)
def test_the_dashboard_serves_only_staff_who_have_its_permissions(site, command):
    site.append("settings.py", "DATABASES['default']['ATOMIC_REQUESTS'] = True")
    url = site.serve(*command, DJANGO_SETTINGS_MODULE="settings", DULY_METRICS_TOKEN="scraper")
    sessions = site.script("""
        from django.contrib.auth.models import Permission
        from django.test import Client

        def session(name, *codenames, **fields):
            user = User.objects.create_user(name, password="pw", **fields)
            user.user_permissions.set([Permission.objects.get(codename=it) for it in codenames])
            (client := Client()).force_login(user)
            print(client.cookies["sessionid"].value)

        session("customer", "view_dashboard")
        session("clerk", is_staff=True)
        session("viewer", "view_dashboard", is_staff=True)
        session("root", is_staff=True, is_superuser=True)
        session("ada", "view_dashboard", "change_dashboard", is_staff=True)
    """).stdout.split()
    customer, clerk, viewer, root, _ = ({"Cookie": f"sessionid={it}"} for it in sessions)
    with httpx2.Client(base_url=url, timeout=30, trust_env=False) as client:
        job_id = client.post("/orders/good").text
        assert client.post("/orders/bad").status_code == 500

        login = client.get("/admin/jobs/dead").headers["location"]
        assert login == "/admin/login/?next=/admin/jobs/dead"
        for path in ("api/queues", "api/csrf"):
            assert client.get(f"/admin/jobs/{path}").status_code == 403
        for user, path in itertools.product((customer, clerk), ("", "api/jobs", "metrics")):
            refused = client.get(f"/admin/jobs/{path}", headers=user)
            assert refused.status_code == 403
            assert "duly.view_dashboard" in refused.text

        token = client.get("/admin/jobs/api/csrf", headers=root).json()
        for user, has_buttons in ((viewer, False), (root, True)):
            page = client.get(f"/admin/jobs/jobs/{job_id}", headers=user)
            assert (page.status_code, f"{job_id}/cancel" in page.text) == (200, has_buttons)
        for path in (f"jobs/{job_id}/cancel", "api/queues/big/pause"):
            refused = client.post(
                f"/admin/jobs/{path}", headers=viewer, data={"csrf": token["token"]}
            )
            assert refused.status_code == 403
            assert "duly.change_dashboard" in refused.text
        pause = "/admin/jobs/api/queues/big/pause"
        assert client.post(pause, headers=root, data={"csrf": token["token"]}).status_code == 200
        scraped = client.get("/admin/jobs/metrics", headers={"Authorization": "Bearer scraper"})
        assert "within_5_seconds" in scraped.text

        form = {"csrfmiddlewaretoken": client.get(login).cookies["csrftoken"]}
        form |= {"username": "ada", "password": "pw"}
        assert client.post(login, data=form).headers["location"] == "/admin/jobs/dead"
        page = client.get("/admin/jobs", follow_redirects=True)
        assert "within_5_seconds" in page.text
        assert "default-src 'none'" in page.headers["content-security-policy"]
        sheet = client.get(re.search(r'href="(/admin/jobs/static/duly.css[^"]*)"', page.text)[1])
        assert sheet.headers["content-type"].startswith("text/css")
        assert sheet.text
        listed = client.get("/admin/jobs/api/jobs", params={"state": "ready"}).json()["jobs"]
        assert [job["id"] for job in listed] == [job_id]

        cancel = f"/admin/jobs/jobs/{job_id}/cancel"
        assert client.post(cancel).status_code == 403
        form = {"csrf": client.get("/admin/jobs/api/csrf").json()["token"], "back": "/jobs"}
        done = client.post(cancel, data=form)
        assert done.headers.get("location") == "/admin/jobs/jobs", done.text
        assert "duly_notice" in done.cookies
        assert not client.get("/admin/jobs/api/jobs", params={"state": "ready"}).json()["jobs"]


@slow
@pytest.mark.skipif(django.VERSION < (5, 1), reason="The guide's SQLite option is newer")
def test_the_guide_leads_from_an_empty_folder_to_a_tested_running_job(tmp_path):
    script = ["set -e; trap 'kill $(jobs -p); wait' EXIT"]
    for kind, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (DOCS / "django.md").read_text()):
        name = block.split()[1]
        script.append(block if kind == "sh" else f"cat >> {name} <<'END'\n{block}END")
    with Site(tmp_path) as site:
        path = f"{Path(sys.executable).parent}:{site.environment['PATH']}"
        done = subprocess.run(
            ["bash", "-c", "\n".join(script)],
            cwd=tmp_path,
            env=site.environment | {"PATH": path},
            capture_output=True,
            text=True,
            check=False,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Welcome, ada" in done.stdout
    assert "within_30_seconds" in done.stdout
    assert "Ran 1 test" in done.stderr
    assert "W001" not in done.stderr


@pytest.mark.parametrize("store", ["sqlite", "redis", *STORES[2:]])
def test_enqueued_hooks_run_at_the_commit_and_may_use_the_orm(site_on, store):
    site_on(store).script("""
        import asyncio, copy
        from asgiref.sync import sync_to_async
        from duly.interop.django.outbox import delivery

        @app.on("enqueued")
        def plain(event):
            Group.objects.create(name=f"plain {event.id}")

        @app.on("enqueued")
        async def waits(event):
            await Group.objects.acreate(name=f"async {event.id}")

        def twice(core, batch, deliver=delivery.deliver):  # As when two relays read one row.
            again = copy.deepcopy(batch)
            deliver(core, batch)
            return deliver(core, again)

        def view():
            with transaction.atomic():
                before = Group.objects.count()
                kept = [jobs.find.enqueue("a"), async_to_sync(jobs.afind.aenqueue)("a")]
                kept.append(jobs.note_once.enqueue(str(before)))
                jobs.note_once.enqueue(str(before))
                if app._core.framework_transaction.shared_database.alias:
                    kept.append(jobs.find.with_options(connection=connection).enqueue("given"))
                with contextlib.suppress(KeyError), transaction.atomic():
                    jobs.find.enqueue("rolled back")
                    raise KeyError
                assert Group.objects.count() == before
            return [*kept, jobs.find.enqueue("outside")]

        async def under_asgi():
            return [await jobs.find.aenqueue("a"), *await sync_to_async(view)()]

        delivery.deliver, heard = twice, []
        app.on("enqueued")(lambda event: heard.append(event.id))
        ids = [it.id for it in (*view(), *asyncio.run(under_asgi()))]
        assert sorted(heard) == sorted(ids)
        names = {f"{hook} {it}" for hook in ("plain", "async") for it in ids}
        assert {it.name for it in Group.objects.all()} == names
    """)


@pytest.mark.parametrize("store", ["sqlite", "redis", *STORES[2:]])
def test_with_autocommit_off_the_enqueued_hook_hears_only_of_what_is_committed(site_on, store):
    site_on(store).script("""
        from duly.client.notices import NoticeReader

        heard = []
        app.on("enqueued")(lambda event: heard.append(event.id))
        transaction.set_autocommit(False)
        Group.objects.create(name="a")
        jobs.find.enqueue("rolled back")
        transaction.rollback()
        Group.objects.create(name="b")
        kept = [jobs.find.enqueue("a")]
        with transaction.atomic():
            kept.append(jobs.find.enqueue("b"))
        assert not heard
        transaction.commit()
        transaction.set_autocommit(True)
        NoticeReader(app._core).step()
        assert sorted(heard) == sorted(it.id for it in kept), heard
    """)
