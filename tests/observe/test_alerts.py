import signal

import pytest
from msgspec.structs import replace

import duly
from duly.admin.overview import list_reports
from duly.admin.queues import pause
from duly.autoscale.controller import journal
from duly.features.workflows.held import Tour
from duly.observe.alerts import delivery
from duly.observe.alerts.hooks import alert_hooks
from duly.observe.alerts.monitor import Monitor
from tests.support.servers import PASSWORD
from tests.support.waiting import wait_until

QUEUE = "within_5_minutes"
SLOW_STORES = [
    pytest.param(it, marks=pytest.mark.slow) for it in ("redis", "postgres", "mysql", "mongodb")
]


class Monitors:
    """Two monitors, as there are when the dashboard and the autoscaler both run."""

    def __init__(self, desk):
        self.desk, self.heard, self.job = desk, [], desk.job(within="5m")
        desk.app.on("alert")(self.heard.append)
        self._monitors = Monitor(desk.core), Monitor(desk.core)

    def after(self, seconds, scaled=None):
        desk = self.desk
        desk.clock.advance(seconds)
        if scaled:
            current, most = scaled
            entry = journal.Entry(
                desk.clock(), QUEUE, "deadline", current, current, "", 0, 30, 10, 0, most, []
            )
            desk.store.apply(journal.puts(entry))
        for monitor in self._monitors:
            monitor.check_queues()
            for name, hook in alert_hooks(desk.core).items():
                delivery.deliver(desk.store, name, hook)
        self.latest, self.heard[:] = [*self.heard], []
        return sorted(f"{a.kind} {a.status}" for a in self.latest)


@pytest.fixture
def watch(desk):
    return Monitors(desk)


def test_an_incident_is_told_once_and_resolved_once(desk, watch):
    watch.job.enqueue()
    assert watch.after(0) == watch.after(29) == []
    assert watch.after(2) == ["no_workers firing"]
    assert watch.after(210) == ["at_risk firing"]
    assert watch.after(60) == ["late firing"]
    assert watch.after(600) == []
    desk.run()
    assert watch.after(0) == watch.after(9) == []
    assert watch.after(1) == ["at_risk resolved", "late resolved", "no_workers resolved"]
    assert (watch.after(60), desk.store.records("alert/")) == ([], {})


def test_a_pool_that_waits_on_purpose_pages_nobody_until_it_is_stuck(watch):
    watch.job.enqueue()
    assert watch.after(280, scaled=(0, 2)) == []
    assert watch.after(1, scaled=(2, 2)) == ["at_risk firing"]
    assert watch.after(10, scaled=(2, 2)) == ["at_max firing"]


def test_paused_and_blocked_jobs_page_nobody(desk, watch):
    watch.job.enqueue(), pause(desk.store, QUEUE)
    desk.job(name="limited", limits=[duly.Concurrency(1)]).enqueue()
    assert watch.after(3600) == []


def test_parked_jobs_are_an_alert_unless_a_deploy_soon_releases_them(desk, watch):
    desk.another().job(name="new", within="5m").enqueue(), desk.run()
    assert watch.after(0) == watch.after(29) == []
    assert watch.after(2) == ["parked firing"]
    desk.job(name="new", within="5m"), desk.scheduler.unparker.sweep([QUEUE]), desk.run()
    assert watch.after(0) + watch.after(10) == ["parked resolved"]


def test_a_workflow_behind_a_cancelled_step_is_an_alert(desk, watch):
    flow = desk.app.workflow()
    flow.add(watch.job.prepare(), after=flow.add(watch.job.prepare()))
    started, tour = flow.start(), Tour(desk.store)
    started.steps()[0].cancel(), tour.step()
    assert watch.after(0) + watch.after(10) == ["held_flow firing"]
    started.cancel()
    assert watch.after(0) + watch.after(10) == ["held_flow resolved"]
    tour.step()
    assert desk.leftovers() == []


