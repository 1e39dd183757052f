"""A job that has a process to itself does what a direct call does, with every guarantee."""

import os
import signal
from pathlib import Path

import psutil
import pytest

import duly
from duly.model.cores import usable_cores
from tests.support.project import is_gone
from tests.support.waiting import wait_until

linux_only = pytest.mark.skipif(not psutil.LINUX, reason="slots are forked only on Linux")
ALL_IN_SLOTS = 'app.queue(within="5s", isolation="process", concurrency=3)'
COUNT_IMPORTS = '"DULY_APP" in os.environ and note("import")'


@pytest.fixture
def slots(local):
    local.deploy(ALL_IN_SLOTS)
    return local


def test_a_job_has_the_main_thread_and_its_alarm_never_reaches_the_next(local):
    shop = local.deploy("""
        import threading

        def ring(*_):
            raise InterruptedError

        @app.job(within="5s", isolation="process", keep="1h")
        def alarmed() -> list[int]:
            pending = signal.alarm(600)
            signal.signal(signal.SIGALRM, ring)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            try:
                time.sleep(600)
            except InterruptedError:
                signal.alarm(600)
            return [os.getpid(), pending, threading.active_count()]
    """)
    local.worker()
    first, second = (shop.alarmed.enqueue().result("30s") for _ in range(2))
    assert first == second, "the slot is reused"
    assert first[1] == 0
    assert first[2] == 1 or not psutil.LINUX


def test_a_slot_can_enqueue_and_read_its_inputs_on_every_store(project):
    shop = project.deploy("""
        @app.job(within="5s", isolation="process", keep="1h")
        def total() -> int:
            return add.enqueue(*duly.current().inputs).result("30s")
    """)
    flow = project.app.workflow()
    parts = [flow.add(shop.add.prepare(n, n)) for n in (1, 2)]
    last = flow.add(shop.total.prepare(), after=parts)
    flow.start()
    project.worker()
    assert last.result("30s") == 6


def test_slots_count_against_concurrency_with_the_threads(local):
    shop = local.deploy("""
        @app.job(within="5s", isolation="process")
        def apart(key: str):
            gated(key)
    """)
    shop.gated.enqueue("thread"), shop.apart.enqueue("first"), shop.apart.enqueue("second")
    local.worker("-c", 2)
    assert len({start["pid"] for start in local.wait_for("start", count=2)}) == 2
    wait_until(lambda: local.queue().latency > 1, "the third job to have been passed over")
    local.open_gate()
    local.wait_for("end", count=3)


@pytest.mark.parametrize(
    ("queue", "job", "slots"),
    [
        ({"isolation": "process"}, None, usable_cores()),
        ({}, "process", usable_cores()),
        ({"isolation": "process", "cpu": 2.5}, None, 3),
        ({"isolation": "process", "concurrency": 7}, None, 7),
        ({"isolation": "process"}, "thread", 10),
    ],
)
def test_a_queue_of_process_slots_has_one_for_each_core(queue, job, slots):
    app = duly.App("sqlite:///unused.db")
    app.queue("media", **queue)
    app.job(queue="media", name="resize", isolation=job)(lambda: None)
    assert app._core.catalog.pool("media").concurrency == slots


def test_a_wrong_declaration_is_refused_at_import():
    app = duly.App("sqlite:///unused.db")
    with pytest.raises(duly.InvalidJob, match="isolation='process' too"):
        app.queue("media", max_jobs=1)
    with pytest.raises(duly.InvalidJob, match="whole number from 1"):
        app.queue("media", isolation="process", max_jobs=0)
    with pytest.raises(duly.InvalidJob, match="'process' or 'thread'"):
        app.job(within="5s", isolation="fork")(lambda: None)


