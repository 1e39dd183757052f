"""When a Celery worker may be removed. The slow tests in test_celery.py do it with real ones."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from duly.autoscale.platforms.protocol import Busy
from duly.interop.celery.drainer import CeleryDrainer
from duly.interop.celery.worker_info import parse_worker
from duly.model.queues import Pool
from duly.stores.memory import MemoryStore
from duly.stores.workers import Worker

POOL = Pool("worker", ("mail", "sms"))
TASK = {"id": "a"}


def due_in(**delay):
    return {"eta": (datetime.now(UTC) + timedelta(**delay)).isoformat(), "request": TASK}


class Workers:
    """Stands in for the workers' side of remote control."""

    failure = ""

    def __init__(self):
        self.known, self.commands, self.restored, self._latest = [], [], [], {}
        self.store = MemoryStore()
        self.restart_autoscaler()

    def restart_autoscaler(self):
        self.drainer = CeleryDrainer(self.store, self, self.restored.append)

    def reply(self, host, queues=(), **replies):
        """What that worker will say to the next poll."""
        idle = dict.fromkeys(("registered", "scheduled", "reserved", "active"), ())
        queues = [{"name": name} for name in queues]
        self._latest[f"celery@{host}"] = idle | {"stats": {}, "active_queues": queues} | replies
        return self

    def poll(self):
        before = {it.node: it for it in self.known}
        self.known = [
            parse_worker(node, replies, before.get(node), time.monotonic())
            for node, replies in self._latest.items()
        ]

    def command(self, command, node, queues):
        self.commands.append((command, node, sorted(queues)))

    def may_remove(self, host):
        return self.drainer.is_drained(Worker(host, host, 0, []))


@pytest.fixture
def workers():
    return Workers()


@pytest.mark.parametrize(
    "work",
    [
        lambda: {"active": [TASK]},
        lambda: {"reserved": [TASK]},
        lambda: {"scheduled": [due_in(seconds=20)]},
    ],
    ids=["running", "prefetched", "due soon"],
)
def test_a_worker_goes_only_once_it_consumes_nothing_and_has_no_task(workers, work):
    workers.reply("w.1", POOL.queues).reply("w.2", POOL.queues).poll()
    workers.drainer.drain(POOL, leaving=["w.2"], staying=["w.1"])
    assert workers.commands == [("cancel_consumer", "celery@w.2", ["mail", "sms"])]
    assert not workers.may_remove("w.2")

    workers.reply("w.2", **work()).poll()
    assert not workers.may_remove("w.2")

    workers.reply("w.2").poll()
    assert workers.may_remove("w.2")


def test_a_worker_that_is_wanted_again_gets_all_its_queues_back(workers):
    workers.reply("w.1", POOL.queues).poll()
    workers.drainer.drain(POOL, leaving=["w.1"], staying=[])
    workers.reply("w.1", ["sms"]).poll()  # Between the two cancellations.
    workers.reply("w.1").poll()

    workers.drainer.drain(POOL, leaving=[], staying=["w.1"])

    assert workers.commands[-1] == ("add_consumer", "celery@w.1", ["mail", "sms"])
    assert not workers.may_remove("w.1")


def keep(workers):
    """Gives the commands that a round which keeps w.1 sends."""
    workers.commands.clear()
    workers.drainer.drain(POOL, leaving=[], staying=["w.1"])
    return workers.commands


def test_an_operators_pause_lasts_even_through_a_scale_in_that_is_called_off(workers, caplog):
    workers.reply("w.1", POOL.queues).poll()
    workers.reply("w.1").poll()
    assert keep(workers) == []
    workers.drainer.drain(POOL, leaving=["w.1"], staying=[])
    assert keep(workers) == []
    assert workers.drainer.is_exiting(Worker("w.1", "w.1", 0, []))
    assert caplog.text.count("paused by somebody else") == 1


def test_only_the_queues_that_duly_cancelled_come_back_even_after_it_restarts(workers):
    workers.reply("w.1", POOL.queues).poll()
    workers.reply("w.1", ["mail"]).poll()
    workers.drainer.drain(POOL, leaving=["w.1"], staying=[])
    workers.known = []
    workers.restart_autoscaler()
    workers.reply("w.1").poll()
    assert not workers.drainer.is_exiting(Worker("w.1", "w.1", 0, []))
    assert keep(workers) == [("add_consumer", "celery@w.1", ["mail"])]


def test_a_recall_is_repeated_until_it_works_and_a_later_pause_is_the_operators(workers):
    workers.reply("w.1", ["mail"]).poll()
    workers.drainer.drain(POOL, leaving=["w.1"], staying=[])
    for _ in range(2):
        workers.reply("w.1").poll()
        assert keep(workers) == [("add_consumer", "celery@w.1", ["mail"])]
    for queues in ["mail"], []:
        workers.reply("w.1", queues).poll()
        assert keep(workers) == []


def test_the_pause_of_a_new_worker_with_a_removed_ones_name_is_the_operators(workers):
    workers.reply("w.1", ["mail"], stats={"pid": 4, "uptime": 900}).poll()
    workers.drainer.drain(POOL, leaving=["w.1"], staying=[])
    workers.reply("w.1", stats={"pid": 4, "uptime": 3}).poll()
    assert keep(workers) == []
    workers.reply("w.1", stats={"pid": 4, "uptime": 1000}).poll()
    assert keep(workers) == []


def test_on_scalingo_a_worker_with_its_default_name_is_found(workers, monkeypatch):
    monkeypatch.setenv("SCALINGO_APP", "shop")
    workers.reply("shop-w-1", ["mail"]).poll()
    workers.drainer.drain(POOL, leaving=["w-1"], staying=[])
    assert workers.commands == [("cancel_consumer", "celery@shop-w-1", ["mail"])]


@pytest.mark.parametrize(("staying", "goes"), [(["w.1"], True), ([], False)])
def test_only_the_last_worker_stays_for_a_far_off_eta(workers, staying, goes):
    workers.reply("w.2", scheduled=[due_in(hours=1)]).poll()
    workers.drainer.drain(POOL, leaving=["w.2"], staying=staying)
    assert workers.may_remove("w.2") is goes


def test_a_worker_stays_while_its_rate_limit_may_hold_a_task_back(workers):
    limited = {"registered": ["send [rate_limit=1/h]"], "stats": {"total": {"send": 1}}}
    workers.reply("w.1", **limited).poll()
    workers.drainer.drain(POOL, leaving=["w.1"], staying=[])
    assert not workers.may_remove("w.1")


def test_a_worker_that_booted_and_began_a_task_since_the_last_poll_is_not_removed(workers):
    workers.reply("w.1", POOL.queues, active=[TASK])
    with pytest.raises(Busy, match="has begun a task"):
        workers.drainer.drain(POOL, leaving=["w.1"], staying=[])


def test_a_pool_at_zero_has_its_dead_workers_tasks_restored(workers):
    workers.drainer.drain(POOL, leaving=[], staying=[])
    assert workers.restored == [POOL.queues]
