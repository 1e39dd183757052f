"""What the autoscaler reads from the store about past traffic, and about its jobs' names."""

import time

import pytest

import duly
from duly.autoscale.controller.autoscaler import Autoscaler
from duly.autoscale.controller.journal import read_checkpoint
from duly.autoscale.controller.load_collector import LoadCollector
from duly.features import statistics
from duly.model.changes import Insert
from duly.model.statistics import Histogram, Minute, Tally, minute_of
from tests.support.reconcilers import Counts

URGENT, BULK = "within_5_seconds", "within_5_minutes"
HOUR = 3600


def report(desk, queue, *minutes):
    """Each is a start, a job name, and the wait and run time of each job."""
    found = [
        Minute(queue, start, {name: Tally(waits=Histogram.of(waits), runs=Histogram.of(runs))})
        for start, name, waits, runs in minutes
    ]
    desk.store.apply([statistics.entry(found)])


def decided(desk):
    """By an autoscaler that has just started."""
    made = []
    scaler = Autoscaler(desk.core, Counts(), tick=5, on_decisions=made.extend)
    scaler.step(), scaler.release()
    return made[0]


def next_minute(desk, seconds_before):
    now = desk.store.now()
    desk.clock.advance(minute_of(now) + 120 - seconds_before - now)
    return minute_of(now) + 120


@pytest.mark.parametrize("wait", [0, 120])
def test_a_new_autoscaler_expects_the_bursts_that_the_statistics_show(desk, wait):
    desk.job(within="5s")
    coming = next_minute(desk, 35)
    past = [coming - hours * HOUR + wait for hours in range(1, 7)]
    report(desk, URGENT, *[(start, "push", [wait] * 850, [2] * 850) for start in past])
    decision = decided(desk)
    clock = time.strftime("%H:%M", time.gmtime(coming))
    assert f"about 850 jobs expected at {clock} UTC, as in the last 6 hours" in decision.reason
    assert 7 <= decision.workers <= 10

    desk.clock.advance(HOUR / 2)
    assert "expected" not in decided(desk).reason


def test_history_is_read_once_and_after_a_gap_only_the_gap(desk, monkeypatch):
    desk.job(within="5s"), desk.job(name="other", within="5m")
    reads, stream = [], statistics.stream
    monkeypatch.setattr(statistics, "stream", lambda *it: reads.append(it[1:]) or stream(*it))
    coming = next_minute(desk, 35)
    report(desk, URGENT, *[(coming - n * HOUR, "push", [0] * 850, [2] * 850) for n in (1, 2, 3)])
    decided(desk), desk.clock.advance(5)
    assert "as in the last 3 hours" in decided(desk).reason
    assert [queue for queue, _ in reads] == [URGENT]

    report(desk, URGENT, (coming, "push", [0] * 850, [2] * 850)), desk.clock.advance(HOUR)
    assert "as in the last 4 hours" in decided(desk).reason
    assert reads[1] == (URGENT, pytest.approx(coming - 30, abs=10))


def test_waiting_jobs_are_sized_by_their_names(desk):
    desk.job(within="5m")
    now = desk.store.now()
    report(
        desk, BULK, (minute_of(now), "slow", [], [60] * 5), (minute_of(now), "fast", [], [1] * 900)
    )
    desk.store.apply([Insert(str(n), BULK, "slow", at=now - 250) for n in range(40)])
    assert "60 s each" in decided(desk).reason


def test_a_deep_queues_names_are_sampled_from_front_to_back(desk):
    desk.job(within="5m")
    start, catalog = desk.store.now() - 100, desk.core.catalog
    names = ["fast"] * 1500 + ["slow"] * 1500
    desk.store.apply([Insert(str(n), BULK, it, at=start + n / 50) for n, it in enumerate(names)])
    collector = LoadCollector(desk.store, catalog, desk.store.stats(), {})
    [load] = collector.loads(catalog.pool(BULK), {}, {})
    found = [name for _, name in load.waiting_names]
    assert found == sorted(found)
    assert len(found) == 1000
    assert 333 < found.count("slow") < 667


def test_failed_runs_reach_the_policy_as_failures(desk):
    job = desk.job(within="5m", retry=duly.Retry(backoff=600))
    minute = minute_of(desk.store.now())
    report(desk, BULK, (minute, job.name, [], [10] * 5))
    decided(desk)
    failed = Tally(retried=400, dead=100, runs=Histogram.of([0.01] * 500))
    desk.store.apply([statistics.entry([Minute(BULK, minute, {job.name: failed})])])
    desk.clock.advance(5)
    assert decided(desk).queues[0].run_time == 10
    assert read_checkpoint(desk.store, BULK).memory.estimates[BULK].names[job.name].run_time == (
        pytest.approx(10)
    )
