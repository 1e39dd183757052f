"""Running one call, and what a drain does with a job that can't be run."""

import asyncio
from contextlib import contextmanager
from decimal import Decimal

import pytest

import duly
from duly.model.changes import Insert
from duly.model.ids import new_id


def test_a_join_is_given_its_inputs_and_its_result_goes_through_the_codec(jobs, job):
    @job
    def total(rates: tuple[Decimal, ...]) -> list[Decimal]:
        return [sum(duly.current().inputs) * rate for rate in rates]

    assert jobs.run(total.prepare((Decimal("0.5"),)), inputs=[1, 2]) == [Decimal("1.5")]
    assert jobs.run(total.prepare((Decimal(1),))) == [0]
    assert jobs.enqueued() == []


def test_a_result_must_be_storable_only_if_a_worker_would_store_it(jobs, job):
    def make():
        return object()

    call = job(make, keep=None).prepare()
    assert type(jobs.run(call)) is object
    with pytest.raises(duly.JobFailed, match="can't be stored"):
        jobs.run(call, inputs=[1])


def test_a_run_has_its_options_and_middleware_and_runs_no_other_job(jobs, app, job, note):
    class Tenant(duly.Middleware):
        @contextmanager
        def enqueue(self, outgoing):
            outgoing.headers["tenant"] = "a"
            yield

    @job
    async def look() -> tuple[str, dict[str, str]]:
        await note.with_options(headers={"k": "v"}, timeout="2m", within="5s").aenqueue()
        return duly.current().queue, dict(duly.current().headers)

    app.use(Tenant())
    call = look.with_options(within="5m", headers={"source": "api"}, delay="1h").prepare()
    expected = "within_5_minutes", {"source": "api", "tenant": "a"}
    assert jobs.run(call) == asyncio.run(jobs.arun(call)) == expected
    assert [(it.queue, it.headers, it.timeout) for it in jobs.enqueued()] == [
        ("within_5_seconds", {"k": "v", "tenant": "a"}, 120)
    ] * 2


def test_one_attempt_is_run_and_the_last_is_a_death(jobs, app, job, ran):
    @job
    def tidy(url: str) -> None: ...

    def fetch(url: str) -> None:
        ran.append(duly.current().is_last_attempt)
        raise duly.RetryIn("1m")

    app.on("dead")(lambda event: ran.append("dead"))
    call = job(fetch, retry=duly.Retry(attempts=3, backoff=["1s", "1h"]), on_dead=tidy).prepare("a")
    with pytest.raises(duly.RetryIn, match="A worker would retry it"):
        jobs.run(call)
    assert jobs.enqueued() == []
    with pytest.raises(duly.RetryIn, match=r"attempt 3\. It is dead"):
        jobs.run(call, attempt=3)
    assert ran == [False, True, "dead"]
    jobs.assert_enqueued(tidy, "a")


def test_a_run_lasts_through_its_waits_but_a_snooze_is_raised(jobs, job, note):
    @job
    def lasting(snooze: bool) -> list[str]:
        if snooze:
            raise duly.Snooze("1m")
        run = duly.current()
        run.sleep("rest", "1h")
        return run.gather("parts", [note.prepare(run.receive("word", str))])

    assert jobs.run(lasting.prepare(False), signals={"word": "a"}) == ["a"]
    with pytest.raises(duly.Snooze):
        jobs.run(lasting.prepare(True))
    assert jobs.enqueued() == []


@pytest.mark.parametrize("wrong", [{"attempt": 0}, {"attempt": 11}, {"inputs": 3}, {"inputs": "a"}])
def test_a_wrong_option_is_named(jobs, note, wrong):
    with pytest.raises(duly.InvalidArguments, match=f"{next(iter(wrong))}="):
        jobs.run(note.prepare(), **wrong)


def test_arguments_that_fail_to_decode_fail_the_test(jobs, app, job):
    class Money:
        pass

    def parse(text):
        raise ValueError("no currency")

    def pay(amount: Money) -> None: ...

    app.codec(Money, encode=lambda _: "1", decode=parse)
    call = job(pay).prepare(Money())
    app.enqueue_many([call])
    for attempt in jobs.drain, lambda: jobs.run(call):
        with pytest.raises(ValueError, match="no currency"):
            attempt()


@pytest.mark.parametrize(
    ("name", "why"), [("note", "arguments don't fit note"), ("gone", "no job of that name")]
)
def test_a_drain_raises_for_a_job_that_is_parked(jobs, app, note, ran, name, why):
    app._core.store.apply([Insert(job_id := new_id(), note.queue, name, b'{"key":[1]}')])
    note.enqueue("other")
    with pytest.raises(duly.JobFailed, match=f"(?s){why}.*would park it") as caught:
        jobs.drain()
    assert (ran, bool(caught.value.__cause__)) == (["other"], name == "note")
    assert [it.waits_for for it in jobs.enqueued()] == ["code that can run it"]
    with pytest.raises(duly.Timeout, match="is parked"):
        app.get(job_id).result()
