"""The long-running commands need no disk, even with a Python that lacks `os.memfd_create`."""

import shutil
import subprocess
import sys

import pytest

from tests.support.project import Running
from tests.support.waiting import wait_until

# In a mount namespace of its own, so nothing else sees it. The last check proves that it worked.
READ_ONLY = """
for it in / /tmp /var/tmp /dev/shm "$PWD" "${TMPDIR:-/}"; do
    mount -o remount,bind,ro "$(findmnt -fno TARGET -T "$it")"
done
test ! -w . -a ! -w /tmp -a ! -w /dev/shm && exec "$@"
"""
UNSHARE = "unshare", "--map-root-user", "--mount", "sh", "-c", READ_ONLY, "sh"
JOBS = """
    @app.job(within="5s", keep="1h", isolation="process")
    def double(n: int) -> int:
        return 2 * n
"""


@pytest.fixture
def project(project_on, shared_redis):
    project = project_on(shared_redis.url)
    if not shutil.which("unshare") or subprocess.call([*UNSHARE, "true"], cwd=project.folder):
        pytest.skip("this system allows no mount namespace")
    with (project.folder / "site" / "sitecustomize.py").open("a") as site:
        site.write("\nimport os\nvars(os).pop('memfd_create', None)")
    return project


def start(project, *arguments):
    command = [*UNSHARE, sys.executable, "-m", "duly", *arguments]
    with (log := project.folder / "read-only.log").open("a") as output:
        process = subprocess.Popen(
            command, cwd=project.folder, env=project.environment(), stdout=output, stderr=output
        )
    project.running.append(Running(process, log))
    return project.running[-1]


@pytest.mark.parametrize("command", ["worker", "run"])
def test_jobs_run(project, command):
    shop = project.deploy(JOBS)
    handles = shop.add.enqueue(1, 2), shop.double.enqueue(4)
    running = start(project, command)
    wait_until(lambda: running.lines("worker started") or running.process.poll(), "a worker")
    assert running.process.poll() is None
    assert [it.result("30s") for it in handles] == [3, 8]
    assert running.stop() == 0
    assert not [line for line in running.lines() if line["level"] == "error"]


def test_a_platforms_command_is_run_and_read(project):
    flags = "--platform", "command", "--command", "sh -c 'echo 0'", "--once"
    assert start(project, "autoscale", *flags).wait() == 0


def test_watching_another_system_says_what_it_needs(project):
    running = start(project, "web", "--sidekiq", project.url)
    assert running.wait() != 0
    assert "TMPDIR" in running.log.read_text()
    assert "DULY_URL" in running.log.read_text()
