"""Nothing lists every lane, so no job may be forgotten in one."""

import random
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

import duly
from duly import Concurrency, Rate
from duly.features.limits.admission import Admission
from duly.model.changes import Drop
from duly.model.jobs import State
from duly.model.keys import PARKED_LANE, WAKE_UP
from tests.support.desk import keys_of

QUEUE = "within_5_seconds"


def lose_wake_ups(store):
    store.apply([*map(Drop, store.all_records(WAKE_UP))])


@pytest.mark.parametrize("keys", [3, 120])
def test_the_sweep_finds_jobs_that_came_with_no_wake_up(desk, keys):
    job = desk.job(limits=[Concurrency(1, key="key")])
    desk.app.enqueue_many(map(job.prepare, range(keys)))
    job.with_options(group="a").enqueue(keys)
    lose_wake_ups(desk.store)
    assert desk.run() == []
    desk.must_sweep = True
    assert sorted(key for _ in range(4) for key in desk.run()) == list(range(keys + 1))


def test_a_wake_up_comes_back_if_the_process_that_took_it_dies(desk, monkeypatch):
    desk.job(limits=[Concurrency(2)]).enqueue("kept")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Admission, "run", lambda *_: 1 / 0), desk.run_tasks()
    assert (desk.run(), desk.run(after=5)) == ([], ["kept"])


def test_a_callers_transaction_brings_its_own_wake_up(local):
    shop = local.deploy("""
        @app.job(within="5s", limits=[duly.Concurrency(1)])
        def alone() -> None: ...
    """)
    local.store.migrate()
    for end, expected in (("rollback", 0), ("commit", 1)):
        with closing(sqlite3.connect(local.url.removeprefix("sqlite:///"))) as connection:
            connection.execute("BEGIN")
            shop.alone.with_options(connection=connection).enqueue()
            getattr(connection, end)()
        assert len(local.store.all_records(WAKE_UP)) == expected


def test_a_limited_job_whose_name_left_the_code_is_parked_and_keeps_its_limit_after(desk):
    desk.app.enqueue_many(map(desk.job(limits=[Concurrency(1)]).prepare, range(3)))
    new = desk.another()
    new.job(name="other")
    assert (new.run(), new.store.lanes(PARKED_LANE)) == ([], {})
    new.run(after=10)
    assert [job.lane for job in new.store.scan((QUEUE, State.BLOCKED))] == [
        f"{PARKED_LANE}{QUEUE}/job"
    ] * 3
    desk.scheduler.unparker.sweep([QUEUE])
    assert [desk.run() for _ in range(4)] == [[], [0], [1], [2]]


def test_jobs_follow_a_key_that_a_deploy_changed(desk):
    job = desk.job(limits=[Concurrency(1, key="other")])
    desk.app.enqueue_many(job.prepare(key, 0) for key in "abc")
    new = desk.another()
    new.job(limits=[Concurrency(1, key="key")])
    running = [task for _ in range(3) for task in new.claim()]
    assert sorted(keys_of(running)) == ["a", "b", "c"]
    new.finish(*running)
    assert new.leftovers() == []


LIMITS = {
    "keyed": [Concurrency(2, key="other")],
    "wide": [Concurrency(3, name="wide")],
    "both": [Concurrency(3, name="wide"), Concurrency(1, key="other")],
    "metered": [Rate(3, per="2s", name="rate"), Concurrency(2)],
    "slow": [Concurrency(3, name="wide"), Rate(3, per="2s", name="rate")],
}


def limits_of(job):
    other = int(job.payload.rpartition(b":")[2][:-1])
    return [(it, it.name or job.name, it.key and other) for it in LIMITS[job.name]]


@pytest.mark.parametrize(
    ("make_store", "seed"),
    [
        *(("memory", seed) for seed in range(4)),
        ("redis", 4),
        pytest.param("postgres", 5, marks=pytest.mark.slow),
    ],
    indirect=["make_store"],
)
def test_whatever_happens_no_limit_is_passed_and_no_job_waits_for_a_free_one(desk, seed):
    rng, desks, running, starts = random.Random(seed), [desk, desk.another()], {}, []
    for each in desks:
        each.must_sweep, retry = False, duly.Retry(attempts=2, backoff=1)
        jobs = [
            each.job(name=name, within="1h" if name == "slow" else "5s", limits=it, retry=retry)
            for name, it in LIMITS.items()
        ]

    def in_use(period=2):
        recent = [it for at, job in starts if at > desk.clock() - period for it in limits_of(job)]
        held = [it for task in running for it in limits_of(task.job)]
        return Counter([it for it in recent if it[0].per] + [it for it in held if not it[0].per])

    def start_all():
        for each in rng.sample(desks, 2) * 2:
            for task in each.claim():
                running[task] = each
                starts.append((desk.clock(), task.job))
        assert all(count <= limit.count for (limit, *_), count in in_use().items())

    def stop(task, error=None):
        running.pop(task).finish(task, error=error)

    handles = []
    for number in range(60):
        for _ in range(rng.choice([0, 1, 4])):
            call = rng.choice(jobs).with_options(delay=rng.choice([0, 0, 0, 3]))
            handles.append(call.enqueue(number, rng.randrange(3)))
        for task in rng.sample([*running], min(len(running), rng.randrange(4))):
            stop(task, rng.choice([None, None, OSError()]))
        if handles and rng.random() < 0.2:
            rng.choice(handles).cancel()
        if rng.random() < 0.05:
            (victim := rng.choice(desks)).crash()
            running = {task: each for task, each in running.items() if each is not victim}
        for each in desks:
            each.cycle.reconcile(desk.clock()), each.settle()
        desk.clock.advance(rng.choice([0, 0.5, 1]))
        start_all()
        blocked = [
            it for q in desk.core.catalog.queues for it in desk.store.scan((q, State.BLOCKED))
        ]
        used = in_use(2.01)
        for job in (job for job in blocked if job.due <= desk.clock()):
            assert any(used[it] >= it[0].count for it in limits_of(job)), job
    for _ in range(150):
        for task in [*running]:
            stop(task)
        for each in desks:
            each.cycle.reconcile(desk.clock()), each.settle()
        desk.clock.advance(2)
        start_all()
        if not (running or desk.store.lanes("")):
            break
    assert (keys_of(running), desk.leftovers(after=2)) == ([], [])
