"""The app that faults are thrown at. Run as a program, it enqueues a seeded stream of its jobs."""

import asyncio
import itertools
import os
import random
import sys
import time
import uuid
from contextlib import contextmanager

import duly
from duly.features.cron.scheduler import CronScheduler
from tests.chaos.constants import AT_ONCE, ATTEMPTS, DELAY, PARTS, PER_PERIOD, PERIOD, SCALED, SLOTS
from tests.chaos.ledger import note

LEDGER, NODE = os.environ["CHAOS_LEDGER"], os.environ["CHAOS_NODE"]
PIDS = [os.getpid(), os.getppid()]  # A forked slot inherits its child's.

app = duly.App()
app.queue(within="5s", concurrency=SLOTS)
app.queue(SCALED, concurrency=SLOTS, max_workers=2, scaling=duly.Depth(3, cooldown="2s"))


@contextmanager
def span(of, kind, key, **details):
    token, ending = uuid.uuid4().hex, {}
    who = {"node": NODE, "pids": [os.getpid(), *PIDS]}
    note(LEDGER, "start", of=of, token=token, kind=kind, key=key, **who, **details)
    yield ending
    note(LEDGER, "end", of=of, token=token, **ending)


def running(kind, key):
    return span("run", kind, key, id=duly.current().id, attempt=duly.current().attempt)


def work(kind, key, seconds):
    with running(kind, key):
        time.sleep(seconds)


@app.job(within="5s")
def plain(key: str, seconds: float) -> None:
    work("plain", key, seconds)


@app.job(within="5s")
async def awaited(key: str, seconds: float) -> None:
    with running("awaited", key):
        await asyncio.sleep(seconds)


@app.job(within="5s", isolation="process")
def apart(key: str, seconds: float) -> None:
    work("apart", key, seconds)


@app.job(within="5s")
def delayed(key: str, seconds: float) -> None:
    work("delayed", key, seconds)


@app.job(queue=SCALED)
def scaled(key: str, seconds: float) -> None:
    work("scaled", key, seconds)


@app.job(within="5s", retry=duly.Retry(attempts=ATTEMPTS, backoff=0.1))
def failing(key: str, failures: int) -> None:
    with running("failing", key) as ending:
        ending["outcome"] = "failed" if duly.current().attempt <= failures else None
    if ending["outcome"]:
        raise OSError(key)


@app.job(within="5s", unique=("key",))
def unique(key: str, seconds: float) -> None:
    work("unique", key, seconds)


@app.job(within="5s", limits=[duly.Concurrency(AT_ONCE)])
def narrow(key: str, seconds: float) -> None:
    work("narrow", key, seconds)


@app.job(within="5s", limits=[duly.Rate(PER_PERIOD, per=PERIOD)])
def paced(key: str, seconds: float) -> None:
    work("paced", key, seconds)


@app.job(within="5s")
def part(key: str, seconds: float) -> str:
    work("part", key, seconds)
    return key


@app.job(within="5s")
def join(key: str) -> None:
    inputs = list(duly.current().inputs)
    with running("join", key) as ending:
        ending["outcome"] = inputs


@app.job(within="5s", cron=duly.Cron("* * * * * *", overlap=True))
def tick() -> None:
    work("tick", duly.current().id, 0)


def _noting_ticks(self, schedule, ticks, due, cause, make=CronScheduler._job):
    """A job is not told which tick it is for, so that is overheard here."""
    changes = make(self, schedule, ticks, due, cause)
    note(LEDGER, "tick", id=ticks.job, due=due)
    return changes


CronScheduler._job = _noting_ticks


def start_workflow(key, seconds):
    flow = app.workflow(keep="30s")
    parts = [flow.add(part.prepare(f"{key}/{n}", seconds)) for n in range(PARTS)]
    flow.add(join.prepare(key), after=parts)
    return flow.start()


def send(rng, kind, key, doomed):
    seconds = rng.choice([0, 0.01, 0.2, 0.5, 0.8])
    if kind == "join":
        return start_workflow(key, seconds)
    if kind == "failing":
        return failing.enqueue(key, rng.choice([0, 0, 0, 1, ATTEMPTS if doomed else 1]))
    if kind == "delayed":
        return delayed.with_options(delay=DELAY).enqueue(key, seconds)
    return globals()[kind].enqueue(key, 0.1 if kind == "narrow" else seconds)


def produce(seed, rate, doomed):
    rng = random.Random(seed)
    weights = {"plain": 8, "awaited": 3, "delayed": 2, "failing": 3, "unique": 3, "join": 1}
    # These come in bursts, so that limits bind and a pool has to grow.
    bursts = {"narrow": 2 * AT_ONCE + 1, "paced": 2 * PER_PERIOD, "scaled": 10}
    weights |= {"apart": 3, "narrow": 0.3, "paced": 0.06, "scaled": 0.15}
    numbers = itertools.count()
    drawn = (rng.choices([*weights], [*weights.values()])[0] for _ in itertools.count())
    rare = [*bursts, *["join"] * (PER_PERIOD + 1)]  # Faults wait until each kind has run.
    for kind in itertools.chain(rare, drawn):
        for _ in range(bursts.get(kind, 1)):
            key = f"{seed}-{next(numbers)}" if kind != "unique" else f"shared-{rng.randrange(3)}"
            with span("call", kind, key) as ending:
                try:
                    ending |= {"id": send(rng, kind, key, doomed).id, "outcome": "accepted"}
                except duly.Unavailable as error:
                    ending["outcome"] = "unknown" if error.job_id else "refused"
        time.sleep(rng.expovariate(rate))


if __name__ == "__main__":
    produce(sys.argv[1], float(sys.argv[2]), "--with-dead-letters" in sys.argv)
