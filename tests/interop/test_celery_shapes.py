"""The code in the Celery guide, as one Django project on PostgreSQL, with one real worker."""

import json
import shutil
import sys
import textwrap
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.manual import DOCS, blocks
from tests.support.sites import DjangoSite, database

pytestmark = pytest.mark.slow

# The only changes to the guide's code.
SHORTER = {
    'backoff="10s"': 'backoff="10ms"',
    'Every("90s")': 'Every("1s")',
    'soft_timeout="60s"': 'soft_timeout="0.5s"',
    'timeout="300s"': 'timeout="2s"',
}
# It hangs, and so does a program that it starts in a session of its own.
CONVERTER = f"""#!{sys.executable}
import os, subprocess, sys
helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
with open(sys.argv[1], "w") as file:
    print(os.getpid(), helper.pid, file=file)
helper.wait()
"""
PRELUDE = """
from shop.models import Order, TaskRecord
from shop.services import calls

def ends(handle):
    wait_until(lambda: handle.state() in ("done", "dead", "cancelled"), f"{handle} to end")
    return handle.state()

def called(*start, count=1):
    wait_until(lambda: len(calls(*start)) >= count, f"{count} of {start}")
    return calls(*start)

def state_of(order):
    return Order.objects.get(id=order.id).state
"""


@contextmanager
def ported(folder, postgres, *worker_flags):
    source = "\n\n".join(blocks(DOCS / "from-celery.md", "py"))
    for long, short in SHORTER.items():
        assert source.count(long) == 1
        source = source.replace(long, short)
    postgres.sql(f"CREATE DATABASE {(name := f't{uuid.uuid4().hex}')}")
    with DjangoSite(folder) as site:
        shop, converter = site.folder / "shop", site.folder / "converter"
        shutil.copytree(Path(__file__).parents[1] / "support/ported_shop", shop, dirs_exist_ok=True)
        (shop / "jobs.py").write_text(source)
        (shop / "tasks.py").write_text("")
        (site.folder / "urls.py").write_text("urlpatterns = []")
        converter.write_text(CONVERTER)
        converter.chmod(0o755)
        site.configure(
            DATABASES={"default": database(postgres.url, NAME=name, CONN_MAX_AGE=600)},
            TIME_ZONE="Asia/Tokyo",
            PARTNER_QUEUE="partners",
            CONVERTER=str(converter),
        )
        site.manage("migrate", "--run-syncdb")
        worker = site.worker(*worker_flags)
        worker.wait_for("worker started")
        yield site
        assert worker.stop() == 0
        assert not worker.lines("hook failed")


@pytest.fixture(scope="module")
def site(tmp_path_factory, shared_postgres):
    with ported(tmp_path_factory.mktemp("ported"), shared_postgres) as site:
        yield site


@pytest.fixture
def check(site):
    return lambda source: site.script(PRELUDE + textwrap.dedent(source))


def test_enqueue_after_commit(check):
    check("""
        with pytest.raises(ValueError, match="declined"):
            jobs.place_order("declined@example.com")
        jobs.place_order("ada@example.com")
        assert called("receipt", "ada@example.com") == [[]]

        with transaction.atomic():
            order = Order.objects.create(email="bob@example.com")
            transaction.on_commit(lambda: jobs.send_receipt.enqueue(order.id))
        assert called("receipt", "bob@example.com") == [[]]
        assert not calls("receipt", "declined@example.com")

        with pytest.raises(KeyError), transaction.atomic():
            dropped = jobs.send_receipt.enqueue(order.id)
            raise KeyError
        assert app.get(dropped.id) is None
    """)


def test_a_batch_that_enqueues_itself(check):
    check("""
        kept = Order.objects.create()
        Order.objects.bulk_create(Order(state="abandoned") for _ in range(7))
        jobs.delete_abandoned_orders.enqueue(size=2)
        wait_until(lambda: not Order.objects.filter(state="abandoned"), "the last batch")
        assert state_of(kept) == "new"
    """)


def test_automatic_retries_with_backoff(check):
    check("""
        handles = {it: jobs.export_order.enqueue(it) for it in ("flaky", "down", "malformed")}
        outcomes = {it: (ends(handle), len(calls("upload", it))) for it, handle in handles.items()}
        assert outcomes == {"flaky": ("done", 3), "down": ("dead", 4), "malformed": ("dead", 1)}
    """)


