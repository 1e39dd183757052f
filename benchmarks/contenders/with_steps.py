"""Duly's jobs that last. In `plain` and `awaiting`, each step counts as one of `JOBS`."""

import os
import time

import duly
from benchmarks.contenders import JOBS, URL, WORK, count, note

STEPS = int(os.environ.get("BENCH_STEPS", "1"))

app = duly.App(URL, namespace=os.environ.get("BENCH_NAMESPACE", "default"))
job = app.job(within="5s", timeout="1h")


def add(number: int) -> int:
    count(number)
    return number + 1


async def aadd(number: int) -> int:
    count(number)
    return number + 1


@job
def plain(number: int) -> None:
    run = duly.current()
    for step in range(STEPS):
        number = run.step(f"add-{step}", add, number)


@job
async def awaiting(number: int) -> None:
    run = duly.current()
    for step in range(STEPS):
        number = await run.astep(f"add-{step}", aadd, number)


def fill():
    chosen = awaiting if WORK == "async" else plain
    app.enqueue_many(chosen.prepare(number) for number in range(0, JOBS, STEPS))


def double(number: int) -> int:
    return 2 * number


child = job(double)


@job
def resumed(size: int) -> None:
    run, started = duly.current(), time.time()
    for number in range(size - 1):
        assert run.step(f"double-{number}", double, number) == 2 * number
    note(time.time() - started)
    run.sleep("once", 0.1)  # So it runs twice, and the second time passes over those steps.
    note("end")


@job
def parent(size: int) -> None:
    run = duly.current()
    started = run.step("start", time.time)
    results = run.gather("children", (child.prepare(number) for number in range(size)))
    note(time.time() - started)
    assert results == [2 * number for number in range(size)]
    note("end")


@job
def receiver(size: int) -> None:
    run, started = duly.current(), time.time()
    for number in range(size):
        assert run.receive("number", int) == number
    note(time.time() - started)
    note("end")


def send_signals(size):
    handle, started = receiver.enqueue(size), time.time()
    for number in range(size):
        handle.send("number", number)
    note(time.time() - started)


@job
def looping(size: int) -> None:
    def after(last: int | None) -> range:
        return range(0 if last is None else last + 1, size)[:1000]

    started = time.time()
    assert sum(1 for _ in duly.current().iterate("numbers", after)) == size
    note(time.time() - started)
    note("end")


@job
def sleeper() -> None:
    duly.current().sleep("nap", "1d")


@job
def waiter() -> None:
    duly.current().receive("approval", bool, timeout="1d")


@job
def noop(number: int) -> None:
    count(number)


def fill_with_noops():
    app.enqueue_many(noop.prepare(number) for number in range(JOBS))
