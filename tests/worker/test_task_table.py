"""The manual's task table, kept by the hooks of two workers, a dashboard and the command line."""

import sqlite3
from contextlib import closing

import httpx2
import pytest

import duly
from tests.support.manual import DOCS, blocks
from tests.support.waiting import wait_until

[TABLE] = [it for it in blocks(DOCS / "hooks.md", "python") if "CREATE TABLE" in it]
APP = """
@app.on("enqueued")
def count(event):
    note("enqueued", event.id)

app.queue("media", within="5s")
options = {"within": "5s", "retry": once}

@app.job(within="5s")
async def clean_up(*args, **kwargs) -> None: ...

@app.job(**options, on_dead=clean_up)
def refuse(document: int) -> None:
    assert is_open("mended")

@app.job(**options, on_dead=clean_up, isolation="process")
def crash(document: int) -> None:
    os._exit(3)

@app.job(**options, on_dead=clean_up, isolation="process", limits=duly.Concurrency(1))
def hang(document: int) -> None:
    time.sleep(600)

@app.job(**options)
def parent(document: int) -> None:
    duly.current().gather("parts", [index.prepare(document + 1), refuse.prepare(document + 2)])

@app.batch(within="1s", size=3, retry=once, on_dead=clean_up)
def items(documents: list[int]) -> None:
    assert 13 not in documents

@app.job(within="5s", unique=True)
def lone(document: int) -> None: ...

@app.job(within="5s", debounce=duly.Debounce(0.2, key=()))
def latest(document: int) -> None: ...
"""


@pytest.mark.slow
def test_every_job_has_one_row_which_ends_as_the_job_does(local, monkeypatch):
    check_table(local, monkeypatch)


@pytest.mark.slow
def test_so_has_every_job_on_a_broker(brokered, monkeypatch):
    check_table(brokered, monkeypatch)


def check_table(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    shop, app = project.deploy(TABLE + APP), project.app
    later, flow = shop.index.with_options(delay="1h"), app.workflow()
    step = flow.add(shop.refuse.prepare(1))
    flow.add(shop.index.prepare(2), after=step)
    flow.add(shop.index.prepare(3), after=step, on_failure=True)
    flow.start()
    shop.parent.enqueue(4)
    shop.crash.enqueue(7)
    shop.hang.with_options(queue="media", timeout=0.1).enqueue(8)
    shop.index.with_options(expires=0.001).enqueue(9)
    app.enqueue_many(map(shop.items.prepare, (12, 13, 14)))
    app.enqueue_many([shop.lone.prepare(15), shop.lone.prepare(15)])
    shop.latest.enqueue(16), shop.latest.enqueue(17)
    retried, deleted, by_web = shop.refuse.enqueue(18), shop.refuse.enqueue(19), later.enqueue(20)
    app.schedule("yearly", shop.index.prepare(21), "0 0 30 6 *")
    app.schedule("often", shop.index.prepare(22), duly.Every("1s"))

    def rows(expected=""):
        with closing(sqlite3.connect("tasks.db")) as db:
            return db.execute(f"SELECT id, job, document, state FROM tasks {expected}").fetchall()

    def states():
        return {(job.removeprefix("shop."), number, state) for _, job, number, state in rows()}

    workers = project.workers(2)
    project.cli("cron", "run", "yearly")
    with httpx2.Client(base_url=project.web()) as web:
        headers = {"X-CSRF-Token": web.get("/api/csrf").json()["token"]}
        web.post(f"/api/jobs/{by_web.id}/cancel", json={}, headers=headers).raise_for_status()
    shop.index.broadcast(23)
    deaths = {("refuse", number, "dead") for number in (1, 6, 18, 19)}
    wait_until(lambda: states() >= deaths | {("index", 22, "done")}, "the deaths and a tick")
    app.unschedule("often")
    project.open_gate("mended")
    project.cli("dead", "retry", retried.id)
    project.wait_state(retried, "done")
    project.cli("dead", "purge", deleted.id, "--yes")
    wait_until(lambda: not rows("WHERE stage < 3") and ("refuse", 18, "done") in states(), "ends")
    wait_until(lambda: len(rows("WHERE job = 'shop.clean_up' AND stage = 3")) == 7, "handlers")
    assert [it.stop() for it in workers] == [0, 0]

    assert states() == {
        *(("index", number, "done") for number in (3, 5, 21, 22, 23)),
        *(("index", number, "cancelled") for number in (2, 9, 20)),
        *(("clean_up", number, "done") for number in (1, 6, 7, 8, 18, 19, None)),
        *(("refuse", number, "dead") for number in (1, 6, 19)),
        *[("parent", 4, "dead"), ("crash", 7, "dead"), ("hang", 8, "dead"), ("refuse", 18, "done")],
        *[("items", None, "done"), ("items", None, "dead"), ("lone", 15, "done")],
        ("latest", 16, "done"),
    }
    assert sorted(project.keys("enqueued")) == sorted(row[0] for row in rows())
