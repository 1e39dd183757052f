import asyncio
import inspect
import re
import subprocess
import sys

import pytest

import duly
from duly.autoscale.policies.rules import Override, rules_for
from tests.support.servers import find_program


@pytest.fixture
def app(tmp_path):
    return duly.App(f"sqlite:///{tmp_path}/duly.db")


def work(n: int = 1) -> int:
    """Works."""
    return n


def test_a_job_is_still_a_plain_function(app):
    async def later(n: int) -> int:
        return n

    job = app.job(within="5s")(work)
    assert (job(3), job.__doc__, str(inspect.signature(job))) == (
        3,
        "Works.",
        "(n: int = 1) -> int",
    )
    assert (job.name, job.queue) == (f"{__name__}.work", "within_5_seconds")
    assert asyncio.run(app.job(within="5s")(later)(4)) == 4


def generator():
    yield


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda app: app.job(work), "needs within= or queue="),
        (lambda app: app.job()(work), "neither"),
        (lambda app: app.job(within="5s", queue="exports")(work), "both"),
        (lambda app: app.job(within="soon")(work), "within='soon' is not a duration"),
        (lambda app: app.job(within=0)(work), "too short"),
        (lambda app: app.job(within="5s", timeout="never"), "timeout='never'"),
        (lambda app: app.job(within="5s", retry=3), "duly.Retry"),
        (lambda app: app.job(queue="exprots")(work), "Did you mean 'exports'"),
        (lambda app: app.job(within="5s")(generator), "generator"),
        (lambda app: app.job(within="5s", name="")(work), "can't name a job"),
        (lambda app: app.job(within="5s", name="taken")(work), "Two jobs are named 'taken'"),
        (lambda app: app.job(within="5s", aliases=["taken"])(work), "Two jobs"),
        (lambda app: duly.Retry(attempts=0), "use 1 for no retries"),
        (lambda app: duly.Retry(on=("OSError",)), "exception classes"),
        (lambda app: app.queue(), "needs a name"),
        (lambda app: app.queue("a b"), "can't name a queue"),
        (lambda app: app.queue("within_5_seconds", within="1h"), "reserved"),
        (lambda app: app.queue("exports", concurrency=2), "declared twice"),
        (lambda app: app.queue("x", concurrency=0), "concurrency=0"),
        (lambda app: app.queue("x", min_workers=3, max_workers=2), "min_workers above"),
        (lambda app: app.queue("x", max_memory="lots"), "max_memory='lots'"),
        (lambda app: app.queue("x", workers=2), "can't take workers="),
        (lambda app: app.queue("x", scaling="depth"), "must be a policy"),
        (lambda app: app.pool("p", ["exprots"]), "Did you mean 'exports'"),
        (lambda app: app.pool("p", []), "needs its queues"),
        (lambda app: app.pool("p", {"exports": 0}), "above 0"),
        (lambda app: app.pool("exports", ["within_5_seconds"]), "name of a queue outside it"),
        (lambda app: [app.pool(name, ["exports"]) for name in "pq"], "already in pool 'p'"),
        (lambda app: (app.queue("x", max_workers=1), app.pool("p", ["x"])), "to the pool"),
        (lambda app: app.on("finished"), "no hook 'finished'"),
        (lambda app: app.on("dead")(lambda: None), "one event"),
        (lambda app: app.use(work), "duly.Middleware"),
    ],
)
def test_a_mistake_fails_at_import_with_its_cause(app, mistake, message):
    app.queue("exports")
    app.job(queue="exports", name="taken")(work)
    with pytest.raises(duly.InvalidJob, match=message):
        mistake(app)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "duly.db",
        "http://me:hunter2@host",
        "sqlite://duly.db",
        "sqlite:///:memory:",
        "redis://",
        "redis://:hunter2@host:port",
        "redis://:hunter2@host/cache",
        "redis://me:hunter2/x@host",
        "redis://:hunter2@[host",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(duly.Error, match=r"sqlite:///|redis://user") as caught:
        duly.App(url)
    assert "hunter2" not in str(caught.value)


def test_defaults_follow_the_target_and_a_latency_queue_can_be_configured_later(app):
    app.job(within="59s")(work)
    app.job(within="300s", name="other")(work)
    app.queue(within="5m", concurrency=2, max_workers=3)
    app.queue("untargeted")
    catalog = app._core.catalog
    rules = [rules_for(catalog, pool, 10, Override()) for pool in catalog.pools()]
    assert [(r.min_workers, r.max_workers, r.concurrency, r.policy.kind) for r in rules] == [
        (1, 10, 10, "deadline"),
        (0, 3, 2, "deadline"),
        (0, 10, 10, "depth"),
    ]


def python(folder, *arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=folder, text=True).strip()


def test_a_job_in_a_script_is_named_for_its_file(tmp_path):
    (tmp_path / "tools").mkdir()
    source = "import duly\n@duly.App().job(within=1)\ndef tidy(): ...\nprint(tidy.name)"
    (tmp_path / "tools" / "nightly.py").write_text(source)
    assert python(tmp_path, "tools/nightly.py") == "nightly.tidy"
    assert python(tmp_path, "-m", "tools.nightly") == "tools.nightly.tidy"


def test_importing_duly_and_declaring_an_app_loads_no_driver_or_cli_library(tmp_path):
    source = "import duly, sys; duly.App('redis://host'); duly.App(); print(*sys.modules)"
    heavy = {"redis", "sqlite3", "typer", "rich", "yaml", "psutil", "asyncio", "pydantic"}
    heavy |= {"duly.client.celery_names", "duly.features.cron.schedules", "heapq"}
    assert not heavy & set(python(tmp_path, "-c", source).split())


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    for name in ("duly.stores.redis.store", "duly.stores.redis.server"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(duly.Error, match=r"duly\[redis\]"):
        duly.App("redis://127.0.0.1:1").get("id")


@pytest.mark.parametrize("checker", [pytest.param("mypy", marks=pytest.mark.slow), "pyright"])
def test_the_type_checker_knows_a_jobs_arguments_and_result(tmp_path, checker):
    (tmp_path / "typed.py").write_text(
        "import duly.testing\n"
        "app = duly.App()\n"
        "@app.job(within='5s')\n"
        "async def count(word: str) -> int: return 1\n"
        "fine: int = count.with_options(delay='1s').enqueue('a').result()\n"
        "count.enqueue(1)\n"
        "wrong: str = count.enqueue('a').result()\n"
        "count.with_options(delay='1s').prepare(word='a', extra=1)\n"
        "duly.testing.Jobs().assert_enqueued(count, 1)\n"
        "@app.job(within='5s', injected=('db',))\n"
        "def load(db: object, order: int) -> int: return 1\n"
        "loaded: int = load.enqueue(7).result()\n"
        "app.job(within='5s', timout='1s')\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict"]
    if checker == "pyright":
        command = [find_program("pyright"), "--pythonpath", sys.executable]
    report = subprocess.run([*command, "typed.py"], cwd=tmp_path, capture_output=True, text=True)
    assert {*re.findall(r"typed\.py:(\d+).* error: ", report.stdout)} == {"6", "7", "8", "9", "13"}
