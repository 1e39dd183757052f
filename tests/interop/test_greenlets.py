"""A web app may run under gevent or eventlet. A process that runs or supervises jobs refuses to."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest

import duly
from tests.support.waiting import wait_until

PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()\n",
    "eventlet": "import eventlet; eventlet.monkey_patch()\n",
}
CROWD = """
import os, sys
library, when, patch = sys.argv[1:]
if when == "first":
    exec(patch)
from shop import add, app, duly
add.enqueue(0, 0)
if when != "no fork" and (pid := os.fork()):
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
if when != "first":
    exec(patch)
spawn = __import__(library).spawn

def request(n):
    handle = add.enqueue(n, 1)
    assert app.get(handle.id) == handle and handle.state() == "ready"
    try:
        handle.result("50ms")
    except duly.Timeout:
        return handle

greenlets = [spawn(request, n) for n in range(30)]
assert len({it.get() if library == "gevent" else it.wait() for it in greenlets}) == 30
"""
SITE = """
from shop import add
add.enqueue(0, 0)

def site(environ, start_response):
    handle = add.enqueue(int(environ["QUERY_STRING"]), 1)
    start_response("200 OK", [])
    return [str(handle.result("30s")).encode()]
"""
slow = pytest.mark.slow
libraries = pytest.mark.parametrize("library", PATCHES)
moments = pytest.mark.parametrize(
    "when", ["after a fork", *(pytest.param(it, marks=slow) for it in ("first", "no fork"))]
)


def python(project, *arguments):
    return subprocess.run(
        [sys.executable, "-c", *arguments],
        cwd=project.folder,
        env=project.environment(),
        capture_output=True,
        text=True,
        timeout=30,
        check=False,
    )


def crowd(project, library, when):
    done = python(project, CROWD, library, when, PATCHES[library])
    assert done.returncode == 0, done.stderr[-3000:]
    assert project.queue().ready == 31


@libraries
@moments
def test_greenlets_share_a_store_whenever_the_patch_comes(project, library, when):
    crowd(project, library, when)


@slow
@libraries
@moments
@pytest.mark.usefixtures("broker")
def test_greenlets_share_a_broker_whenever_the_patch_comes(request, library, when):
    crowd(request.getfixturevalue("brokered"), library, when)


def crowd_with_real_threads(project, library):
    done = python(
        project, CROWD, library, "first", PATCHES[library].replace("()", "(thread=False)")
    )
    if f"Error: {library}'s monkey-patch with thread=False" in done.stderr:
        assert project.queue().ready == 0
    else:
        assert done.returncode == 0, done.stderr[-3000:]
        assert project.queue().ready == 31


@libraries
def test_a_patch_that_leaves_threads_alone_works_or_is_refused_by_name(project, library):
    crowd_with_real_threads(project, library)


@slow
@libraries
@pytest.mark.usefixtures("broker")
def test_that_patch_works_or_is_refused_on_a_broker_too(request, library):
    crowd_with_real_threads(request.getfixturevalue("brokered"), library)


LATE = """
import contextlib, os, sys, time
from shop import add, duly
with contextlib.suppress(duly.Timeout):
    add.enqueue(0, 0).result(0)
nap, threads = time.sleep, set(os.listdir("/proc/self/task")) - {str(os.getpid())}
assert threads
exec(sys.argv[1])
while threads & set(os.listdir("/proc/self/task")):
    nap(0.05)
assert add.enqueue(1, 1).state() == "ready"
"""


@libraries
def test_a_thread_from_before_the_patch_ends_quietly(local, library):
    done = python(local, LATE, PATCHES[library])
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr


@libraries
def test_tls_works_after_a_patch(rack, project_on, library):
    tls = rack.certificates()
    server = rack.start("tls-auth-clients no", tls=tls)
    crowd(project_on(f"rediss://{server.address}/0?{tls.trusting}"), library, "after a fork")


@pytest.mark.parametrize("flags", [["--preload"], pytest.param([], marks=slow)])
def test_gunicorns_gevent_workers_enqueue_after_their_parent_has(project, flags):
    (project.folder / "web.py").write_text(SITE)
    project.worker()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            sys.executable,
            "-m",
            "gunicorn",
            "-k",
            "gevent",
            "-w",
            "2",
            "--graceful-timeout",
            "1",
            *flags,
        ]
        server = subprocess.Popen(
            [*command, "-b", f"fd://{listener.fileno()}", "web:site"],
            cwd=project.folder,
            env=project.environment(HOME=str(project.folder), XDG_RUNTIME_DIR=None),
            pass_fds=[listener.fileno()],
        )
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with ThreadPoolExecutor(20) as threads:
                sums = threads.map(
                    lambda n: urlopen(f"{address}/?{n}", timeout=30).read(), range(40)
                )
                assert list(map(int, sums)) == list(range(1, 41))
        finally:
            server.terminate()
            server.wait(60)


def patch_app(project, source):
    path = project.folder / "shop.py"
    path.write_text(source + path.read_text())


def refusal(project, *command):
    process = project.start(*command)
    wait_until(lambda: process.process.poll() is not None, "it to exit", 20)
    assert process.wait() != 0
    return process.log.read_text()


@libraries
@pytest.mark.parametrize("command", ["worker", "run", "autoscale", "web", "check", "doctor"])
def test_a_lasting_command_and_check_refuse_a_monkey_patch_by_name(local, library, command):
    patch_app(local, PATCHES[library])
    said = refusal(local, command)
    assert f"{library}'s monkey-patch" in said
    assert "gunicorn -k gevent" in said


@pytest.mark.parametrize(
    ("source", "library"),
    [
        ("from gevent.monkey import patch_socket; patch_socket()\n", "gevent"),
        ("from eventlet import patcher; patcher.monkey_patch(thread=True)\n", "eventlet"),
    ],
)
def test_a_partial_patch_is_refused_with_its_line(local, source, library):
    patch_app(local, source)
    assert f"shop.py:1: {library}'s monkey-patch" in refusal(local, "worker")


def test_a_job_that_patches_fails_alone(local):
    shop = local.deploy(f"""
        @app.job(within="5s", retry=once)
        def patch() -> None:
            {PATCHES["gevent"]}
    """)
    local.worker()
    with pytest.raises(duly.JobFailed, match="gevent's monkey-patch"):
        shop.patch.enqueue().result("30s")
    assert shop.add.enqueue(1, 2).result("30s") == 3


def test_a_worker_that_is_started_by_patched_code_is_refused(local):
    with (local.folder / "site" / "sitecustomize.py").open("a") as file:
        file.write("\nimport sys\nif 'duly' in sys.orig_argv: " + PATCHES["gevent"])
    assert "gevent's monkey-patch" in refusal(local, "worker")


@libraries
def test_importing_the_library_is_no_patch(local, library):
    patch_app(local, "import gevent.monkey\n" if library == "gevent" else "import eventlet\n")
    local.worker()
    assert local.shop.add.enqueue(1, 2).result("30s") == 3


@libraries
def test_one_shot_commands_work_under_a_patch(project, library):
    patch_app(project, PATCHES[library])
    project.cli("enqueue", "shop.add", "a=1", "b=2")
    assert len(project.json("jobs", "list")) == 1
    project.cli("autoscale", "--once", "--dry-run")
