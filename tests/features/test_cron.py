import signal
from itertools import pairwise

import pytest

import duly
from duly.features.cron import edits, schedules
from duly.model.changes import Put
from duly.model.jobs import State
from duly.stores import records
from tests.support.waiting import wait_until


def every_minute(desk, **options):
    job = desk.job(cron=duly.Cron("* * * * *", args=("tick",), **options))
    desk.run_tasks()
    return job


def schedule(desk, name="job"):
    return schedules.load(desk.store, desk.core.definitions)[name]


def test_a_tick_makes_one_job_whoever_looks_and_never_early(desk):
    other = desk.another()
    every_minute(desk), every_minute(other)
    assert desk.run(after=59.9) == other.run() == []
    desk.run_tasks(0.1), other.run_tasks()
    assert desk.drain() + other.drain() == ["tick"]
    assert other.run(after=60) + desk.run() == ["tick"]
    assert desk.leftovers() == []


@pytest.mark.parametrize(("catch_up", "runs"), [(0, 0), (1, 1), (2, 2), (9, 3)])
@pytest.mark.parametrize("overlap", [False, True])
def test_missed_ticks_are_caught_up_as_far_as_asked(desk, catch_up, runs, overlap):
    every_minute(desk, catch_up=catch_up, overlap=overlap)
    first = desk.run(after=200)
    assert len(first) == (runs if overlap else min(runs, 1))
    assert len(first + desk.run(after=1) + desk.run(after=1) + desk.run(after=1)) == runs
    assert desk.run(after=37) == ["tick"]


@pytest.mark.parametrize(("overlap", "second"), [(False, 0), (True, 1)])
def test_ticks_overlap_only_if_asked(desk, overlap, second):
    every_minute(desk, overlap=overlap)
    [running] = desk.claim(after=60)
    assert len(desk.run(after=60)) == second
    desk.finish(running)
    assert (desk.run(after=1), desk.run(after=59)) == ([], ["tick"])


def test_a_dead_tick_does_not_stop_the_next(desk):
    every_minute(desk)
    desk.run(after=60, error=duly.Abort("no"))
    assert desk.run(after=60) == ["tick"]


def test_a_spread_job_is_due_at_its_own_offset(desk):
    every_minute(desk, spread="50s")
    assert desk.run(after=schedule(desk).offset - 0.01) == []
    assert (desk.run(after=0.02), desk.run(after=59.9), desk.run(after=0.1)) == (
        ["tick"],
        [],
        ["tick"],
    )


def test_a_tick_is_covered_by_an_equal_unique_job(desk):
    job = desk.job(cron=duly.Cron("* * * * *", args=("tick",), overlap=True), unique=True)
    desk.run_tasks()
    job.enqueue("tick")
    assert desk.run(after=60) == ["tick"]
    desk.run_tasks(60)
    handle = job.enqueue("tick")
    assert [task.job.id for task in desk.claim()] == [handle.id]


def test_a_schedule_that_left_the_code_stops_and_a_changed_line_starts_afresh(desk):
    every_minute(desk)
    without, changed = desk.another(), desk.another()
    without.job()
    assert without.run(after=600) == []
    changed.job(cron=duly.Cron("*/5 * * * *", args=("new",)))
    assert (changed.run(after=1), changed.run(after=299)) == ([], ["new"])


def test_a_renamed_job_shares_its_ticks_with_the_old_code(desk):
    every_minute(desk)
    new = desk.another()
    new.job(name="renamed", aliases=["job"], cron=duly.Cron("* * * * *", args=("tick",)))
    for first, second in ((new, desk), (desk, new)):
        first.run_tasks(60), second.run_tasks()
        assert new.drain() == ["tick"]


def test_schedules_come_and_go_at_run_time(desk):
    job, other = desk.job(), desk.another()
    other.job()
    desk.app.schedule("eu", job.prepare("first"), "* * * * *")
    assert (other.run(), other.run(after=60)) == ([], ["first"])
    desk.app.schedule("eu", job.prepare("second"), "* * * * *")
    assert other.run(after=60) == ["second"]
    assert (desk.app.unschedule("eu"), desk.app.unschedule("eu")) == (True, False)
    assert other.run(after=60) == []
    desk.clock.advance(edits.KEPT)
    assert list(desk.store.records("")) == ["schedules"]


def test_ticks_that_pass_while_disabled_are_not_caught_up(desk):
    every_minute(desk)
    desk.scheduler.cron.set_enabled(schedule(desk), False)
    assert desk.run(after=60) == []
    desk.clock.advance(130)
    desk.scheduler.cron.set_enabled(schedule(desk), True)
    assert (desk.run(), desk.run(after=50)) == ([], ["tick"])
    assert desk.leftovers() == []


EVERY_SECOND = """
    @app.job(within="5s", keep="1h", cron=duly.Cron("* * * * * *", overlap=True, catch_up=100))
    def tick() -> None:
        note("tick", duly.current().id)
"""


