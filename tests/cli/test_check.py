"""Comparing new code with the jobs that old code stored."""

import json

import pytest

from duly.model.changes import Insert, Move
from duly.model.jobs import Failure, Metadata, State
from duly.observe import compatibility
from duly.stores.urls import redact
from tests.support.commands import Commands

OLD = """
    app.queue("reports", within="1h")

    @app.job(within="5m")
    def charge(order: int, api_token: str = "", currency: str = "EUR") -> None: ...

    @app.job(queue="reports")
    def report() -> None: ...

    @app.job(within="90m")
    def tidy() -> None: ...
"""
NEW = """
    @app.job(within="5m")
    def charge(order: int, currency: str, api_token: int = 0) -> None: ...

    @app.job(within="5m")
    def report() -> None: ...
"""
CAREFUL = """
    app.queue("reports", within="1h")
    app.queue(within='90 minutes')

    @app.job(within="5m")
    def charge(currency: str = "EUR", order: int = 0, api_token: str = "") -> None: ...

    @app.job(within="5m", aliases=['shop.tidy'])
    def report() -> None: ...
"""


@pytest.fixture
def stocked(project):
    shop = project.deploy(OLD)
    project.app.enqueue_many(shop.charge.prepare(n) for n in range(1500))
    shop.charge.with_options(delay="1d").enqueue(1)
    shop.charge.enqueue(1, "hunter2-token", "EUR")
    shop.report.enqueue()
    project.store.apply([Move(shop.tidy.enqueue().id, 1, State.DEAD)])
    project.app.schedule("nightly", shop.tidy.prepare(), "0 3 * * *")
    return project


def test_each_mismatch_is_named_with_its_counts_and_its_fix(stocked):
    stocked.deploy(NEW)
    before = stocked.store.stats().queues
    found = json.loads(Commands(stocked.app).cli("check", "--json", status=1).stdout)
    assert found["checked"] == 1504
    assert [(it["job"], it["kind"], it["counts"]) for it in found["problems"]] == [
        ("shop.charge", "arguments", {"ready": 1}),
        ("shop.charge", "arguments", {"scheduled": 1, "ready": 1500}),
        ("shop.report", "queue_gone", {"ready": 1}),
        ("shop.tidy", "unknown_job", {"schedules": 1}),
        ("shop.tidy", "queue_gone", {"dead": 1}),
        ("shop.tidy", "unknown_job", {"dead": 1}),
    ]
    text = Commands(stocked.app).cli("check", status=1).stdout
    assert "shop.charge on within_5_minutes: 1 scheduled, 1,500 ready" in text
    for advice in ("'currency' is missing", "aliases=['shop.tidy']", "(within='90 minutes')"):
        assert advice in text
    assert "hunter2" not in text
    assert stocked.store.stats().queues == before

    stocked.deploy(CAREFUL)
    store = redact(stocked.app._core.url)
    assert (
        Commands(stocked.app).cli("check").stdout
        == f"Checked 1,504 jobs in {store}, and found no problems.\n"
    )


def test_what_no_code_could_run_is_not_blamed_on_this_code(local):
    aside = Metadata(failures=[Failure(0, "unreadable", "It is a pickle.")]).dump()
    local.store.apply(
        [
            Insert("aside", "within_5_seconds", "celery/mail/send", meta=aside),
            Insert("corrupt", "within_5_seconds", "shop.quick", b"\xff"),
            Insert("nameless", "within_5_seconds", "", b"{}"),
        ]
    )
    assert Commands(local.app).json("check")["problems"] == []
    assert "Set aside: 1 message" in Commands(local.app).cli("check").stdout


def test_an_empty_store_may_be_the_wrong_one(local):
    assert "check DULY_URL" in Commands(local.app).cli("check").stdout


def test_a_queue_that_fills_faster_than_it_is_read_does_not_hold_the_check(local):
    local.shop.quick.enqueue()
    found = compatibility.compare(local.app._core, lambda *_: local.shop.quick.enqueue())
    assert found.checked < 100


def test_a_brokers_jobs_are_said_to_be_unchecked_and_the_broker_is_left_alone(local):
    text = local.cli("check", DULY_QUEUE_WITHIN_5_SECONDS_URL="amqp://127.0.0.1:1").stdout
    assert "Not checked: jobs that are on the brokers of within_5_seconds." in text
