from datetime import timedelta

import pytest

import duly
from duly.admin import cron
from duly.stores.memory import MemoryStore
from tests.admin.test_moving import move
from tests.support.desk import Desk


def row(desk):
    [found] = cron.list_schedules(desk.core).schedules
    return found


def declare(desk, interval="90s", **options):
    desk.job(cron=duly.Every(interval, args=("tick",), **options))
    desk.run_tasks()


def test_the_first_tick_comes_one_interval_after_it_is_first_seen(desk):
    desk.clock.advance(17)
    declare(desk, "7d")
    assert (row(desk).cron, row(desk).every) == ("every 7d", 7 * 86400)
    assert row(desk).next == desk.clock() + 7 * 86400
    assert desk.scheduler.upcoming(desk.clock())["within_5_seconds"] == [(row(desk).next, 1)]


def test_a_late_tick_does_not_delay_the_next(desk):
    declare(desk)
    assert (desk.run(after=89), desk.run(after=31)) == ([], ["tick"])
    assert (desk.run(after=59), desk.run(after=1)) == ([], ["tick"])


def test_a_deploy_does_not_restart_the_count_unless_the_interval_changes(desk):
    declare(desk)
    desk.clock.advance(60)
    declare(deployed := desk.another(), timedelta(seconds=90), overlap=True)
    assert deployed.run(after=30) + desk.run() == ["tick"]
    desk.clock.advance(10)
    declare(changed := desk.another(), "1m")
    assert (changed.run(after=59), changed.run(after=1)) == ([], ["tick"])


@pytest.mark.parametrize(("catch_up", "runs"), [(0, 0), (1, 1), (9, 3)])
def test_missed_ticks_are_caught_up_as_far_as_asked(desk, catch_up, runs):
    declare(desk, catch_up=catch_up, overlap=True)
    assert len(desk.run(after=300)) == runs
    assert (desk.run(after=59), desk.run(after=1)) == ([], ["tick"])


def test_spread_shifts_every_tick_alike(desk):
    declare(desk, spread="60s")
    wait = row(desk).next - desk.clock()
    assert 90 < wait < 150
    assert (desk.run(after=wait - 0.01), desk.run(after=0.02)) == ([], ["tick"])
    assert (desk.run(after=89.9), desk.run(after=0.1)) == ([], ["tick"])


def test_neither_disabling_nor_running_now_shifts_the_ticks(desk):
    declare(desk)
    cron.set_enabled(desk.core, "job", False)
    assert desk.run(after=100) == []
    assert "in 80 s" in cron.set_enabled(desk.core, "job", True).message
    cron.run_now(desk.core, "job")
    assert (desk.run(), desk.run(after=79), desk.run(after=1)) == (["tick"], [], ["tick"])


def test_a_stored_interval_keeps_its_count_through_edits_of_its_call(desk):
    job = desk.job()
    for text in "abc":
        desk.app.schedule("eu", job.prepare(text), duly.Every("90s"))
        assert desk.run(after=20) == []
    assert desk.run(after=30) == ["c"]
    desk.app.schedule("eu", job.prepare("c"), duly.Every("100s"))
    assert (desk.run(after=99), desk.run(after=1)) == ([], ["c"])


@pytest.mark.parametrize("interval", ["500ms", 0, -1, "367d", "soon", None, "* * * * *", True])
def test_a_bad_interval_is_refused(interval):
    with pytest.raises(duly.InvalidJob, match=r"out of range|not a duration"):
        duly.Every(interval)


@pytest.mark.parametrize("line", ["90s", "every 90s", 90, timedelta(seconds=90), "*/90 * * * *"])
def test_an_interval_given_as_a_line_points_to_every(desk, line):
    with pytest.raises(duly.InvalidJob, match=r"duly\.Every"):
        desk.job(cron=line)


def test_an_interval_keeps_its_count_through_a_move_to_a_store_that_has_workers(desk):
    there = Desk(MemoryStore(desk.clock), desk.clock)
    declare(desk), desk.clock.advance(60), declare(there)
    move(desk.store, there.store)
    assert (there.run(after=29), there.run(after=1)) == ([], ["tick"])
