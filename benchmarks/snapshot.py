"""PostgreSQL while another connection holds an old snapshot, so that nothing can be vacuumed."""

import time
from contextlib import closing

import psycopg

from benchmarks.rig import wait_until
from duly.model.jobs import State
from duly.stores import open_store

RATE = 500
HELD = 300
AFTERWARDS = 120
BURST = 20_000
_SIZE = """SELECT sum(pg_total_relation_size(oid)) FROM pg_class
    WHERE relkind = 'r' AND relnamespace = 'duly_default'::regnamespace"""


def drain(rig):
    (rig.folder / "ledger").unlink(missing_ok=True)
    rig.call("with_duly", "fill()")
    with rig.duly_worker() as worker:
        wait_until(lambda: "all" in dict(rig.ledger()), "every job")
        worker.terminate()
        worker.wait()
    times = dict(rig.ledger())
    return BURST / (float(times["all"]) - float(times["first"]))


def flow(rig, store, seconds):
    """Prints each minute's worst backlog and wait, and the tables' size at its end."""
    with rig.duly_worker("--log-level", "warning") as worker:
        with rig.calling("with_duly", f"trickle({RATE})"), psycopg.connect(rig.url) as watcher:
            watcher.autocommit = True
            for minute in range(1, seconds // 60 + 1):
                backlog, wait, end = 0, 0, time.monotonic() + 60
                while (asked := time.monotonic()) < end:
                    stats = store.stats()
                    took = time.monotonic() - asked
                    time.sleep(5 - took)  # As often as an autoscaler decides.
                    for queue in stats.queues.values():
                        backlog = max(backlog, queue.count(State.READY))
                        wait = max([wait, *(stats.now - at for at, _ in queue.ready)])
                [size] = watcher.execute(_SIZE).fetchone()
                figures = f"backlog {backlog:,}, wait {wait:.2f} s, {size / 2**20:.0f} MB"
                print(f"    minute {minute}: {figures}, status {took:.2f} s", flush=True)
        wait_until(lambda: not store.stats().queues, "the last jobs")
        worker.terminate()
        worker.wait()


def measure(rig):
    rig.fresh("PostgreSQL", BURST)
    with closing(open_store(rig.url, "default")) as store:
        usual = drain(rig)
        print(f"  With no old snapshot: drains {usual:,.0f} jobs/s")
        with psycopg.connect(rig.url) as report:
            report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            print(f"  Holding one, at {RATE} jobs/s:")
            flow(rig, store, HELD)
            rate = drain(rig)
            print(f"  Then drains {rate:,.0f} jobs/s, {rate / usual:.2f}x", *store.warnings())
        print("  Once it is let go:")
        flow(rig, store, AFTERWARDS)
