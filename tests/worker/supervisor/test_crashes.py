"""Processes die at the worst moment, and no job is lost or wrongly blamed."""

import contextlib
import os
import signal
import time

import psutil
import pytest

import duly
from duly.model.changes import Insert, Put, Revoke
from duly.model.jobs import Metadata
from tests.support.project import LEASE, is_gone
from tests.support.waiting import wait_until


def test_a_killed_workers_jobs_all_start_again_elsewhere(project):
    jobs = [project.shop.gated.enqueue(f"job{n}") for n in range(20)]
    first = project.worker("-c", 20)
    project.wait_for("start", count=20)
    [child] = first.children()
    project.worker("-c", 20)

    first.kill()
    wait_until(lambda: is_gone(child), "the child to die with its supervisor")
    project.wait_for("start", count=40)
    project.open_gate()

    assert child not in {job.result("30s") for job in jobs}
    assert sorted(project.keys("end")) == sorted(f"job{n}" for n in range(20))
    assert {project.charges(job) for job in jobs} == {(1, 1)}


def test_a_child_dies_with_its_supervisor_even_while_it_holds_the_gil(local):
    local.shop.hold_gil.enqueue("hog", 600)
    worker = local.worker()
    [start] = local.wait_for("start")
    worker.kill()
    wait_until(lambda: is_gone(start["pid"]), "the child to die")


def test_a_killed_child_is_replaced_and_its_job_is_charged_a_crash_not_an_attempt(project):
    project.set_timing(LEASE=600)  # So that only the supervisor's own watch can explain it.
    job = project.shop.gated.enqueue("victim")
    worker = project.worker()
    [first] = project.wait_for("start")

    os.kill(first["pid"], signal.SIGKILL)
    _, second = project.wait_for("start", count=2)

    assert second["attempt"] == 1
    assert project.charges(job) == (0, 1)
    assert "SIGKILL" in worker.wait_for("child crashed")["reason"]


def test_a_slow_app_keeps_a_spare_child_so_that_a_crash_costs_no_import(local):
    local.set_timing(SLOW_IMPORT=0)
    local.shop.gated.enqueue("victim")
    worker = local.worker()
    [first] = local.wait_for("start")
    [spare] = wait_until(lambda: set(worker.children()) - {first["pid"]}, "a spare child")

    os.kill(first["pid"], signal.SIGKILL)
    assert local.wait_for("start", count=2)[1]["pid"] == spare
    local.open_gate()
    assert worker.stop() == 0


def test_only_the_job_that_crashes_its_process_is_dead_lettered(project):
    project.deploy("app.on('dead')(lambda event: note('dead', event.id, error=event.error))")
    healthy = [project.shop.gated.enqueue(f"job{n}") for n in range(9)]
    culprit = project.shop.segfault.enqueue("culprit", company=9)
    project.worker("-c", 10)

    project.wait_state(culprit, "dead")
    project.open_gate()

    assert len({job.result("60s") for job in healthy}) == 9, "each ran in a process of its own"
    assert {project.charges(job) for job in healthy} == {(1, 2)}
    assert project.charges(culprit) == (0, 3)
    assert len(project.events("start", "culprit")) == 3
    [dead] = project.wait_for("dead")
    assert dead["key"] == culprit.id
    assert "SIGSEGV" in dead["error"]


@pytest.mark.slow
def test_a_quarantined_job_in_its_own_process_still_fills_a_slot(project):
    quarantined = project.shop.gated.enqueue("quarantined")
    project.worker("-c", 1)
    for count in (1, 2):
        os.kill(project.wait_for("start", count=count)[-1]["pid"], signal.SIGKILL)
    project.wait_for("start", count=3)
    project.shop.quick.enqueue("next")
    wait_until(lambda: project.queue().latency > 1, "the next job to have been passed over")

    project.open_gate()
    project.wait_for("end", "next")
    assert project.keys("end") == ["quarantined", "next"]
    assert quarantined.state() == "done"


def test_a_job_that_exits_its_process_cleanly_still_counts_as_a_crash(local):
    shop = local.deploy("""
        @app.job(within="5s")
        def leave():
            os._exit(0)
    """)
    job = shop.leave.enqueue()
    local.worker()
    wait_until(lambda: local.meta(job).crashes, "the job to be charged")
    assert "exited with status 0" in local.meta(job).failures[0].error


@pytest.mark.parametrize("name", ["hold_gil", "block_loop"])
@pytest.mark.slow
def test_a_job_that_blocks_its_whole_process_keeps_its_lease(project, name):
    job = getattr(project.shop, name).enqueue("hog", round(2.5 * LEASE))
    project.worker()
    project.wait_for("start")
    project.worker()

    assert project.shop.add.enqueue(1, 2).result("30s") == 3
    job.result("60s")
    assert project.keys("start") == ["hog"]
    assert project.charges(job) == (1, 0)


@pytest.mark.slow
def test_a_job_that_runs_or_waits_for_many_leases_runs_once(project):
    project.set_timing(LEASE=1.5, HEARTBEAT=0.1)
    running = project.shop.gated.enqueue("long")
    due = time.time() + 15
    project.shop.quick.with_options(delay=15).enqueue("later")
    project.worker()
    project.worker()

    [later] = project.wait_for("end", "later", timeout=60)
    project.open_gate()
    running.result("30s")

    assert later["at"] >= due - 0.002
    assert project.keys("start") == ["long"]
    assert project.keys("end") == ["later", "long"]


def freeze_between_writes(project, worker):
    """A process frozen inside a SQLite transaction would hold the file's one lock."""
    while True:
        worker.signal(signal.SIGSTOP, everyone=True)
        with contextlib.suppress(duly.Unavailable):
            return project.store.apply([Put("probe", "")])
        worker.signal(signal.SIGCONT, everyone=True)


