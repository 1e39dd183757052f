import json

import pytest

import duly
from duly.admin.statistics import report
from tests.support.commands import Commands
from tests.support.waiting import wait_until

DAY = 86400


@pytest.fixture
def job(desk):
    desk.keeps_history = True
    return desk.job()


def rows(desk, span=3600, by=None):
    return report(desk.core, span, by).jobs


def test_each_outcome_and_wait_is_counted(desk, job):
    for wait, error in ((1, None), (2, None), (3, duly.Abort()), (10, OSError())):
        job.enqueue(), desk.run(after=wait, error=error)
    [row] = rows(desk)
    assert (row.started, row.on_time, row.done) == (4, 0.75, 2)
    assert (row.failed, row.retried, row.dead) == (2, 1, 1)
    assert (row.wait.min, row.wait.mean, row.wait.max) == (1, 4, 10)
    assert (row.wait.p50, row.wait.p99) == pytest.approx((2, 10), rel=0.045)


def test_a_dead_queue_never_reads_as_on_time(desk, job):
    job.enqueue(), desk.run()
    other = desk.job(name="other")
    job.enqueue(), other.enqueue(), other.enqueue()
    assert [row.on_time for row in rows(desk)] == [1]
    desk.clock.advance(6)
    assert [(row.job, row.overdue, row.on_time) for row in rows(desk)] == [
        ("job", 1, 0.5),
        ("other", 2, 0),
    ]
    assert report(desk.core, 3600).queues[0].on_time == 0.25


def test_minutes_last_a_week_and_days_ninety_and_then_nothing_is_left(desk, job):
    for gap in (0, 60, 2 * DAY):
        desk.clock.advance(gap), job.enqueue(), desk.run()
    desk.clock.advance(4 * DAY)
    assert [row.done for row in rows(desk, 7 * DAY, "minute")] == [1, 1, 1]
    assert [row.done for row in rows(desk, 7 * DAY)] == [3]
    desk.clock.advance(83 * DAY)
    assert [row.done for row in rows(desk, 90 * DAY, "day")] == [2, 1]
    assert not desk.store.records("history-minute/")
    desk.clock.advance(5 * DAY)
    assert not desk.store.records("")


def test_the_stats_command_filters_and_refuses_what_is_not_kept(desk, job):
    commands = Commands(desk.app)
    job.enqueue(), desk.job(name="other").enqueue(), desk.run()
    [row] = commands.json("stats", "--since", "90d", "--by", "day", "--job", "job")["jobs"]
    assert list(row["run"]) == ["min", "mean", "p50", "p95", "p99", "max"]
    assert "other" in commands.cli("stats").stdout
    assert "7 days" in commands.refusal("stats", "--since", "30d", "--by", "minute")


def test_status_can_be_watched_until_it_is_stopped(local):
    watcher = local.start("status", "--watch", "--json")
    wait_until(watcher.log.read_text, "a first look")
    local.shop.bulk.with_options(delay="1h").enqueue()
    wait_until(lambda: '"scheduled":1' in watcher.log.read_text(), "a later look")
    assert watcher.stop() == 0
    assert all("queues" in json.loads(line) for line in watcher.log.read_text().splitlines())


def test_rows_sort_by_any_figure_and_those_without_it_come_last(desk, job):
    flaky, late = desk.job(name="flaky"), desk.job(name="late", within="1m")
    flaky.enqueue(), desk.run(after=1, error=duly.Abort())
    job.enqueue(), job.enqueue(), desk.run(after=3)
    late.enqueue(), desk.clock.advance(61)
    commands = Commands(desk.app)
    for sort, names in (
        ("-failed", ["flaky", "job", "late"]),
        ("-started", ["job", "flaky", "late"]),
        ("wait.p99", ["flaky", "job", "late"]),
        ("-wait.p99", ["job", "flaky", "late"]),
        ("-job", ["late", "job", "flaky"]),
    ):
        assert [row["job"] for row in commands.json("stats", "--sort", sort)["jobs"]] == names
    assert "failed" in commands.cli("stats").stdout
    assert "run.p99" in commands.refusal("stats", "--sort", "speed")
