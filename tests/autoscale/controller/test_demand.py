"""What the autoscaler counts as work, and which of two autoscalers acts, in this process."""

import json

import pytest

import duly
from duly.admin.queues import pause, resume
from duly.autoscale.controller.autoscaler import Autoscaler
from duly.autoscale.controller.journal import read_checkpoint
from duly.model.changes import Insert, Put
from duly.model.keys import POOL_KNOWLEDGE
from duly.runtime import timing
from duly.stores.protocol import Lease
from duly.stores.records import dump
from tests.support.reconcilers import Counts

URGENT, BULK = "within_5_seconds", "within_5_minutes"


def decided(desk, pool=BULK, dry_run=True):
    made = []
    scaler = Autoscaler(desk.core, Counts(), tick=5, dry_run=dry_run, on_decisions=made.extend)
    scaler.step(), scaler.release()
    return next(decision for decision in made if decision.pool == pool)


def test_blocked_parked_and_paused_jobs_are_not_demand(desk):
    job, lanes = desk.job(within="5m"), ["limit/0  x unknown", f"parked/{BULK}/unknown"]
    desk.store.apply([Insert(str(n), BULK, "unknown", lane=lanes[n % 2]) for n in range(20)])
    assert decided(desk).workers == 0
    job.enqueue(), pause(desk.store, BULK)
    assert decided(desk).workers == 0
    resume(desk.store, BULK)
    assert decided(desk).workers == 1


def test_a_pool_at_zero_wakes_for_a_retry(desk):
    desk.app.queue(within="5s", min_workers=0)
    desk.job(retry=duly.Retry(backoff=20)).enqueue(), desk.run(error=OSError())
    decision = decided(desk, URGENT)
    assert (decision.workers > 0, "1 job due within" in decision.reason) == (True, True)


def test_a_pool_at_zero_wakes_for_a_queue_that_left_the_code(desk):
    desk.job(within="5m")
    assert decided(desk).workers == 0
    desk.store.apply([Insert("old", "within_1_hour", "job", b"{}")])
    assert decided(desk).workers == 1


def test_a_dead_workers_job_counts_as_waiting(desk):
    desk.job(within="5m").enqueue(), desk.claim()
    [queue] = decided(desk).queues
    assert (queue.running, queue.waiting) == (1, 0)
    [owner] = desk.store.stats().owners
    desk.store.heartbeat([Lease(owner.id, 1)]), desk.clock.advance(600)
    [queue] = (decision := decided(desk)).queues
    assert (queue.running, queue.waiting, decision.workers) == (0, 1, 1)


def test_a_job_that_old_workers_parked_wakes_the_pool_once_the_code_has_it(desk):
    new = desk.another()
    new.job(name="new", within="5m").enqueue()
    desk.job(within="5m"), desk.run()
    assert decided(new).workers == 0
    decided(new, dry_run=False)
    assert decided(new).workers == 1


def test_of_two_autoscalers_only_the_one_with_the_lease_decides(desk):
    desk.job()
    made = {"first": [], "second": []}
    first, second = (
        Autoscaler(desk.core, Counts(), tick=5, on_decisions=it.extend) for it in made.values()
    )
    first.step(), second.step()
    assert (len(made["first"]), len(made["second"])) == (1, 0)
    desk.clock.advance(timing.LEASE + 1)
    second.step(), first.step()
    assert (len(made["first"]), len(made["second"])) == (1, 1)


@pytest.mark.parametrize("make_store", ["memory"], indirect=True)
def test_a_checkpoint_keeps_the_field_names_that_the_last_release_stored(store):
    learned = {
        "stints": {"2": {"at": 1.0, "spent": 2.0, "finished": 3, "offered": 4.0}},
        "ceiling": {"workers": 2, "at": 1.0, "throughput": 5.0, "why": "a lock"},
    }
    store.apply([Put(POOL_KNOWLEDGE + BULK, dump({"memory": {"scalability": learned}}))])
    again = json.loads(dump(read_checkpoint(store, BULK)))["memory"]["scalability"]
    assert learned.items() <= again.items()
