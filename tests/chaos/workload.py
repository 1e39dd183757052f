"""The jobs that faults are thrown at. Run as a program, it enqueues a seeded stream of them."""

import asyncio
import itertools
import random
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import duly
from duly.admin.dead_letters.actions import retry_dead
from duly.features.cron.scheduler import CronScheduler
from tests.chaos import lasting
from tests.chaos.app import LEDGER, app, call, running, span, work
from tests.chaos.constants import (
    AT_ONCE,
    ATTEMPTS,
    DELAY,
    PARTS,
    PER_PERIOD,
    PERIOD,
    QUIET,
    SCALED,
    SIGNALS,
    TIME_OUT,
)
from tests.chaos.ledger import note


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


@app.job(within="5s")
def risky(key: str, fails: bool) -> None:
    """It fails only once, so a retry of its dead letter would lead to the success branch."""
    failure = Path(f"failed {key.replace('/', ' ')}")
    with running("risky", key) as ending:
        ending["outcome"] = "aborted" if fails and not failure.exists() else None
    if ending["outcome"]:
        failure.touch()
        raise duly.Abort(key)


@app.job(within="5s")
def branch(key: str, name: str) -> None:
    with running("branch", key) as ending:
        ending["outcome"] = name


@app.job(within="5s", debounce=duly.Debounce(QUIET, key="document", max_wait=4 * QUIET))
def edit(key: str, document: str, seconds: float) -> None:
    work("edit", key, seconds)


@app.batch(within="5s", size=4)
def batched(keys: list[str]) -> None:
    if len(keys) > 1 and any(key.endswith("7") for key in keys):
        raise OSError("This batch must be split.")
    with ExitStack() as stack:
        for key in keys:
            stack.enter_context(span("run", "batched", key, id=duly.current().id))
        time.sleep(0.3)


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


def start_keyed_workflow(key, fails):
    flow = app.workflow("keyed", key=key, keep="30s")
    parts = [flow.add(risky.prepare(f"{key}/{n}", fails and not n)) for n in range(2)]
    flow.add(branch.prepare(key, "success"), after=parts)
    flow.add(branch.prepare(key, "failure"), after=parts, on_failure=True)
    return flow.start()


def retry_first_step(flow):
    """As soon as it is dead, to race the release of the failure step."""
    store = app._core.store
    with suppress(duly.Unavailable):
        for _ in range(50):
            if retry_dead(store, store.read([f"{flow.id}-0"])):
                return
            time.sleep(0.1)


def meanwhile(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def act(rng, kind, key, doomed):
    """Enqueues a job, and does whatever else its caller would."""
    if kind == "keyed":
        start = partial(start_keyed_workflow, key, fails := rng.random() < 0.5)
        _, flow = call(kind, key, start), call(kind, key, start)
        if flow and fails:
            meanwhile(retry_first_step, flow)
        return
    handle = call(kind, key, partial(send, rng, kind, key, doomed))
    if kind == "listener" and handle:
        pauses = rng.choices([0, 0, 0.02, 0.3, TIME_OUT], k=rng.randint(1, SIGNALS))
        meanwhile(lasting.send_signals, key, handle, pauses)


def send(rng, kind, key, doomed):
    seconds = rng.choice([0, 0.01, 0.2, 0.5, 0.8])
    if kind == "join":
        return start_workflow(key, seconds)
    if kind == "failing":
        return failing.enqueue(key, rng.choice([0, 0, 0, 1, ATTEMPTS if doomed else 1]))
    if kind == "delayed":
        return delayed.with_options(delay=DELAY).enqueue(key, seconds)
    if kind == "edit":
        return edit.enqueue(key, key.partition(":")[0], seconds)
    if kind == "batched":
        return batched.enqueue(key)
    if kind == "parent":
        return lasting.parent.enqueue(key, 1)
    if kind in vars(lasting):
        return vars(lasting)[kind].enqueue(key, seconds)
    return globals()[kind].enqueue(key, 0.1 if kind == "narrow" else seconds)


def produce(seed, rate, doomed):
    rng = random.Random(seed)
    weights = {"plain": 5, "awaited": 3, "delayed": 2, "failing": 3, "unique": 3, "join": 1}
    # These come in bursts, so that limits bind and a pool has to grow.
    bursts = {"narrow": 2 * AT_ONCE + 1, "paced": 2 * PER_PERIOD, "scaled": 10, "batched": 5}
    weights |= {"apart": 3, "narrow": 0.3, "paced": 0.06, "scaled": 0.15}
    weights |= dict.fromkeys(["steps", "steps_awaited", "steps_apart", "keyed"], 0.8)
    weights |= {"listener": 1.2, "parent": 0.5, "loop": 0.3, "edit": 3, "batched": 0.6}
    numbers = itertools.count()
    drawn = (rng.choices([*weights], [*weights.values()])[0] for _ in itertools.count())
    rare = [*weights, *["join"] * PER_PERIOD]  # Faults wait until each kind has run.
    for kind in itertools.chain(rare, drawn):
        for _ in range(bursts.get(kind, 1)):
            key = f"{seed}-{next(numbers)}" if kind != "unique" else f"shared-{rng.randrange(3)}"
            act(rng, kind, f"{rng.choice('ab')}:{key}" if kind == "edit" else key, doomed)
        time.sleep(rng.expovariate(rate))


if __name__ == "__main__":
    produce(sys.argv[1], float(sys.argv[2]), "--with-dead-letters" in sys.argv)
