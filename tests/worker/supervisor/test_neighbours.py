"""A job that hangs, blocks, leaks or waits is named, and the jobs beside it still finish."""

import fcntl
import os
import pty
import subprocess
import sys
import termios

import psutil
import pytest

from duly.admin.overview import list_reports, queue_overviews
from duly.observe.alerts import conditions
from duly.observe.doctor import examine
from tests.support.project import Running
from tests.support.waiting import wait_until

linux_only = pytest.mark.skipif(not psutil.LINUX, reason="only Linux shows who waits for the GIL")
HANGERS = """
    import threading

    def hang():
        note("hang", main=threading.current_thread() is threading.main_thread())
        time.sleep(600)

    first, second = (app.job(within="5s", name=it, timeout=0.2, retry=once)(hang) for it in "ab")
    pinned = app.job(within="5s", name="c", timeout=0.2, retry=once, isolation="thread")(hang)
"""


def finding(project, check):
    def found():
        return [it.problem for it in examine(project.app._core) if it.check == check]

    return wait_until(found, f"doctor to find {check}")


def line_with(project, text):
    lines = (project.folder / "shop.py").read_text().splitlines()
    return f"shop.py:{max(n for n, line in enumerate(lines, 1) if text in line)} in"


def test_a_job_is_restarted_for_its_neighbours_sake_only_once(project):
    project.set_timing(STOP_WINDOW=0.3)
    shop = project.deploy(HANGERS)
    jobs = [shop.gated.enqueue("plain"), shop.gated_async.enqueue("async")]
    project.worker()
    project.wait_for("start", count=2)
    project.wait_state(culprit := shop.first.enqueue(), "dead")
    project.wait_for("start", count=4)

    project.wait_state(shop.second.enqueue(), "dead")
    project.open_gate()
    for job in jobs:
        job.result("30s")
        [restart] = project.meta(job).failures
        assert restart.error.startswith(f"Restarted: a ({culprit.id}) would not stop")
        assert project.charges(job) == (1, 0)
    assert len(project.events("start")) == 4
    assert "would not stop" in project.cli("jobs", "show", jobs[0].id).stdout


def test_a_job_name_that_forced_a_kill_has_a_process_slot_in_every_worker_from_then_on(local):
    local.set_timing(STOP_WINDOW=0.3)
    shop = local.deploy(HANGERS)
    worker = local.worker()
    for job in (shop.first, shop.first, shop.pinned, shop.pinned):
        local.wait_state(job.enqueue(), "dead")
    assert worker.stop() == 0
    local.worker()
    local.wait_state(shop.first.enqueue(), "dead")
    wait_until(lambda: local.queue().workers, "the worker to be listed")
    shop.first.broadcast()

    on_main_thread = [it["main"] for it in local.wait_for("hang", count=6)]
    assert on_main_thread == [False, True, False, False, True, False]
    [problem] = finding(local, "isolated job")
    assert "run a in process slots" in problem
    assert line_with(local, "time.sleep(600)") in problem


def test_jobs_still_run_if_the_app_can_be_loaded_only_once_at_a_time(local):
    local.set_timing(STOP_WINDOW=0.3)
    only_once = """
    import fcntl
    lock = open(HERE / "port", "w")
    "DULY_APP" in os.environ and fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    """
    shop = local.deploy(HANGERS + only_once)
    job = shop.gated.enqueue("neighbour")
    worker = local.worker()
    local.wait_for("start")
    local.wait_state(shop.first.enqueue(), "dead")
    local.open_gate()
    job.result("30s")
    assert "BlockingIOError" in worker.wait_for("a job runs without its process slot")["error"]