@pytest.mark.parametrize("fails", [False, True], ids=["its ack", "its retry"])
@pytest.mark.slow
def test_a_frozen_worker_that_lost_its_job_can_no_longer_change_it(project, fails):
    shop = project.deploy("""
        @app.job(within="5s", keep="1h")
        def contested(fails: bool) -> int:
            begin("contested")
            pass_gate(os.getpid())
            if fails and not is_open("second-run"):
                raise ValueError
            return os.getpid()
    """)
    job = shop.contested.enqueue(fails)
    frozen = project.worker()
    [first] = project.wait_for("start")
    freeze_between_writes(project, frozen)
    project.worker()
    _, second = project.wait_for("start", count=2)

    project.open_gate(first["pid"])
    frozen.signal(signal.SIGCONT, everyone=True)
    wait_until(lambda: is_gone(first["pid"]), "the child that lost its lease to be replaced")
    assert job.state() == "running"
    project.open_gate("second-run")
    project.open_gate(second["pid"])

    assert job.result("30s") == second["pid"]
    assert [failure.kind for failure in project.meta(job).failures] == ["crash"]
    assert not frozen.lines("job done") + frozen.lines("job retry")
    wait_until(lambda: project.queue().workers == 2, "the thawed worker to work again")


def test_a_child_whose_lease_is_revoked_stops_its_job_and_is_replaced(project):
    job = project.shop.polite.enqueue("polite")
    project.worker()
    [first] = project.wait_for("start")

    project.store.apply([Revoke(project.store.job(job.id).owner, force=True)])
    assert project.wait_for("stopped")[0]["pid"] == first["pid"]
    project.open_gate()
    job.result("30s")
    assert project.events("end")[0]["pid"] != first["pid"]


@pytest.mark.slow
def test_a_run_whose_lease_was_lost_is_stopped(project):
    project.shop.polite.enqueue("polite")
    project.shop.gated.enqueue("deaf")
    frozen = project.worker()
    [pid] = {start["pid"] for start in project.wait_for("start", count=2)}
    freeze_between_writes(project, frozen)
    project.worker()
    project.wait_for("start", count=4)

    frozen.signal(signal.SIGCONT, everyone=True)
    assert project.wait_for("stopped")[0]["pid"] == pid
    wait_until(lambda: is_gone(pid), "the deaf job's process to be replaced")


@pytest.mark.slow
def test_a_leaking_child_is_replaced_between_jobs_with_nothing_charged(project):
    jobs = [project.shop.leak.enqueue(f"job{n}") for n in range(8)]
    worker = project.worker("-c", 1, "--max-memory", "160MB")
    for job in jobs:
        job.result("60s")

    assert project.keys("start") == [f"job{n}" for n in range(8)]
    assert {project.charges(job) for job in jobs} == {(1, 0)}
    pids = [start["pid"] for start in project.events("start")]
    assert max(map(pids.count, pids)) <= 3
    assert "max_memory" in worker.wait_for("replacing a child")["reason"]


def test_a_child_past_its_memory_cap_finishes_its_long_job_beside_its_replacement(local):
    long = local.shop.gated.enqueue("long")
    local.shop.leak.enqueue("leak")
    worker = local.worker("-c", 2, "--max-memory", "60MB")
    worker.wait_for("replacing a child")
    others = [local.shop.gated.enqueue(key) for key in ("second", "third")]

    local.wait_for("start", "second")
    wait_until(lambda: local.queue().latency > 2, "the third job to have been passed over")
    assert local.queue().running == 2
    local.open_gate()
    assert long.result("30s") != others[0].result("30s")
    others[1].result("30s")
    assert local.charges(long) == (1, 0)


def quarantined_jobs(project, count):
    jobs = [
        Insert(f"s{n:02}", "within_5_seconds", "shop.gated", b'{"key": "s"}') for n in range(count)
    ]
    for job in jobs:
        job.meta = Metadata(crashes=2).dump()
    project.store.apply(jobs)
    return [project.app.get(job.id) for job in jobs]


@pytest.mark.slow
def test_a_crowd_of_quarantined_jobs_gets_a_bounded_number_of_processes(local):
    local.set_timing(LEASE=30)
    jobs = quarantined_jobs(local, 70)
    worker = local.worker("-c", 100)
    local.wait_for("start", count=64, timeout=120)
    wait_until(lambda: local.store.job(jobs[-1].id).owner.endswith("/solo"), "the last take-over")
    assert len(worker.children()) == 3 + 64, "two children, a fork server and its slots"
    local.open_gate()
    assert len({job.result("60s") for job in jobs}) == 64


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux can limit another process")
def test_a_worker_that_cannot_start_a_process_tries_again(local):
    worker = local.worker()
    supervisor = psutil.Process(worker.pid)
    limits = supervisor.rlimit(psutil.RLIMIT_NOFILE)
    supervisor.rlimit(psutil.RLIMIT_NOFILE, (supervisor.num_fds() + 2, limits[1]))
    [job] = quarantined_jobs(local, 1)
    assert "open files" in worker.wait_for("a child could not start, retrying")["error"]
    supervisor.rlimit(psutil.RLIMIT_NOFILE, limits)
    local.open_gate()
    job.result("30s")


@pytest.mark.slow
def test_a_quarantined_job_is_blamed_for_its_whole_workers_death_only_the_third_time(local):
    [job] = quarantined_jobs(local, 1)
    for count in (1, 2, 3):
        worker = local.worker()
        local.wait_for("start", count=count)
        assert local.charges(job) == (0, 2)
        worker.kill()
    local.worker()
    local.wait_state(job, "dead")
    assert local.charges(job) == (0, 3)
