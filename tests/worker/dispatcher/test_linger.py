"""A busy queue's jobs share round trips, and no other job waits for that."""

import pytest

import duly
from duly.model.jobs import State
from duly.stores.memory import MemoryStore
from duly.stores.protocol import ClaimRequest
from duly.worker.dispatcher.linger import Linger
from duly.worker.plan import Request, make_plan

SLOW = "within_5_minutes"


@pytest.fixture(params=["memory"])
def make_store(request):
    """No store has a say in this."""
    return MemoryStore


def after_claims(desk, *claims, slots=16):
    """Each claim is a time and the calls that it finds."""
    linger = Linger(plan := make_plan(desk.core.catalog, Request(concurrency=slots)))
    for at, calls in claims:
        desk.app.enqueue_many(calls)
        steps = [(name, plan.caps.get(name, slots)) for name in plan.queue_names]
        linger.claimed(ClaimRequest(slots, steps), tasks := desk.claim(slots), at)
        desk.finish(*tasks)
    return linger


@pytest.mark.parametrize(("within", "wait"), [("1h", 0.05), ("10s", 0.01), ("1s", None)])
def test_it_waits_a_thousandth_of_the_target_and_at_most_50_ms(desk, within, wait):
    job = desk.job(within=within)
    assert after_claims(desk, (0, [job.prepare()] * 3)).queues.get(job.queue) == wait


@pytest.mark.parametrize(
    ("claims", "lingers"),
    [
        ([(0, 1)], False),
        ([(0, 1), (0.04, 1), (0.08, 1)], False),
        ([(0, 1), (0.01, 1), (0.02, 1)], True),
        ([(0, 5), (0.051, 5)], True),
        ([(0, 5), (0.051, 2)], False),
        ([(0, 5), (0.051, 0)], False),
        ([(0, 16)], False),
        ([(0, 16), (0.001, 0)], True),
    ],
)
def test_only_a_queue_that_is_busy_and_has_no_backlog_lingers(desk, claims, lingers):
    call = desk.job(within="5m").prepare()
    linger = after_claims(desk, *[(at, [call] * count) for at, count in claims])
    assert (SLOW in linger.queues) == lingers


def test_a_claim_that_a_store_may_have_cut_for_its_size_may_have_left_a_backlog(desk):
    call = desk.job(within="5m").prepare("x" * 900_000)
    assert not after_claims(desk, (0, [call] * 5)).queues


def test_a_queue_that_fills_its_own_share_of_the_slots_may_have_a_backlog(desk):
    desk.app.queue(within="5m", concurrency=4)
    desk.app.queue(within="1h")
    call = desk.job(within="5m").prepare()
    assert SLOW in after_claims(desk, (0, [call] * 3)).queues
    assert SLOW not in after_claims(desk, (0, [call] * 4)).queues


@pytest.mark.parametrize(
    "options", [{"keep": "1h"}, {"unique": True}, {"limits": duly.Concurrency(9)}]
)
def test_jobs_that_something_waits_for_do_not_make_it_linger(desk, options):
    job = desk.job(within="5m", **options)
    assert not after_claims(desk, (0, [job.prepare(key) for key in "abc"])).queues


def test_only_the_plain_success_of_a_busy_queues_job_is_held_back(desk):
    slow, fast = desk.job(within="5m"), desk.job(within="5s", name="fast")
    linger = after_claims(desk, (0, [slow.prepare()] * 3))
    slow.enqueue("done"), slow.enqueue("failed"), fast.enqueue("lone")
    slow.with_options(group="g").enqueue("grouped")
    tasks = {task.run.arguments["key"]: task for task in desk.claim()}
    tasks["failed"].error = OSError()
    assert [key for key, task in tasks.items() if linger.can_hold(task)] == ["done"]
    assert len(tasks) == 4


# Only what the worker hears of can end these waits within the test.
FOR_LONG = """
import sys

from duly.worker.dispatcher import dispatcher, linger, waiter

if "pytest" not in sys.modules:  # The test imports this too.
    linger._LONGEST = dispatcher._POLL = waiter._PARTIAL_WAIT = 600

@app.job(within="100d")
def patient(key: str) -> None:
    note("end", key)
"""


@pytest.fixture
def lingering(local):
    shop = local.deploy(FOR_LONG)
    handles = local.app.enqueue_many(shop.patient.prepare(key) for key in "abc")
    worker = local.worker()
    local.wait_for("end", count=3)
    assert {it.state() for it in handles} == {State.RUNNING}
    return worker, handles


def test_another_queues_job_starts_meanwhile_and_takes_the_rest_along(local, lingering):
    local.shop.patient.enqueue("later")
    local.shop.quick.enqueue("urgent")
    local.wait_for("end", count=5)
    assert {it.state() for it in lingering[1]} == {State.DONE}


def test_a_worker_that_stops_stores_the_outcomes_that_it_held(local, lingering):
    worker, handles = lingering
    assert worker.stop() == 0
    assert {it.state() for it in handles} == {State.DONE}
