"""What the overview, the API and `duly status` say of alerts and pauses."""

import html
import re

import pytest

import duly
from duly.model.changes import Insert, Put
from duly.model.keys import PAUSED
from duly.observe.alerts.monitor import Monitor
from duly.runtime import timing
from duly.stores.protocol import Lease, ServerMetrics
from duly.stores.records import dump
from duly.stores.workers import Worker
from tests.support.commands import Commands

pytestmark = pytest.mark.parametrize("make_store", ["memory", "sqlite"], indirect=True)
QUEUE = "within_5_seconds"


def watch(desk):
    monitor = Monitor(desk.core)
    monitor.check_store(), monitor.check_queues()


@pytest.fixture
def alerts(desk, visitor):
    """The summaries by kind, once the page, the API and the command are seen to agree on them."""

    def read(key="alerts"):
        commands, found = Commands(desk.app), visitor.data("/overview")[key]
        assert found == visitor.data("/queues")[key] == commands.json("status")[key]
        page, printed = visitor.get("/").text, " ".join(commands.cli("status").stdout.split())
        assert all(it["summary"] in page and it["summary"] in printed for it in found)
        return {alert["kind"]: alert["summary"] for alert in found}

    return read


def test_the_status_says_when_nothing_watches_for_alerts(desk):
    desk.job()
    assert "Alerts are not watched" in Commands(desk.app).cli("status").stdout
    watch(desk)
    assert "Alerts are not watched" not in Commands(desk.app).cli("status").stdout


def test_an_open_alert_has_its_current_count_and_cause(desk, visitor, alerts):
    job = desk.job()
    job.enqueue(), desk.run(error=duly.Abort("first"))
    watch(desk), desk.clock.advance(1)
    job.enqueue(), job.enqueue(), desk.run(error=duly.Abort("second"))
    assert alerts() == {"dead": f"{QUEUE} has 3 dead letters. The latest is job: Abort: second"}
    assert "1 open alert<" in visitor.get("/").text


def test_an_alert_follows_a_pause_and_a_resume_at_once(desk, visitor, alerts):
    job = desk.job()
    job.enqueue(), desk.clock.advance(4.5), watch(desk)
    assert set(alerts()) == {"at_risk"}
    desk.store.apply([Put(PAUSED + QUEUE, "drill 1")]), desk.clock.advance(2), watch(desk)
    assert list(alerts()) == ["late"]
    assert "A drill is holding it" in alerts()["late"]
    visitor.act(f"/queues/{QUEUE}/pause")
    assert alerts() == {}
    visitor.act(f"/queues/{QUEUE}/resume"), job.enqueue()
    assert "the oldest of 2 waiting jobs" in alerts()["late"]
    assert "No workers serve it" in alerts()["late"]
    assert "paused" not in visitor.get("/").text.lower()


def test_an_alert_is_not_open_once_its_watcher_is_gone(desk, visitor, alerts):
    desk.job().enqueue(), desk.clock.advance(6), watch(desk)
    assert (list(alerts()), alerts("unwatched_alerts")) == (["late"], {})
    desk.clock.advance(16)
    assert (alerts(), list(alerts("unwatched_alerts"))) == ({}, ["late"])
    assert "Alerts are not watched" in visitor.get("/").text
    desk.drain()
    assert alerts() == alerts("unwatched_alerts") == {}


def test_the_alert_of_a_queue_that_is_gone_is_not_open(desk, alerts):
    old = desk.another()
    old.job(within="1s").enqueue(), desk.clock.advance(2), watch(old)
    desk.job(), old.drain()
    assert alerts() == alerts("unwatched_alerts") == {}


def test_a_store_that_is_nearly_full_is_among_the_open_alerts(desk, alerts, monkeypatch):
    server = ServerMetrics(95, 100)
    monkeypatch.setattr(desk.store, "server_metrics", lambda: server)
    monkeypatch.setattr(timing, "ALERT_CALM", 0)
    monitor = Monitor(desk.core)
    desk.job(), monitor.check_store(), monitor.check_store()
    server = ServerMetrics(98, 100)
    assert "uses 98%" in alerts()["memory"]
    server = ServerMetrics(10, 100)
    assert alerts() == {}


def test_pausing_and_resuming_say_when_there_was_nothing_to_do(desk, visitor):
    desk.job(), desk.app.queue(f"{QUEUE}_too"), visitor.act(f"/queues/{QUEUE}_too/pause")
    verbs = "resume", "pause", "pause", "resume"
    assert [visitor.act(f"/queues/{QUEUE}/{verb}")["message"] for verb in verbs] == [
        f"{QUEUE} was not paused.",
        f"Paused {QUEUE}. Its running jobs will finish.",
        f"{QUEUE} was already paused.",
        f"Resumed {QUEUE}.",
    ]


def test_a_held_flow_is_linked_and_its_commands_are_set_as_code(desk, visitor):
    job, flow = desk.job(name="<b>`job"), desk.app.workflow()
    flow.add(job.prepare(), after=flow.add(job.prepare()))
    flow.start(), desk.run(error=duly.Abort())
    for path in ("/", f"/queues/{QUEUE}"):
        page = visitor.get(path).text
        assert f"<code>duly flows cancel {flow.id}</code>" in page
        assert "&lt;b&gt;`job" in page
        assert 'href="/flows?state=held"' in page


def test_a_name_in_the_statistics_links_to_the_jobs_of_just_that_name(desk, visitor):
    desk.keeps_history = True
    short, longer = (desk.job(name=name).enqueue() for name in ("send", "send_later"))
    desk.run(error=duly.Abort())
    link = re.search(r'href="([^"]+)">send</a>', visitor.get("/stats").text)[1]
    page = visitor.get(html.unescape(link)).text
    assert (short.id in page, longer.id in page) == (True, False)


def test_a_queue_with_no_target_is_not_said_to_be_on_time(desk, visitor):
    worker = dump(Worker("w", "host", 1, ["default"], slots=1))
    desk.store.heartbeat([Lease("w", 10**6, worker, new=True)])
    desk.store.apply([Insert("a", "default", "job", b"{}")]), desk.clock.advance(7200)
    for path in ("/", "/queues/default"):
        page = visitor.get(path).text
        assert (">no target<" in page, re.findall(r">on time<|starting on time", page)) == (
            True,
            [],
        )
