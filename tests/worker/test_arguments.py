"""Tagged arguments and results, through real workers and the commands."""

import asyncio
import json
import os
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest

import duly
import duly.testing
from duly.admin.job_details import preview
from tests.support import release

APP = """
    import functools
    import pydantic

    class Login(pydantic.BaseModel):
        value: pydantic.SecretStr

    class Row:
        def __init__(self, key):
            self.key = key

    def fetch(key):
        if key == "gone":
            raise LookupError("there is no such row")
        if key == "whose":
            key = duly.current().id
        while key == "slow" and not is_open("slow"):
            time.sleep(0.01)
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return Row(key)
        raise RuntimeError("like Django's ORM, this can't be called on an event loop")

    app.codec(Row, encode=lambda row: row.key, decode=fetch)

    @app.job(within="5s", keep="1h")
    def echo(value):
        return value

    @app.job(within="5s", keep="1h", retry=once)
    def key_of(row: Row) -> str:
        return row.key

    async def async_key_of(row: Row) -> str:
        return row.key

    options = {"within": "5s", "keep": "1h", "retry": once}
    on_loop = app.job(name="on_loop", **options)(async_key_of)
    in_slot = app.job(name="in_slot", isolation="process", **options)(async_key_of)
    hurried = app.job(name="hurried", timeout="1s", **options)(async_key_of)

    @app.job(**options)
    async def after() -> str:
        return duly.current().inputs[0].key

    @app.job(**options)
    def make(key: str) -> Row:
        return Row(key)

    @app.job(within="5s", keep="1h", retry=once)
    def log_in(login: Login, on=None) -> Login:
        if on:
            raise ValueError(f"{login.value.get_secret_value()} was refused")
        return login
"""


def test_tagged_values_reach_a_worker_and_come_back(project):
    shop = project.deploy(APP)
    at = datetime(2027, 1, 31, tzinfo=ZoneInfo("Asia/Tokyo"))
    value = {"at": at, 1: (UUID(int=1), Decimal("1.10"), b"\0")}
    handle, row = shop.echo.enqueue(value), shop.echo.enqueue([shop.Row("a")])
    project.worker()
    assert repr(handle.result("60s")) == repr(value)
    assert row.result("60s")[0].key == "a"


def test_a_codec_may_block_and_its_error_is_the_jobs(local):
    shop = local.deploy(APP)
    found, gone = (shop.key_of.enqueue(shop.Row(key)) for key in ("a", "gone"))
    assert not local.json("check")["problems"]
    local.worker()
    assert found.result("60s") == "a"
    local.wait_state(gone, "dead")
    assert "LookupError: there is no such row" in local.meta(gone).error


def test_a_codec_decodes_in_its_run_and_off_the_event_loop(local):
    shop = local.deploy(APP)
    handles = [it.enqueue(shop.Row("whose")) for it in (shop.key_of, shop.on_loop, shop.in_slot)]
    flow = local.app.workflow()
    step = flow.add(shop.after.prepare(), after=(made := flow.add(shop.make.prepare("a"))))
    flow.start()
    local.worker()
    assert [it.result("60s") for it in handles] == [it.id for it in handles]
    assert step.result("60s") == asyncio.run(made.aresult("60s")).key == "a"


def test_a_codec_that_hangs_holds_up_no_loop_and_keeps_the_time_outs(local):
    shop = local.deploy(APP)
    stuck, made = shop.on_loop.enqueue(shop.Row("slow")), shop.make.enqueue("slow")
    late = shop.hurried.enqueue(shop.Row("slow"))
    local.worker("-c", 4)
    with pytest.raises(duly.JobFailed, match="timed out"):
        late.result("60s")
    assert shop.on_loop.enqueue(shop.Row("a")).result("60s") == "a"
    local.wait_state(made, "done")
    with pytest.raises(duly.Timeout, match="codec"):
        asyncio.run(made.aresult("100ms"))
    local.open_gate("slow")
    assert stuck.result("60s") == "slow"
    assert not local.meta(stuck).failures


def test_a_codec_decodes_off_the_loop_of_an_async_test(local):
    shop = local.deploy(APP)
    with duly.testing.Jobs() as jobs:
        handle = shop.on_loop.enqueue(shop.Row("a"))
        asyncio.run(jobs.adrain())
        assert handle.result() == "a"


def test_tagged_values_are_shown_plainly_and_their_secrets_are_masked(local):
    shop = local.deploy(APP)
    login = shop.Login(value="hunter2")
    done, dead = shop.log_in.enqueue(login), shop.log_in.enqueue(login, date(2027, 1, 31))
    worker = local.worker()
    assert done.result("60s").value == pydantic.SecretStr("hunter2")
    local.wait_state(dead, "dead")
    worker.stop()

    shown = {"login": {"value": "***"}, "on": "2027-01-31"}
    assert local.json("jobs", "show", done.id)["result"] == {"value": "***"}
    job = local.json("jobs", "show", dead.id)
    assert (job["arguments"], job["error"]) == (shown, "ValueError: *** was refused")
    assert preview(local.store.job(dead.id)).arguments == shown
    assert "hunter2" not in json.dumps(job) + worker.log.read_text()
    assert local.json("jobs", "show", done.id, "--show-secrets")["result"] == {"value": "hunter2"}
    for text, found in [("on=2027-01-31", [dead.id]), ("login.value=hunter2", [])]:
        assert [it["id"] for it in local.json("jobs", "list", "--where", text)] == found


