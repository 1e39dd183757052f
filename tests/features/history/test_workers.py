"""History as real workers write it."""

import logging
import os
import signal

import pytest

import duly
from duly.brokers.history_writer import HistoryWriter
from duly.features.history.reading import history_of
from duly.model.changes import Append
from duly.stores.memory import MemoryStore
from duly.testing import Jobs
from tests.support.waiting import wait_until

TALKERS = """
    import contextvars, logging, threading

    log = logging.getLogger("shop.talk")
    log.setLevel(logging.INFO)
    twice = duly.Retry(attempts=2, backoff=0.01)

    def talk(key, password):
        for number in range(59):
            log.info("%s step %d with %s", key, number, password)
        helper = contextvars.copy_context().run
        (thread := threading.Thread(target=helper, args=(log.warning, "y" * 9000))).start()
        thread.join()
        if duly.current().attempt == 1:
            raise OSError(f"{key} failed")

    plain = app.job(within="5s", retry=twice, name="plain")(talk)
    apart = app.job(within="5s", retry=twice, name="apart", isolation="process")(talk)

    @app.job(within="5s", retry=twice)
    async def awaited(key, password):
        talk(key, password)
"""


def attempts_of(project, handle):
    events = project.json("jobs", "show", handle.id)["timeline"]
    return [event for event in events if event["event"] == "attempt"]


def test_a_failed_attempt_keeps_its_last_50_lines_wherever_it_runs(local):
    shop = local.deploy(TALKERS)
    handles = {
        name: getattr(shop, name).enqueue(name, "hunter2xyz")
        for name in ("plain", "apart", "awaited")
    }
    local.worker()
    for name, handle in handles.items():
        local.wait_state(handle, "done")
        failed, done = attempts_of(local, handle)
        *lines, last = [line["message"] for line in failed["logs"]]
        assert lines == [f"{name} step {number} with ***" for number in range(10, 59)]
        assert (last[:3], len(last) < 1100) == ("yyy", True)
        assert (failed["error"], "in talk" in failed["traceback"]) == (f"OSError: {name} failed", 1)
        assert (done["outcome"], "logs" in done) == ("done", False)
    text = local.cli("jobs", "show", handles["plain"].id).stdout
    assert "INFO shop.talk: plain step 58 with ***" in text


KILLED = """
    import logging

    log = logging.getLogger("shop")

    def talk(key, count, password, end):
        for number in range(count):
            log.warning("%s é %d with %s", key, number, password)
        if end and not is_open(key):
            (HERE / f"gate-{key}").touch()
            if end == "crashed":
                os.kill(os.getpid(), signal.SIGKILL)
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            ctypes.PyDLL(None).sleep(60)  # It holds the GIL.

    options = {"within": "5s", "timeout": 0.5, "retry": duly.Retry(attempts=2, backoff=0.01)}
    plain = app.job(name="plain", **options)(talk)
    apart = app.job(name="apart", isolation="process", **options)(talk)
"""


@pytest.mark.parametrize("end", ["crashed", "timed out"])
@pytest.mark.parametrize(("name", "count"), [("plain", 70), ("apart", 3)])
def test_a_run_whose_process_is_killed_keeps_its_own_lines(local, name, count, end):
    job = getattr(local.deploy(KILLED), name)
    earlier = job.enqueue("earlier", 20, "", "")
    local.worker("-c", "1")
    local.wait_state(earlier, "done")
    handle = job.enqueue("last", count, "hunter2xyz", end)
    local.wait_state(handle, "done")
    killed, _ = attempts_of(local, handle)
    lines = [line["message"] for line in killed.get("logs", [])]
    assert lines == [f"last é {number} with ***" for number in range(count)][-50:]
    assert killed["outcome"] == end


def test_a_run_that_vanished_with_its_worker_is_given_no_run_time(local):
    handle = local.shop.gated.enqueue("a")
    first = local.worker()
    local.wait_for("start")
    first.signal(signal.SIGKILL, everyone=True), local.open_gate()
    local.worker()
    local.wait_state(handle, "done")
    lost, done = attempts_of(local, handle)
    assert (lost["outcome"], "wait" in lost, "runtime" in lost) == ("crashed", True, False)
    assert done["runtime"] >= 0
    assert local.cli("jobs", "show", handle.id).stdout.count(", ran ") == 1


