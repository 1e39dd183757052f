"""Plain and async middleware, around plain and async code."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import pytest

import duly
from duly.testing import Jobs
from tests.interop.test_django import bare, migrated_file, site, site_on  # noqa: F401

tenant = ContextVar("tenant")

SHOP = """
    import functools
    from contextlib import asynccontextmanager
    from contextvars import ContextVar

    tenant, reply, loops = ContextVar("tenant"), ContextVar("reply"), []

    @app.on("worker_start")
    async def connect():
        loops.append(asyncio.get_running_loop())

    class Tenants(duly.Middleware):
        @asynccontextmanager
        async def run(self, run):
            assert loops == [asyncio.get_running_loop()]
            token, task = tenant.set(run.headers["tenant"]), asyncio.current_task()
            await asyncio.sleep(3600 if run.headers["tenant"] == "slow" else 0)
            try:
                yield
            except KeyError:
                pass
            finally:
                await asyncio.sleep(0)
                tenant.reset(token)
                assert asyncio.current_task() is task
                note("left", run.id, reply=reply.get(None))

    app.use(Tenants())

    def hide(function):
        return functools.wraps(function)(lambda *a, **k: function(*a, **k))

    def work(how):
        reply.set(how)
        if how != "return":
            raise {"swallow": KeyError, "fail": ValueError, "exit": SystemExit}[how](how)
        return tenant.get()

    async def awork(how: str) -> str:
        await asyncio.sleep(3600 if how == "hang" else 0)
        return work(how)

    def plain(how: str) -> str:
        time.sleep(3600 if how == "hang" else 0)
        return work(how)

    def declare(function, name, **options):
        return app.job(within="5s", keep="1h", retry=once, name=name, **options)(function)

    kinds = {"plain": plain, "async": awork, "hidden": hide(awork)}
    every = [
        declare(function, f"{kind}-{n}", **options)
        for kind, function in kinds.items()
        for n, options in enumerate([{}, {"isolation": "process"}])
    ]
    timed = [
        declare(awork, "timed-loop", timeout=0.5),
        *(declare(it, f"timed-{n}", timeout=0.5, isolation="process") for n, it in kinds.items()),
    ]

    @app.batch(within="5s", size=2)
    async def record(keys: list[str]) -> None:
        note("batch", tenant.get())
