"""Every run counts once, however it ends. The ledger that the jobs write is the judge."""

import signal

import pytest

from duly.admin.statistics import report
from duly.autoscale.controller.load_collector import LoadCollector
from duly.autoscale.controller.traffic_history import traffic
from duly.features import statistics
from duly.model.keys import STATISTICS_UNFLUSHED
from duly.stores.protocol import ClaimRequest
from duly.worker.maintenance.recovery import recover
from tests.support.waiting import wait_until

JOBS = """
    @app.job(within="5s", timeout="1s", retry=once)
    def mixed(key: str, seconds: float) -> None:
        begin(key)
        time.sleep(seconds)

    @app.job(within="5s")
    def die(key: str, after: int = 0) -> None:
        begin(key)
        while (HERE / "ledger").read_text().count('"end"') < after:
            time.sleep(0.005)
        if not is_open("main"):
            (HERE / "gate-main").touch()
            os._exit(1)

    @app.job(within="5s", isolation="process")
    def die_alone(key: str) -> None:
        begin(key)
        os._exit(1)
"""


def figures(project, job):
    statistics.fold(project.store)
    rows = [row for row in report(project.app._core, 3600).jobs if row.job == f"shop.{job}"]
    return rows[0] if rows else None


def counts(project, job):
    row = figures(project, job)
    return row and (row.started, row.done, row.failed, row.dead)


def wait_until_idle(project):
    # In one read, since a job that is handed back between two would be in neither.
    wait_until(lambda: not ((row := project.queue()).ready or row.running), "the jobs to end")


@pytest.fixture
def never_flushes(local):
    local.deploy(JOBS)
    local.set_timing(STATISTICS=600)
    return local


def test_runs_that_get_their_child_killed_count_and_so_do_the_quick_ones_before(never_flushes):
    project = never_flushes
    for n in range(10):
        project.shop.mixed.enqueue(str(n), 0.01 if n < 4 else 600)
    worker = project.worker("--concurrency", 10)
    wait_until(lambda: project.queue().dead == 6, "six time-outs")
    worker.stop()
    row = figures(project, "mixed")
    assert counts(project, "mixed") == (10, 4, 6, 6)
    assert len(project.events("start")) == 10
    assert row.run.min < 0.5
    assert 1 <= row.run.p50 <= row.run.p99 < 30
    assert row.wait.max < 30


def test_a_crash_loses_none_of_a_flood_of_runs_that_its_child_had_finished(never_flushes):
    project = never_flushes
    project.shop.die.enqueue("die", after=1500)
    project.app.enqueue_many(project.shop.quick.prepare(str(n)) for n in range(2000))
    worker = project.worker()
    wait_until_idle(project), worker.stop()
    assert counts(project, "die") == (2, 1, 1, 0)
    started, done, failed, _ = counts(project, "quick")
    # One that was cut short may not have reached the ledger.
    assert done == 2000
    assert started == done + failed
    assert len(project.events("end")) <= started <= 2020


def test_a_job_that_crashes_until_it_is_dead_fails_once_for_each_run(never_flushes):
    project = never_flushes
    project.shop.segfault.enqueue("shared"), project.shop.die_alone.enqueue("alone")
    worker = project.worker("--concurrency", 1)
    wait_until(lambda: project.queue().dead == 2, "both to be dead")
    worker.stop()
    for job, key in (("segfault", "shared"), ("die_alone", "alone")):
        assert len(project.events("start", key)) == 3
        assert counts(project, job) == (3, 0, 3, 1)


@pytest.mark.parametrize("interval", [600, 0.05], ids=["before a flush", "after one"])
def test_the_runs_of_a_worker_that_vanishes_count_once(project, interval):
    project.set_timing(STATISTICS=interval)
    project.shop.gated.enqueue("long")
    project.app.enqueue_many(project.shop.quick.prepare() for _ in range(5))
    first = project.worker()
    project.wait_for("start"), project.wait_for("end", count=5)
    wait_until(lambda: project.queue().running == 1, "the quick ones to be stored")
    if interval < 1:
        wait_until(lambda: counts(project, "gated"), "its start to be counted")
    first.signal(signal.SIGKILL, everyone=True), first.wait(), project.open_gate()
    second = project.worker()
    wait_until_idle(project), second.stop()
    assert (counts(project, "gated"), counts(project, "quick")) == ((2, 1, 1, 0), (5, 5, 0, 0))


