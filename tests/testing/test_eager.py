"""Jobs that run as they are enqueued."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import duly
from duly.testing import Jobs, draining

pytestmark = pytest.mark.duly(eager=True)


@pytest.fixture(params=["plain", "async"])
def invert(request, job):
    def plain(number: int) -> float:
        return 1 / number

    async def awaiting(number: int) -> float:
        await asyncio.sleep(0.001)
        return 1 / number

    return job(plain if request.param == "plain" else awaiting)


def test_a_result_is_there_at_once_and_a_failure_is_raised_by_the_enqueue(jobs, invert):
    handle = invert.enqueue(2)
    assert (jobs.enqueued(), handle.result()) == ([], 0.5)
    with pytest.raises(ZeroDivisionError, match="waits for a retry"):
        invert.enqueue(0)
    assert invert.enqueue(4).result() == 0.25
    with pytest.raises(ZeroDivisionError, match="It is dead"):
        jobs.drain(over="1d")


def test_an_async_test_may_enqueue_in_either_way_and_many_at_once(jobs, invert):
    async def enqueue(number):
        handle = await invert.aenqueue(number)
        assert handle._core.job(handle.id).state == "done"
        return await handle.aresult()

    async def test():
        assert await asyncio.gather(*map(enqueue, (1, 2, 4))) == [1, 0.5, 0.25]
        assert invert.enqueue(2).result() == 0.5
        with pytest.raises(ZeroDivisionError):
            await invert.aenqueue(0)

    asyncio.run(test())


def test_threads_may_enqueue_at_once_and_so_may_a_jobs_own(job, invert, note, ran):
    @job
    def spread() -> None:
        with ThreadPoolExecutor(2) as pool:
            [*pool.map(note.enqueue, "ab")]
        ran.append("end")

    spread.enqueue()
    assert (ran[0], sorted(ran[1:])) == ("end", ["a", "b"])
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda n: invert.enqueue(n).result(), range(1, 21))]
    assert results == [1 / n for n in range(1, 21)]


def test_a_result_is_there_though_other_threads_keep_taking_the_turn(jobs, invert):
    lock = jobs._eager._turn
    jobs._eager._turn = SimpleNamespace(
        acquire=lambda blocking=True, timeout=-1: blocking and lock.acquire(timeout=timeout),
        release=lock.release,
    )
    assert invert.enqueue(4).result() == 0.25


def test_what_is_not_due_waits_for_the_clock(jobs, define, note, ran):
    delayed = note.with_options(delay="1m").enqueue("delayed")
    quiet = define(name="quiet", debounce=duly.Debounce("3s", key="loud"))
    quiet.enqueue("first")
    quiet.enqueue("last")
    with pytest.raises(duly.Timeout, match="only once they are due"):
        delayed.result()
    assert ran == []
    jobs.drain(over="1m")
    assert ran == ["last", "delayed"]


def test_a_job_ends_before_those_that_it_enqueues_start(job, ran, monkeypatch):
    @job
    def count(left: int) -> None:
        if left:
            count.enqueue(left - 1)
        ran.append(left)

    count.enqueue(3)
    assert ran == [3, 2, 1, 0]
    monkeypatch.setattr(draining, "MOST_AT_ONCE", 5)
    with pytest.raises(duly.Error, match="the last was count"):
        count.enqueue(-1)


def test_a_job_may_wait_for_another_whose_failure_is_not_lost(job, invert):
    @job
    def outer(number: int) -> float:
        return invert.enqueue(number).result()

    @job
    async def aouter(number: int) -> float:
        return await (await invert.aenqueue(number)).aresult()

    for parent in outer, aouter:
        assert parent.enqueue(2).result() == 0.5
        with pytest.raises(ZeroDivisionError):
            parent.enqueue(0)


def test_workflows_gathers_and_signals_go_as_far_as_they_can(app, job, ran):
    @job
    def double(number: int) -> int:
        return 2 * number

    @job
    def total() -> int:
        run = duly.current()
        ran.append(run.gather("again", map(double.prepare, run.inputs)))
        return sum(ran[-1]) + run.receive("extra", int)

    flow = app.workflow()
    last = flow.add(total.prepare(), after=[flow.add(double.prepare(n)) for n in (1, 2)])
    flow.start()
    assert ran == [[4, 8]]
    last.send("extra", 100)
    assert (len(ran), last.result(), flow.state()) == (2, 112, "done")


def test_a_bulk_enqueue_is_stored_whole_before_any_of_it_runs(app, ran):
    @app.batch(within="1m", size=2000)
    def record(items: list[int]) -> None:
        ran.append(len(items))

    record.enqueue(1)
    app.enqueue_many(map(record.prepare, range(1200)))
    asyncio.run(app.aenqueue_many(map(record.prepare, range(3))))
    assert ran == [1, 1200, 3]


def test_a_death_runs_its_handler_before_it_is_raised(job, ran):
    @job
    def tidy(path: str) -> None:
        ran.append(path)

    def load(path: str) -> None:
        raise duly.RetryIn("1m")

    with pytest.raises(duly.RetryIn, match="It is dead"):
        job(load, retry=duly.Retry(attempts=1), on_dead=tidy).enqueue("a")
    assert ran == ["a"]


def test_a_test_may_turn_it_off_for_a_while(jobs, note, ran):
    with Jobs() as inner:
        note.enqueue("inner")
        inner.assert_enqueued(note, "inner")
    jobs.eager = False
    note.enqueue("held")
    assert ran == []
    jobs.eager = True
    note.enqueue("next")
    assert ran == ["held", "next"]