@pytest.mark.slow
def test_each_tick_makes_one_job_while_workers_are_killed(project):
    project.deploy(EVERY_SECOND)
    workers = project.workers(5)
    for worker in workers[1:]:
        project.wait_for("tick", count=len(project.events("tick")) + 1)
        worker.signal(signal.SIGKILL, everyone=True)
    project.wait_for("tick", count=len(project.events("tick")) + 2)
    project.cli("cron", "disable", "shop.tick")
    wait_until(lambda: not (row := project.queue()).ready + row.running, "the last ticks")
    jobs = project.store.scan(("within_5_seconds", State.DONE))
    [row] = project.json("cron")
    first = min(job.enqueued for job in jobs) // 1
    # A job is dated by its enqueue, which under load may be a second after its tick.
    assert row["last"] - first + 1 <= len(jobs) <= row["last"] - first + 2
    assert {job.id for job in jobs} == set(project.keys("tick"))
    project.cli("cron", "enable", "shop.tick")
    project.wait_clean()


@pytest.mark.slow
def test_a_worker_whose_clock_is_ten_minutes_fast_ticks_by_the_stores(project_on, shared_redis):
    project = project_on(shared_redis.url)
    project.deploy(
        EVERY_SECOND.replace("* * * * * *", "*/2 * * * * *")
        + """
    if os.environ.get("FAST"):
        time.time = lambda real=time.time: real() + 600
    """
    )
    project.start("worker", FAST="1")
    project.wait_for("tick", count=3)
    jobs = project.store.read(project.keys("tick"))
    assert all(job.due <= job.enqueued for job in jobs)
    assert all(b.enqueued - a.enqueued > 0.5 for a, b in pairwise(jobs))
    assert project.json("cron")[0]["last"] <= project.store.now()


def test_the_command_lists_runs_and_disables(local):
    local.deploy("""
        @app.job(within="5s", keep=600, cron=duly.Cron("0 9 1 1 *", tz="Asia/Tokyo", args={"n": 4}))
        def yearly(n: int) -> int:
            return n * n
    """)
    [row] = local.json("cron")
    assert (row["name"], row["last"], row["next"] % 86400) == ("shop.yearly", None, 0)
    job = local.app.get(local.json("cron", "run", "shop.yearly")["id"])
    local.worker()
    assert job.result("30s") == 16
    local.cli("cron", "disable", "shop.yearly")
    [row] = local.json("cron", "list")
    assert (row["enabled"], row["next"], row["last_id"]) == (False, None, job.id)
    assert "disabled" in local.cli("cron").stdout
    assert "shop.yearly" in local.refusal("cron", "run", "shop.yaerly")


TICKS_SOON = """
        app.queue(within="5s", min_workers=0)
        app.job(within="5s", name="soon", cron="*/10 * * * * *")(lambda: note("soon"))
        app.job(within="5m", name="far", cron=f"0 0 1 {(time.gmtime().tm_mon + 5) % 12 + 1} *")(
            lambda: None
        )
"""


def test_a_pool_at_zero_is_wanted_ahead_of_its_tick(local):
    local.deploy(TICKS_SOON)
    decisions = local.json("autoscale", "--dry-run", "--once")["decisions"]
    assert {d["pool"]: d["workers"] for d in decisions} == {
        "within_5_seconds": 1,
        "within_5_minutes": 0,
    }


@pytest.mark.slow
def test_a_pool_at_zero_runs_its_tick(project):
    project.deploy(TICKS_SOON)
    project.start("run", "--tick", 0.3)
    project.wait_for("soon")


def test_spread_costs_no_tick_to_overlap_or_expiry(desk):
    desk.job(name="report-4", cron=duly.Cron("* * * * *", spread="10m"), expires="10s")
    desk.run_tasks()
    assert schedule(desk, "report-4").offset > 60
    assert sum(len(desk.run(after=5)) for _ in range(36)) == 3


def test_a_stored_schedule_counts_from_when_it_was_added(desk):
    call = desk.job().prepare("tick")
    desk.app.schedule("eu", call, "0 * * * *"), desk.run_tasks()
    desk.app.unschedule("eu"), desk.clock.advance(0.5), desk.app.schedule("eu", call, "0 * * * *")
    assert desk.run(after=3600) == ["tick"]


def test_a_record_that_cannot_be_read_stops_no_other_schedule(desk, caplog):
    desk.app.schedule("far", desk.job(name="other").prepare(), "* * * * *")
    far = desk.store.record("schedule/far").replace("UTC", "Mars/Olympus")
    keys = "schedule/bad", "cron/job", "storm/hold/job", "storm/counts/a job", "flow/bad"
    desk.store.apply([Put("schedule/far", far), *(Put(key, "{") for key in keys)])
    records.skip.cache_clear()
    every_minute(desk)
    assert desk.run(after=60) == ["tick"]
    assert "schedule/far is ignored" in caplog.text


def test_a_tick_that_passed_a_moment_ago_is_still_coming_work(desk):
    every_minute(desk), desk.clock.advance(60.5)
    [(due, jobs)] = desk.scheduler.upcoming(desk.clock())["within_5_seconds"]
    assert (due > desk.clock(), jobs) == (True, 1)


def test_a_stored_schedule_keeps_ticking_though_its_line_would_now_be_refused(desk):
    job = desk.job()
    desk.app.schedule("old", job.prepare("a"), "*/60 * * * *")
    record = desk.store.record("schedule/old").replace("*/60", "*/90")
    desk.store.apply([Put("schedule/old", record)])
    assert (desk.run(), desk.run(after=3600)) == ([], ["a"])
