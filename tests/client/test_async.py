"""Async calls keep their deadlines, stay out of the loop's executor, and share round trips."""

import asyncio
import inspect
import logging
import os
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest

import duly
import duly.testing
from duly.model.changes import Insert, Put
from duly.model.jobs import meta_of
from duly.runtime import batching
from duly.runtime.sending import Senders, Withdrawn, senders
from tests.support.connections import Caller
from tests.support.proxy import Delay, Proxy
from tests.support.waiting import wait_until

CROWD = 500
JOBS = """
@app.job(within="5s", unique=True)
def single(n: int) -> None: ...

@app.job(within="5s", unique=True, expires="1h")
def fresh(n: int) -> None: ...

@app.job(within="5s", keep="1h")
async def fan_out(count: int) -> int:
    handles = await asyncio.gather(*(add.aenqueue(n, 0) for n in range(count)))
    return sum(await asyncio.gather(*(handle.aresult("30s") for handle in handles)))
"""
SERVERS = [
    "redis",
    *(pytest.param(it, marks=pytest.mark.slow) for it in ("postgres", "mysql", "mongodb")),
]


class NoExecutor(ThreadPoolExecutor):
    def submit(self, *_, **__):
        raise AssertionError("The loop's default executor was used.")


def run(awaitable):
    async def main():
        asyncio.get_running_loop().set_default_executor(NoExecutor())
        async with asyncio.timeout(60):
            return await awaitable

    return asyncio.run(main())


async def gather(calls):
    return await asyncio.gather(*calls, return_exceptions=True)


def crowd(call, count=CROWD):
    return run(gather(call(n) for n in range(count)))


@pytest.fixture
def through(project_on, url_of, request):
    """A project that reaches a server only through a proxy of this kind."""

    def make(store, kind):
        url = url_of(store)
        proxy = kind(port := urlsplit(url).port)
        request.addfinalizer(proxy.close)
        url = url.replace(f":{port}", f":{proxy.port}")
        if store == "mongodb":
            url = url.partition("?")[0] + "?directConnection=true"
        project = project_on(url)
        project.deploy(JOBS)
        project.shop.bulk.enqueue()
        return project, proxy

    return make


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr(batching, "TIME_LIMIT", 1.0)


def test_every_call_that_does_io_has_a_twin_that_takes_the_same_arguments():
    local = {"job", "batch", "queue", "pool", "codec", "consume", "on", "use", "workflow"}
    local |= {"prepare", "with_options", "add"}
    for owner in (duly.App, duly.Job, duly.Handle, duly.Workflow, duly.Sidekiq):
        for name, method in inspect.getmembers(owner, inspect.isfunction):
            if name[0] != "_" and name not in local and not inspect.iscoroutinefunction(method):
                twin = getattr(owner, f"a{name}")
                assert inspect.iscoroutinefunction(twin)
                assert [*inspect.signature(twin).parameters] == [
                    *inspect.signature(method).parameters
                ]


async def use_every_twin(app, add):
    handle = await add.aenqueue(1, 2)
    assert (await app.aget(handle.id), await app.aget("never")) == (handle, None)
    assert (await handle.astate(), await handle.aprogress()) == ("ready", None)
    assert [await handle.acancel("why not"), await handle.acancel()] == [True, False]
    with pytest.raises(duly.JobFailed, match="why not"):
        await handle.aresult()

    flow = app.workflow()
    first = flow.add(add.prepare(1, 2))
    steps = [first, flow.add(add.prepare(3, 4), after=first)]
    assert (await app.aget_workflow(flow.id), await flow.acounts()) == (None, {})
    found = await app.aget_workflow((await flow.astart()).id)
    assert await found.acounts() == found.counts() == {"ready": 1, "blocked": 1}
    assert (await found.asteps(), await found.astate()) == (steps, "running")
    await first.acancel()
    assert await found.aheld_by() == [first]
    assert await found.acancel()
    assert (await found.acounts(), await found.astate()) == ({"cancelled": 2}, "cancelled")

    await app.aschedule("nightly", add.prepare(1, 2), "0 3 * * *")
    assert [await app.aunschedule("nightly"), await app.aunschedule("nightly")] == [True, False]
    return await add.abroadcast(1, 2)


