"""The tools under Django's own runner, as a suite that came from Celery uses them."""

import pytest

from tests.interop.test_django import bare, migrated_file, site, site_on  # noqa: F401

TESTS = """
    from contextlib import suppress
    from functools import partial

    from django.contrib.auth.models import Group
    from django.db import connection, transaction
    from django.http import HttpResponse
    from django.test import TestCase, TransactionTestCase, override_settings
    from django.urls import path

    from duly.interop.django import app
    from duly.testing import Jobs
    from shop import tasks
    from shop.jobs import afind, find

    @app.job(within="5s")
    def rename(name: str) -> None:
        group = Group.objects.get(name=name)
        group.name += " seen"
        group.save()

    @transaction.atomic
    def view(request, name):
        rename.enqueue(name)
        if name != "missing":
            Group.objects.create(name=name)
        return HttpResponse()

    async def async_view(request, name):
        await Group.objects.acreate(name=name)
        await rename.aenqueue(name)
        return HttpResponse()

    urlpatterns = [path("plain/<name>", view), path("async/<name>", async_view)]

    def names():
        return sorted(Group.objects.values_list("name", flat=True))

    class Eager:
        def setUp(self):
            self.enterContext(override_settings(ROOT_URLCONF=__name__))
            self.jobs = self.enterContext(Jobs(eager=True))

        def test_every_kind_of_job_runs_at_once(self):
            Group.objects.create(name="a")
            assert find.enqueue("a").result() and afind.enqueue("a").result()
            (result := tasks.count.enqueue("a")).refresh()
            assert result.return_value == 1

        def test_a_views_job_runs_after_its_transaction(self):
            self.client.get("/plain/a")
            self.client.get("/async/b")
            assert names() == ["a seen", "b seen"]
            with self.assertRaises(Group.DoesNotExist):
                self.client.get("/plain/missing")

        async def test_an_async_test_runs_jobs_that_use_the_orm(self):
            await self.async_client.get("/plain/a")
            await self.async_client.get("/async/b")
            for job in find, afind:
                for name in "a seen", "b seen":
                    assert await (await job.aenqueue(name)).aresult()

        def test_a_job_leaves_the_tests_cursor_open(self):
            Group.objects.bulk_create([Group(name=name) for name in "abc"])
            for group in Group.objects.iterator(chunk_size=1):
                assert find.enqueue(group.name).result()

        def test_a_rollback_drops_a_job(self):
            with suppress(KeyError), transaction.atomic():
                rename.enqueue("dropped")
                raise KeyError
            with transaction.atomic():
                rename.with_options(connection=connection).enqueue("a")
                with transaction.atomic():
                    rename.enqueue("dropped")
                    transaction.set_rollback(True)
                Group.objects.create(name="a")
            assert (names(), self.jobs.enqueued()) == (["a seen"], [])

    class Inside(Eager, TestCase):
        def test_on_commit_follows_djangos_rule(self):
            with self.captureOnCommitCallbacks(execute=True) as callbacks, transaction.atomic():
                transaction.on_commit(partial(rename.enqueue, "a"))
                Group.objects.create(name="a")
            assert (names(), len(callbacks)) == (["a seen"], 1)

    class Committing(Eager, TransactionTestCase):
        def test_a_job_runs_outside_the_transaction(self):
            with transaction.atomic():
                transaction.on_commit(lambda: self.assertTrue(find.enqueue("a").result()))
                Group.objects.create(name="a")
"""


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_an_eager_suite_passes_in_both_kinds_of_test_case(site_on, store):  # noqa: F811
    (shop := site_on(store)).append("shop/test_eager.py", TESTS)
    assert "Ran 12 tests" in shop.run("manage.py", "test", "shop.test_eager").stderr
    assert shop.ready() == 0
