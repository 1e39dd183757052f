"""Run by Django's own runner."""

import contextlib

from django.contrib.auth.models import Group
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.db.models import Value
from django.db.models.functions import Concat
from django.test import SimpleTestCase, TestCase, TransactionTestCase

from duly.interop.django import app
from duly.testing import Jobs
from shop.jobs import afind, find
from shop.tasks import count, decorated, echo


@app.job(within="5s")
def lengthen() -> None:
    Group.objects.update(name=Concat("name", Value("x")))


class WithNoTools(TestCase):
    def test_a_job_is_seen_at_once(self):
        assert find.enqueue("a").state() == "ready"
        assert find.with_options(connection=connection).enqueue("a").state() == "ready"
        assert echo.get_result(echo.enqueue(1).id).status == "READY"


class WithNoDatabase(SimpleTestCase):
    def test_a_job_needs_none(self):
        assert find.enqueue("a").state() == "ready"

    def test_no_real_worker_can_be_started(self):
        with self.assertRaisesMessage(CommandError, "would use the real store"):
            call_command("duly", "worker")


class Draining(TestCase):
    def test_every_kind_of_job_sees_the_tests_rows(self):
        Group.objects.create(name="a")
        with Jobs() as jobs:
            handles = find.enqueue("a"), afind.enqueue("a")
            results = echo.enqueue(1), count.enqueue("a")
            jobs.assert_enqueued(find, "a")
            jobs.drain()
            assert [handle.result() for handle in handles] == [True, True]
            for result in results:
                result.refresh()
            assert [result.return_value for result in results] == [[1, None, [], {}], 1]
        assert Group.objects.count() == 1

    def test_a_decorator_may_supply_a_tasks_argument(self):
        with Jobs() as jobs:
            result = decorated.enqueue("a")
            jobs.drain()
            result.refresh()
            assert (result.args, result.return_value) == (["a"], [1, "a", "client"])

    def test_rows_are_compared_by_what_they_hold(self):
        Group.objects.create(name="a")
        rows = Group.objects
        for observe in rows.get, rows.all, rows.values_list, lambda: {"rows": list(rows.all())}:
            with Jobs() as jobs:
                jobs.assert_idempotent(find.prepare("a"), observe)
                with self.assertRaisesMessage(AssertionError, "not idempotent"):
                    jobs.assert_idempotent(lengthen.prepare(), observe)

    async def test_an_async_test_drains_too(self):
        await Group.objects.acreate(name="a")
        with Jobs() as jobs:
            handle = await afind.aenqueue("a")
            await jobs.adrain()
            assert handle.result()


class Committing(TransactionTestCase):
    def test_a_rollback_drops_a_job(self):
        with Jobs() as jobs, transaction.atomic():
            find.enqueue("never")
            assert not jobs.enqueued()
            transaction.set_rollback(True)
        with Jobs() as jobs:
            with transaction.atomic():
                find.enqueue("kept")
                with contextlib.suppress(KeyError), transaction.atomic():
                    find.enqueue("dropped")
                    raise KeyError
            assert [job.arguments for job in jobs.enqueued()] == [{"name": "kept"}]