def test_the_twins_do_what_the_plain_calls_do(project):
    assert run(use_every_twin(project.app, project.shop.add)) == []


def test_the_twins_work_in_a_test_and_reach_no_store(local):
    with duly.testing.Jobs() as jobs:
        [copy] = run(use_every_twin(local.app, local.shop.add))
        with pytest.raises(duly.Timeout, match="nothing runs by itself"):
            run(copy.aresult())
        jobs.drain()
        assert run(copy.aresult("1s")) == copy.result("1s") == 3
    assert not local.store.stats().queues


def test_an_async_job_can_enqueue_and_await_a_crowd(project):
    shop = project.deploy(JOBS)
    project.worker()
    assert shop.fan_out.enqueue(100).result("60s") == sum(range(100))
    assert [run(it.aresult("30s")) for it in run(shop.add.abroadcast(1, 2))] == [3]


def test_several_loops_share_an_app(local):
    with ThreadPoolExecutor(4) as threads:
        crowds = threads.map(lambda n: crowd(lambda m: local.shop.add.aenqueue(n, m), 50), range(4))
        for n, handles in enumerate(crowds):
            payloads = [local.store.job(handle.id).payload.decode() for handle in handles]
            assert payloads == [f'{{"a":{n},"b":{m}}}' for m in range(50)]


def test_a_forked_process_has_threads_of_its_own(project):
    run(project.shop.quick.aenqueue())
    if not (pid := os.fork()):
        try:
            os._exit(run(run(project.shop.quick.aenqueue()).astate()) != "ready")
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    run(project.shop.quick.aenqueue())
    assert project.queue().ready == 3


