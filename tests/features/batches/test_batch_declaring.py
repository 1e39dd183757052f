"""What `@app.batch` takes and refuses, and how `duly.testing` runs it."""

import asyncio
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import contextmanager
from functools import wraps

import pytest

import duly
import duly.testing


@pytest.fixture
def app():
    with duly.testing.Jobs() as jobs:
        app = duly.App()
        app.jobs = jobs
        yield app


def total(numbers: list[int]) -> int:
    return sum(numbers)


@pytest.mark.parametrize(
    ("options", "way_out"),
    [
        ({"size": 0}, "from 1 to 10,000"),
        ({"size": 10_001}, "from 1 to 10,000"),
        ({"size": "500"}, "from 1 to 10,000"),
        ({"cron": "* * * * *"}, "an ordinary job"),
        ({"debounce": "3s"}, "an ordinary job"),
        ({"unique": True}, "idempotency_key="),
        ({"limits": duly.Concurrency(1)}, "concurrency="),
        ({"fair_by": "numbers"}, "priority="),
        ({"timout": "1s"}, "It takes size, within"),
    ],
)
def test_an_option_that_cannot_work_is_refused_with_the_way_out(app, options, way_out):
    with pytest.raises(duly.InvalidJob, match=way_out):
        app.batch(**{"within": "1m", "size": 5} | options)(total)


def test_the_function_must_take_one_list(app):
    def none(): ...
    def single(number: int): ...
    def two(numbers: list[int], scale: int): ...
    def star(*numbers: int): ...
    def unordered(numbers: "set[int]"): ...
    def general(numbers: Sequence[int]): ...
    def later(numbers: "list[Undefined]"): ...  # noqa: F821

    for function in (none, single, two, star, unordered):
        with pytest.raises(duly.InvalidJob, match="must take one list"):
            app.batch(within="1m", size=5)(function)
    for function in (general, later, lambda items: None):
        assert app.batch(within="1m", size=5)(function).queue == "within_1_minute"
    with pytest.raises(duly.InvalidJob, match="size="):
        app.batch(total)


def test_an_enqueue_takes_one_item_of_the_lists_type(app):
    job = app.batch(within="1m", size=5)(total)
    assert job([1, 2]) == 3
    for wrong in (["one"], [[1, 2]], [], [1, 2]):
        with pytest.raises(duly.InvalidArguments, match="one item"):
            job.enqueue(*wrong)
    for options in ({"group": "a"}, {"to": "tag:eu"}):
        with pytest.raises(duly.InvalidArguments, match="ordinary job"):
            job.with_options(**options)
    with pytest.raises(duly.InvalidArguments, match="ordinary job"):
        job.broadcast(1)
    assert app.jobs.enqueued() == []


def test_drain_runs_the_items_that_are_due_in_batches_with_an_event_for_each(app):
    calls, runs, hooked = [], [], []

    class Watcher(duly.Middleware):
        @contextmanager
        def run(self, run):
            runs.append(run.job)
            yield

    @app.batch(within="1h", size=3, keep="1h", name="record")
    async def record(numbers: list[int]) -> int:
        calls.append(numbers)
        return len(numbers)

    @app.job(within="1d", name="produce")
    def produce(number: int) -> None:
        record.enqueue(number)

    app.use(Watcher())
    app.on("done")(lambda event: hooked.append(event.id))
    first = asyncio.run(record.aenqueue(0))
    app.jobs.assert_enqueued(record, 0)
    app.enqueue_many(map(produce.prepare, range(1, 5)))
    record.with_options(delay="1m").enqueue(5)
    events = app.jobs.drain()
    assert calls == [[0, 1, 2], [3, 4]]
    assert runs.count("record") == 2
    assert [it.result for it in events if it.job == "record"] == [3, 3, 3, 2, 2]
    assert hooked == [it.id for it in events]
    assert first.result() == 3
    assert len(app.jobs.drain(over="1m")) == 1


def test_drain_raises_what_the_bad_item_raised_and_runs_the_rest(app):
    done = []

    @app.batch(within="1m", size=10)
    def invert(numbers: list[int]) -> None:
        done.extend([1 / number for number in numbers])

    handles = app.enqueue_many(map(invert.prepare, [1, 0, 2, 4]))
    with pytest.raises(ZeroDivisionError):
        app.jobs.drain()
    assert sorted(done) == [0.25, 0.5, 1]
    assert [it.state() for it in handles] == ["done", "scheduled", "done", "done"]


@pytest.mark.parametrize("items", [1, 2])
@pytest.mark.parametrize(
    "use",
    [
        lambda run: run.step("a", int),
        lambda run: run.sleep("a", "1s"),
        lambda run: run.receive("a"),
        lambda run: run.gather("a", []),
        lambda run: run.iterate("a", list),
        lambda run: run.inputs,
    ],
)
def test_what_belongs_to_one_job_is_refused_in_a_batch(app, use, items):
    job = app.batch(within="1m", size=5)(lambda numbers: use(duly.current()))
    app.enqueue_many(map(job.prepare, range(items)))
    with pytest.raises(duly.Error, match="is a batch job"):
        app.jobs.drain()


def test_a_decorator_may_supply_another_argument(app):
    calls = []

    def with_db(function):
        return wraps(function)(lambda *args: function("db", *args))

    @app.batch(within="1m", size=10, injected=("db",))
    @with_db
    def save(db: str, rows: list[int]) -> None:
        calls.append((db, rows))

    save.enqueue(1), save.enqueue(2)
    app.jobs.drain()
    assert calls == [("db", [1, 2])]


@pytest.mark.slow
def test_the_type_checker_knows_the_item(tmp_path):
    (tmp_path / "typed.py").write_text(
        "import duly\n"
        "app = duly.App()\n"
        "@app.batch(within='1m', size=5)\n"
        "async def count(words: list[str]) -> int: return 1\n"
        "fine: int = count.with_options(delay='1s').enqueue('a').result()\n"
        "count.enqueue(1)\n"
        "count.enqueue(['a'])\n"
        "running = count(['a'])\n"
        "wrong = count('a')\n"
        "app.batch(within='1m', size=5, unique=True)\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "typed.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert {*re.findall(r"typed\.py:(\d+).* error: ", report.stdout)} == {"6", "7", "9", "10"}
