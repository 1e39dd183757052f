"""A background task that fails or hangs is seen, and holds up nothing else."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

from duly.features import statistics
from duly.model.changes import Put
from duly.model.keys import STATISTICS_ENTRY, WORKFLOW_CHANGED
from duly.stores.protocol import Lease
from tests.support.probes import Probes
from tests.support.project import Running
from tests.support.waiting import wait_until

BREAK = """
import os, time
from duly.features import workflows
from duly.features.limits.limiter import Limiter
from duly.model.changes import Revoke
from duly.stores.sqlite.store import SqliteStore

def fail_while_broken(kind, name, when=lambda *_: True):
    real = getattr(kind, name)
    def method(self, *arguments):
        if os.path.exists("gate-broken") and when(*arguments):
            raise KeyError("a bug")
        return real(self, *arguments)
    setattr(kind, name, method)
"""


def patch_processes(project, source):
    """Every process that starts from now until the next `set_timing` runs this first."""
    with (project.folder / "site" / "sitecustomize.py").open("a") as file:
        file.write(BREAK + textwrap.dedent(source))


@pytest.mark.parametrize(
    ("task", "target"),
    [("heartbeat", "SqliteStore, 'heartbeat', bool"), ("limiter", "Limiter, 'step'")],
    ids=["the supervisor's", "a child's"],
)
def test_a_task_that_keeps_failing_fails_liveness_until_it_works_again(local, task, target):
    local.set_timing(UNHEALTHY=2, LEASE=600)  # Longer than a healthy wait for jobs.
    patch_processes(local, f"fail_while_broken({target})")
    local.deploy("app.job(name='limited', within='5s', limits=[duly.Concurrency(1)])(lambda: 0)")
    worker = local.worker("--probe", "0")
    probes = Probes(worker)

    local.open_gate("broken")
    worker.wait_for("task failed, retrying")
    probes.wait_liveness(503)
    (local.folder / "gate-broken").unlink()
    probes.wait_liveness(200)

    assert local.shop.add.enqueue(1, 2).result("30s") == 3
    [failure] = worker.lines("task failed, retrying")
    assert (failure["task"], failure["error"]) == (task, "KeyError: 'a bug'")


@pytest.mark.slow
def test_another_worker_recovers_a_dead_childs_job_if_its_supervisor_cannot(local):
    revokes = "lambda groups: any(type(it) is Revoke for group in groups for it in group)"
    patch_processes(local, f"fail_while_broken(SqliteStore, 'apply_each', {revokes})")
    local.open_gate("broken")
    local.shop.gated.enqueue("victim")
    local.worker()
    [first] = local.wait_for("start")
    local.set_timing()
    local.worker()

    os.kill(first["pid"], signal.SIGKILL)
    local.wait_for("start", count=2)


def test_a_crashed_childs_job_does_not_wait_for_workflows_to_be_closed(local):
    hang = "workflows.ending.read = lambda *_: (open('closing', 'w').close(), time.sleep(600))"
    patch_processes(local, hang)
    local.store.apply([Put(WORKFLOW_CHANGED + "endless", "")])
    local.shop.gated.enqueue("victim")
    local.worker()
    [first] = local.wait_for("start")
    wait_until((local.folder / "closing").exists, "the closing to begin")

    os.kill(first["pid"], signal.SIGKILL)
    local.wait_for("start", count=2)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "worker"])
def test_unreadable_statistics_and_leases_stop_nothing(local, command):
    local.store.apply([Put(STATISTICS_ENTRY + "bad", "not JSON")])
    local.store.heartbeat([Lease("stranger", 600, "not JSON", new=True)])
    process = local.start(command)

    assert local.shop.add.enqueue(1, 2).result("30s") == 3
    wait_until(
        lambda: any(it.total().done for it in statistics.read(local.store, "within_5_seconds", 0)),
        "the job to be counted",
    )
    assert not process.lines("task failed, retrying")
    assert process.stop() == 0


@pytest.fixture
def start_with_full_stderr(local):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writing, b"\n" * 4096)
    os.set_blocking(writing, True)

    def start(*arguments):
        command = [sys.executable, "-m", "duly", *arguments]
        environment = local.environment()
        process = subprocess.Popen(command, cwd=local.folder, env=environment, stderr=writing)
        (log := local.folder / "unused.log").touch()
        local.running.append(Running(process, log))
        return local.running[-1]

    yield start
    os.close(reading)
    os.close(writing)


@pytest.mark.parametrize("command", ["worker", pytest.param("autoscale", marks=pytest.mark.slow)])
def test_an_unread_log_stops_neither_recovery_nor_term(local, start_with_full_stderr, command):
    local.set_timing(STOP_WINDOW=0.5)
    job = local.shop.polite.enqueue("victim")
    process = start_with_full_stderr(command, "--grace", "0")
    [first] = local.wait_for("start")

    os.kill(first["pid"], signal.SIGKILL)
    local.wait_for("start", count=2)

    assert process.stop() == 0
    assert (job.state(), local.charges(job)) == ("ready", (0, 1))


@pytest.mark.parametrize(
    "command", ["web", *(pytest.param(it, marks=pytest.mark.slow) for it in ("run", "autoscale"))]
)
def test_a_log_that_is_already_full_does_not_block_start_up(local, start_with_full_stderr, command):
    local.deploy("""
        import pathlib, sys
        print("importing", file=sys.stderr)
        pathlib.Path(__file__).with_name("imported").touch()
    """)
    (imported := local.folder / "imported").unlink()

    start_with_full_stderr(command)

    wait_until(imported.exists, "the command to get past its first line")