def test_a_capped_retry_with_its_own_delay(check):
    check("""
        closed, busy, bad = map(jobs.call_webhook.enqueue, ("closed", "busy", "malformed"))
        assert ends(busy) == "done"
        assert (len(calls("post", "busy")), len(calls("disable", "busy"))) == (3, 1)
        assert (ends(bad), len(calls("post", "malformed"))) == ("dead", 1)
        wait_until(lambda: closed.state() == "scheduled", "it to wait as it was asked to")
        assert app._core.store.job(closed.id).due > app._core.store.now() + 3000
    """)


def test_a_failure_handler_that_needs_the_arguments(check):
    check("""
        assert ends(jobs.make_invoice.enqueue(1, "fr")) == "done"
        assert ends(jobs.make_invoice.enqueue(2)) == "dead"
        assert called("staff") == [[2, "en", "LookupError: no template in en"]]
    """)


def test_a_base_class_that_wraps_database_access(check):
    check("""
        order = Order.objects.create()
        for job in (jobs.send_receipt, jobs.send_receipt.with_options(queue="scans")):
            assert ends(handle := job.enqueue(order.id)) == "done"
            assert calls("query", handle.id) == [["SELECT"]]
    """)


def test_an_injected_request(check):
    check("""
        good = Order.objects.create(email="refunded@example.com")
        bad = Order.objects.create(email="declined-refund@example.com")
        assert ends(jobs.refund.enqueue(bad.id)) == "dead"
        assert ends(jobs.refund.enqueue(order_id=good.id)) == "done"
        wait_until(lambda: state_of(bad) == "refund failed", "the handler")
        assert state_of(good) == "refunded"
        assert called("receipt", good.email) == [[]]
        assert not calls("receipt", bad.email)
    """)


def test_model_instances_and_untyped_arguments(check):
    check("""
        import decimal, pathlib, uuid
        from django.utils.functional import SimpleLazyObject

        order, ada = Order.objects.create(), User.objects.create(username="ada")
        details = {
            "due": datetime.date(2027, 1, 31),
            "amounts": (decimal.Decimal("4.50"), 3),
            7: {uuid.uuid4()},
            "file": pathlib.Path("a.pdf"),
        }
        with transaction.atomic():
            # The second is what a view has as request.user.
            jobs.notify.enqueue(order, [ada, SimpleLazyObject(lambda: ada)], details)
            Order.objects.filter(id=order.id).update(state="paid")
        assert called("notice", order.id) == [["paid", repr([ada, ada]), repr(details)]]

        with pytest.raises(duly.InvalidArguments, match="QuerySet"):
            jobs.notify.enqueue(order, User.objects.all(), {})
    """)


def test_a_broken_connection_costs_a_job_that_takes_a_model_one_attempt(tmp_path, shared_postgres):
    """The codec's query comes before any middleware. This worker has one thread."""
    source = """
        order = Order.objects.create()
        assert ends(jobs.notify.enqueue(order, [], {})) == "done"
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE "
                "datname = current_database() AND pid <> pg_backend_pid() AND query LIKE %s",
                ["%shop_order%"],
            )
            assert cursor.rowcount == 1

        handles = app.enqueue_many(jobs.notify.prepare(order, [], {}) for _ in range(3))
        states = lambda: sorted(it.state() for it in handles)
        wait_until(lambda: {*states()} <= {"done", "scheduled"}, "a first attempt at each")
        assert states().count("done") >= 2
    """
    with ported(tmp_path, shared_postgres, "-c", "1", "-q", "within_5_minutes") as site:
        site.script(PRELUDE + textwrap.dedent(source))


def test_a_queue_chosen_for_each_call(check):
    check("""
        from django.test import override_settings

        jobs.announce("partner", is_partner=True)
        jobs.announce("other", is_partner=False)
        with override_settings(PARTNER_QUEUE=None):
            jobs.announce("unset", is_partner=True)
        queues = [called("post", url) for url in ("partner", "other", "unset")]
        assert queues == [[["partners"]], [["within_1_minute"]], [["within_1_minute"]]]

        with override_settings(PARTNER_QUEUE="partner"):
            with pytest.raises(duly.InvalidArguments, match="Did you mean 'partners'"):
                jobs.announce("misspelt", is_partner=True)
    """)