@pytest.mark.parametrize("store", SERVERS)
def test_a_crowd_shares_round_trips(through, store):
    project, link = through(store, Delay)
    app, shop = project.app, project.shop

    def shared(call):
        before, results = link.round_trips, crowd(call)
        assert not [it for it in results if isinstance(it, BaseException)]
        assert link.round_trips - before < CROWD / 4
        return results

    def keyed(n):
        return shop.quick.with_options(idempotency_key=f"{n // 2}").aenqueue()

    def start_flow(n):
        flow = app.workflow()
        flow.add(shop.quick.prepare())
        return flow.astart()

    handles = shared(lambda n: shop.add.aenqueue(n, 0))
    assert len(set(handles)) == CROWD
    for call in (keyed, lambda n: shop.single.aenqueue(n // 2)):
        first = shared(call)
        assert first[::2] == first[1::2]
        assert len(set(first)) == CROWD / 2
        assert shared(call) == first
    assert len(set(shared(lambda _: shop.fresh.aenqueue(1)))) == 1
    assert project.queue().ready == 2 * CROWD + 1
    assert set(shared(lambda n: handles[n].astate())) == {"ready"}
    assert set(shared(lambda n: handles[n].aprogress())) == {None}
    assert shared(lambda n: app.aget(handles[n].id)) == handles
    assert shared(lambda n: handles[n // 2].acancel()).count(True) == CROWD / 2
    flows = shared(start_flow)
    assert shared(lambda n: flows[n].acounts()) == [{"ready": 1}] * CROWD
    shared(lambda n: app.aschedule(f"s{n}", shop.quick.prepare(), "0 3 * * *"))
    assert all(shared(lambda n: app.aunschedule(f"s{n}")))


def test_a_crowd_shares_calls_to_a_broker(brokered):
    handles = crowd(lambda n: brokered.shop.add.aenqueue(n, 0), 100)
    assert set(crowd(lambda n: handles[n].astate(), 100)) == {"ready"}
    assert run(handles[0].acancel())
    brokered.worker()
    assert crowd(lambda n: handles[n + 1].aresult("30s"), 99) == list(range(1, 100))


@pytest.mark.slow
def test_a_job_that_is_too_large_for_its_broker_fails_alone(local, broker_url, put_on):
    quick = put_on(local, broker_url("sqs")).shop.quick
    local.app._core.brokers.of("within_5_seconds").require_durable()
    local.app._core.brokers.of("within_5_seconds")._limit = 1024
    results = crowd(lambda n: quick.aenqueue("x" * (2000 if n == 3 else n)), 30)
    assert {n: type(it) for n, it in enumerate(results) if not isinstance(it, duly.Handle)} == {
        3: duly.InvalidArguments
    }
    assert local.queue().ready == 29


def test_each_caller_in_a_batch_keeps_its_own_context(local):
    async def enqueue(n):
        with duly.log_context(request=n):
            return await local.shop.quick.aenqueue()

    headers = [meta_of(local.store.job(it.id)).headers for it in crowd(enqueue, 50)]
    assert headers == [{"log.request": str(n)} for n in range(50)]


@pytest.mark.slow
@pytest.mark.parametrize(("store", "kind"), [("postgres", "psycopg"), ("mysql", "pymysql")])
def test_a_key_that_a_transaction_has_locked_fails_only_its_own_caller(
    project_on, url_of, store, kind
):
    project = project_on(url_of(store))
    quick = project.shop.quick
    with closing(Caller(kind, project.url)) as caller:
        caller.enqueue(quick.with_options(idempotency_key="7"))
        results = crowd(lambda n: quick.with_options(idempotency_key=f"{n}").aenqueue())
        project.app._core.disconnect()  # Waits for what is still on its way.
        caller.rollback()
    failed = {n: type(it) for n, it in enumerate(results) if not isinstance(it, duly.Handle)}
    assert list(failed) == [7]
    assert project.queue().ready == CROWD - 1


@pytest.mark.usefixtures("hurried")
@pytest.mark.parametrize("store", SERVERS)
def test_a_frozen_store_holds_no_call_up_and_stores_no_job_that_was_refused(through, store):
    project, link = through(store, Proxy)
    handle = project.shop.add.enqueue(1, 2)

    async def enqueue(n):
        await asyncio.sleep(n / 50)
        return await project.shop.quick.aenqueue(str(n))

    async def calls():
        others = [handle.astate(), handle.aprogress(), project.app.aunschedule("none")]
        results = [handle.aresult("200ms") for _ in range(CROWD)]
        return await asyncio.gather(*map(gather, [map(enqueue, range(50)), others, results]))

    link.stall()
    started = time.monotonic()
    enqueues, others, results = run(calls())
    with pytest.raises(duly.Timeout, match="did not answer"):
        handle.result("200ms")
    assert time.monotonic() - started < 10
    assert {type(it) for it in enqueues + others} == {duly.Unavailable}
    assert {type(it) for it in results} == {duly.Timeout}
    in_doubt = {job_id for error in enqueues for job_id in error.job_ids}
    assert len(in_doubt) < 5
    link.mend()
    project.app._core.disconnect()  # Waits for what is still on its way.
    stored = {job.id for job in project.store.scan(("within_5_seconds", duly.State.READY))}
    assert stored - in_doubt == {handle.id}
    assert run(project.shop.quick.aenqueue()).state() == "ready"


@pytest.mark.usefixtures("hurried")
def test_the_deadline_covers_all_of_a_calls_round_trips(through):
    project, link = through("redis", Delay)
    project.shop.single.enqueue(1)
    link.seconds = 0.7
    with pytest.raises(duly.Unavailable, match="did not answer in time"):
        run(project.shop.single.aenqueue(1))


def test_a_last_read_that_the_time_out_cuts_short_is_not_blamed_on_the_store(through):
    project, link = through("redis", Delay)
    handle = project.shop.add.enqueue(1, 2)
    link.seconds = 0.3  # The second read is due back after the time-out.
    with pytest.raises(duly.Timeout, match="is still ready"):
        run(handle.aresult("400ms"))


# Three of PostgreSQL's are its handshake.
@pytest.mark.parametrize(("store", "most"), [("redis", 4), ("postgres", 7)])
def test_a_processs_first_enqueue_takes_few_round_trips(through, store, most):
    project, link = through(store, Delay)
    link.seconds = 0.05
    fresh, before = duly.App(project.url, namespace=project.app._core.namespace), link.round_trips
    project.app._core.disconnect()  # Other connections close at any time, and must not count.
    run(fresh.job(within="5s", name="first")(lambda: None).aenqueue())
    fresh._core.disconnect()
    assert 0 < link.round_trips - before <= most


def cancel_one_of_two(project, then):
    async def main():
        dropped, kept = (asyncio.create_task(project.shop.quick.aenqueue(it)) for it in "ab")
        await asyncio.sleep(0.2)
        dropped.cancel()
        then()
        return await kept

    kept = run(main())
    project.app._core.disconnect()
    assert [it.id for it in project.store.scan(("within_5_seconds", duly.State.READY))] == [kept.id]


@pytest.mark.parametrize("store", SERVERS)
def test_a_call_that_is_cancelled_while_the_store_is_down_is_never_sent(through, store):
    project, link = through(store, Proxy)
    link.refuse()
    cancel_one_of_two(project, link.mend)


def test_a_call_that_is_cancelled_while_sqlite_is_locked_is_never_written(local):
    local.store.migrate()
    with closing(sqlite3.connect(local.url.removeprefix("sqlite:///"))) as other:
        other.execute("BEGIN IMMEDIATE")
        cancel_one_of_two(local, other.rollback)


def test_every_store_asks_before_it_writes(store):
    token = senders.set(
        Mock(Senders, callers=1, is_sent=False, confirm=Mock(side_effect=Withdrawn))
    )
    try:
        with pytest.raises(Withdrawn):
            store.apply([Put("key", ""), Insert("id", "queue", "name")])
        assert (store.record("key"), store.job("id")) == (None, None)
    finally:
        senders.reset(token)


def test_records_are_read_together(store, clock):
    store.apply([Put("a", "1"), Put("empty", ""), Put("ab", "2"), Put("brief", "3", ttl=1)])
    clock.advance(2)
    assert store.read_records(["none", "a", "brief", "empty"]) == {"a": "1", "empty": ""}


@pytest.mark.usefixtures("hurried")
def test_a_blocked_loop_is_not_blamed_on_the_store(local):
    shop = local.deploy(JOBS)
    first = shop.single.enqueue(1)

    async def block():
        time.sleep(2)

    assert run(gather([shop.single.aenqueue(1), block()])) == [first, None]


def test_a_loop_that_closes_with_calls_on_their_way_harms_no_other(through, caplog):
    project, link = through("redis", Delay)
    link.seconds = 0.2
    with pytest.raises(TimeoutError):
        run(asyncio.wait_for(project.shop.quick.aenqueue(), 0.05))
    assert run(project.shop.quick.aenqueue()).state() == "ready"
    assert not [it for it in caplog.records if it.levelno >= logging.WARNING]


def test_idle_threads_end(local):
    before = set(threading.enumerate())
    crowd(lambda _: local.shop.quick.aenqueue())
    started = set(threading.enumerate()) - before
    assert len(started) <= 3
    wait_until(lambda: not any(it.is_alive() for it in started), "the threads to end")


def test_a_crowd_shares_pushes_to_sidekiq_and_one_refusal_is_its_own(own_redis):
    server = own_redis()
    server.client().set("queue:taken", "not a list")
    with closing(link := Delay(urlsplit(server.url).port)):
        sidekiq = duly.Sidekiq(f"redis://127.0.0.1:{link.port}/0")
        refused, *jids = crowd(lambda n: sidekiq.aenqueue("Job", n, queue="q" if n else "taken"))
    assert "was not enqueued" in str(refused)
    assert len(set(jids)) == server.client().llen("queue:q") == CROWD - 1
    assert link.round_trips < CROWD / 4
