"""What the autoscaler does when part of its work fails, in this process."""

import threading

import pytest

import duly
from duly.autoscale.controller import autoscaler, journal, recommender
from duly.autoscale.controller.autoscaler import Autoscaler
from duly.autoscale.controller.recommender import Recommender
from duly.features import statistics
from duly.model import keys
from duly.model.changes import Put
from duly.runtime import periodic, timing
from duly.stores import records
from tests.support.reconcilers import Counts, hurry
from tests.support.waiting import wait_until

pytestmark = pytest.mark.parametrize("make_store", ["memory"], indirect=True)
URGENT, BULK = "within_5_seconds", "within_5_minutes"
TASK = "autoscaler"


@pytest.fixture
def core(desk, monkeypatch):
    hurry(monkeypatch, UNHEALTHY=0.03)
    desk.job(name="urgent"), desk.job(name="bulk", within="5m").enqueue()
    return desk.core


@pytest.fixture
def start(core):
    stop, tasks = threading.Event(), []

    def start():
        tasks.append(Autoscaler(core, counts := Counts(), tick=0.05).start(stop))
        return counts

    yield start
    stop.set()
    for task in tasks:
        task.finish(30)


def fail_while(broken, monkeypatch, module, name, only_if=lambda *_: True):
    real = getattr(module, name)

    def flaky(*arguments):
        if broken and only_if(*arguments):
            raise ZeroDivisionError("a bug")
        return real(*arguments)

    monkeypatch.setattr(module, name, flaky)


def test_a_pool_whose_policy_raises_stops_no_other_and_fails_liveness_until_it_recovers(
    start, monkeypatch, caplog
):
    def is_urgent(seen, *_):
        return seen.loads[0].name == URGENT

    fail_while(broken := [True], monkeypatch, autoscaler, "decide", is_urgent)
    counts = start()
    wait_until(lambda: TASK in periodic.unhealthy(), "liveness to fail")
    wait_until(lambda: counts == {BULK: 1}, "the other pool to be scaled")
    [failure] = [it.fields for it in caplog.records if it.msg == "task failed, retrying"]
    assert f"the pool {URGENT}" in failure["traceback"]

    broken.clear()
    wait_until(lambda: counts == {BULK: 1, URGENT: 1}, "both pools to be scaled")
    wait_until(lambda: TASK not in periodic.unhealthy(), "liveness to come back")


def test_deciding_once_scales_every_pool_before_it_raises_a_failure_in_statistics(
    core, monkeypatch
):
    fail_while([True], monkeypatch, statistics, "fold")
    with pytest.raises(ZeroDivisionError):
        Autoscaler(core, counts := Counts(), tick=5).step()
    assert counts == {BULK: 1, URGENT: 1}


@pytest.mark.parametrize("prefix", [keys.POOL_OVERRIDE, keys.POOL_KNOWLEDGE])
def test_a_record_that_cannot_be_decoded_is_logged_and_ignored(core, caplog, prefix):
    records.skip.cache_clear()
    core.store.apply([Put(prefix + BULK, "{")])
    Autoscaler(core, counts := Counts(), tick=5).step()
    assert counts == {BULK: 1, URGENT: 1}
    assert f"{prefix}{BULK} is ignored" in caplog.text


def test_an_outage_changes_no_count_and_fails_readiness_but_not_liveness(core, monkeypatch):
    def refuse():
        refusals.append(1)
        raise duly.Unavailable("It is down.")

    stop, refusals = threading.Event(), []
    scaler = Autoscaler(core, counts := Counts(), tick=0.05)
    task = scaler.start(stop)
    try:
        wait_until(lambda: scaler.is_ready and len(counts) == 2, "both pools to be scaled")
        with monkeypatch.context() as patch:
            patch.setattr(core.store, "stats", refuse)
            wait_until(lambda: len(refusals) > 30, "many turns to fail")
            assert (scaler.is_ready, TASK in periodic.unhealthy()) == (False, False)
        wait_until(lambda: scaler.is_ready, "it to be ready again")
    finally:
        stop.set(), task.finish(30)
    assert counts == {BULK: 1, URGENT: 1}


def test_a_store_that_refuses_for_good_stops_it_at_start_up(core, monkeypatch):
    def refuse():
        raise duly.Error("Run `duly migrate`.")

    monkeypatch.setattr(core.store, "now", refuse)
    (stop := threading.Event()).set()
    with pytest.raises(duly.Error, match="migrate"):
        Autoscaler(core, Counts(), tick=5).run(stop)


def test_the_recommender_outlives_a_bug_and_a_bad_decision_record(core, monkeypatch):

    monkeypatch.setattr(recommender, "_ANSWER_TIMEOUT", 0.01)
    monkeypatch.setattr(timing, "ADVICE", 0.05)
    fail_while(broken := [True], monkeypatch, autoscaler, "live_workers")
    core.store.apply([Put(f"{keys.POOL_DECISION}{BULK}/0", "{")])
    asked = Recommender(core)
    try:
        with pytest.raises(duly.Unavailable):
            asked.recommendations()
        wait_until(lambda: TASK in periodic.unhealthy(), "liveness to fail")
        broken.clear()
        monkeypatch.setattr(recommender, "_ANSWER_TIMEOUT", 30)
        assert asked.recommendations()[BULK].workers == 1
    finally:
        asked._stop.set()
    assert journal.latest(core.store, BULK, 1, changes_only=False) == []


@pytest.mark.parametrize("dry_run", [False, True])
def test_only_an_autoscaler_that_acts_moves_a_brokers_messages(core, monkeypatch, dry_run):
    calls = []
    monkeypatch.setattr(core.upkeep, "start", lambda: calls.append("start"))
    monkeypatch.setattr(core.upkeep, "run_once", lambda: calls.append("once"))
    scaler = Autoscaler(core, Counts(), tick=5, dry_run=dry_run)
    scaler.step()
    (stop := threading.Event()).set()
    scaler.run(stop)
    assert calls == ([] if dry_run else ["once", "start"])


def test_the_recommender_moves_messages_only_for_a_caller_that_scales(core, monkeypatch):
    calls, asked = [], Recommender(core)
    monkeypatch.setattr(core.upkeep, "start", lambda: calls.append("start"))
    monkeypatch.setattr(recommender, "_ANSWER_TIMEOUT", 30)
    try:
        assert (asked.decisions()[BULK].workers, calls) == (1, [])
        assert (asked.recommendations()[BULK].workers, calls) == (1, ["start"])
    finally:
        asked._stop.set()
