"""`duly autoscale` on the fakes of Heroku and Scalingo, whose dynos are real workers."""

import json
import shlex
import sys
from contextlib import ExitStack

import httpx2
import pytest

from duly.autoscale.controller import journal
from duly.stores.workers import live_workers
from tests.support.heroku import FakeFir, FakeHeroku
from tests.support.paas import HANG, Reply
from tests.support.scalingo import FakeScalingo
from tests.support.waiting import wait_until

APP = """
    app.queue(within="5s", min_workers=0, scaling=duly.Depth(1, cooldown=0))
    app.queue("mail", concurrency=1, min_workers=0, max_workers={most},
              scaling=duly.Depth(1, cooldown={cooldown}))

    @app.job(queue="mail")
    def send(key: str) -> None:
        note("start", key, dyno=os.environ.get("DYNO") or os.environ["CONTAINER"])
        pass_gate(key)
        note("end", key)

    @app.on("alert")
    def tell(alert):
        note(alert.status, alert.kind, summary=alert.summary)
"""
URGENT = "within5seconds"
# For what the two share, one of them is enough on every run.
mostly_heroku = pytest.mark.parametrize(
    "kind", [FakeHeroku, pytest.param(FakeScalingo, marks=pytest.mark.slow)]
)
both = pytest.mark.parametrize("kind", [FakeHeroku, FakeScalingo])


class Hosted:
    def __init__(self, project, fake):
        self.project, self.fake = project, fake

    def autoscale(self):
        flags = "--platform", self.fake.name, "--tick", 0.3, "--log-level", "debug"
        return self.project.start("autoscale", *flags, **self.fake.settings())

    def once(self, *flags, status=0, **changes):
        flags = "--platform", self.fake.name, "--once", *flags
        settings = self.fake.settings() | changes
        return self.project.cli("autoscale", *flags, status=status, **settings)

    def send(self, *keys):
        return [self.project.shop.send.enqueue(key) for key in keys]

    def wait_for(self, count, kind="mail"):
        wait_until(lambda: self.fake.counts[kind] == count, f"{count} of {kind}")

    def decision(self):
        return next(iter(journal.latest(self.project.store, "mail", 1, changes_only=False)), None)


@pytest.fixture
def host(local):
    with ExitStack() as stack:

        def start(kind, runs=True, flags="", cooldown=0, most=3):
            local.deploy(APP.format(cooldown=cooldown, most=most))
            worker = f"{shlex.quote(sys.executable)} -m duly worker --name ${kind.name_variable}"
            procfile = dict.fromkeys(["web", URGENT, "within5minutes"])
            procfile["mail"] = f"{worker} --pool mail {flags}" if runs else None
            fake = stack.enter_context(kind(procfile, local))
            fake.minute = 6  # The project's looks are ten times as frequent as real ones.
            return Hosted(local, fake)

        yield start


@mostly_heroku
def test_a_pool_goes_from_zero_up_and_back_and_no_busy_worker_is_removed(local, host, kind):
    app = host(kind, most=2)
    fake, (low, high) = app.fake, (f"mail{kind.separator}{n}" for n in (1, 2))
    app.send(*"abc")
    local.open_gate("c")
    runner = app.autoscale()
    keys = {start["dyno"]: start["key"] for start in local.wait_for("start", count=2)}

    # One worker is now enough, but the one that the platform would remove is busy.
    local.open_gate(keys[low])
    wait_until(lambda: local.store.record(f"quiet/{high}") is not None, "it to be told to leave")
    calls = len(fake.calls)
    wait_until(lambda: len(fake.calls) > calls + 2, "more rounds")
    assert (fake.history("mail"), fake.alive()) == ([2], [low, high])

    local.open_gate(keys[high])
    wait_until(lambda: not fake.counts["mail"] and not fake.alive(), "no dyno to be left")
    assert sorted(local.keys("start")) == sorted(local.keys("end")) == [*"abc"]
    assert runner.stop() == 0
    [warning] = [line for line in runner.lines() if line["level"] not in ("debug", "info")]
    assert "can't see this store" in warning["message"]  # It is SQLite.
    assert {call.status for call in fake.calls} <= {200, 202}
    assert {kind for kind, _ in fake.changes} == {"mail"}