@pytest.mark.parametrize(("end", "why"), [("cancelled", "by hand"), ("expired", "expired")])
def test_a_workflow_that_fails_with_no_dead_letter_is_an_alert(desk, watch, end, why):
    flow = desk.app.workflow("import")
    part = flow.add(watch.job.with_options(expires="1s").prepare())
    flow.add(watch.job.prepare(), after=part, on_failure=True)
    flow.start()
    part.cancel("by hand") if end == "cancelled" else desk.claim(after=2)
    desk.drain()
    assert watch.after(0) == ["failed_flow firing"]
    [report] = list_reports(desk.core, desk.store.stats())
    for text in (watch.latest[0].summary, report.causes[-1]):
        assert all(it in text for it in ("import", why, f"duly flows show {flow.id}"))
    assert watch.after(800) == []
    assert watch.after(101) + watch.after(10) == ["failed_flow resolved"]


def test_retries_that_stay_held_are_an_alert(desk, watch):
    job = desk.job(name="failing", within="5m", retry=duly.Retry(backoff="1s"))
    desk.app.enqueue_many(map(job.prepare, range(20)))
    desk.run(error=OSError()), desk.run(after=2)
    assert watch.after(0) + watch.after(30) == ["retries_held firing"]
    assert "20 blocked in all" in watch.latest[0].summary


def test_many_dead_letters_are_one_alert_and_old_ones_hide_no_new_one(desk, watch):
    desk.app.enqueue_many(map(watch.job.prepare, range(100)))
    desk.finish(*desk.claim(50), error=duly.Abort())
    assert watch.after(1) == ["dead firing"]
    desk.run(error=duly.Abort())
    assert watch.after(1) == watch.after(900) == []
    assert watch.after(10) == ["dead resolved"]
    watch.job.enqueue(), desk.run(error=duly.Abort())
    assert watch.after(7200) == ["dead firing"]


def test_a_failing_hook_is_retried_in_order_and_holds_up_no_other(desk):
    late, broken = [], [True]

    @desk.app.on("alert")
    async def flaky(alert):
        if broken:
            raise OSError
        late.append(alert.status)

    watch = Monitors(desk)
    handle = watch.job.enqueue()
    assert watch.after(0) + watch.after(31) == ["no_workers firing"]
    handle.cancel(), watch.after(1)
    assert (watch.after(10), late) == (["no_workers resolved"], [])
    broken.clear()
    assert (watch.after(60), late) == ([], ["firing", "resolved"])


def test_a_watcher_with_no_hooks_swallows_no_alert(desk, watch):
    other = desk.another()
    other.job(within="5m")
    hookless, handle = Monitor(other.core), watch.job.enqueue()
    desk.clock.advance(301), hookless.check_queues()
    assert watch.after(0) == ["late firing"]
    handle.cancel(), hookless.check_queues(), desk.clock.advance(10), hookless.check_queues()
    assert watch.after(0) == ["late resolved"]


def test_a_short_gap_in_workers_behind_a_backlog_pages_nobody(watch):
    watch.job.enqueue()
    assert watch.after(120) == watch.after(5) == []


@pytest.mark.slow
def test_a_store_that_takes_no_writes_is_reported(project_on, own_redis, receiver):
    server = own_redis()
    project = project_on(server.url)
    alerting(project, receiver), project.web()
    with server.client() as client:
        client.config_set("min-replicas-to-write", 1)
    wait_until(lambda: receiver.statuses("unreachable"), "the alert on the store")


ALERT = duly.Alert("duly/shop/dead/q", "dead", "firing", "warning", "<!channel> & " * 99, "q", 1)


def test_each_service_gets_what_it_accepts(receiver):
    duly.Slack(f"{receiver.url}/slack")(ALERT)
    pager = duly.PagerDuty("k" * 32, url=f"{receiver.url}/v2/enqueue")
    pager(ALERT), pager(replace(ALERT, status="resolved"))
    slack, trigger, resolve = receiver.accepted
    assert slack["text"].startswith("Warning: &lt;!channel&gt; &amp; ")
    assert (trigger["event_action"], resolve["event_action"]) == ("trigger", "resolve")
    assert trigger["dedup_key"] == resolve["dedup_key"] == ALERT.key


