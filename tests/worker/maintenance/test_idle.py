"""What an idle worker leaves undone, and what ends its rest."""

import itertools
import math
import time

import pytest

import duly
from duly.model import keys
from duly.model.changes import Insert, Put
from duly.model.errors import Unavailable
from duly.model.queues import Queue
from duly.stores.memory import MemoryStore
from duly.stores.workers import Worker
from duly.worker.dispatcher.routed_queues import RoutedQueues
from duly.worker.maintenance import pace
from duly.worker.maintenance.scheduler import Scheduler
from tests.support.desk import Desk


@pytest.fixture
def idle(clock):
    return Desk(MemoryStore(clock), clock)


def rest(desk):
    """A scheduler whose tasks have each had a turn, and the pause that each then took."""
    scheduler = Scheduler(desk.core)
    scheduler._check()
    return scheduler, {name: task.turn() for name, task in scheduler._tasks.items()}


def woken(scheduler):
    return {name for name, task in scheduler._tasks.items() if task._due < math.inf}


def test_every_task_rests_while_the_store_has_nothing_for_it(idle):
    scheduler, pauses = rest(idle)
    scheduler._check()
    assert min(pauses.values()) > 30
    assert not woken(scheduler)


@pytest.mark.parametrize(
    ("change", "task"),
    [
        (Put(keys.SCHEDULES_VERSION, "1"), "cron"),
        (Put(keys.BREAKER_OPEN + "job", "{}"), "circuit breaker"),
        (Put(keys.WORKFLOW_CHECK + "flow", ""), "failure steps"),
        (Put(keys.TIMER + "1", ""), "limiter"),
        (Put(keys.WAIT_ENDS + "1", ""), "time-outs"),
        (Put(keys.STEPS_ENDED + "a", ""), "closing steps"),
        (Insert("a", "q", "job", lane=keys.BATCH_LANE + "a"), "batch sweep"),
        (Insert("a", "q", "job", lane=keys.OUTBOX_LANE + "q"), "outbox"),
    ],
)
def test_work_wakes_its_own_task_at_the_next_check(idle, change, task):
    scheduler, _ = rest(idle)
    idle.core.store.apply([change])
    scheduler._check()
    assert woken(scheduler) == {task}


def test_no_task_rests_once_a_check_has_failed(idle, monkeypatch):
    def fail(*_):
        raise Unavailable("It is down.")

    scheduler, pauses = rest(idle)
    monkeypatch.setattr(idle.core.store, "peek", fail)
    with pytest.raises(Unavailable):
        scheduler._check()
    assert woken(scheduler) == pauses.keys()
    assert scheduler._tasks["limiter"].turn() == 1


def test_cron_rests_until_a_tick_is_near(idle, monkeypatch):
    idle.job(cron=duly.Every("1h"))
    scheduler, _ = rest(idle)
    assert scheduler._tasks["cron"].turn() > 30
    later = time.time() + 3598
    monkeypatch.setattr(time, "time", lambda: later)
    scheduler._check()
    assert woken(scheduler) == {"cron"}


def test_cron_does_not_oversleep_if_this_machines_clock_is_set_back(idle, monkeypatch):
    idle.job(cron=duly.Every("1h"))
    scheduler, _ = rest(idle)
    set_back, later = time.time() - 1, time.monotonic() + 3598
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: set_back)
        patch.setattr(time, "monotonic", lambda: later)
        scheduler._check()
    assert woken(scheduler) == {"cron"}


def test_one_slow_read_does_not_send_an_apps_limiter_to_rest(idle, monkeypatch):
    idle.job(limits=duly.Concurrency(1))
    scheduler, _ = rest(idle)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", itertools.count(time.monotonic()).__next__)
        pause = scheduler._tasks["limiter"].turn()
    assert pause == 1


def fleet(count, queue="q", running=0):
    return [Worker(str(n), "host", n, [queue], slots=1, running=running) for n in range(count)]


@pytest.mark.parametrize(
    ("within", "workers", "pause"),
    [
        (300, fleet(1), 0.1),
        (300, fleet(10), 0.5),
        (300, fleet(50), 1),
        (None, fleet(50), 1),
        (1, fleet(50), 0.2),
        (0.1, fleet(50), 0.1),
        (300, fleet(1) + fleet(49, running=1), 0.1),
        (300, fleet(1) + fleet(49, "other"), 0.1),
    ],
)
def test_polls_are_shared_among_a_queues_idle_workers(within, workers, pause):
    assert pace.look_every([Queue("q", within)], workers) == pytest.approx(pause)


def test_the_queue_with_the_fewest_workers_sets_the_pace():
    shared, own, workers = Queue("q"), Queue("own"), fleet(50) + fleet(1, "own")
    assert 30 < pace.maintain_every([shared], workers) <= 50
    assert pace.maintain_every([shared, own], workers) == 5
    assert pace.look_every([shared, own], workers) == 0.1


def test_a_wait_covers_unused_addresses_only_when_the_next_claim_would():
    routed, steps = RoutedQueues(["process:a"], ()), [("q", 1)]
    assert routed.for_wait(steps, (), sees_all=False) == steps
    assert routed.for_wait(steps, (), sees_all=True) == [("q@process:a", 1), *steps]
    routed._poll_at = math.inf
    assert routed.for_wait(steps, (), sees_all=True) == routed.for_claim(steps, ()) == steps