@pytest.mark.parametrize(
    ("kind", "hang", "raised"),
    [
        ("def", "time.sleep(600)", "Timeout"),
        ("def", "re.match('(a+)+$', 'a' * 99 + 'b')", "Timeout"),
        ("async def", "await asyncio.sleep(600)", "CancelledError"),
        ("async def", "time.sleep(600)", "Timeout"),
    ],
)
def test_a_time_out_is_raised_in_the_job_and_ends_nothing_else(local, kind, hang, raised):
    shop = local.deploy(f"""
        import re, sys

        @app.job(within="5s", isolation="process", timeout=0.3, retry=once)
        {kind} hang():
            helper = subprocess.Popen(["sleep", "600"])
            try:
                {hang}
            finally:
                note("finally", sys.exc_info()[0].__name__, helper=helper.pid)
    """)
    neighbour = shop.gated.enqueue("neighbour")
    worker = local.worker()
    local.wait_state(job := shop.hang.enqueue(), "dead")

    [cleaned] = local.events("finally")
    [failure] = local.meta(job).failures
    assert (cleaned["key"], failure.kind) == (raised, "timeout")
    assert hang in failure.traceback
    wait_until(
        lambda: is_gone(cleaned["helper"]) and is_gone(cleaned["pid"]), "its processes to go"
    )
    local.open_gate()
    neighbour.result("30s")
    assert local.keys("start") == ["neighbour"]
    assert not worker.lines("process slot killed: its job would not stop")


def test_a_job_that_ignores_its_time_out_is_killed_alone(local):
    local.set_timing(STOP_WINDOW=0.3)
    shop = local.deploy(f"""
        {ALL_IN_SLOTS}

        @app.job(within="5s", timeout=0.3, retry=once)
        def deaf():
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            stuck("deaf", in_c=True)
    """)
    neighbour = shop.gated.enqueue("neighbour")
    worker = local.worker()
    local.wait_state(job := shop.deaf.enqueue(), "dead")

    assert [failure.kind for failure in local.meta(job).failures] == ["timeout"]
    [start] = local.events("start", "deaf")
    wait_until(lambda: all(map(is_gone, start["helpers"])), "its subprocesses to be killed")
    assert len(worker.lines("process slot killed: its job would not stop")) == 1
    local.open_gate()
    neighbour.result("30s")
    assert len(local.events("start", "neighbour")) == 1


def test_a_crash_is_charged_to_its_own_job_alone(slots):
    neighbour = slots.shop.gated.enqueue("neighbour")
    worker = slots.worker()
    slots.wait_state(culprit := slots.shop.segfault.enqueue("culprit"), "dead")

    assert slots.charges(culprit) == (0, 3)
    assert "SIGSEGV" in slots.meta(culprit).error
    assert "SIGSEGV" in worker.lines("job crashed")[0]["reason"]
    slots.open_gate()
    neighbour.result("30s")
    assert slots.meta(neighbour).failures == []


def test_a_slot_that_died_while_idle_costs_the_next_job_nothing(slots):
    slots.open_gate()
    slots.worker()
    os.kill(first := slots.shop.gated.enqueue("first").result("30s"), signal.SIGKILL)
    wait_until(lambda: is_gone(first), "the slot to die")
    job = slots.shop.gated.enqueue("second")
    assert job.result("30s") != first
    assert slots.meta(job).failures == []


def test_slots_die_with_their_supervisor_even_while_they_hold_the_gil(slots):
    slots.shop.hold_gil.enqueue("hog", 600)
    worker = slots.worker()
    slots.wait_for("start")
    processes = worker.children()
    worker.kill()
    wait_until(lambda: all(map(is_gone, processes)), "every process to die")


def test_the_crash_of_their_child_is_not_charged_to_jobs_in_slots(slots):
    job = slots.shop.gated.enqueue("victim")
    worker = slots.worker()
    [first] = slots.wait_for("start")
    psutil.Process(worker.pid).children()[0].kill()
    slots.wait_for("start", count=2)
    assert is_gone(first["pid"])
    assert slots.charges(job) == (0, 0)
    assert [failure.kind for failure in slots.meta(job).failures] == ["restart"]