def test_cron_interval_and_stored_schedules(check, site):
    check("""
        jobs.set_report_schedule(7, "* * * * * *")
        jobs.set_report_schedule(8, "0 9 * * MON")
        called("report", 7, count=2)
        called("poll", count=2)
        jobs.set_report_schedule(7, None)
    """)
    listed = {it["name"]: it for it in json.loads(site.manage("duly", "cron", "--json").stdout)}
    assert listed.keys() == {"shop.jobs.rebuild_index", "shop.jobs.poll_inbox", "report-8"}
    assert listed["shop.jobs.rebuild_index"]["tz"] == "Asia/Tokyo"
    site.manage("duly", "cron", "run", "shop.jobs.rebuild_index")
    check('called("index")')


def test_a_chord_built_at_run_time_with_an_error_branch(check):
    check("""
        uploads = {
            "whole": ["a", "b", "c"],
            "empty": [],
            "broken": ["a", "corrupt-1", "corrupt-2"],
            "unpublishable": ["a"],
        }
        flows = [jobs.import_upload(*it) for it in uploads.items()]
        for flow in flows:
            for step in flow.steps():
                ends(step)
        assert [flow.state() for flow in flows] == ["done", "done", "failed", "failed"]
        assert sorted(calls("publish")) == [["empty", []], ["whole", ["A", "B", "C"]]]
        [broken, unpublishable] = sorted(calls("discard"))
        assert broken[0] == "broken" and "is corrupt" in broken[1], broken
        assert unpublishable == ["unpublishable", "ValueError: the shelf is full"]
    """)


def test_a_soft_time_limit_that_cleans_up(check):
    check("""
        # Both are interrupted in a query, and one has its row locked in a transaction.
        orders = [Order.objects.create(), Order.objects.create()]
        handles = [jobs.build_archive.enqueue(order.id) for order in orders]
        wait_until(lambda: all(it.state() == "done" for it in handles), "both to clean up", 20)
        assert [state_of(order) for order in orders] == ["cleaned"] * 2
    """)


def test_a_hard_limit_on_a_subprocess(check):
    check("""
        import pathlib
        from tests.support.project import is_gone

        assert ends(jobs.convert.enqueue("pids")) == "dead"
        pids = [int(it) for it in pathlib.Path("pids").read_text().split()]
        assert len(pids) == 2
        wait_until(lambda: all(map(is_gone, pids)), "both programs to be killed", 20)
    """)


def test_one_process_for_each_task(check):
    check("""
        app.enqueue_many(jobs.read_scan.prepare("scan") for _ in range(4))
        scans = called("scan", count=4)
        assert len({pid for pid, *_ in scans}) == 4
        assert [rest for _, *rest in scans] == [[1, 4]] * 4
    """)


def test_a_task_table_kept_by_signals(check):
    check("""
        def shows(handle, *expected):
            rows = TaskRecord.objects.filter(id=handle.id).values_list("path", "state", "outcome")
            wait_until(lambda: list(rows.all()) == [expected], f"the row to be {expected}")

        shows(jobs.import_file.enqueue("fine"), "fine", "done", "FINE")
        bad = jobs.import_file.enqueue("corrupt")
        shows(bad, "corrupt", "dead", "ValueError: corrupt is corrupt")
        shows(later := jobs.import_file.with_options(delay="1h").enqueue("b"), "b", "enqueued", "")
        later.cancel("withdrawn")
        shows(later, "b", "cancelled", "withdrawn")

        with transaction.atomic():
            # This runs before the enqueued hook, and holds it back until the worker has finished.
            transaction.on_commit(lambda: shows(quick, "quick", "done", "QUICK"))
            quick = jobs.import_file.enqueue("quick")
        assert TaskRecord.objects.get(id=quick.id).state == "done"

        with transaction.atomic():
            jobs.import_file.enqueue("undone")
            transaction.set_rollback(True)
        assert not TaskRecord.objects.filter(path="undone")
    """)


def test_a_job_that_is_polled_cleans_up_however_it_ends(check):
    check("""
        fine, torn, endless = (
            jobs.print_catalogue.enqueue(["cover", page]) for page in ("fine", "torn", "endless")
        )
        halfway = {"state": "running", "done": 1}
        wait_until(lambda: jobs.describe(endless.id) == halfway, "its progress")
        endless.cancel("withdrawn", force=True)
        assert [ends(it) for it in (fine, torn, endless)] == ["done", "dead", "cancelled"]
        assert [calls("removed", it.id) for it in (fine, torn, endless)] == [[[]]] * 3
        assert jobs.describe(fine.id) == {"state": "done", "result": 2}
        assert "ValueError: torn" in jobs.describe(torn.id)["error"]
        assert "withdrawn" in jobs.describe(endless.id)["error"]
        assert jobs.describe("lost") == {"state": "unknown", "done": 0}
    """)
