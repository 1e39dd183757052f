"""Brokers: the drain rate on RabbitMQ, and the calls that a job costs on SQS."""

import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.drain import DRAMATIQ, ROUNDS
from benchmarks.rig import compare, wait_until
from tests.support.rabbit import RabbitServer
from tests.support.sqs import SqsServer

CELERY = "celery -A benchmarks.contenders.with_celery worker -c 16 -l warning --without-mingle"
CELERY += " --without-gossip --without-heartbeat -P"


def drain(rig, contender, start_worker, jobs):
    rig.call(f"with_{contender}", "fill()")
    with start_worker():
        wait_until(lambda: "all" in dict(rig.ledger()), f"{contender} to run every job")
    times = dict(rig.ledger())
    return jobs / (float(times["all"]) - float(times["first"]))


def on_rabbitmq(rig, server):
    def rate(contender, start_worker, jobs):
        rig.fresh("SQLite", jobs)
        url = server.add_vhost(f"run{len(hosts)}")
        hosts.append(url)
        variable = "DULY_QUEUE_WITHIN_5_SECONDS_URL" if contender == "duly" else "BENCH_URL"
        rig.environment[variable] = url
        return drain(rig, contender, start_worker, jobs)

    def peer(name, command, jobs):
        worker = partial(rig.running, sys.executable, "-m", *command.split())
        return partial(rate, name, worker, jobs)

    hosts = []
    runs = {
        "duly": partial(rate, "duly", rig.duly_worker, 20_000),
        "celery, threads": peer("celery", f"{CELERY} threads", 5000),
        "celery, prefork": peer("celery", f"{CELERY} prefork", 5000),
        "dramatiq": peer("dramatiq", DRAMATIQ, 20_000),
    }
    compare("RabbitMQ, concurrency 16", ROUNDS, runs)


def on_sqs(rig, server, jobs=2000):
    rig.fresh("SQLite", jobs)
    rig.environment |= server.environment() | {"DULY_QUEUE_WITHIN_5_SECONDS_URL": server.url}
    rig.call("with_duly", "app._core.store.migrate()")
    server.calls.clear()
    drain(rig, "duly", rig.duly_worker, jobs)
    print(f"  SQS: {server.calls.total() / jobs:.3f} calls a job, from {dict(server.calls)}")


def measure(rig):
    with tempfile.TemporaryDirectory() as folder, RabbitServer(Path(folder), management=True) as it:
        on_rabbitmq(rig, it)
    with SqsServer() as server:
        on_sqs(rig, server)
