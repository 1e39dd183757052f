"""Whichever process is up sends the alerts and does the upkeep."""

import json
import re
import signal
import subprocess
import sys

import httpx2
import pytest

import duly
from duly.features.circuit_breaker import Breaker
from duly.features.limits.admission import UNKNOWN_GRACE
from duly.model.changes import Insert, Put
from duly.model.jobs import State
from duly.model.keys import BREAKER_OPEN, WATCHER
from duly.observe.watcher import Watcher
from duly.stores.protocol import Lease
from duly.stores.records import dump
from duly.stores.workers import Worker
from duly.worker.maintenance.scheduler import Scheduler
from duly.worker.maintenance.upkeep import Upkeep
from tests.support.project import Running
from tests.support.waiting import wait_until

URGENT, BULK = "within_5_seconds", "within_5_minutes"
SENDING = "this process now sends the alerts"
in_memory = pytest.mark.parametrize("make_store", ["memory"], indirect=True)


def parked(job_id, name, queue=URGENT):
    return Insert(job_id, queue, name, b"{}", lane=f"parked/{queue}/{name}")


def test_a_limited_job_whose_name_left_the_code_is_parked_though_no_worker_was_up(desk):
    handle = desk.another().job(name="gone", limits=[duly.Concurrency(1)]).enqueue()
    desk.job()
    upkeep = Upkeep(desk.core, Scheduler(desk.core))
    upkeep.step(), desk.clock.advance(UNKNOWN_GRACE), upkeep.step()
    assert handle.state() == "ready"
    desk.run()
    assert desk.store.job(handle.id).lane.startswith("parked/")


@in_memory
def test_what_workers_do_themselves_is_left_to_their_code(desk):
    desk.job(), desk.job(name="bulk", within="5m", cron="* * * * *")
    desk.store.apply([parked("served", "job"), parked("unserved", "bulk", BULK)])
    info = dump(Worker("w", "host", 1, [URGENT], slots=1))
    desk.store.heartbeat([Lease("w", 1000, info, new=True)])
    upkeep = Upkeep(desk.core, Scheduler(desk.core))
    upkeep.step(), desk.clock.advance(60), upkeep.step()
    counts = {name: it.counts for name, it in desk.store.stats().queues.items()}
    assert counts == {URGENT: {State.BLOCKED: 1}, BULK: {State.READY: 1}}


@in_memory
@pytest.mark.parametrize("may_enqueue", [True, False])
def test_cron_ticks_with_no_worker_unless_the_dashboard_is_read_only(desk, may_enqueue):
    desk.job(cron="* * * * *")
    upkeep = Upkeep(desk.core, Scheduler(desk.core))
    upkeep.may_enqueue = may_enqueue
    upkeep.step(), desk.clock.advance(60), upkeep.step()
    assert bool(desk.store.stats().queues) == may_enqueue


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--read-only"]])
def test_nothing_stays_for_ever_with_only_the_dashboard_up(local, own_redis, flags):
    sidekiq = own_redis()
    shop = local.deploy(f"""
        limited = app.job(within="5s", name="limited", limits=[duly.Concurrency(1)])(lambda: None)
        app.consume(duly.Sidekiq({sidekiq.url!r}), queues=["mail"], jobs={{"Bulk": bulk}})
    """)
    breaker = Put(BREAKER_OPEN + "shop.quick", dump(Breaker(URGENT, local.store.now() - 60)))
    retry = Insert("held", URGENT, "shop.quick", b"{}", lane="held/0 shop.quick")
    local.store.apply([breaker, retry, parked("parked", "shop.quick")])
    shop.limited.enqueue()
    with sidekiq.client() as client:
        client.lpush("queue:mail", json.dumps({"class": "Bulk", "args": [], "jid": "a" * 24}))
    url = local.web(*flags)
    wait_until(lambda: local.queue(URGENT).ready == 3, "the blocked jobs to be released")
    if flags:
        assert local.queue(BULK).ready == 0
        httpx2.get(f"{url}api/scale/{BULK}", timeout=30)
    wait_until(lambda: local.queue(BULK).ready == 1, "the message to be moved")


def alerting(project, receiver, extra=""):
    return project.deploy(f"\napp.on('alert')(duly.Webhook({receiver.url!r}))\n{extra}")