@pytest.mark.parametrize("name", ["gated", "gated_async"], ids=["killed", "interrupted"])
def test_a_run_that_a_shutdown_cut_short_is_in_the_timeline(local, name):
    handle = getattr(local.shop, name).enqueue("a")
    first = local.worker("--grace", "0.1")
    local.wait_for("start")
    assert first.stop() == 0
    [cut_short] = attempts_of(local, handle)
    assert (cut_short["outcome"], "error" in cut_short) == ("handed back", False)
    assert cut_short["runtime"] >= 0.1

    local.open_gate(), local.worker()
    local.wait_state(handle, "done")
    runs = [(it["attempt"], it["outcome"]) for it in attempts_of(local, handle)]
    assert runs == [(1, "handed back"), (1, "done")]


def test_a_job_is_never_unknown_on_its_way_to_done(project):
    handles = project.app.enqueue_many(project.shop.quick.prepare(str(n)) for n in range(300))
    project.worker("-c", "2")
    seen = set()

    def is_done(handle):
        seen.add(state := handle.state())
        return state == "done"

    for handle in handles:
        while not is_done(handle):
            assert "unknown" not in seen
    assert project.store.history.extent().entries == 300


def test_no_process_keeps_history_if_the_app_says_none(local):
    shop = local.deploy('app._core.history = duly.App("sqlite:///x", history=None)._core.history')
    crashed, cancelled = shop.gated.enqueue("crashed"), shop.quick.with_options(delay=99).enqueue()
    local.cli("jobs", "cancel", cancelled.id)
    local.set_timing(MAINTENANCE=600)  # Or it would trim whatever was written.
    worker = local.worker()
    [start] = local.wait_for("start")
    assert start["pid"] in worker.children()
    os.kill(start["pid"], signal.SIGKILL)
    local.wait_for("start", count=2), local.open_gate()
    local.wait_state(crashed, "done")
    assert local.store.history.extent().entries == 0
    assert "History is off" in local.refusal("jobs", "show", "never", status=1)


def test_a_worker_trims_history_to_its_age(local):
    shop = local.deploy("app._core.history = 0.5")
    handle = shop.quick.enqueue()
    local.worker()
    local.wait_for("end")
    local.wait_state(handle, "unknown")


def test_a_brokers_jobs_are_recorded_before_a_clean_stop(brokered):
    handles = brokered.app.enqueue_many(brokered.shop.quick.prepare(str(n)) for n in range(60))
    worker = brokered.worker()
    brokered.wait_for("end", count=60)
    assert worker.stop() == 0
    assert {handle.state() for handle in handles} == {"done"}
    assert brokered.json("jobs", "show", handles[7].id)["arguments"] == {"key": "7"}


def test_a_brokers_records_wait_out_an_outage_up_to_a_bound(caplog):
    class Flaky(MemoryStore):
        is_down = True

        def apply_each(self, groups):
            if self.is_down:
                raise duly.Unavailable("The store is down.")
            return super().apply_each(groups)

    store = Flaky()
    writer = HistoryWriter(store, most_bytes=70)
    for number in range(10, 25):
        writer.add([Append(str(number), f'["{number}"] '.encode())])
    wait_until(lambda: "history is dropping" in caplog.text, "a warning")
    store.is_down = False
    writer.close()
    assert sorted(store.history.read([*map(str, range(30))])) == [*map(str, range(10, 20))]
    assert [it.count for it in caplog.records if it.msg.startswith("broker jobs")] == [5]


@pytest.mark.parametrize(("history", "state"), [("1d", "done"), (None, "unknown")])
def test_a_test_of_jobs_sees_the_same_history(history, state):
    app = duly.App("sqlite:///unused.db", history=history)

    @app.job(within="5s", retry=duly.Retry(attempts=1))
    def send(ride, token=""):
        if token:
            logging.getLogger("shop").warning("sending %s with %s", ride, token)
            raise OSError

    with Jobs() as jobs:
        sent, failed = send.enqueue(1), send.enqueue(2, "hunter2xyz")
        with pytest.raises(OSError):  # noqa: PT011
            jobs.drain()
        assert sent.state() == state
        attempts = history_of(app._core.store, failed.id).attempts
        lines = [line.message for it in attempts for line in it.logs]
        assert lines == (["sending 2 with ***"] if history else [])