def test_on_term_to_every_process_unfinished_jobs_go_back_uncharged(slots):
    shop = slots.shop
    jobs = [job.enqueue(job.name) for job in (shop.gated, shop.gated_async, shop.polite)]
    worker = slots.worker("-t", 0.5)
    starts = slots.wait_for("start", count=3)
    worker.signal(signal.SIGTERM, everyone=True)

    assert worker.wait() == 0
    assert [(job.state(), slots.meta(job).failures) for job in jobs] == [("ready", [])] * 3
    assert (len(slots.keys("interrupted")), len(slots.keys("stopped"))) == (1, 1)
    wait_until(lambda: all(is_gone(start["pid"]) for start in starts), "the slots to be gone")


def test_a_job_in_a_slot_can_be_cancelled_gently_or_by_force(slots):
    slots.set_timing(STOP_WINDOW=0.3)
    shop = slots.shop
    jobs = [job.enqueue(job.name) for job in (shop.polite, shop.gated_async, shop.gated)]
    worker = slots.worker()
    slots.wait_for("start", count=3)
    for job in jobs:
        job.cancel(force=job is jobs[-1])
        slots.wait_state(job, "cancelled")
    assert (len(slots.keys("interrupted")), len(slots.keys("stopped"))) == (1, 1)
    assert len(slots.events("start")) == 3
    assert not worker.lines("child replaced: a job would not stop")
    assert shop.add.enqueue(1, 1).result("30s") == 2


@pytest.mark.parametrize("wait", ["time.sleep(600)", "subprocess.run(['sleep', '600'])"])
@pytest.mark.parametrize("is_asked_first", [False, True])
def test_a_forced_cancel_unwinds_a_job_so_that_it_cleans_up(local, wait, is_asked_first):
    shop = local.deploy(f"""
        @app.job(within="5s", isolation="process")
        def build():
            try:
                note("start", helper=subprocess.Popen(["sleep", "600"]).pid)
                while {is_asked_first} and not duly.current().stopping:
                    time.sleep(0.01)
                note("waiting")
                {wait}
                note("end", "went on")
            except Exception:
                note("end", "swallowed")
            finally:
                time.sleep(0.3)  # The supervisor signals it too, meanwhile.
                note("end", "cleaned up")
    """)
    job = shop.build.enqueue()
    worker = local.worker()
    local.wait_for("start")
    if is_asked_first:
        job.cancel()
    local.wait_for("waiting")
    job.cancel(force=True)
    local.wait_state(job, "cancelled")
    assert local.keys("end") == ["cleaned up"]
    assert not worker.lines("process slot killed: its job would not stop")
    [it] = local.events("start")
    wait_until(lambda: is_gone(it["pid"]) and is_gone(it["helper"]), "its processes to go")


def test_the_last_progress_of_a_job_in_a_slot_is_seen(local):
    shop = local.deploy("""
        @app.job(within="5s", isolation="process")
        def busy():
            for page in range(1000):
                duly.current().progress(page, 1000, "rendering")
            pass_gate("main")
    """)
    local.worker()
    job = shop.busy.enqueue()
    wait_until(lambda: job.progress() == duly.Progress(999, 1000, "rendering"), "its last report")


