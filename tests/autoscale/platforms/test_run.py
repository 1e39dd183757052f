"""`duly run`: pools of real workers, scaled."""

import os
import signal

import psutil
import pytest

from tests.support.project import is_gone
from tests.support.waiting import wait_until

ELASTIC = """
    app.queue(within="5s", min_workers=0)
    app.queue("burst", within="10s", concurrency=2, min_workers=0, max_workers=3,
              scaling=duly.Deadline(cooldown=0.5))

    @app.job(queue="burst", keep="1h")
    def work(key: str, seconds: float = 0, gate: str = "") -> int:
        begin(key)
        pass_gate(gate) if gate else time.sleep(seconds)
        note("end", key)
        return os.getppid()
"""


def changes(runner):
    lines = [line for line in runner.lines() if line["message"].startswith("scaling")]
    return [(line["from"], line["to"]) for line in lines if line["pool"] == "burst"]


def workers_of(runner):
    return [child.pid for child in psutil.Process(runner.pid).children() if not is_gone(child.pid)]


@pytest.mark.slow
def test_a_pool_grows_from_zero_within_its_bounds_and_returns_to_zero(project):
    shop = project.deploy(ELASTIC)
    runner = project.start("run", "--tick", 0.3)
    runner.wait_for("running")
    shop.app.enqueue_many(shop.work.prepare(str(n), 0.5) for n in range(120))

    project.wait_for("end", count=120, timeout=90)
    wait_until(lambda: changes(runner)[-1][1] == 0 and not workers_of(runner), "zero workers")
    assert changes(runner)[0][0] == 0
    assert max(to for _, to in changes(runner)) in (2, 3)  # A third is no use if boots are slow.
    assert "waiting" in runner.wait_for("scaling up")["reason"]
    assert runner.wait_for("scaling down")["reason"]
    assert len(project.events("start")) == 120
    assert runner.stop() == 0


def test_an_urgent_pool_keeps_a_worker_and_gets_it_back_when_it_is_killed(project):
    runner = project.start("run", "--tick", 0.3)
    wait_until(lambda: project.queue().workers == 1, "the urgent pool's worker")
    [worker] = workers_of(runner)
    os.kill(worker, signal.SIGKILL)
    assert project.shop.add.enqueue(1, 2).result("60s") == 3
    assert project.queue("within_5_minutes").workers == 0


@pytest.mark.slow
def test_a_pool_at_zero_wakes_for_a_delayed_job_and_for_a_dead_workers_job(project):
    shop = project.deploy(ELASTIC)
    orphan = shop.work.enqueue("orphan", gate="main")
    worker = project.worker()
    project.wait_for("start")
    worker.kill()
    project.open_gate()
    later = shop.quick.with_options(delay=3).enqueue("later")

    project.start("run", "--tick", 0.3)
    orphan.result("60s")
    project.wait_state(later, "done")


@pytest.mark.slow
def test_a_pool_at_zero_wakes_for_jobs_that_old_workers_parked(project):
    old = project.worker()
    shop = project.deploy(
        ELASTIC + "    fresh = app.job(within='5s', name='new', keep='1h')(lambda: 7)"
    )
    job = shop.fresh.enqueue()
    project.wait_state(job, "blocked")
    old.stop()
    project.start("run", "--tick", 0.3)
    assert job.result("60s") == 7


def test_scaling_in_waits_for_a_job_longer_than_the_grace(project):
    shop = project.deploy(
        ELASTIC.replace("duly.Deadline(cooldown=0.5)", "duly.Depth(1, cooldown=0)")
    )
    jobs = [shop.work.enqueue(str(n), gate=f"g{n}") for n in range(6)]
    ballast = [shop.work.enqueue("ballast") for _ in range(3)]
    runner = project.start("run", "--tick", 0.3, "--grace", 0)
    by_worker = {}
    for start in project.wait_for("start", count=6, timeout=60):
        by_worker.setdefault(start["pid"], []).append(start["key"])

    for job in ballast:
        job.cancel()
    # One job left on each of three workers, where two workers would do.
    for keys in by_worker.values():
        project.open_gate(f"g{keys[0]}")
    wait_until(lambda: changes(runner)[-1] == (3, 2), "the pool to scale in")
    [quiet] = wait_until(lambda: project.store.records("quiet/"), "a worker to be told")
    assert len(workers_of(runner)) == 3
    for n in range(6):
        project.open_gate(f"g{n}")
    wait_until(lambda: not workers_of(runner), "the workers to go")
    assert quiet.startswith("quiet/burst-")
    assert {project.charges(job) for job in jobs} == {(1, 0)}
    assert len(project.events("start")) == 6


@pytest.mark.slow
def test_of_two_autoscalers_one_stands_by_until_the_other_dies(project):
    first = project.start("run", "--tick", 0.3)
    wait_until(lambda: project.queue().workers == 1, "the first's worker")
    second = project.start("run", "--tick", 0.3)
    second.wait_for("standing by: another autoscaler holds this pool")
    assert not workers_of(second)

    orphans = first.children()
    first.kill()
    wait_until(lambda: all(map(is_gone, orphans)), "its workers to notice and stop")
    second.wait_for("scaling up")
    assert project.shop.add.enqueue(1, 2).result("60s") == 3


def test_reload_runs_the_new_code_and_survives_a_typo(local):
    version = "version = app.job(within='5s', name='version', keep='1h')(lambda: {})"
    shop = local.deploy(version.format(1))
    runner = local.start("run", "--reload")
    assert shop.version.enqueue().result("60s") == 1

    (local.folder / "shop.py").write_text("def typo(:")
    wait_until(lambda: "SyntaxError" in runner.log.read_text(), "the typo to be reported")
    shop = local.deploy(version.format(22))
    assert shop.version.enqueue().result("60s") == 22
    tokens = [line["url"].split("?token=")[1] for line in runner.lines("dashboard")]
    assert tokens[0] == tokens[1]
    family = runner.children()
    runner.stop()
    wait_until(lambda: all(map(is_gone, family)), "everything to stop")
