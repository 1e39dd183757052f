"""One queue's flood delays no other's jobs, and no step costs more for the keys that wait."""

from collections import Counter

import pytest

from duly import Concurrency, Rate
from duly.stores.protocol import ClaimRequest
from tests.support.desk import keys_of

# Floods are slow to store, and the other stores are held to the same answers elsewhere.
pytestmark = pytest.mark.parametrize("make_store", ["memory", "redis"], indirect=True)
URGENT = "within_5_seconds"
READS = "records", "records_under", "read_records", "lanes", "first_in_lanes", "scan", "read"


def claim_urgent(desk):
    reply = desk.cycle.exchange(ClaimRequest(10, [(URGENT, 10)])).reply
    tasks = desk.cycle.prepare(reply.jobs, reply.now)
    assert all(task.decode() for task in tasks)
    return tasks


def size_of(answer):
    is_nested = isinstance(answer, list) and answer and isinstance(answer[0], list | dict)
    return sum(map(len, answer)) if is_nested else len(answer)


def reads_during(desk, monkeypatch, action):
    counts = Counter()

    def counted(read):
        def call(*arguments, **options):
            answer = read(*arguments, **options)
            counts.update(calls=1, rows=size_of(answer))
            return answer

        return call

    with monkeypatch.context() as patch:
        for name in READS:
            patch.setattr(desk.store, name, counted(getattr(desk.store, name)))
        action()
    return counts


def test_an_urgent_job_is_admitted_in_the_first_step_behind_a_flood_of_keys(desk):
    flood = desk.job(name="flood", within="1h", limits=[Concurrency(1, key="key")])
    urgent = desk.job(limits=[Concurrency(1)])
    desk.app.enqueue_many(map(flood.prepare, range(1200)))
    handle = urgent.enqueue()
    desk.scheduler.limiter.step()
    assert handle.state() == "ready"
    assert desk.store.stats().queues["within_1_hour"].counts["blocked"] > 0


@pytest.mark.parametrize("limit", [Concurrency(2, name="api"), Rate(2, "1s", name="api")], ids=repr)
def test_a_flood_that_no_worker_takes_gives_up_a_shared_limits_permits(desk, limit):
    flood, urgent = desk.job(name="flood", within="1h", limits=[limit]), desk.job(limits=[limit])
    desk.app.enqueue_many(map(flood.prepare, range(50)))
    desk.run_tasks()
    urgent.enqueue("urgent")
    desk.run_tasks(1)
    desk.finish(*(tasks := claim_urgent(desk)))
    assert keys_of(tasks) == ["urgent"]
    assert [key for _ in range(30) for key in desk.run(after=1)] == list(range(50))
    assert desk.leftovers(after=1) == []


def test_an_old_flood_has_no_claim_on_the_next_shared_permit(desk):
    api = Concurrency(1, name="api")
    flood, urgent = desk.job(name="flood", within="1m", limits=[api]), desk.job(limits=[api])
    desk.app.enqueue_many(map(flood.prepare, range(50)))
    [running] = desk.claim(after=3600)
    urgent.enqueue("urgent")
    desk.finish(running)
    assert desk.run() == ["urgent"]


def test_a_slow_queue_cannot_spend_a_long_shared_rate_at_once(desk):
    api = Rate(60, per="1m", name="api")
    flood, urgent = desk.job(name="flood", within="1h", limits=[api]), desk.job(limits=[api])
    desk.app.enqueue_many(map(flood.prepare, range(500)))
    assert sum(len(desk.run(after=1)) for _ in range(70)) == pytest.approx(70, abs=2)
    urgent.enqueue("urgent")
    assert "urgent" in desk.run(after=1) + desk.run(after=1)


def test_an_urgent_flood_does_not_make_a_slower_queue_late(desk):
    api = Concurrency(1, name="api")
    slow, urgent = desk.job(name="slow", within="1m", limits=[api]), desk.job(limits=[api])
    desk.app.enqueue_many(map(urgent.prepare, range(100)))
    slow.enqueue("slow")
    assert "slow" in [key for _ in range(59) for key in desk.run(after=1)]


def test_a_first_sweep_that_finds_nothing_forgotten_reads_one_small_page(desk, monkeypatch):
    job = desk.job(limits=[Rate(1, "1h", key="key")])
    desk.app.enqueue_many(job.prepare(key) for key in range(400) for _ in range(2))
    desk.finish(*desk.claim(1000))
    desk.run_tasks()
    assert reads_during(desk, monkeypatch, desk.scheduler.sweep.step)["rows"] < 600


@pytest.mark.parametrize("how", ["limit", "group"])
def test_the_write_that_frees_a_permit_admits_and_claims_the_next_job(desk, how):
    job = desk.job(limits=[Concurrency(1, key="other")] * (how == "limit"))
    for n in range(2):
        job.with_options(group="a" if how == "group" else None).enqueue(n)
    [first] = desk.claim()
    first.returned(None)
    desk.cycle.finish(first, desk.clock())
    assert keys_of(claim_urgent(desk)) == [1]


@pytest.mark.parametrize("how", ["concurrency", "rate", "group"])
def test_reads_do_not_grow_with_the_keys_that_wait(desk, monkeypatch, how):
    limits = {"concurrency": [Concurrency(1, key="key")], "rate": [Rate(1, "1h", key="key")]}
    job, costs = desk.job(limits=limits.get(how, [])), []

    def call(key):
        return job.with_options(group=str(key) if how == "group" else None).prepare(key)

    for keys in (range(60), range(60, 400)):
        desk.app.enqueue_many(call(key) for key in keys for _ in range(2))
        desk.claim(1000)
        desk.run_tasks(10), desk.scheduler.sweep.step()
        idle = reads_during(desk, monkeypatch, desk.scheduler.limiter.step)
        desk.app.enqueue_many([call(-keys.stop)])
        costs.append((idle, reads_during(desk, monkeypatch, desk.run)))
    assert costs[0] == costs[1]