@pytest.mark.parametrize(
    "call",
    [
        "signal.signal(signal.SIGALRM, print)",
        "database.execute('SELECT 1')",
        "request.tenant",
    ],
)
def test_a_job_that_needs_the_main_thread_runs_again_there_uncharged(local, call):
    shop = local.deploy(f"""
        import sqlite3, threading
        database, request = sqlite3.connect(":memory:"), threading.local()
        request.tenant = "acme"

        @app.job(within="5s", keep="1h", retry=once)
        def fussy() -> None:
            {call}
    """)
    jobs = [shop.fussy.enqueue() for _ in range(3)]
    local.worker()
    for job in jobs:
        assert job.result("30s") is None
        [restart] = local.meta(job).failures
        assert restart.error.startswith("Restarted: it needs the main thread")
    assert "needs the main thread" in finding(local, "isolated job")[0]


@pytest.mark.parametrize(
    ("call", "kinds"),
    [
        ("threading.local().tenant", ["error"]),
        ("ThreadPoolExecutor().submit(signal.signal, 14, print).result()", ["restart", "error"]),
    ],
)
def test_a_failure_that_the_main_thread_does_not_mend_is_charged(local, call, kinds):
    shop = local.deploy(f"""
        import threading
        from concurrent.futures import ThreadPoolExecutor

        @app.job(within="5s", retry=once)
        def broken():
            {call}
    """)
    local.worker()
    local.wait_state(job := shop.broken.enqueue(), "dead")
    assert [failure.kind for failure in local.meta(job).failures] == kinds


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_job_that_ended_unreported_when_a_neighbour_forced_a_kill_has_a_restart(local, isolation):
    local.set_timing(STOP_WINDOW=0.3, LEASE=10)
    shop = local.deploy(f"""
        from duly.worker.dispatcher.cycle import Cycle

        @app.job(within="5s", keep="1h", isolation={isolation!r})
        def brief():
            begin("brief")
            pass_gate("main")

        @app.job(within="5s", timeout=2, retry=once)
        def hog():
            # The dispatcher stalls before it has stored the outcome, as it does without the GIL.
            Cycle.finish = lambda *_: time.sleep(600)
            (HERE / "gate-main").touch()
            time.sleep(600)
    """)
    job = shop.brief.enqueue()
    local.worker()
    local.wait_for("start")
    culprit = shop.hog.enqueue()
    job.result("30s")
    [restart] = local.meta(job).failures
    assert restart.error.startswith(f"Restarted: shop.hog ({culprit.id}) would not stop")


BLOCKERS = {
    "the loop": ("async def", "time.sleep(3)", "a job blocks the event loop"),
    "the loop, in a task": (
        "async def",
        "await asyncio.gather(nap())",
        "a job blocks the event loop",
    ),
    "the loop and the GIL": (
        "async def",
        "ctypes.PyDLL(None).sleep(3)",
        "a job blocks the event loop",
    ),
    "the GIL": ("def", "ctypes.PyDLL(None).sleep(3)", "a job holds the GIL"),
}


@pytest.mark.parametrize(
    "held", [pytest.param(it, marks=[linux_only] * ("GIL" in it)) for it in BLOCKERS]
)
def test_time_in_which_another_job_blocked_it_is_not_charged_and_the_blocker_is_named(local, held):
    local.set_timing(STOP_WINDOW=0.3, LEASE=10)
    kind, block, message = BLOCKERS[held]
    shop = local.deploy(f"""
        async def nap():
            time.sleep(3)  # In a task.

        @app.job(within="5s", keep="1h")
        {kind} blocker():
            hoard.append("began")
            {block}
            hoard.append("ended")

        @app.job(within="5s", timeout=2, retry=once, keep="1h")
        async def neighbour():
            hoard or blocker.enqueue() and hoard.append("asked")
            while "ended" not in hoard:
                await asyncio.sleep(0.02)
            await asyncio.sleep(0.02)

        @app.job(within="5s", timeout=2, retry=once, keep="1h")
        def plain():
            while "ended" not in hoard:
                time.sleep(0.02)
            assert not duly.current().stopping
    """)
    shop.gated_async.enqueue("idle")
    jobs = [shop.neighbour.enqueue() for _ in range(20)]
    jobs += [shop.plain.enqueue()] if "GIL" in held else []
    worker = local.worker("-c", 30)

    assert [job.result("30s") for job in jobs] == [None] * len(jobs)
    assert [local.meta(job).failures for job in jobs] == [[]] * len(jobs)
    line = line_with(local, "In a task." if "task" in held else block)
    said = worker.wait_for(message)
    assert (said["job"], line in said["line"]) == ("shop.blocker", True)
    [problem] = finding(local, "blocking job")
    assert problem.startswith("shop.blocker ")
    assert line in problem