@pytest.mark.parametrize(
    "source",
    [
        "def greet(user: 'User') -> None: ...",
        "def greet(users: 'list[Member]') -> None: ...",
        "def greet(user: Form) -> None: ...",
        "def greet() -> 'User': ...",
    ],
)
def test_a_type_that_cannot_be_resolved_fails_the_check(local, source):
    local.deploy(f"""
        import pydantic, typing
        if typing.TYPE_CHECKING:
            from accounts import User

        class Member(typing.TypedDict):
            user: "User"

        class Form(pydantic.BaseModel):
            user: "User"

        @app.job(within="5s")
        def unkept() -> "User": ...

        @app.job(within="5s", keep="1h")
        {source}
    """)
    report = local.cli("check", status=1).stdout
    assert "shop.greet" in report
    assert "'User' is not defined" in report
    assert "TYPE_CHECKING" in report
    assert "1 problem" in report
    if "user" in source:
        worker = local.start("worker")
        assert worker.wait() != 0
        assert "shop.greet" in worker.log.read_text()


BOTH = """
    import dataclasses, datetime, decimal, functools, zoneinfo

    @dataclasses.dataclass
    class Line:
        price: decimal.Decimal
        tags: set[str]

    def passing(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    @app.job(within="5s")
    @passing
    def wrapped(key: str, value=None) -> None:
        note("end", key, value=repr(value))

    @app.job(within="5s", unique=True)
    @passing
    def single(at: datetime.datetime, lines: list[Line], more=None, cb=print) -> None: ...

    def enqueue_single():
        at = datetime.datetime(2027, 1, 31, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo"))
        lines = [Line(decimal.Decimal("1.10"), {"a", "b"})]
        return single.with_options(delay="1h").enqueue(at, lines, {"$date": [1.5]}).id
"""


def test_a_released_worker_runs_ordinary_calls_and_parks_tagged_ones(project_on, tmp_path):
    old = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(release.unpack(tmp_path))])}
    project = project_on(f"sqlite:///{tmp_path}/duly.db")
    shop = project.deploy(BOTH)
    command = [sys.executable, "-c", "import shop; print(shop.enqueue_single())"]
    first = subprocess.check_output(command, cwd=project.folder, env=project.environment(**old))
    assert shop.enqueue_single() == first.decode().strip()

    tagged = shop.wrapped.enqueue("tagged", date(2027, 1, 31))
    shop.wrapped.enqueue("positional", 1)
    shop.wrapped.enqueue(key="keyword")
    released = project.start("worker", **old)
    project.wait_state(tagged, "blocked")
    project.wait_for("end", count=2)
    released.stop()
    assert sorted(project.keys("end")) == ["keyword", "positional"]
    project.worker()
    assert project.wait_for("end", "tagged")[0]["value"] == "datetime.date(2027, 1, 31)"


RESULTS = """
    import datetime, pydantic, zoneinfo

    class Token(pydantic.BaseModel):
        value: pydantic.SecretStr

        @pydantic.field_serializer("value")
        def reveal(self, value):
            return value.get_secret_value()

    def moment() -> datetime.datetime:
        return datetime.datetime(2027, 1, 31, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo"))

    in_thread = app.job(within="5s", keep="1h", name="in_thread")(moment)
    isolated = {"isolation": "process"} if hasattr(app, "codec") else {}
    in_slot = app.job(within="5s", keep="1h", name="in_slot", **isolated)(moment)

    @app.job(within="5s", keep="1h")
    def token() -> Token:
        return Token(value="hunter2")
"""


def test_the_last_release_reads_the_results_that_it_could_have_stored(project_on, tmp_path):
    old = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(release.unpack(tmp_path))])}
    project = project_on(f"sqlite:///{tmp_path}/duly.db")
    shop = project.deploy(RESULTS)
    *moments, token = handles = [it.enqueue() for it in (shop.in_thread, shop.in_slot, shop.token)]
    project.worker()
    assert [it.result("60s").tzinfo for it in moments] == [ZoneInfo("Asia/Tokyo")] * 2
    token.result("60s")
    assert project.json("jobs", "show", token.id)["result"] == {"value": "***"}
    source = "import shop, sys; [print(shop.app.get(it).result()) for it in sys.argv[1:]]"
    command = [sys.executable, "-c", source, *(it.id for it in handles)]
    read = subprocess.check_output(command, cwd=project.folder, env=project.environment(**old))
    assert read.decode().splitlines()[:2] == ["2027-01-31 00:00:00+09:00"] * 2