@mostly_heroku
def test_a_crashed_instance_is_named_and_another_is_started_beside_it(local, host, kind):
    app = host(kind, runs=False, most=5)
    fake = app.fake
    fake.set("mail", 1)
    fake.crashed.add(f"mail{kind.separator}1")
    app.send("a")
    runner = app.autoscale()
    assert "reports it as crashed" in runner.wait_for("workers are crashing")["error"]
    wait_until(lambda: fake.counts["mail"] == 2, "a second instance", 15)

    # If that one crashes too, the app is at fault, and more would not help.
    fake.crashed.add(f"mail{kind.separator}2")
    calls = len(fake.calls)
    wait_until(lambda: len(fake.calls) > calls + 10, "more rounds")
    assert fake.history("mail") == [1, 2]
    assert app.decision().booting == 0


def two_fir_dynos_and_a_job_on_the_older(local, app):
    """Gives the two dynos' names."""
    app.send("a")
    app.fake.set("mail", 1)
    local.wait_for("start")
    app.fake.set("mail", 2)
    wait_until(lambda: len(live_workers(local.store.stats())) == 2, "a second worker")
    return [*app.fake.members["mail"]]


@pytest.mark.slow
def test_on_fir_a_pool_shrinks_while_it_has_work(local, host):
    app = host(FakeFir)
    busy, _ = two_fir_dynos_and_a_job_on_the_older(local, app)
    runner = app.autoscale()
    wait_until(lambda: app.fake.alive() == [busy], "the idle dyno to go", 20)
    local.open_gate("a")
    app.wait_for(0)
    assert local.keys("start") == local.keys("end") == ["a"]
    assert "names are not the platform's" not in runner.log.read_text()


@pytest.mark.slow
def test_on_fir_no_dyno_is_removed_while_a_job_has_outlasted_the_grace(local, host):
    app = host(FakeFir, flags="--grace 0.1s")
    fake = app.fake
    fake.removes = 0
    _, idle = two_fir_dynos_and_a_job_on_the_older(local, app)
    app.autoscale()
    wait_until(lambda: local.store.record(f"quiet/{idle}") is not None, "it to be drained", 20)
    calls = len(fake.calls)
    wait_until(lambda: len(fake.calls) > calls + 6, "more rounds")
    assert fake.counts["mail"] == 2
    local.open_gate("a")
    app.wait_for(0)
    assert local.keys("start") == local.keys("end") == ["a"]


@pytest.mark.slow
@both
def test_a_new_dyno_with_a_removed_ones_name_takes_jobs(local, host, kind):
    app = host(kind)
    app.autoscale()
    for key in "ab":
        local.open_gate(key)
        app.send(key)
        local.wait_for("end", key, timeout=20)
        wait_until(lambda: not app.fake.counts["mail"] and not app.fake.alive(), "zero dynos")
    assert app.fake.history("mail") == [1, 0, 1, 0]


@pytest.mark.slow
@both
def test_a_job_on_a_dyno_that_the_platform_stops_is_handed_back_in_time(local, host, kind):
    app = host(kind, flags="--grace 10m")
    [job] = app.send("a")
    app.fake.set("mail", 1)
    local.wait_for("start")
    app.fake.set("mail", 0)
    [dyno] = app.fake.dynos.values()
    assert dyno.wait() == 0
    assert (job.state(), local.charges(job)) == ("ready", (0, 0))


@both
def test_a_workers_grace_fits_inside_the_platforms(local, host, kind):
    fake = host(kind, flags="--grace 10m").fake
    fake.set("mail", 1)
    [worker] = wait_until(lambda: live_workers(local.store.stats()), "the worker").values()
    assert worker.grace == 25
    assert "so the grace is 25 s" in fake.dynos[worker.name].log.read_text()


@pytest.mark.slow
@both
@pytest.mark.parametrize("fault", ["hang", "error"])
def test_a_pool_that_cant_be_scaled_alerts_and_holds_up_no_other(local, host, kind, fault):
    def fail(call):
        if b"mail" in call.path.encode() + call.data:
            echo = Reply(500, {"message": f"oops: {call.headers['Authorization']}"})
            return HANG if fault == "hang" else echo
        return None

    local.set_timing(PLATFORM_TIMEOUT=1)
    app = host(kind, runs=False)
    fake = app.fake
    fake.set("mail", 1)
    fake.fault = fail
    app.send(*"abc")
    runner = app.autoscale()
    [alert] = local.wait_for("firing", "platform")
    assert "The pool mail can't be scaled" in alert["summary"]
    local.shop.quick.enqueue()
    app.wait_for(1, URGENT)
    assert fake.history("mail") == [1]

    fake.fault = lambda call: None
    app.wait_for(3)
    local.wait_for("resolved", "platform")
    assert not runner.lines("count changed by hand")
    shown = runner.log.read_text() + alert["summary"] + json.dumps(local.store.all_records(""))
    assert not [secret for secret in (fake.token, *getattr(fake, "bearers", ())) if secret in shown]


