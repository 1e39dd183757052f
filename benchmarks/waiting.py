"""What waiting jobs cost a worker on PostgreSQL, beside a namespace that has none.

One job really begins each wait. The rest are copies of its rows, which is much quicker.
"""

import time
from contextlib import closing
from functools import partial

import psycopg

from benchmarks.rig import compare, cpu_seconds, wait_until
from benchmarks.steps import worker
from benchmarks.systems import rate_in_ledger
from duly.stores import open_store

# Each has a namespace that is named after its job.
CASES = {
    "none": ("default", 0),
    "a million asleep": ("sleeper", 1_000_000),
    "100,000 await a signal": ("waiter", 100_000),
}
JOBS, ROUNDS, SPAN = 10_000, 3, 3

_NUMBERED = "generate_series(2, %(count)s) AS n, concat(%(id)s::text, lpad(n::text, 7, '0')) AS new"
_COPY = (
    f"""INSERT INTO jobs SELECT enqueued, due, at, expires, version, priority, new, state, queue,
        tenant, replace(lane, id, new), owner, name, ending, trail, payload
    FROM jobs, {_NUMBERED} WHERE id = %(id)s""",
    f"""INSERT INTO records SELECT replace(name, %(id)s, new), expires, replace(value, %(id)s, new)
    FROM records, {_NUMBERED} WHERE strpos(name, %(id)s) > 0""",
    "INSERT INTO counts SELECT queue, state, %(count)s - 1 FROM jobs WHERE id = %(id)s",
)


def fill(rig, name, count):
    rig.environment["BENCH_NAMESPACE"] = name
    with closing(open_store(rig.url, name)) as store:
        store.migrate()
    rig.call("with_steps", f"{name}.enqueue()")
    with psycopg.connect(rig.url, autocommit=True, options=f"-c search_path=duly_{name}") as db:
        waiting = "SELECT id FROM jobs WHERE state IN ('scheduled', 'blocked')"
        with worker(rig):
            [job_id] = wait_until(lambda: db.execute(waiting).fetchone(), "the job to wait")
        for statement in _COPY:
            db.execute(statement, {"id": job_id, "count": count})
        # Now, so that neither is counted against a worker.
        db.execute("VACUUM ANALYZE jobs, records")
        db.execute("CHECKPOINT")


def drain(rig, namespace):
    rig.environment["BENCH_NAMESPACE"] = namespace
    (rig.folder / "ledger").unlink(missing_ok=True)
    rig.call("with_steps", "fill_with_noops()")
    with worker(rig) as process:
        rate = rate_in_ledger(rig, "duly")
        process.terminate()  # One that was killed would leave jobs for the next run to recover.
        process.wait()
    return rate


def idle(rig, namespace):
    """Thousandths of a core, for the worker and the server together."""
    rig.environment["BENCH_NAMESPACE"] = namespace
    with worker(rig) as process:
        time.sleep(SPAN / 2)
        before = cpu_seconds(process) + rig.server_cpu("PostgreSQL")
        time.sleep(SPAN)
        return (cpu_seconds(process) + rig.server_cpu("PostgreSQL") - before) / SPAN * 1000


def measure(rig):
    if "PostgreSQL" not in rig.stores:
        return
    rig.fresh("PostgreSQL", JOBS)
    for name, count in CASES.values():
        if count:
            fill(rig, name, count)
    for heading, run, unit in ("Idle", idle, "ms/s"), ("Draining other jobs", drain, "jobs/s"):
        runs = {label: partial(run, rig, name) for label, (name, _) in CASES.items()}
        compare(heading, ROUNDS, runs, unit)
