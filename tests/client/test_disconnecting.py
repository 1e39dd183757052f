"""A process that is about to fork can let go of everything that it has opened."""

import subprocess
import sys
import textwrap

import pytest

PROGRAM = """
import threading, psutil
from shop import app, add

def held():
    process = psutil.Process()
    files = [it.path for it in process.open_files() if "duly.db" in it.path]
    return process.net_connections(), files, [it.name for it in threading.enumerate()]

before = held()
app._core.disconnect()
assert held() == before and not app._core._opened
for _ in range(2):
    add.enqueue(1, 2)
    app._core.metrics.stats()
    assert held() != before
    app._core.disconnect()
    assert held() == before, held()
"""


def run(project):
    command = [sys.executable, "-c", textwrap.dedent(PROGRAM)]
    done = subprocess.run(
        command, cwd=project.folder, env=project.environment(), capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
    assert project.queue().ready == 2


def test_no_connection_to_a_store_or_thread_is_left(project):
    run(project)


@pytest.mark.usefixtures("broker")
def test_no_connection_to_a_broker_or_thread_is_left(request):
    run(request.getfixturevalue("brokered"))
