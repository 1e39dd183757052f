"""The `worker_start` and `worker_stop` hooks in a test."""

import asyncio
import subprocess
import sys
from contextvars import ContextVar
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import duly
from duly.testing import Jobs


def test_each_is_called_once_and_a_mock_outlasts_the_start(app, job, ran):
    services, tenant = SimpleNamespace(), ContextVar("tenant")

    @app.on("worker_start")
    def start():
        services.mail = "real"
        tenant.set(["a"])
        ran.append("start")

    @job
    def look() -> tuple[str, list[str]]:
        tenant.get().append("b")
        return services.mail, tenant.get()

    app.on("worker_stop")(lambda: ran.append(f"stop {services.mail} {tenant.get()}"))
    with Jobs() as jobs, patch.object(services, "mail", "mock"):
        for _ in range(2):
            look.enqueue()
            assert [it.result for it in jobs.drain()] == [("mock", ["a", "b"])]
        jobs.assert_resumable(look.prepare(), list)
        with Jobs() as inner:
            assert inner.run(look.prepare())[0] == "mock"
        assert tenant.get(None) is None
    assert ran == ["start", "stop real ['a']"]


@pytest.mark.parametrize("way", ["plain", "loop inside", "loop outside", "async with"])
def test_async_hooks_and_jobs_share_one_loop(app, job, ran, way):
    async def look() -> None:
        ran.append(asyncio.get_running_loop())

    async def loop_outside():
        with Jobs() as jobs:
            assert len(ran) == 1
            await jobs.arun(call)

    async def async_with():
        async with Jobs() as jobs:
            assert ran == [asyncio.get_running_loop()]
            await jobs.arun(call)

    app.on("worker_start")(app.on("worker_stop")(look))
    call = job(look).prepare()
    if way in ("plain", "loop inside"):
        with Jobs() as jobs:
            jobs.run(call) if way == "plain" else asyncio.run(jobs.arun(call))
    else:
        asyncio.run(loop_outside() if way == "loop outside" else async_with())
    assert ran == [ran[0]] * 3


def test_a_hooks_failure_is_raised_only_in_a_test_that_runs_its_apps_jobs(app, note, caplog):
    app.on("worker_start")(lambda: 1 / 0)
    with Jobs():
        note.enqueue()
    assert "in an app that ran no job" in caplog.text
    with Jobs() as jobs:
        handle = note.enqueue()
        with pytest.raises(ZeroDivisionError, match="From a worker_start hook"):
            jobs.drain()
        assert handle.state() == "ready"


def test_an_app_that_is_made_in_a_test_starts_before_its_first_job_and_in_no_later_test(ran):
    def test():
        with Jobs() as jobs:
            app = duly.App()
            app.on("worker_start")(lambda: ran.append("start"))
            app.on("worker_stop")(lambda: ran.append("stop"))
            jobs.run(app.job(within="5s", name="job")(lambda: ran.append("job")).prepare())

    test()
    test()
    assert ran == ["start", "job", "stop"] * 2


SUITE = """
import asyncio, pytest, duly

app, state = duly.App(), {}

@app.on("worker_start")
def start():
    state["mail"] = "real"

@app.on("worker_start")
async def connect():
    state["loop"] = asyncio.get_running_loop()

@app.job(within="5s", keep="1m")
async def look() -> str:
    assert state["loop"] is asyncio.get_running_loop()
    return state["mail"]

@pytest.fixture(autouse=True)
def mock(monkeypatch):
    monkeypatch.setitem(state, "mail", "mock")

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.fixture
def made():
    (other := duly.App()).on("worker_start")(lambda: state.update(other="real"))
    return other.job(within="5s", name="other")(lambda: state["other"])

def test_eager_with_no_fixture():
    assert look.enqueue().result() == "mock"

@pytest.mark.duly(eager=False)
def test_not_eager(jobs):
    assert look.enqueue().state() == "ready"

@pytest.mark.anyio
async def test_async():
    assert state["loop"] is asyncio.get_running_loop()
    assert (await look.aenqueue()).result() == "mock"

def test_an_app_from_a_fixture(jobs, made):
    state["other"] = "mock"
    assert jobs.run(made.prepare()) == "mock"
"""


def test_pytest_makes_a_suite_eager_and_calls_hooks_before_any_fixtures_mock(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    (tmp_path / "pytest.ini").write_text("[pytest]\nduly_eager = true\n")
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", "-W", "error"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "4 passed in" in shown, shown
    assert not (tmp_path / "duly.db").exists()