OUTSIDE_A_STEP = """
    def block(*_):
        time.sleep(SECONDS)  # Outside a step.
        hoard.append("ended")

    async def ablock(*_):
        block()

    class Reader(asyncio.Protocol):
        data_received = block

    async def receive():
        ours, theirs = socket.socketpair()
        await asyncio.get_running_loop().create_connection(Reader, sock=ours)
        theirs.send(b"x")

    app.on("dead")(ablock)

    @app.job(within="5s", retry=once)
    async def blocker():
        BLOCK

    @app.job(within="5s", timeout=1.5, retry=once, keep="1h")
    async def neighbour():
        if is_open("main"):
            return
        (HERE / "gate-main").touch()
        blocker.enqueue()
        while "ended" not in hoard:
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.02)
"""
OUTSIDE = {
    "a done callback": "asyncio.create_task(asyncio.sleep(0)).add_done_callback(block)",
    "a timer": "asyncio.get_running_loop().call_later(0.01, block); await asyncio.sleep(0.1)",
    "a protocol": "await receive()",
    "a task that outlives its job": "hoard.append(asyncio.create_task(ablock()))",
    "a hook": "1 / 0",
}


def deploy_outside(project, how, seconds, set_up=""):
    source = OUTSIDE_A_STEP.replace("BLOCK", OUTSIDE[how]).replace("SECONDS", str(seconds))
    return project.deploy(f"    import socket\n    {set_up}{source}")


@pytest.mark.parametrize(
    ("how", "loop"),
    [*((it, "asyncio") for it in OUTSIDE), ("a timer", "uvloop"), ("a hook", "uvloop")],
)
def test_whatever_else_blocks_the_loop_is_named_and_costs_the_jobs_nothing(local, how, loop):
    pytest.importorskip(loop)
    local.set_timing(STOP_WINDOW=0.3)
    uvloop = "import uvloop; 'DULY_APP' in os.environ and uvloop.install()"
    job = deploy_outside(local, how, 2.5, uvloop * (loop == "uvloop")).neighbour.enqueue()
    worker = local.worker()
    job.result("30s")
    assert local.meta(job).failures == []

    [said] = [it for it in worker.lines() if it["message"].endswith("blocks the event loop")]
    line = line_with(local, "Outside a step.")
    assert said.get("job") == (None if "hook" in how else "shop.blocker")
    assert line in said["line"]
    assert line in finding(local, "blocking job")[0]


@pytest.mark.parametrize("how", ["a task that outlives its job", "a hook"])
def test_a_loop_that_no_running_job_hangs_has_its_child_replaced(local, how):
    local.set_timing(STOP_WINDOW=0.3, LOOP_HUNG=2.5)
    job = deploy_outside(local, how, 600).neighbour.enqueue()
    worker = local.worker()
    job.result("30s")
    [restart] = local.meta(job).failures
    assert (restart.kind, "hung the event loop" in restart.error) == ("restart", True)
    moved = [it["job"] for it in worker.lines() if "from now on" in it["message"]]
    assert moved == ([] if "hook" in how else ["shop.blocker"])


def test_a_forced_cancel_that_a_blocked_loop_holds_up_does_not_move_its_job(local):
    local.set_timing(STOP_WINDOW=0.3)
    job = deploy_outside(local, "a hook", 600).neighbour.enqueue()
    worker = local.worker()
    worker.wait_for("a hook or callback blocks the event loop")
    job.cancel(force=True)
    local.wait_state(job, "cancelled")
    assert worker.stop() == 0
    assert "from now on" not in worker.log.read_text()