@pytest.mark.slow
def test_operations_that_keep_failing_alert_and_are_not_blamed_on_a_person(local, host):
    app = host(FakeScalingo, runs=False)
    app.fake.failure = "no capacity"
    app.send("a")
    runner = app.autoscale()
    assert "no capacity" in local.wait_for("firing", "platform")[0]["summary"]
    app.fake.failure = None
    app.wait_for(1)
    runner.wait_for("platform is back")
    assert {line["pool"] for line in runner.lines("platform failed, retrying")} == {"mail"}
    assert not runner.lines("count changed by hand")


@mostly_heroku
def test_a_count_raised_by_hand_is_noticed_and_kept_for_a_cooldown(host, kind):
    app = host(kind, runs=False, cooldown=600)
    runner = app.autoscale()
    wait_until(app.decision, "a first decision")
    app.fake.set("mail", 2)
    line = runner.wait_for("count changed by hand")
    assert (line["pool"], line["from"], line["to"]) == ("mail", 0, 2)
    wait_until(lambda: "scaled by hand" in app.decision().reason, "the decision to say so")
    assert app.fake.writes() == []


@pytest.mark.slow
@both
def test_a_count_lowered_by_hand_is_put_back_while_jobs_wait(host, kind):
    app = host(kind, runs=False)
    app.send("a", "b")
    runner = app.autoscale()
    app.wait_for(2)
    calls = len(app.fake.calls)
    wait_until(lambda: len(app.fake.calls) > calls + 2, "the change to be seen")
    app.fake.set("mail", 0)
    runner.wait_for("count changed by hand")
    app.wait_for(2)
    assert app.fake.history("mail") == [2, 0, 2]


@mostly_heroku
def test_the_platforms_cap_is_shown_as_the_cause(local, host, kind):
    app = host(kind, runs=False)
    app.fake.cap = 2
    app.send(*"abc")
    app.autoscale()
    url = local.web()
    app.wait_for(2)
    wait_until(app.decision, "a decision, which is stored after the platform's call")
    wait_until(lambda: "all that the platform allows (3 wanted)" in app.decision().reason, "why")
    [cause] = httpx2.get(f"{url}api/queues/mail", trust_env=False).json()["queue"]["causes"]
    assert cause.startswith(f"At the platform's limit. {kind.name.title()}")
    assert app.decision().limit in local.cli("policy", "show", "--queue", "mail").stdout


@mostly_heroku
def test_a_dry_run_only_reads_and_once_scales_and_exits(local, host, kind):
    app = host(kind, runs=False)
    app.fake.set("mail", 1)
    app.send(*"abc")
    local.shop.quick.enqueue()
    assert "mail  1 -> 3" in app.once("--dry-run").stdout
    assert (app.fake.writes(), local.store.records("autoscaler/")) == ([], {})

    assert "mail  1 -> 3" in app.once().stdout
    app.wait_for(3), app.wait_for(1, URGENT)


@mostly_heroku
def test_once_fails_if_the_platform_refuses(host, kind):
    done = host(kind, runs=False).once(status=1, **{kind.token_variable: "revoked-token"})
    assert f"Check {kind.token_variable}" in done.stdout
    assert "revoked-token" not in done.stdout + done.stderr


@mostly_heroku
def test_a_missing_token_stops_it_at_once(host, kind):
    app = host(kind, runs=False)
    assert (
        f"set {kind.token_variable} to" in app.once(status=2, **{kind.token_variable: None}).stderr
    )
    assert app.fake.calls == []


@pytest.mark.slow
@both
def test_at_its_real_intervals_it_stays_well_inside_the_rate_limit(local, host, kind):
    local.set_timing(LEASE=10, HEARTBEAT=1, PLATFORM_POLL=4)
    app = host(kind, runs=False)
    fake = app.fake
    fake.minute, fake.takes = 60, 3
    app.send(*"abc")
    local.shop.quick.enqueue()
    app.autoscale()
    app.wait_for(3), app.wait_for(1, URGENT)
    wait_until(lambda: fake.calls[-1].at > fake.calls[0].at + 20, "a third of a minute")
    assert len(fake.calls) <= 15
    assert {call.status for call in fake.calls} <= {200, 202}
