"""The jobs that last. Each marks in the ledger what it reaches, does and gets past."""

import asyncio
import time
import uuid
from contextlib import contextmanager, suppress
from functools import partial

import duly
from tests.chaos.app import LEDGER, app, running, span, work
from tests.chaos.constants import AT_ONCE, ITEMS, SCALED, SIGNALS, SLEEP, TIME_OUT
from tests.chaos.ledger import note

lasting_job = partial(app.job, retry=duly.Retry(backoff=0.1))


class Marks:
    def __init__(self, token):
        self.mark = partial(note, LEDGER, "mark", token=token)

    def work(self, name: str, seconds: float) -> str:
        """No two calls have the same result, so a result shows which of them was saved."""
        self.mark(what="did", name=name, value=(result := uuid.uuid4().hex))
        time.sleep(seconds)
        return result

    async def awork(self, name: str, seconds: float) -> str:
        result = self.work(name, 0)
        await asyncio.sleep(seconds)
        return result

    def passed(self, name, value=None):
        self.mark(what="passed", name=name, value=value)

    def step(self, name, seconds):
        self.passed(name, duly.current().step(name, self.work, name, seconds))

    async def astep(self, name, seconds):
        self.passed(name, await duly.current().astep(name, self.awork, name, seconds))

    @contextmanager
    def waiting(self, name):
        self.mark(what="reached", name=name)
        yield
        self.passed(name)


@contextmanager
def marking(kind, key):
    error = None
    with running(kind, key) as ending:
        try:
            yield Marks(ending["token"])
        except BaseException as raised:
            ending["outcome"], error = "interrupted", raised
    if error:
        raise error


def take_steps(kind, key, seconds):
    with marking(kind, key) as marks:
        marks.step("first", seconds)
        marks.step("second", 0)
        with marks.waiting("sleep"):
            duly.current().sleep("sleep", SLEEP)
        marks.step("third", seconds)
        if not seconds and duly.current().attempt == 1:
            raise OSError("Its retry must resume here.")
        marks.step("last", 0)


@lasting_job(within="5s")
def steps(key: str, seconds: float) -> None:
    take_steps("steps", key, seconds)


@lasting_job(within="5s", isolation="process")
def steps_apart(key: str, seconds: float) -> None:
    take_steps("steps_apart", key, seconds)


@lasting_job(within="5s")
async def steps_awaited(key: str, seconds: float) -> None:
    with marking("steps_awaited", key) as marks:
        await asyncio.gather(marks.astep("first", seconds), marks.astep("second", 0))
        with marks.waiting("sleep"):
            await duly.current().asleep("sleep", SLEEP)
        await marks.astep("last", seconds)


@lasting_job(within="5s")
def listener(key: str, seconds: float) -> None:
    run = duly.current()
    with marking("listener", key) as marks:
        # A time-out would hide a lost wake-up, so this wait has none. A job sends its signal, since
        # the producer may be killed.
        run.step("ask", lambda: reply.enqueue(f"{key}/reply", run.id).id)
        run.receive("reply", bool)
        marks.step("pause", seconds)
        for number in range(SIGNALS):
            marks.mark(what="reached", name=(name := f"receive {number}"))
            try:
                marks.passed(name, run.receive("number", int, timeout=TIME_OUT))
            except duly.Timeout:
                marks.passed(name)


@lasting_job(within="5s")
def reply(key: str, asker: str) -> None:
    """A step that is repeated sends a second of these, which may find that the asker has ended."""
    with marking("reply", f"{key} {duly.current().id}"), suppress(duly.JobEnded):
        if handle := app.get(asker):
            handle.send("reply", True)


def send_signals(key, handle, pauses):
    for number, pause in enumerate(pauses):
        time.sleep(pause)
        with span("signal", "signal", key, id=handle.id) as ending:
            try:
                handle.send("number", number)
                ending["outcome"] = "accepted"
            except duly.JobEnded:
                ending["outcome"] = "refused"
            except duly.Unavailable:
                ending["outcome"] = "unknown"


@lasting_job(within="5s")
def parent(key: str, depth: int) -> list[str]:
    """Returns the keys of the leaves below it."""
    last = parent.prepare(f"{key}/1", depth - 1) if depth else leaf.prepare(f"{key}/1")
    with marking("parent", key) as marks:
        results = duly.current().gather("children", [leaf.prepare(f"{key}/0"), last])
        marks.passed("children", leaves := [each for result in results for each in result])
    return leaves


@app.job(within="5s", limits=[duly.Concurrency(AT_ONCE)])
def leaf(key: str) -> list[str]:
    work("leaf", key, 0.1)
    return [key]


def items_after(last: int | None) -> list[int]:
    return [item for item in range(ITEMS) if last is None or item > last][:3]


@lasting_job(queue=SCALED)
def loop(key: str, seconds: float) -> None:
    with marking("loop", key) as marks:
        for item in duly.current().iterate("items", items_after):
            if item == ITEMS // 2:
                with marks.waiting("sleep"):
                    duly.current().sleep("sleep", SLEEP)
            marks.work(f"item {item}", seconds / 2)
