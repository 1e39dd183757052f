"""Schedules, keys, limits and workflows that are refused before anything is stored."""

from datetime import datetime

import pytest

import duly
from duly import Concurrency, Cron, Rate, Unique
from duly.features import workflows


@pytest.fixture
def app(tmp_path):
    return duly.App(f"sqlite:///{tmp_path}/duly.db")


def charge(order_id: int, note: str = "") -> None: ...


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda: {"unique": ("order",)},
            "no argument 'order', which unique names. It has order_id",
        ),
        (lambda: {"unique": Unique(key="id")}, "no argument 'id'"),
        (lambda: {"unique": 1}, "must name arguments"),
        (lambda: {"unique": Unique(until="later")}, "'start' or 'end'"),
        (lambda: {"fair_by": "tenant"}, "no argument 'tenant'"),
        (lambda: {"limits": [Concurrency(1, key="account")]}, "no argument 'account'"),
        (lambda: {"limits": [Concurrency(0)]}, "whole number from 1"),
        (lambda: {"limits": [Rate(0, per="1s")]}, "whole number from 1"),
        (lambda: {"limits": [Rate(1.5, per="1s")]}, "whole number from 1"),
        (lambda: {"limits": [Rate(1, per=0)]}, "per"),
        (lambda: {"limits": [Rate(1, per=1, name="")]}, "can't name a limit"),
        (lambda: {"limits": [5]}, "must list"),
        (lambda: {"limits": [Concurrency(1), Concurrency(2)]}, "two limits on the same thing"),
        (lambda: {"cron": "* * * * *"}, "cron of .* can't call it: .*order_id"),
        (lambda: {"cron": Cron("* * * * *", args=("seven",))}, "can't call it"),
        (lambda: {"cron": "daily"}, "not a cron line"),
        (lambda: {"expires": 0}, "expires"),
    ],
)
def test_a_bad_declaration_is_refused_and_declares_nothing(app, options, message):
    with pytest.raises(duly.InvalidJob, match=message):
        app.job(within="5s", **options())(charge)
    assert not app._core.definitions


def test_a_shared_limit_must_be_the_same_for_all(app):
    app.job(within="5s", name="a", limits=[Rate(5, per="1s", name="bank")])(charge)
    with pytest.raises(duly.InvalidJob, match="b and a both have a limit named 'bank'"):
        app.job(within="5s", name="b", limits=[Rate(6, per="1s", name="bank")])(charge)


@pytest.mark.parametrize(
    "options",
    [
        {"idempotency_key": ""},
        {"idempotency_key": 7},
        {"idempotency_key": "x" * 1001},
        {"idempotency_ttl": 0},
        {"expires": "-1s"},
        {"expires": datetime.fromisoformat("2030-01-01")},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(app, options):
    with pytest.raises(duly.InvalidArguments, match=next(iter(options))):
        app.job(within="5s")(charge).with_options(**options)


def test_a_workflow_takes_only_its_own_steps_and_starts_once(app):
    job, flow, other = app.job(within="5s")(charge), app.workflow(), app.workflow()
    with pytest.raises(duly.InvalidArguments, match="no steps"):
        flow.start()
    for stranger in (other.add(job.prepare(1)), job.enqueue(1), job.prepare(1), "abc", None):
        with pytest.raises(duly.InvalidArguments, match="not a step of this workflow"):
            flow.add(job.prepare(2), after=[stranger])
    with pytest.raises(duly.InvalidArguments, match=r"job\.prepare"):
        flow.add(job)
    with pytest.raises(duly.InvalidArguments, match="idempotency_key"):
        flow.add(job.with_options(idempotency_key="k").prepare(1))
    flow.add(job.prepare(2))
    assert len(flow.start().steps()) == 1
    for again in (flow.start, lambda: flow.add(job.prepare(3))):
        with pytest.raises(duly.InvalidArguments, match="has started"):
            again()


def test_a_workflow_has_a_stated_size(app):
    call, flow = app.job(within="5s")(charge).prepare(1), app.workflow()
    for _ in range(workflows.MOST_STEPS):
        flow.add(call)
    with pytest.raises(duly.InvalidArguments, match="may have 12,000 steps"):
        flow.add(call)


def test_a_schedule_added_at_run_time_is_checked_too(app):
    job = app.job(within="5s", name="nightly", cron=Cron("@daily", args=(1,)))(charge)
    with pytest.raises(duly.InvalidJob, match="The code has a schedule named 'nightly'"):
        app.schedule("nightly", job.prepare(1), "@daily")
    with pytest.raises(duly.InvalidArguments, match="of the options only"):
        app.schedule("other", job.with_options(delay=5).prepare(1), "@daily")
    assert app._core.store.records("") == {}
