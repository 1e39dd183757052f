"""The manual's table of what holds where, cell by cell."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import duly
from duly.model.ids import is_broker_id
from tests.support.waiting import wait_until

COLUMNS = {"A second store": "redis", "SQS": "sqs", "SQS FIFO": "fifo", "RabbitMQ": "rabbitmq"}
DECLARED = {
    "keep": 'keep="1h"',
    "fair_by": 'fair_by="key"',
    "unique": "unique=True",
    "debounce": "debounce=duly.Debounce(0.01)",
    "limits": "limits=duly.Concurrency(1)",
    "cron": 'cron=duly.Cron("* * * * * *", args=("cron",))',
}
OPTIONS = {
    "expires": "1h",
    "priority": 3,
    "group": "g",
    "to": "tag:eu",
    "delay": 0.01,
    "idempotency_key": "k",
}


def column(heading):
    text = (Path(__file__).parents[2] / "docs" / "brokers.md").read_text()
    head, _, *rows = re.search(r"(?s)\| A job with .*?\n\n", text)[0].strip().splitlines()
    headings, *cells = ([it.strip(" `") for it in row.split("|")[1:-1]] for row in (head, *rows))
    assert headings[1:] == [*COLUMNS]
    return {row[0]: row[headings.index(heading)] for row in cells}


def declare(feature):
    return (
        f'@app.job(within="5s", name="{feature}", {DECLARED[feature]})\n'
        f"def with_{feature}(key: str) -> None:\n"
        '    note("end", key, id=duly.current().id)\n'
    )


def enqueue(project, feature):
    shop = project.shop
    if feature in DECLARED:
        return getattr(shop, f"with_{feature}").enqueue(feature)
    if feature in OPTIONS:
        return shop.quick.with_options(**{feature: OPTIONS[feature]}).enqueue(feature)
    if feature == "connection":
        with closing(sqlite3.connect(project.folder / "duly.db")) as connection, connection:
            return shop.quick.with_options(connection=connection).enqueue(feature)
    if feature == "A workflow":
        step = (flow := shop.app.workflow()).add(shop.quick.prepare(feature))
        flow.start()
        return step
    assert feature == "Nothing more"
    return shop.quick.enqueue(feature)


@pytest.mark.parametrize(
    "heading", [pytest.param(it, marks=[pytest.mark.slow] * (it == "RabbitMQ")) for it in COLUMNS]
)
def test_each_job_waits_where_the_table_says_and_runs(local, broker_url, put_on, heading):
    expected, found = column(heading), {}
    put_on(local, broker_url(COLUMNS[heading]))
    try:
        local.deploy(declare("fair_by"))
    except duly.InvalidJob as error:
        found["fair_by"] = "refused" if "can't honour" in str(error) else str(error)
    local.deploy("\n".join(declare(feature) for feature in DECLARED if feature not in found))
    for feature in expected.keys() - {"cron", *found}:
        try:
            job = local.store.job(enqueue(local, feature).id)
        except duly.InvalidArguments as error:
            found[feature] = "refused" if "can't honour" in str(error) else str(error)
        else:
            found[feature] = "broker" if not job else "outbox" if "outbox" in job.lane else "store"

    local.worker("--tag", "eu")
    running = {feature for feature, place in expected.items() if place != "refused"}
    wait_until(lambda: set(local.keys("end")) == running, "every job", 60)
    found["cron"] = "broker" if is_broker_id(local.events("end", "cron")[0]["id"]) else "store"
    assert found == expected
    assert len([key for key in local.keys("end") if key != "cron"]) == len(running) - 1
