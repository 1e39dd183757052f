"""History: the no-op drain with and without it."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import systems
from benchmarks.rig import compare
from tests.support.rabbit import RabbitServer

JOBS = 20_000
ROUNDS = 3
_BROKER = "DULY_QUEUE_WITHIN_5_SECONDS_URL"


def rate(rig, store, history, broker, work):
    rig.fresh(store, JOBS, work)
    rig.environment["BENCH_HISTORY"] = history
    if broker:
        rig.environment[_BROKER] = broker()
    return systems.drain(rig, "duly")


def with_and_without(rig, heading, store, broker=None, work="no-op"):
    runs = {"history on": "1d", "history=None": ""}
    rates = {name: partial(rate, rig, store, it, broker, work) for name, it in runs.items()}
    compare(heading, ROUNDS, rates)


def on_rabbitmq(rig):
    with tempfile.TemporaryDirectory() as folder, RabbitServer(Path(folder), management=True) as it:
        names = map("run{}".format, itertools.count())
        with_and_without(rig, "RabbitMQ, beside Redis", "Redis", lambda: it.add_vhost(next(names)))
    del rig.environment[_BROKER]


def measure(rig):
    for store in rig.stores:
        with_and_without(rig, store, store)
        with_and_without(rig, f"{store}, with three short texts as arguments", store, work="text")
    if "Redis" in rig.stores:
        on_rabbitmq(rig)
