"""Jobs that last, in a Django project."""

import signal

import pytest

from tests.interop.test_django import STORES, bare, migrated_file, site, site_on  # noqa: F401
from tests.interop.test_django_outbox import HELPERS

JOBS = """
    import duly
    from django.db import transaction

    def add_group(name: str) -> int:
        with transaction.atomic():
            return Group.objects.create(name=name).id

    @app.job(within="5s", keep="1h", unique=True)
    def listen(count: int = 1) -> list[str]:
        return [duly.current().receive("word", str) for _ in range(count)]

    @app.job(within="5s", keep="1h")
    def wrapped() -> None:
        with transaction.atomic():
            duly.current().step("add", add_group, "wrapped")
"""
TASKS = """
    import duly
    from asgiref.sync import sync_to_async
    from shop.jobs import add_group

    @task
    def plain_steps():
        duly.current().step("add", add_group, "plain")
        return duly.current().receive("word", str)

    @task
    async def async_steps():
        await duly.current().astep("add", sync_to_async(add_group), "async")
        return await duly.current().areceive("word", str)
"""
TESTS = """
    from django.db import transaction
    from django.test import TestCase, TransactionTestCase

    from duly.testing import Jobs
    from shop import jobs as shop, tasks
    from shop.jobs import Group, app

    class Inside(TestCase):
        def test_steps_and_signals_work_in_the_tests_transaction(self):
            with Jobs() as jobs:
                results = tasks.plain_steps.enqueue(), tasks.async_steps.enqueue()
                handles = [app.get(it.id) for it in results]
                jobs.drain()
                for handle in handles:
                    with transaction.atomic():
                        handle.send("word", "yes")
                jobs.drain()
                assert [it.result() for it in handles] == ["yes", "yes"]
                assert Group.objects.count() == 2

    class Committing(TransactionTestCase):
        def test_a_rollback_drops_a_signal(self):
            with Jobs() as jobs:
                with transaction.atomic():
                    (handle := shop.listen.enqueue(2)).send("word", "first")
                with transaction.atomic():
                    handle.send("word", "dropped")
                    transaction.set_rollback(True)
                handle.send("word", "second")
                jobs.drain()
                assert handle.result() == ["first", "second"]
"""


@pytest.fixture
def shop_on(site_on):  # noqa: F811
    def make(store):
        (shop := site_on(store)).append("shop/jobs.py", JOBS)
        shop.append("shop/tasks.py", TASKS)
        return shop

    return make


@pytest.mark.parametrize("store", STORES)
def test_signals_follow_atomic_blocks(shop_on, store):
    (shop := shop_on(store)).worker()
    shop.script("""
        waiting = jobs.listen.enqueue(3)
        wait_until(lambda: waiting.state() == "blocked", "it to wait", 60)
        with contextlib.suppress(KeyError), transaction.atomic():
            waiting.send("word", "rolled back")
            async_to_sync(waiting.asend)("word", "rolled back")
            raise KeyError
        with transaction.atomic():
            (new := jobs.listen.enqueue()).send("word", "early")
            waiting.send("word", "c")
            with contextlib.suppress(KeyError), transaction.atomic():
                waiting.send("word", "rolled back to a savepoint")
                raise KeyError
            async_to_sync(waiting.asend)("word", "b")
            jobs.listen.enqueue(3).send("word", "a")  # Its handle follows the equal job.
        assert (waiting.result("60s"), new.result("60s")) == (["c", "b", "a"], ["early"])
        with pytest.raises(duly.JobEnded, match="signal 'word'"), transaction.atomic():
            waiting.send("word", "late")
    """)


@pytest.mark.slow
def test_a_signal_in_the_outbox_survives_a_kill_and_is_neither_passed_nor_repeated(shop_on):
    shop = shop_on("redis")
    killed = """
def die_at_delete(execute, sql, *rest):
    return die() if sql.startswith("DELETE") else execute(sql, *rest)

handle, ended = jobs.listen.enqueue(3), jobs.listen.enqueue(1)
with unrelayed():
    handle.send("word", "first")
    ended.send("word", "too late")
ended.cancel()
with connection.execute_wrapper(die_at_delete):
    handle.send("word", "second")
"""
    shop.script(HELPERS + killed, status=-signal.SIGKILL)
    worker = shop.worker()
    resumed = """
wait_until(lambda: not rows.exists(), "the outbox to empty", 60)
(handle := jobs.listen.enqueue(3)).send("word", "third")
assert handle.result("60s") == ["first", "second", "third"]
"""
    shop.script(HELPERS + resumed)
    assert "a signal came too late for its job" in worker.log.read_text()


@pytest.mark.parametrize(
    "store", [pytest.param(it, marks=pytest.mark.slow) for it in ("sqlite", "postgres")]
)
def test_tasks_may_wait_and_a_step_in_an_atomic_block_is_refused(shop_on, store):
    (shop := shop_on(store)).worker()
    shop.script("""
        for task in tasks.plain_steps, tasks.async_steps:
            handle = app.get((result := task.enqueue()).id)
            wait_until(lambda: handle.state() == "blocked", "it to wait", 60)
            result.refresh()
            assert (result.status, result.errors) == ("READY", [])
            handle.send("word", "yes")
            handle.result("60s")
            result.refresh()
            assert (result.status, result.return_value, result.attempts) == ("SUCCESSFUL", "yes", 1)
            heard = [it[1] for it in map(json.loads, open("signals")) if it[0] == result.id]
            assert heard.count("task_finished") == 1
        with pytest.raises(duly.JobFailed, match="was called inside transaction.atomic"):
            jobs.wrapped.enqueue().result("60s")
        assert sorted(Group.objects.values_list("name", flat=True)) == ["async", "plain"]
    """)


@pytest.mark.slow
def test_an_operators_signal_needs_no_commit(shop_on):
    shop = shop_on("sqlite")
    job_id = shop.script("print(jobs.listen.enqueue().id)").stdout.strip()
    shop.append("settings.py", "DATABASES['default']['AUTOCOMMIT'] = False")
    shop.manage("duly", "jobs", "send", job_id, "word", '"yes"')
    shop.worker()
    shop.script(f"assert app.get({job_id!r}).result('60s') == ['yes']")


@pytest.mark.slow
def test_djangos_tests_send_signals_and_never_reach_the_real_store(shop_on):
    (shop := shop_on("sqlite")).append("shop/test_steps.py", TESTS)
    assert "Ran 2 tests" in shop.run("manage.py", "test", "shop.test_steps").stderr
    assert shop.ready() == 0