def test_runs_that_are_handed_back_or_cancelled_count_but_not_as_failures(never_flushes):
    project = never_flushes
    cancelled = project.shop.polite.enqueue("cancelled")
    project.shop.gated.enqueue("handed back")
    worker = project.worker("--grace", "0.1s")
    project.wait_for("start", count=2), cancelled.cancel()
    project.wait_state(cancelled, "cancelled"), worker.stop()
    for job in ("polite", "gated"):
        assert counts(project, job) == (1, 0, 0, 0)
        assert figures(project, job).run.max > 0


def test_a_neighbour_that_is_restarted_counts_twice_and_never_as_failed(local):
    local.deploy(JOBS)
    local.shop.mixed.enqueue("stuck", 600), local.shop.gated.enqueue("neighbour")
    worker = local.worker()
    local.wait_for("start", "neighbour", count=2), local.open_gate()
    wait_until_idle(local), worker.stop()
    assert (counts(local, "gated"), counts(local, "mixed")) == ((2, 1, 0, 0), (1, 0, 1, 1))


def test_a_crash_counts_on_a_broker(brokered):
    brokered.deploy(JOBS), brokered.set_timing(STATISTICS=600)
    brokered.app.enqueue_many(brokered.shop.quick.prepare() for _ in range(4))
    brokered.shop.die.enqueue("die")
    worker = brokered.worker("--concurrency", 1)
    brokered.wait_for("start", count=2), brokered.wait_for("end", count=4), worker.stop()
    assert (counts(brokered, "die"), counts(brokered, "quick")) == ((2, 1, 1, 0), (4, 4, 0, 0))


def test_a_message_whose_worker_vanishes_before_any_flush_counts(brokered):
    brokered.set_timing(STATISTICS=600, HEARTBEAT=1, LEASE=4)
    brokered.shop.gated.enqueue("long")
    first = brokered.worker()
    brokered.wait_for("start")
    wait_until(lambda: brokered.store.records(STATISTICS_UNFLUSHED), "its start to be noted")
    first.signal(signal.SIGKILL, everyone=True), first.wait(), brokered.open_gate()
    second = brokered.worker()
    brokered.wait_for("end"), wait_until(lambda: counts(brokered, "gated"), "the recovery")
    second.stop()
    assert counts(brokered, "gated") == (2, 1, 1, 0)


def test_two_that_recover_one_owner_count_its_runs_once(desk):
    desk.keeps_history = True
    job = desk.job()
    job.enqueue("running"), job.enqueue("finished")
    running, finished = desk.claim()
    desk.clock.advance(7), desk.cycle.finish(finished, desk.clock())
    desk.statistics.before_exchange(desk.clock()), desk.cycle.exchange(ClaimRequest(0, []))
    for _ in range(2):
        recover(desk.store, running.job.owner, known_dead=True, crash="killed")
    statistics.fold(desk.store)
    [row] = report(desk.core, 3600).jobs
    assert (row.started, row.done, row.failed, row.run.max) == (2, 1, 1, 7)


def test_a_run_that_ends_just_after_its_cancel_is_not_done(desk):
    desk.keeps_history = True
    handle, [task] = desk.job().enqueue(), desk.claim()
    handle.cancel(), desk.finish(task)
    [row] = report(desk.core, 3600).jobs
    assert (row.started, row.done, row.failed, row.run is None) == (1, 0, 0, False)


def test_crashes_teach_the_autoscaler_nothing(desk):
    desk.keeps_history = True
    job = desk.job()
    for _ in range(5):
        job.enqueue()
    first, *others = desk.claim()
    first.finished, others[0].crash = 30, "it was killed"
    desk.finish(first, others[0]), desk.crash(), statistics.fold(desk.store)
    assert report(desk.core, 3600).jobs[0].failed == 4

    collector = LoadCollector(desk.store, desk.core.catalog, desk.store.stats(), {})
    [load] = collector.loads(desk.core.catalog.pools()[0], {}, {})
    assert (load.recent, load.runs) == ((1, 1, 30), {"job": (1, 0, 30)})
    desk.clock.advance(60)
    minutes = statistics.read(desk.store, load.name, 0)
    assert traffic(minutes, 1, desk.clock())[-1][2:] == pytest.approx((1, 30))
