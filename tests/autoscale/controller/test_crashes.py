"""Workers that crash as they start are named, and teach the autoscaler no boot time."""

import pytest

import duly
from duly.admin.overview import queue_overviews, why_waiting
from duly.admin.queues import status
from duly.autoscale.controller import journal, reconciler
from duly.autoscale.controller.autoscaler import Autoscaler
from duly.autoscale.platforms.protocol import Fleet, Platform, PlatformError
from duly.features.crashes import Crash, read_crashes
from duly.model.keys import CRASH
from duly.observe.doctor import examine
from duly.stores.protocol import Lease
from duly.stores.records import dump
from duly.stores.workers import Worker
from tests.support.waiting import wait_until

URGENT, BULK = "within_5_seconds", "within_5_minutes"
in_memory = pytest.mark.parametrize("make_store", ["memory"], indirect=True)


class Scripted(Platform):
    remote = False
    fleet = Fleet(["a"])
    refusal = ""

    def look(self, pool):
        if self.refusal:
            raise PlatformError(self.refusal)
        return self.fleet

    def scale(self, pool, count):
        pass


class Booting:
    """A pool with one worker that has been asked for."""

    def __init__(self, desk):
        desk.job()
        self.desk, self.platform = desk, Scripted()
        self.autoscaler = Autoscaler(desk.core, self.platform, tick=5)
        self.wait(4)

    def wait(self, seconds):
        for _ in range(seconds // 2):
            self.autoscaler.step(), self.desk.clock.advance(2)

    def start(self):
        """Returns the boot times that were learned."""
        name = self.platform.fleet.names[0]
        info = dump(Worker(name, "host", 1, [URGENT], pool=URGENT, slots=10))
        self.desk.store.heartbeat([Lease(name, 1000, info, new=True)])
        self.wait(6)
        return journal.read_checkpoint(self.desk.store, URGENT).boots.measured


@in_memory
def test_a_slow_boot_is_learned(desk):
    (pool := Booting(desk)).wait(64)
    assert pool.start() == [68]


@in_memory
def test_a_crash_that_the_platform_reports_is_named_and_not_learned(desk, caplog, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2hunter2")
    pool = Booting(desk)
    pool.platform.fleet = Fleet(["a"], crashed={"a": "Exit 1 with hunter2hunter2"})
    pool.wait(6)
    pool.platform.fleet = Fleet(["a"])  # Restarted, and about to crash again.
    pool.wait(60)
    [queue] = queue_overviews(desk.core, desk.store.stats())
    assert why_waiting(queue) == "Its workers are crashing. Exit 1 with ***"
    assert "crashing" in [finding.check for finding in examine(desk.core)]
    logged = [it.fields["error"] for it in caplog.records if it.msg == "workers are crashing"]
    assert logged == ["Exit 1 with ***"]
    assert (pool.start(), status(desk.core)[0].crash) == ([], "")


@in_memory
def test_a_crash_that_a_worker_records_is_not_learned_and_the_next_boot_is(desk):
    pool, crash = Booting(desk), Crash("KeyError: 'x'", URGENT)
    desk.store.apply([crash.put()]), pool.wait(60)
    desk.store.apply([crash.drop()]), pool.wait(4)
    assert pool.start() == []
    pool.platform.fleet = Fleet(["b"])
    pool.wait(10)
    assert pool.start() == [10]


@in_memory
def test_a_worker_that_is_replaced_before_it_is_ready_is_not_learned(desk):
    pool = Booting(desk)
    for name in "bcd":
        pool.platform.fleet = Fleet([name])
        pool.wait(20)
    assert pool.start() == []


@in_memory
@pytest.mark.parametrize(("awaits_machine", "learned"), [(False, []), (True, [68])])
def test_a_start_that_the_platform_holds_up_is_named_and_not_learned(desk, awaits_machine, learned):
    pool = Booting(desk)
    pool.platform.fleet = Fleet(["a"], shortage="Held up.", awaits_machine=awaits_machine)
    pool.wait(60)
    found = [it.problem for it in examine(desk.core) if it.check == "platform"]
    assert found == [f"The pool {URGENT} can't get all the workers that it wants. Held up."]
    pool.platform.fleet = Fleet(["a"])
    pool.wait(4)
    assert pool.start() == learned


@in_memory
def test_a_platform_that_refuses_is_found_by_doctor_and_is_no_slow_boot(desk, monkeypatch):
    monkeypatch.setattr(reconciler, "_LONGEST_BACKOFF", 0)
    pool = Booting(desk)
    pool.platform.refusal = "Access denied."
    pool.wait(60)
    found = [it.problem for it in examine(desk.core) if it.check == "platform"]
    assert found == [f"The pool {URGENT} can't be scaled. Access denied."]
    pool.platform.refusal = ""
    assert pool.start() == []
    assert "platform" not in [it.check for it in examine(desk.core)]


@in_memory
def test_a_crash_shows_only_on_its_own_queues_and_app(desk):
    desk.job(), desk.job(name="bulk", within="5m")
    crashes = Crash("ours", queues=[BULK]), Crash("typo", "nope"), Crash("theirs", module="other")
    desk.store.apply([crash.put() for crash in crashes])
    assert [queue.crash for queue in status(desk.core)] == ["", "ours"]


@in_memory
def test_one_failure_beside_working_workers_is_not_a_crash_loop(desk):
    Booting(desk).start()
    for repeated, shown in ((False, ""), (True, "boom")):
        desk.store.apply([Crash("boom", repeated=repeated).put()])
        assert status(desk.core)[0].crash == shown


BROKEN = {
    "import": "\nraise KeyError(os.environ['API_TOKEN'])",
    "hook": "\n@app.on('worker_start')\ndef connect(): raise KeyError(os.environ['API_TOKEN'])",
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_worker_that_cannot_start_leaves_word_until_one_does(local, fault):
    code = local.folder / "shop.py"
    good = code.read_text()
    code.write_text(good + BROKEN[fault])
    local.cli("worker", "-q", BULK, status=1, API_TOKEN="hunter2hunter2")
    assert "KeyError: '***'" in local.queue(BULK).crash
    assert not local.queue(URGENT).crash
    code.write_text(good)
    assert f"The workers of {BULK} are crashing. " in local.cli("status").stdout
    local.worker("-q", BULK)
    wait_until(lambda: not local.store.records(CRASH), "the record to go")


@pytest.mark.parametrize(
    ("flags", "left"), [((), ["other app"]), (("--pool", BULK), ["other app", "urgent"])]
)
def test_a_worker_that_starts_clears_its_queues_whatever_flags_the_crashes_had(local, flags, left):
    crashes = [
        Crash("all"),
        Crash("bulk", BULK),
        Crash("typo", queues=["nope", BULK]),
        Crash("urgent", URGENT),
        Crash("other app", module="other"),
    ]
    local.store.apply([crash.put() for crash in crashes])
    local.worker(*flags)
    expected = {crash.key for crash in crashes if crash.error in left}
    wait_until(lambda: local.store.records(CRASH).keys() == expected, "the records to go", 10)


def test_a_worker_that_never_reaches_its_app_uses_the_url_in_its_environment(project_on, tmp_path):
    project = project_on(url := f"sqlite:///{tmp_path}/duly.db")
    (project.folder / "tests.py").write_text("def (")  # A module that this process has too.
    for _ in range(2):
        project.cli("worker", status=1, DULY_APP="tests:app", DULY_URL=url)
    [crash] = read_crashes(duly.App(url)._core.store)
    assert ("SyntaxError" in crash.error, crash.repeated) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "error"), [("def (", "SyntaxError"), ("import os; os._exit(7)", "status 7")]
)
def test_a_bad_deploy_is_named_everywhere_and_its_repair_is_no_boot(local, receiver, code, error):
    shop = local.deploy(f"""
        app.on("alert")(duly.Webhook({receiver.url!r}))
        app.queue(within="5s", min_workers=0, max_workers=1)
    """)
    run, path = local.start("run", "--tick", "0.5s"), local.folder / "shop.py"
    run.wait_for("running")
    good = path.read_text()
    path.write_text(code), shop.quick.enqueue()
    wait_until(lambda: receiver.statuses("late") and receiver.statuses("crashing"), "the alerts")
    summaries = [it["summary"] for it in receiver.accepted if it["kind"] in ("late", "crashing")]
    assert all(error in summary for summary in summaries)
    assert error in run.wait_for("workers are crashing")["error"]

    path.write_text(good), local.wait_for("end")
    wait_until(lambda: "resolved" in receiver.statuses("crashing"), "the all-clear")
    run.wait_for("workers are no longer crashing")
    assert journal.read_checkpoint(local.store, URGENT).boots.measured == []