"""


class Carry(duly.Middleware):
    @asynccontextmanager
    async def enqueue(self, outgoing):
        await asyncio.sleep(0)
        outgoing.headers["tenant"] = tenant.get("acme")
        yield


def test_async_middleware_wraps_every_kind_of_job(local):
    shop = local.deploy(SHOP)
    shop.app.use(Carry())
    hows = "return", "swallow", "fail", "exit"
    handles = [[job.enqueue(how) for how in hows] for job in shop.every]
    local.worker()
    for returned, swallowed, failed, exited in handles:
        assert returned.result("30s") == "acme"
        for handle, error in (failed, "ValueError: fail"), (exited, "SystemExit"):
            with pytest.raises(duly.JobFailed, match=error):
                handle.result("30s")
        assert len(local.wait_for("left", swallowed.id)) == len(local.events("left", failed.id))
    assert local.events("left", handles[0][0].id)[0]["reply"] == "return"


def test_a_time_out_reaches_async_middleware(local):
    shop = local.deploy(SHOP)
    shop.app.use(Carry())
    hung = [job.enqueue("hang") for job in shop.timed]
    token = tenant.set("slow")
    never_started = [job.enqueue("return") for job in shop.timed]
    tenant.reset(token)
    local.worker()
    for handle in hung + never_started:
        with pytest.raises(duly.JobFailed, match="timed out"):
            handle.result("30s")
    assert sorted(local.keys("left")) == sorted(it.id for it in hung)


def test_async_middleware_wraps_a_batch(local):
    shop = local.deploy(SHOP.replace('run.headers["tenant"]', "run.job"))
    shop.record.enqueue("a"), shop.record.enqueue("b")
    local.worker()
    assert local.wait_for("batch")[0]["key"].endswith("record")


@pytest.fixture
def app():
    return duly.App()


def test_twins_are_chosen_by_the_caller_and_keep_their_order(app):
    seen = []

    class Twins(duly.Middleware):
        def __init__(self, name):
            self.name = name

        @contextmanager
        def run(self, _):
            seen.append(f"{self.name} plain")
            yield

        @asynccontextmanager
        async def arun(self, _):
            seen.append(f"{self.name} async")
            yield

        enqueue, aenqueue = run, arun

    class OnlyTwins(duly.Middleware):
        name, aenqueue, arun = "b", Twins.arun, Twins.arun

    app.use(Twins("a"))
    app.use(OnlyTwins())

    @app.job(within="5s")
    def plain() -> None:
        duly.current().gather("one", [child.prepare()])

    @app.job(within="5s")
    async def parent() -> None:
        await duly.current().agather("one", [child.prepare()])

    @app.job(within="5s")
    async def child() -> None: ...

    by_plain, by_async = ["a plain", "b async"], ["a async", "b async"]
    with Jobs() as jobs:
        plain.enqueue()
        jobs.drain()
        assert seen == by_plain * 3 + by_async + by_plain
        seen.clear()
        asyncio.run(parent.aenqueue())
        jobs.drain()
        assert seen == by_async * 5


@pytest.mark.parametrize("is_async_test", [False, True])
def test_async_middleware_serves_plain_code_in_a_test_even_on_a_loop(app, is_async_test):
    class Restore(Carry):
        @asynccontextmanager
        async def run(self, run):
            tenant.set(run.headers["tenant"] + "!")
            yield

    app.use(Restore())

    @app.job(within="5s", keep="1h")
    def inner() -> str:
        return tenant.get()

    @app.job(within="5s")
    async def outer() -> None:
        handles.append(inner.enqueue())

    handles = []
    with Jobs() as jobs:
        outer.enqueue()
        asyncio.run(jobs.adrain()) if is_async_test else jobs.drain()
        assert handles[0].result() == "acme!!"


def test_async_middleware_may_refuse_a_job_and_leaves_no_variable_behind(app):
    class Refuse(duly.Middleware):
        @asynccontextmanager
        async def aenqueue(self, outgoing):
            if outgoing.args == ("no",):
                raise PermissionError("not this one")
            token = tenant.set("inside")
            yield
            tenant.reset(token)

    app.use(Refuse())

    @app.job(within="5s")
    def work(word: str) -> None: ...

    with Jobs() as jobs:
        app.enqueue_many([work.prepare("yes"), work.prepare("yes")])
        assert tenant.get(None) is None
        for enqueue in work.enqueue, lambda word: asyncio.run(work.aenqueue(word)):
            with pytest.raises(PermissionError):
                enqueue("no")
        assert len(jobs.enqueued(work)) == 2


def _generator(self, run):
    yield


async def _async_generator(self, run):
    yield


async def _coroutine(self, run): ...


@pytest.mark.parametrize("name", ["run", "arun", "enqueue", "aenqueue"])
@pytest.mark.parametrize(
    ("method", "decorator"),
    [
        (_generator, "contextmanager"),
        (_async_generator, "asynccontextmanager"),
        (_coroutine, "asynccontextmanager"),
        (contextmanager(_async_generator), "asynccontextmanager"),
        (asynccontextmanager(_generator), "contextmanager"),
        (asynccontextmanager(_coroutine), "asynccontextmanager"),
    ],
)
def test_a_forgotten_or_wrong_decorator_is_refused(app, name, method, decorator):
    with pytest.raises(duly.InvalidJob, match=rf"Mine.{name} must .* @contextlib.{decorator},"):
        app.use(type("Mine", (duly.Middleware,), {name: method})())


def test_a_method_that_returns_no_context_manager_is_named(app):
    class Mine(duly.Middleware):
        def enqueue(self, outgoing):
            outgoing.headers["a"] = "b"

    app.use(Mine())

    @app.job(within="5s")
    def work() -> None: ...

    with Jobs(), pytest.raises(duly.InvalidJob, match=r"Mine\.enqueue must return a context"):
        work.enqueue()


DJANGO = """
    import asyncio
    import duly
    from contextlib import asynccontextmanager, contextmanager
    from contextvars import ContextVar
    from django.db import transaction

    who = ContextVar("who")

    class Plain(duly.Middleware):
        @contextmanager
        def enqueue(self, outgoing):
            outgoing.headers["groups"] = str(Group.objects.count())
            yield

        @contextmanager
        def run(self, run):
            token = who.set(Group.objects.create(name=f"plain in {run.id}").name)
            try:
                with transaction.atomic():
                    yield
            finally:
                who.reset(token)
                Group.objects.create(name=f"plain out {run.id}")

    class Async(duly.Middleware):
        @asynccontextmanager
        async def run(self, run):
            if run.job.endswith("uses_orm"):
                await Group.objects.acreate(name=f"async {run.id}")
            yield

    app.use(Async())
    app.use(Plain())

    @app.job(within="5s", keep="1h", retry=duly.Retry(attempts=1), timeout=3)
    async def async_uses_orm(how: str) -> str:
        await Group.objects.acreate(name=how)
        await asyncio.sleep(3600 if how == "hang" else 0)
        assert how != "fail"
        return who.get()

    @app.job(within="5s", keep="1h")
    def plain_uses_orm() -> str:
        return who.get()
"""
CHECK = """
        assert done.result("60s") == f"plain in {done.id}"
        assert plain.result("60s") == f"plain in {plain.id}"
        names = set(jobs.Group.objects.values_list("name", flat=True))
        assert "return" in names and not {"fail", "hang"} & names, names
        for it in done, failed, plain:
            assert {f"async {it.id}", f"plain in {it.id}", f"plain out {it.id}"} <= names, names
"""


def test_middleware_of_either_kind_may_use_djangos_orm(site):  # noqa: F811
    site.append("shop/jobs.py", DJANGO)
    site.worker("--concurrency", "1")
    site.script(
        """
        failed = async_to_sync(jobs.async_uses_orm.aenqueue)("hang")
        wait_until(lambda: failed.state() == "dead", "the time-out", 60)
        done = async_to_sync(jobs.async_uses_orm.aenqueue)("return")
        done.result("60s")
        plain = jobs.plain_uses_orm.enqueue()"""
        + CHECK
    )


def test_middleware_sees_the_rows_of_a_django_test(site):  # noqa: F811
    site.append("shop/jobs.py", DJANGO)
    site.append(
        "shop/test_middleware.py",
        """
    from django.test import TestCase
    from duly.testing import Jobs
    from shop import jobs

    class Inside(TestCase):
      def test_it(self):
        with Jobs() as test:
          done, failed = jobs.async_uses_orm.enqueue("return"), jobs.async_uses_orm.enqueue("fail")
          plain = jobs.plain_uses_orm.enqueue()
          self.assertRaises(AssertionError, test.drain)"""
        + CHECK.replace("\n  ", "\n    "),
    )
    site.manage("test", "shop.test_middleware")