def test_outcomes_and_hooks_are_those_of_a_thread(local):
    shop = local.deploy("""
        import threading

        class Declined(Exception):
            def __init__(self, card, code):
                super().__init__(f"declined with {code}")
                self.code = code

        @app.job(within="5s", isolation="process", retry=duly.Retry(2, on=Declined, backoff=0))
        def pay(how: str):
            if how == "snooze" and not is_open("main"):
                (HERE / "gate-main").touch()
                raise duly.Snooze(0)
            if how == "declined":
                raise Declined("visa", 51)
            if how == "locked":
                raise ValueError(threading.Lock())
            return {"paid": (1, 2)}

        for moment in ("done", "retry", "dead"):
            @app.on(moment)
            def tell(event):
                error = event.exception
                seen = [repr(event.result), type(error).__name__, getattr(error, "code", None)]
                note("hook", event.id, seen=[event.kind, event.attempt, *seen])
    """)
    jobs = [shop.pay.enqueue(how) for how in ("snooze", "declined", "locked")]
    local.worker()
    local.wait_for("hook", count=4)
    assert [[it["seen"] for it in local.events("hook", job.id)] for job in jobs] == [
        [["done", 1, "{'paid': (1, 2)}", "NoneType", None]],
        [["retry", 1, "None", "Declined", 51], ["dead", 2, "None", "Declined", 51]],
        [["dead", 1, "None", "JobFailed", None]],
    ]
    assert 'raise Declined("visa", 51)' in local.meta(jobs[1]).failures[-1].traceback


def test_arguments_that_do_not_fit_park_the_job(local):
    job = local.deploy("""
        @app.job(within="5s")
        def ship(order: str): ...
    """).ship.enqueue("a")
    local.deploy("""
        @app.job(within="5s", isolation="process")
        def ship(order: int): ...
    """)
    assert "'order' does not fit" in local.worker().wait_for("job parked")["reason"]
    assert (job.state(), local.charges(job)) == ("blocked", (0, 0))


def test_each_slot_calls_the_start_and_stop_hooks_on_the_loop_of_its_jobs(local):
    shop = local.deploy("""
        @app.on("worker_start")
        async def connect():
            hoard.append((os.getpid(), asyncio.get_running_loop()))

        app.on("worker_stop")(lambda: note("stop"))

        @app.job(within="5s", isolation="process", keep="1h")
        async def use() -> int:
            assert hoard == [(os.getpid(), asyncio.get_running_loop())]
            return os.getpid()
    """)
    worker = local.worker()
    pid = shop.use.enqueue().result("30s")
    assert worker.stop() == 0
    assert pid in [stop["pid"] for stop in local.events("stop")]
    assert len(local.events("stop")) == 2


def test_a_slot_that_cannot_start_fails_the_attempt_and_says_why(local):
    shop = local.deploy("""
        app.on("worker_start")(lambda: (HERE / "only-one").mkdir())

        @app.job(within="5s", isolation="process", retry=once)
        def apart(): ...
    """)
    local.worker()
    local.wait_state(job := shop.apart.enqueue(), "dead")
    assert "could not start. A worker_start hook raised FileExistsError" in local.meta(job).error


FRESH = f"""
    app.queue("media", isolation="process", max_jobs=1, concurrency=2)
    {COUNT_IMPORTS}

    @app.job(queue="media", keep="1h")
    def fresh() -> list:
        return [os.getpid(), use()]
"""


def run_fresh(project, setup, count=4):
    project.deploy(FRESH + setup)
    worker = project.worker("-q", "media")
    jobs = [project.shop.fresh.enqueue() for _ in range(count)]
    pids, used = zip(*(job.result("60s") for job in jobs), strict=True)
    assert len(set(pids)) == count
    return worker, list(used)


@linux_only
def test_max_jobs_gives_fresh_processes_with_no_more_imports_and_no_shared_connection(project):
    setup = """
    import psutil
    quick.enqueue("at import")

    def use():
        inherited = psutil.Process().net_connections() + psutil.Process().open_files()
        quick.enqueue("in a slot")
        return [it for it in map(repr, inherited) if "process-" not in it and "memfd" not in it]
    """
    _, used = run_fresh(project, setup)
    assert used == [[]] * 4
    assert len(project.events("import")) == 1


@linux_only
def test_a_client_that_reconnects_by_itself_is_no_obstacle_to_forking(local, shared_redis):
    setup = f"""
    import redis
    cache = redis.Redis.from_url({shared_redis.url.partition("?")[0]!r})
    cache.ping()
    use = cache.client_id
    """
    _, used = run_fresh(local, setup)
    assert (len(set(used)), len(local.events("import"))) == (4, 1)


