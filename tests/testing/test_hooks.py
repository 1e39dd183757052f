"""Hooks hear in a test what they would hear from a worker."""

import asyncio

import pytest

import duly
from duly.testing import Jobs


@pytest.fixture
def app():
    with Jobs() as jobs:
        app = duly.App("sqlite:///unused.db")
        app.jobs, app.heard = jobs, []
        for moment in ("enqueued", "started", "done", "retry", "dead", "cancelled"):
            app.on(moment)(app.heard.append)
        yield app


def life(app, key):
    return [it.kind for it in app.heard if it.arguments.get("key") == key]


def test_a_jobs_whole_life_is_heard(app):
    @app.job(within="5s")
    def clean_up(key: str) -> None: ...

    @app.job(within="5s", retry=duly.Retry(attempts=2, backoff="1s"), on_dead=clean_up)
    def doomed(key: str) -> None:
        raise ValueError

    doomed.enqueue("a")
    with pytest.raises(ValueError):  # noqa: PT011
        app.jobs.drain(over="1m")
    own = ["enqueued", "started", "retry", "started", "dead"]
    assert life(app, "a") == [*own, "enqueued", "started", "done"]


def test_each_cancel_is_heard_once(app):
    @app.job(within="5s")
    def job(key: str) -> None: ...

    @app.job(within="5s", debounce=duly.Debounce("1s", key="group"))
    def replaced(key: str, group: int = 1) -> None:
        if key == "replaced":
            replaced.enqueue("later")
            raise duly.Snooze("1h")

    job.enqueue("by hand").cancel()
    job.with_options(expires="1s").enqueue("expired")
    flow = app.workflow()
    flow.add(job.prepare("skipped"), after=flow.add(job.prepare("first")), on_failure=True)
    flow.start()
    replaced.enqueue("replaced")
    app.jobs.advance("2s")
    asyncio.run(app.jobs.adrain())
    for key in ("by hand", "expired", "skipped"):
        assert life(app, key) == ["enqueued", "cancelled"]
    assert life(app, "replaced") == ["enqueued", "started", "cancelled"]


def test_a_started_hook_that_raises_fails_the_test_and_not_the_job(app):
    app.on("started")(lambda event: 1 / 0)
    app.job(within="5s", name="job")(lambda key: None).enqueue("a")
    with pytest.raises(ZeroDivisionError):
        app.jobs.drain()
    assert life(app, "a") == ["enqueued", "started"]
