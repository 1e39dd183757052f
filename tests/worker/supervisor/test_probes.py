"""Liveness says whether to restart a process, and readiness whether it can do its work."""

import os
import signal

import pytest

from tests.support.probes import Probes
from tests.support.waiting import wait_until


def test_a_worker_whose_only_job_holds_the_gil_is_alive_and_ready_and_keeps_its_lease(local):
    local.set_timing(LEASE=1.5)
    probes = Probes(local.worker("-c", "1", "--probe", "0"))
    probes.wait_readiness(200)
    local.shop.hold_gil.enqueue("hog", 600)
    local.wait_for("start")
    local.shop.quick.enqueue("behind")
    wait_until(lambda: local.queue().latency > 1.5, "a lease to pass")

    probes.wait_readiness(200)
    wait_until(lambda: local.queue().workers == 1, "its lease to be renewed")
    assert local.keys("start") == ["hog"]
    assert probes.status("/") == 404


def test_a_worker_that_can_no_longer_start_a_child_is_not_alive(local):
    local.set_timing(UNHEALTHY=0.5)
    worker = local.worker("--probe", "0")
    probes = Probes(worker)
    (local.folder / "shop.py").write_text("import a_module_that_was_uninstalled")
    os.kill(worker.children()[0], signal.SIGKILL)
    probes.wait_liveness(503)
    local.deploy()
    probes.wait_liveness(200)


@pytest.mark.parametrize(
    "command",
    [
        ("worker",),
        pytest.param(("autoscale", "--only", "within_5_minutes"), marks=pytest.mark.slow),
    ],
)
def test_with_the_store_down_it_is_alive_but_not_ready(project_on, own_redis, command):
    server = own_redis()
    project = project_on(server.url)
    server.stop()
    probes = Probes(project.start(*command, "--probe", "0"))
    assert probes.both() == (200, 503)
    server.start()
    probes.wait_readiness(200)
    server.stop()
    probes.wait_readiness(503)
    server.start()
    probes.wait_readiness(200)


@pytest.mark.slow
def test_with_the_store_frozen_a_worker_is_alive_but_not_ready(project_on, own_redis):
    server = own_redis()
    probes = Probes(project_on(server.url).worker("--probe", "0"))
    probes.wait_readiness(200)
    server.freeze()
    probes.wait_readiness(503)
    server.thaw()
    probes.wait_readiness(200)


@pytest.mark.slow
def test_a_worker_that_the_store_refuses_is_not_ready(project_on, own_redis):
    server = own_redis()
    probes = Probes(project_on(server.url).worker("--probe", "0"))
    probes.wait_readiness(200)
    server.client().execute_command("ACL", "SETUSER", "default", "-@write")
    probes.wait_readiness(503)


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGTSTP, marks=pytest.mark.slow)]
)
def test_a_worker_that_is_winding_down_is_alive_but_not_ready(local, number):
    worker = local.worker("--probe", "127.0.0.1:0")
    local.shop.gated.enqueue("long")
    local.wait_for("start")
    probes = Probes(worker)
    probes.wait_readiness(200)
    worker.signal(number)
    probes.wait_readiness(503)


def test_a_bad_or_busy_address_is_refused(local):
    assert "must be like 8766" in local.refusal("worker", "--probe", "localhost")
    taken = Probes(local.worker("--probe", "0")).port
    assert "Change --probe" in local.refusal("worker", "--probe", taken, status=1)
