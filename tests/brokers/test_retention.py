"""SQS deletes a message that has waited too long. Duly moves it first, or says that it couldn't."""

import json
import time
import types

import pytest

import duly
from duly.admin.overview import explain, queue_overviews
from duly.admin.queues import pause, resume
from duly.brokers import retention
from duly.brokers.upkeep import BrokerUpkeep
from duly.observe.alerts import conditions
from tests.support.sqs import SqsServer
from tests.support.waiting import wait_until

DAY = 86400
QUEUE = "within_5_seconds"


@pytest.fixture
def sqs(monkeypatch):
    with SqsServer() as server:
        server.apply(monkeypatch)
        yield server


@pytest.fixture
def on_queue(sqs, local, put_on):
    def put(name="jobs", waived=False, **attributes):
        sqs.create(name, **attributes)
        url = sqs.url_of(name) + "&durable=false" * waived
        return put_on(local, url, [QUEUE.upper()]).shop

    return put


def fill(project, count, **options):
    keys = [str(n) for n in range(count)]
    project.app.enqueue_many(map(project.shop.quick.with_options(**options).prepare, keys))
    return keys


def dead_letter_queue(sqs, **attributes):
    target = sqs.create("dead", **attributes)
    return json.dumps({"deadLetterTargetArn": target, "maxReceiveCount": 5})


def after_upkeep(project):
    core = project.app._core
    if not hasattr(project.shop, "upkeep"):
        project.shop.upkeep = BrokerUpkeep(core.store, core.brokers)
    project.shop.upkeep.run_once()
    return project.queue()


def troubles(project):
    after_upkeep(project)
    stats = project.app._core.metrics.stats()
    it = next(it for it in queue_overviews(project.app._core, stats) if it.queue.name == QUEUE)
    found = {t.kind: t.summary for t in conditions.of_queue(project.store, it, stats.now)}
    return found, " ".join(explain(it))


def test_the_fake_deletes_what_has_outlived_its_retention(sqs, local, on_queue):
    on_queue().quick.enqueue()
    sqs.age("jobs", 4 * DAY - 60)
    assert len(sqs.bodies("jobs")) == 1
    sqs.age("jobs", 60)
    assert (local.queue().ready, sqs.bodies("jobs")) == (0, [])


@pytest.mark.parametrize("short", ["jobs", "dead"])
def test_a_short_retention_is_refused_unless_waived(sqs, local, on_queue, put_on, short):
    kept = {name: 60 if name == short else 4 * DAY for name in ("jobs", "dead")}
    policy = dead_letter_queue(sqs, MessageRetentionPeriod=kept["dead"])
    shop = on_queue(MessageRetentionPeriod=kept["jobs"], RedrivePolicy=policy)
    with pytest.raises(duly.Unavailable, match=rf"{short} deletes .* 60 seconds.*durable=false"):
        shop.quick.enqueue()
    assert sqs.bodies("jobs") == []
    assert "MessageRetentionPeriod" in local.refusal("migrate", status=1)
    put_on(local, sqs.url_of("jobs", durable="false"), [QUEUE.upper()]).shop.quick.enqueue()
    assert len(sqs.bodies("jobs")) == 1


@pytest.mark.parametrize("watcher", ["its worker", "another queue's worker", "the dashboard"])
def test_an_old_backlog_is_saved_by_whichever_process_is_up(sqs, local, on_queue, watcher):
    on_queue()
    pause(local.store, QUEUE)
    keys = fill(local, 45)
    sqs.age("jobs", 3 * DAY - 600)
    if watcher == "the dashboard":
        local.web()
    else:
        local.worker("-q", QUEUE if watcher == "its worker" else "within_5_minutes")
    wait_until(lambda: not sqs.bodies("jobs"), "the backlog to move")
    row = local.queue()
    assert (row.ready, row.expiring, local.keys("end")) == (45, "", [])
    if watcher == "its worker":
        resume(local.store, QUEUE)
        local.wait_for("end", count=45)
        assert sorted(local.keys("end"), key=int) == keys


@pytest.mark.slow
def test_a_backlog_that_grows_old_under_a_busy_worker_is_saved_in_order(sqs, local, on_queue):
    shop = on_queue("jobs.fifo", waived=True, MessageRetentionPeriod=60)
    local.worker("-c", "1")
    shop.gated.enqueue("busy")
    local.wait_for("start")
    keys = fill(local, 60, group="a")
    sqs.age("jobs.fifo", 35)
    wait_until(lambda: not sqs.bodies("jobs.fifo"), "the backlog to leave")
    local.open_gate()
    local.wait_for("end", count=61)
    assert local.keys("end") == ["busy", *keys]


def test_young_jobs_stay_on_the_broker(sqs, local, on_queue):
    on_queue()
    fill(local, 30)
    sqs.age("jobs", 3 * DAY - 600)
    fill(local, 100)
    assert (local.queue().ready, len(sqs.bodies("jobs"))) == (130, 130)
    assert after_upkeep(local).ready == 130
    assert 80 <= len(sqs.bodies("jobs")) <= 100


def test_old_jobs_that_cannot_be_moved_are_a_cause_and_an_alert(sqs, local, on_queue):
    on_queue()
    fill(local, 5)
    sqs.age("jobs", 3 * DAY)
    # It may receive, and so learns their age, but is then refused.
    sqs.fail("ReceiveMessage", "AccessDeniedException", 403, skip=1)
    pause(local.store, QUEUE)
    alerts, words = troubles(local)
    for text in (alerts["expiring"], words, local.queue().expiring):
        assert "can't be moved" in text
        assert "Allow sqs:ReceiveMessage" in text
    sqs.heal()
    wait_until(lambda: not after_upkeep(local).expiring, "the cause to go")
    assert (local.queue().ready, sqs.bodies("jobs")) == (5, [])


def test_a_dead_letter_queue_that_cannot_be_emptied_is_a_cause(sqs, local, on_queue):
    on_queue(RedrivePolicy=dead_letter_queue(sqs))
    sqs.client().send_message(QueueUrl=f"{sqs.endpoint}/{sqs.account}/dead", MessageBody="x")
    sqs.deny("ReceiveMessage", queue="dead")
    assert "dead-letter queue" in troubles(local)[0]["expiring"]


def test_a_backlog_that_expired_with_nothing_up_is_reported(sqs, local, on_queue, monkeypatch):
    on_queue()
    fill(local, 8)
    assert (after_upkeep(local).ready, local.queue().expiring) == (8, "")
    sqs.age("jobs", 5 * DAY)
    later = types.SimpleNamespace(time=lambda: time.time() + 5 * DAY, monotonic=time.monotonic)
    monkeypatch.setattr(retention, "time", later)
    local.deploy()
    assert "may have deleted up to 7 jobs" in troubles(local)[0]["expiring"]
    assert "may have deleted" in local.cli("status").stderr