@pytest.mark.parametrize("status", [302, 400, 429, 500])
def test_only_a_success_counts_and_no_error_shows_the_url(receiver, status):
    receiver.failures.append(status)
    with pytest.raises(duly.Error, match=f"status {status}") as caught:
        duly.Webhook(f"{receiver.url}/{PASSWORD}")(ALERT)
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize("url", ["", None, "file:///tmp/x", f"http://me:{PASSWORD}@localhost/"])
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(duly.InvalidJob, match="needs an http") as caught:
        duly.Slack(url)
    assert PASSWORD not in str(caught.value)


def alerting(project, receiver):
    return project.deploy(f"""
        app.on("alert")(duly.Webhook({receiver.url!r}))
        urgent = app.job(within="1s", name="urgent", limits=[duly.Concurrency(1)])(lambda: None)
    """)


@pytest.mark.slow
def test_alerts_fire_with_every_worker_dead_and_survive_a_failed_delivery(project, receiver):
    shop, receiver.failures = alerting(project, receiver), [503, 503, 503]
    project.worker().signal(signal.SIGKILL, everyone=True)
    project.web(), project.web()
    shop.urgent.enqueue()
    wait_until(lambda: receiver.statuses("late") and receiver.statuses("no_workers"), "alerts")
    project.worker()
    wait_until(lambda: "resolved" in receiver.statuses("late"), "the all-clear")
    assert receiver.statuses("late") == ["firing", "resolved"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["web", "autoscale", "run"])
def test_a_store_that_fills_or_goes_down_is_reported(project_on, own_redis, receiver, command):
    server = own_redis()
    project = project_on(server.url)
    alerting(project, receiver)
    watcher = project.start(command)
    with server.client() as client:
        client.setrange("ballast", 40 * 2**20, "x")
        client.config_set("maxmemory", int(client.info()["used_memory"] / 0.95))
    wait_until(lambda: receiver.statuses("memory"), "the alert on memory")
    server.stop()
    wait_until(lambda: receiver.statuses("unreachable"), "the alert on the store")
    watcher.wait_for("store unavailable, retrying")
    assert server.start()
    wait_until(
        lambda: len(receiver.statuses("memory") + receiver.statuses("unreachable")) == 4,
        "both to end",
    )
    app = f"duly/{project.namespace}/{project.store.record('store-id')}"
    assert {alert["key"] for alert in receiver.accepted} == {
        f"{app}/{kind}/store" for kind in ("memory", "unreachable")
    }


@pytest.mark.parametrize("url", ["sqlite", *SLOW_STORES], indirect=True)
def test_a_drill_reports_the_delivery_and_restores_the_queue(project, receiver):
    shop = alerting(project, receiver)
    project.worker(), project.web()
    outcome = project.json("drill", QUEUE, "--yes")
    assert 0 <= outcome["fired"] <= outcome["delivered"]["Webhook"] <= outcome["held"]
    assert (outcome["canaries_ran"], project.queue(QUEUE).paused) == (3, False)
    alert = next(a for a in receiver.accepted if a["kind"] == "late")
    assert "drill" in alert["summary"]
    assert alert["app"] == outcome["app"]
    assert alert["summary"].startswith(f"[shop ({project.namespace}) at ")
    shop.bulk.enqueue(), project.wait_for("end")
    wait_until(lambda: "resolved" in receiver.statuses("late"), "the all-clear")
    project.wait_clean()


@pytest.mark.slow
def test_a_drills_hold_is_no_demand_and_lapses_if_the_drill_is_killed(project):
    drill = project.start("drill", QUEUE, "--yes")
    wait_until(lambda: project.queue(QUEUE).drill, "the hold")
    project.shop.bulk.enqueue()
    assert project.json("autoscale", "--dry-run", "--once")["decisions"][1]["workers"] == 0
    drill.kill()
    project.worker(), project.wait_for("end"), project.wait_clean()


def test_a_drill_asks_first_keeps_a_pause_and_fails_if_nobody_is_told(local):
    assert "--yes" in local.refusal("drill", QUEUE)
    assert not local.store.stats().queues
    said = local.cli("drill", QUEUE, "--yes", "--hold", "0.5s", status=1).stdout
    assert ("No alert fired" in said, local.queue(QUEUE).ready) == (True, 0)
    pause(local.store, QUEUE)
    assert "is paused" in local.refusal("drill", QUEUE, "--yes", status=1)
    assert local.queue(QUEUE).paused