@linux_only
def test_forks_share_no_file_position_and_lose_or_repeat_no_buffered_write(local):
    setup = """
    import atexit, tempfile
    scratch = tempfile.TemporaryDirectory(dir=HERE)
    source, audit = open(__file__, "rb", buffering=0), open(HERE / "audit", "a")
    "DULY_APP" in os.environ and audit.write("import ")

    def use():
        audit.write("job ")
        return [source.read(6).decode(), os.path.isdir(scratch.name)]
    """
    worker, used = run_fresh(local, setup)
    assert worker.stop() == 0
    assert used == [['"""The', True]] * 4
    assert (local.folder / "audit").read_text() == "import job job job job "
    assert len(local.events("import")) == 1


@linux_only
@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        (
            """
    import socket
    line = socket.create_connection(("127.0.0.1", PORT))
    use = lambda: line.getsockname()[1]
    """,
            "leaves open a connection to 127.0.0.1",
        ),
        (
            """
    import sqlite3
    database = sqlite3.connect(HERE / "own.db")
    use = lambda: database.execute("SELECT ?", [os.getpid()]).fetchone()[0]
    """,
            "own.db",
        ),
        (
            """
    from concurrent.futures import ThreadPoolExecutor
    (helper := ThreadPoolExecutor(1, "helper")).submit(int)
    use = lambda: helper.submit(os.getpid).result()
    """,
            "starts the thread helper_0",
        ),
    ],
    ids=["a socket", "SQLite", "a thread"],
)
def test_what_a_fork_would_break_makes_each_slot_import_the_app(local, shared_redis, setup, reason):
    worker, used = run_fresh(local, setup.replace("PORT", str(shared_redis.port)), count=2)
    assert len(set(used)) == 2
    [said] = worker.lines("each process slot imports the app, since it can't be forked")
    assert reason in said["reason"]


@linux_only
def test_jobs_go_on_if_the_fork_server_is_killed(local):
    worker, _ = run_fresh(local, "    use = int", count=1)
    [server] = psutil.Process(worker.pid).children()[0].children()
    server.kill()
    assert local.shop.fresh.enqueue().result("30s")
    assert worker.lines("the fork server died: each process slot now imports the app")


def test_a_leaking_slot_is_replaced_and_its_child_is_not(slots):
    jobs = [slots.shop.leak.enqueue(f"job{n}") for n in range(6)]
    worker = slots.worker("-c", 1, "--max-memory", "200MB")
    for job in jobs:
        job.result("60s")
    pids = [start["pid"] for start in slots.events("start")]
    assert 1 < max(map(pids.count, pids)) <= 4
    assert "max_memory" in worker.wait_for("replacing a process slot")["reason"]
    assert not worker.lines("replacing a child")


def test_a_job_in_a_slot_can_have_processes_of_its_own(local):
    shop = local.deploy("""
        import multiprocessing

        @app.job(within="5s", isolation="process", keep="1h")
        def fan_out(method: str) -> list[int]:
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(abs, [-1, -2])
    """)
    local.worker()
    for method in ("fork", "spawn"):
        assert shop.fan_out.enqueue(method).result("30s") == [1, 2]


@linux_only
def test_each_fork_draws_its_own_random_numbers_and_a_seed_still_decides_them(local):
    pytest.importorskip("numpy")
    setup = """
    import random, numpy
    kinds = random.Random, numpy.random.default_rng, numpy.random.RandomState
    generators = [kind(seed) for seed in (None, 42) for kind in kinds] + [random, numpy.random]

    def use():
        return [it.random() for it in generators] + [generators[1].spawn(1)[0].random()]
    """
    worker, first = run_fresh(local, setup, count=2)
    assert worker.stop() == 0
    _, second = run_fresh(local, setup, count=2)
    assert len({number for drawn in first for number in drawn}) == 18
    assert sorted(it[3:6] for it in first) == sorted(it[3:6] for it in second)