@linux_only
def test_a_job_that_sleeps_with_the_gil_is_told_from_one_that_just_sleeps(local):
    shop = local.deploy("""
        @app.job(within="5s")
        def sleeper():
            begin("sleeper")
            time.sleep(600)
    """)
    shop.sleeper.enqueue()
    worker = local.worker()
    local.wait_for("start")
    shop.hold_gil.enqueue("hog", 2)
    said = worker.wait_for("a job holds the GIL")
    assert said["job"] == "shop.hold_gil"
    assert "in hold_gil" in said["line"]


@linux_only
@pytest.mark.slow
def test_cpu_bound_jobs_are_charged_only_their_own_time_and_are_named(local):
    local.set_timing(STOP_WINDOW=1.5, LEASE=10)  # `hang` looks only every 0.5 s.
    shop = local.deploy("""
        @app.job(within="5s", timeout=2.5, retry=once, keep="1h")
        def crunch():
            until = time.thread_time() + 1
            while time.thread_time() < until: pass

        @app.job(within="5s", timeout=1, retry=once)
        def hang():
            while not duly.current().stopping:
                time.sleep(0.5)
    """)
    jobs = [shop.crunch.enqueue() for _ in range(6)]
    hung = shop.hang.enqueue()
    worker = local.worker()

    local.wait_state(hung, "dead")
    assert jobs[-1].state() == "running", "a job that only sleeps gets no extra time"
    assert [job.result("60s") for job in jobs] == [None] * 6
    assert not worker.lines("child replaced: a job would not stop")
    [problem] = finding(local, "cpu-bound job")
    assert problem.startswith("shop.crunch is CPU-bound")
    assert line_with(local, "while time.thread_time()") in problem


def test_a_job_that_blocks_the_loop_past_its_own_time_out_is_the_only_one_charged(local):
    local.set_timing(STOP_WINDOW=0.3)
    shop = local.deploy("""
        @app.job(within="5s", timeout=2, retry=once)
        async def blocker():
            time.sleep(600)

        @app.job(within="5s", timeout=1, retry=once, keep="1h")
        async def neighbour():
            await asyncio.sleep(0.1)
    """)
    job, blocker = shop.neighbour.enqueue(), shop.blocker.enqueue()
    local.worker()
    job.result("30s")
    local.wait_state(blocker, "dead")
    assert [failure.kind for failure in local.meta(job).failures] == ["restart"]


def test_leaks_beside_long_jobs_keep_no_more_than_two_children_alive(local):
    shop, long = local.shop, []
    worker = local.worker("--max-memory", "70MB")
    for key in ("first", "second"):
        long.append(shop.gated.enqueue(key, key))
        local.wait_for("start", key)
        shop.leak.enqueue(f"{key} leak").result("30s")
        wait_until(lambda: len(worker.lines("replacing a child")) == len(long), "it to retire")
    worker.wait_for("taking no jobs until one of two children that are being replaced has finished")
    waiting = shop.add.enqueue(1, 1)
    wait_until(lambda: local.queue().workers == 0, "the worker to show that it takes none")
    assert len(worker.children()) == 2

    local.open_gate("first")
    assert waiting.result("30s") == 2
    assert [job.state() for job in long] == ["done", "running"]


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_subprocess_that_asks_the_terminal_for_input_fails_and_stops_nothing(local, isolation):
    shop = local.deploy(f"""
        @app.job(within="5s", keep="1h", isolation={isolation!r})
        def prompt() -> int:
            return subprocess.run(["cat", "/dev/tty"], capture_output=True).returncode
    """)
    ours, terminal = pty.openpty()
    with (log := local.folder / "on-terminal.log").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "duly", "worker"],
            cwd=local.folder,
            env=local.environment(),
            stdin=terminal,
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
    local.running.append(worker := Running(process, log))
    assert shop.prompt.enqueue().result("30s") == 1
    assert worker.stop() == 0
    os.close(ours), os.close(terminal)


