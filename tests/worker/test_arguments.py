"""Tagged arguments and results, through real workers and the commands."""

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

from duly.admin.job_details import preview
from duly.admin.search import search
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
        assert [it.id for it in search(local.app._core, text, "", "", "").jobs] == found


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