@pytest.mark.slow
def test_one_of_many_workers_sends_each_alert_and_another_takes_over(
    project_on, own_redis, receiver
):
    project = project_on((server := own_redis()).url)
    alerting(project, receiver)
    workers = project.workers(3, "-q", URGENT)
    project.store.apply([Insert("a", URGENT, "gone", b"{}")])
    wait_until(lambda: receiver.statuses("parked"), "the alert")
    [first] = [worker for worker in workers if worker.lines(SENDING)]
    first.signal(signal.SIGKILL, everyone=True)
    project.cli("jobs", "cancel", "a")
    wait_until(lambda: "resolved" in receiver.statuses("parked"), "the all-clear")
    assert receiver.statuses("parked") == ["firing", "resolved"]

    server.stop()
    wait_until(lambda: receiver.statuses("unreachable"), "the alert on the store")
    assert server.start()
    wait_until(lambda: "resolved" in receiver.statuses("unreachable"), "the all-clear")
    assert receiver.statuses("unreachable") == ["firing", "resolved"]


@pytest.mark.slow
def test_workers_leave_the_alerts_to_a_dashboard_that_has_their_hooks(local, receiver):
    hookless = local.start("web")
    wait_until(lambda: local.store.records(WATCHER), "its lease")
    alerting(local, receiver)
    web = local.start("web")
    wait_until(lambda: len(local.store.records(WATCHER)) == 2, "its lease")
    worker = local.worker()
    local.shop.quick.enqueue(), local.wait_for("end")
    assert not worker.lines(SENDING)
    web.stop(), worker.wait_for(SENDING)
    assert hookless.process.poll() is None


@in_memory
def test_a_dashboard_takes_over_from_a_worker_that_has_no_hook_to_alert(desk, monkeypatch):
    monitors = []
    monkeypatch.setattr(Upkeep, "start", lambda _: None)
    monkeypatch.setattr(Upkeep, "stop", lambda _: None)
    monkeypatch.setattr("duly.observe.alerts.monitor.Monitor.start", lambda it: monitors.append(it))
    workers = [Watcher(desk.core, stands_by=True, is_worker=True) for _ in range(2)]
    dashboards = [Watcher(desk.core, stands_by=True) for _ in range(2)]

    def watching(watchers):
        return [watcher.step() is not None for watcher in watchers]

    assert (watching(workers), monitors) == ([True, False], [])
    for _ in range(2):
        assert watching(dashboards + workers) == [True, False, False, False]
    assert len(monitors) == 1


MOUNTED = """
app.job(within="5m", name="known")(lambda: None)
from starlette.applications import Starlette
site = Starlette()
site.mount("/jobs", duly.dashboard(app, auth=lambda request: True))
if __name__ == "__main__":
    import uvicorn
    uvicorn.run(site, host="127.0.0.1", port=0)
"""
SERVERS = {
    "uvicorn": "-m uvicorn shop:site --host=127.0.0.1 --port=0",
    "script": "shop.py",
    "forking": "-m gunicorn shop:site --preload --workers=2 -k uvicorn.workers.UvicornWorker "
    "--bind=127.0.0.1:0 --no-control-socket",
}


@pytest.mark.slow
@pytest.mark.parametrize("server", SERVERS)
def test_a_mounted_dashboard_alone_sends_alerts_and_does_the_upkeep(local, receiver, server):
    alerting(local, receiver, MOUNTED)
    local.store.apply([parked("a", "gone"), parked("b", "known", BULK)])
    command = [sys.executable, *SERVERS[server].split()]
    with (log := local.folder / "site.log").open("a") as output:
        process = subprocess.Popen(
            command, cwd=local.folder, env=local.environment(), stdout=output, stderr=output
        )
    local.running.append(Running(process, log))
    if server == "forking":
        found = wait_until(lambda: re.search(r"http://[\d.]+:\d+\s", log.read_text()), "a URL")
        httpx2.get(f"{found[0].strip()}/jobs/healthz", timeout=30)
    wait_until(lambda: receiver.statuses("parked"), "the alert")
    assert local.queue(BULK).ready == 1


def test_a_dashboard_that_is_only_imported_or_tested_starts_no_thread(local, monkeypatch):
    from starlette.testclient import TestClient

    monkeypatch.setattr("duly.web.mounted.PeriodicTask", None)
    browser = TestClient(duly.dashboard(local.app, auth=lambda _: True))
    assert browser.get("/").status_code == 200