@linux_only
def test_a_slot_removes_its_own_temporary_folders_at_exit_and_not_the_imports(local):
    shop = local.deploy("""
        import tempfile
        folders = [tempfile.TemporaryDirectory(dir=".")]
        app.queue("fresh", within="5s", isolation="process", max_jobs=1)

        @app.job(queue="fresh", keep="1h")
        def scratch() -> list[str]:
            folders.append(tempfile.TemporaryDirectory(dir="."))
            return [os.path.abspath(it.name) for it in folders]
    """)
    local.worker()
    imports, own = map(Path, shop.scratch.enqueue().result("30s"))
    wait_until(lambda: not own.exists(), "the slot's folder to go", 10)
    assert imports.exists()


def test_records_that_the_import_left_in_a_log_buffer_are_written_once(local):
    setup = """
    import logging.handlers
    own = logging.getLogger("buffered")
    if "DULY_APP" in os.environ:
        own.addHandler(logging.handlers.MemoryHandler(9, target=logging.FileHandler(HERE / "own")))
        own.warning("import")
    use = lambda: own.warning("job")
    """
    worker, _ = run_fresh(local, setup, count=2)
    assert worker.stop() == 0
    assert sorted((local.folder / "own").read_text().split()) == ["import", "job", "job"]


@linux_only
@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "reap"])
def test_an_app_may_reap_its_own_subprocesses(local, handler):
    setup = f"""
    import contextlib

    def reap(*_):
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)

    "DULY_APP" in os.environ and signal.signal(signal.SIGCHLD, {handler})
    use = lambda: signal.getsignal(signal.SIGCHLD) == {handler}
    """
    worker, used = run_fresh(local, setup)
    assert worker.stop() == 0
    assert (used, len(local.events("import"))) == ([True] * 4, 1)


SLOW_TO_UNWIND = {
    "Popen": "with subprocess.Popen(['sleep', '600']) as it: it.wait()",
    "processes": "with futures.ProcessPoolExecutor(1) as it: it.submit(time.sleep, 600).result()",
    "threads": "with futures.ThreadPoolExecutor() as it: it.submit(time.sleep, 600).result()",
    "system": "os.system('sleep 600')",
    "retries": "while True: try_once()",
}


@pytest.mark.parametrize("hang", SLOW_TO_UNWIND)
def test_a_time_out_reaches_finally_past_what_waits_or_catches_it(local, hang):
    shop = local.deploy(f"""
        from concurrent import futures

        def try_once():
            try:
                time.sleep(600)
            except Exception:
                pass

        @app.job(within="5s", isolation="process", timeout=0.5, retry=once)
        def hang():
            try:
                {SLOW_TO_UNWIND[hang]}
            finally:
                note("finally")
    """)
    worker = local.worker()
    local.wait_state(job := shop.hang.enqueue(), "dead")
    [cleaned] = local.events("finally")
    assert [failure.kind for failure in local.meta(job).failures] == ["timeout"]
    wait_until(lambda: is_gone(cleaned["pid"]), "the slot to exit")
    assert worker.stop() == 0
    assert "killed" not in worker.log.read_text()


def test_a_subprocess_that_the_clean_up_starts_outlives_those_of_the_job(local):
    local.set_timing(STOP_WINDOW=4)
    shop = local.deploy("""
        @app.job(within="5s", isolation="process", timeout=0.5, retry=once)
        def hang():
            old = subprocess.Popen(["sleep", "600"])
            try:
                time.sleep(600)
            finally:
                new = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
                old.wait()
                new.communicate()
                note("finally", codes=[old.returncode, new.returncode])
    """)
    local.worker()
    local.wait_state(shop.hang.enqueue(), "dead")
    assert [it["codes"] for it in local.events("finally")] == [[-signal.SIGKILL, 0]]