def causes(project):
    reports = list_reports(project.app._core, project.store.stats())
    return {it.name: " ".join(it.causes) for it in reports if it.health in ("stuck", "late")}


@pytest.mark.parametrize(
    ("kind", "wait", "isolation"),
    [
        ("def", "part.result()", "thread"),
        ("def", "part.result()", "process"),
        ("async def", "await part.aresult()", "thread"),
        ("def", "helpers.submit(part.result).result()", "thread"),
        ("def", "helpers.submit(part.result).result()", "process"),
        ("async def", "await asyncio.wrap_future(helpers.submit(part.result))", "thread"),
        ("def", "poll(part)", "thread"),
        ("def", "poll(part)", "process"),
    ],
)
def test_jobs_that_fill_their_pool_waiting_for_results_are_a_deadlock(local, kind, wait, isolation):
    local.set_timing(DEADLOCK=0.3)
    shop = local.deploy(f"""
        from concurrent.futures import ThreadPoolExecutor
        helpers = ThreadPoolExecutor(2)

        def poll(part):
            while True:
                try:
                    return part.result(timeout=0.02)
                except duly.Timeout:
                    time.sleep(0.2)

        @app.job(within="5s", keep="1h", isolation={isolation!r})
        {kind} whole() -> int:
            part = add.enqueue(1, 2)
            return {wait}
    """)
    jobs = [shop.whole.enqueue(), shop.whole.enqueue()]
    worker = local.worker("-c", 2)
    said = worker.wait_for("deadlock: every slot waits for the result of a job that needs a slot")
    assert (said["jobs"], said["waiting_for"]) == (["shop.whole"], ["shop.add"])
    wait_until(lambda: "Deadlock" in causes(local).get("within_5_seconds", ""), "the cause")
    assert "Deadlock" in local.cli("status").stderr
    stats = local.store.stats()
    [overview, _] = queue_overviews(local.app._core, stats)
    assert "deadlock" in [it.kind for it in conditions.of_queue(local.store, overview, stats.now)]

    local.worker()
    assert [job.result("30s") for job in jobs] == [3, 3]
    assert not local.queue().deadlocked


def test_a_job_at_work_beside_one_whose_threads_wait_is_no_deadlock(local):
    local.set_timing(DEADLOCK=0.3)
    shop = local.deploy("""
        from concurrent.futures import ThreadPoolExecutor

        @app.job(within="5s", keep="1h")
        def whole() -> int:
            with ThreadPoolExecutor() as helpers:
                return sum(helpers.map(lambda n: add.enqueue(n, n).result(), [1, 2]))
    """)
    shop.gated.enqueue("at work")
    job = shop.whole.enqueue()
    worker = local.worker("-c", 2)
    wait_until(lambda: (it := local.queue()).running == 2 and it.latency > 1.5, "the parts to wait")
    local.open_gate()
    assert job.result("30s") == 6
    assert "deadlock:" not in worker.log.read_text()


def test_two_pools_that_wait_for_each_other_are_a_deadlock_too(local):
    local.set_timing(DEADLOCK=0.3)
    shop = local.deploy("""
        @app.job(within="5s")
        def fast():
            bulk.enqueue().result()

        @app.job(within="5m")
        def slow():
            quick.enqueue().result()
    """)
    shop.fast.enqueue(), shop.slow.enqueue()
    first = local.worker("-q", "within_5_seconds", "-c", 1)
    first.wait_for("every slot waits for the result of a job that has not started")
    assert not local.queue().deadlocked
    local.worker("-q", "within_5_minutes", "-c", 1)
    wait_until(lambda: ["Deadlock" in it for it in causes(local).values()] == [True] * 2, "both")
