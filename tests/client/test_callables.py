"""Whatever can be called works as a job, or is refused at import with the way out."""

import copy
import functools
import json
import pickle
import subprocess
import sys
from datetime import date

import pytest

import duly
import duly.testing
from duly.model.signature import Signature

DAY = date(2027, 1, 31)


@pytest.fixture
def app(tmp_path):
    return duly.App(f"sqlite:///{tmp_path}/duly.db")


@pytest.fixture
def run(app):
    def run(function, args=(), kwargs=None, **options):
        job = app.job(within="5s", **options)(function)
        with duly.testing.Jobs() as jobs:
            job.enqueue(*args, **kwargs or {})
            jobs.assert_enqueued(job, *args, **kwargs or {})
            [event] = jobs.drain()
        return event.result

    return run


def spied(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        function(*args, **kwargs)
        return args, kwargs

    return wrapper


def simple(a, b=2, *, c=3): ...
def mixed(a, b=2, /, c=3, *rest, d=4, **more): ...
def open_ended(a, b=2, **more): ...


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (simple, (7,), {}),
        (simple, (), {"a": 7}),
        (simple, (7,), {"b": DAY, "c": 9}),
        (simple, (7, 8), {"c": 9}),
        (mixed, (7,), {"c": 9, "a": 1}),
        (mixed, (7, 8, 9, 10, DAY), {"d": 1}),
        (open_ended, (), {"a": 7, "z": 1}),
        (open_ended, (7,), {}),
    ],
)
def test_a_decorator_sees_the_arguments_as_they_were_passed(run, function, args, kwargs):
    assert run(spied(function), args, kwargs) == (args, kwargs)


@pytest.mark.parametrize(
    ("later", "call"),
    [
        (lambda b, a: None, ((8, 7), {})),
        (lambda a, new=0, b=0: None, ((7,), {"b": 8})),
        (lambda a, *, b: None, ((7,), {"b": 8})),
    ],
)
def test_a_deploy_may_reorder_the_parameters_beneath_a_decorator(later, call):
    payload = Signature(spied(lambda a, b: None), "job").pack((7, 8), {})
    assert json.loads(payload) == {"a": 7, "b": 8}
    assert Signature(spied(later), "job").unpack(payload) == call


def test_a_payload_that_does_not_say_how_it_was_passed_goes_by_keyword():
    assert Signature(spied(simple), "job").unpack(b'{"a":7}') == ((), {"a": 7})


def first(function):
    return lambda *args, **kwargs: function("db", *args, **kwargs)


def by_keyword(function):
    return lambda *args, **kwargs: function(*args, db="db", **kwargs)


def narrowing(function):
    return lambda order: function(db="db", order=order)


def db_first(db: "Session", order: int):  # noqa: F821
    return db, order


def db_last(order: int, db: "Session"):  # noqa: F821
    return db, order


@pytest.mark.parametrize("call", [((7,), {}), ((), {"order": 7})])
@pytest.mark.parametrize(
    ("decorator", "function", "wraps"),
    [
        *((first, db_first, wraps) for wraps in (True, False)),
        *((by_keyword, db_last, wraps) for wraps in (True, False)),
        *((narrowing, db_first, wraps) for wraps in (True, False)),
        (by_keyword, db_first, True),
    ],
)
def test_a_decorator_may_supply_an_argument(run, decorator, function, wraps, call):
    wrapper = decorator(function)
    wrapper = functools.wraps(function)(wrapper) if wraps else wrapper
    assert run(wrapper, *call, injected=("db",), unique=True) == ("db", 7)


def test_an_injected_argument_is_suggested_and_then_not_taken(app):
    def load(db, order: int): ...

    wrapper = functools.wraps(load)(first(load))
    with pytest.raises(duly.InvalidArguments, match=r"injected=\('db',\)"):
        app.job(within="5s")(wrapper).enqueue(7)
    job = app.job(within="5s", name="b", injected="db", cron=duly.Cron("@daily", args=(7,)))(
        wrapper
    )
    with pytest.raises(duly.InvalidArguments, match="'db' is injected"):
        job.enqueue(7, db=1)
    assert job._definition.signature.read_typed(("7",), {}) == ((7,), {})


class Mailer:
    def send(self, on: date):
        return on

    @classmethod
    def send_all(cls, on: date):
        return on

    @staticmethod
    async def send_one(on: date):
        return on

    def __call__(self, on: "date"):
        return on


class Awaiting:
    async def __call__(self, on: "date"):
        return on


class Yielding:
    def __call__(self):
        yield


def second(_, on: "date", /):
    return on


@pytest.mark.parametrize(
    ("function", "is_async"),
    [
        (Mailer().send, False),
        (Mailer.send_all, False),
        (vars(Mailer)["send_one"], True),
        (Mailer(), False),
        (Awaiting(), True),
        (functools.partial(second, object()), False),
        (functools.partial(Awaiting()), True),
        (functools.lru_cache(Mailer().send), False),
        (functools.singledispatch(lambda on: on), False),
    ],
)
def test_other_callables_work(app, run, function, is_async):
    assert run(function, (DAY,), name="job") == DAY
    assert app._core.definition("job").is_async == is_async


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (Mailer.send, {}, "is a method.*@staticmethod"),
        (vars(Mailer)["send_all"], {}, "is a method"),
        (Mailer, {}, "not a function"),
        (Mailer(), {}, "name='shop.export'"),
        (functools.partial(second, 1), {}, "name='shop.export'"),
        (Yielding(), {"name": "job"}, "generator"),
        (max, {}, "can't be read"),
        (db_first, {"injected": ("db",)}, "Nothing supplies 'db'"),
        (spied(db_first), {"injected": ("bd",)}, "no parameter 'bd'.*db, order"),
        (spied(db_first), {"injected": ("db",), "unique": "db"}, "no argument 'db'"),
    ],
)
def test_what_a_worker_could_not_call_is_refused_at_import(app, function, options, message):
    with pytest.raises(duly.InvalidJob, match=message):
        app.job(within="5s", **options)(function)


@pytest.mark.parametrize(
    ("kind", "decode", "message"),
    [(str, str, "JSON lacks"), ("Mailer", str, "takes a class"), (date, None, "decode=")],
)
def test_a_wrong_codec_is_refused(app, kind, decode, message):
    with pytest.raises(duly.InvalidJob, match=message):
        app.codec(kind, encode=str, decode=decode)


def test_a_copy_of_a_job_is_the_job(app, tmp_path):
    other = duly.App(f"sqlite:///{tmp_path}/other.db")
    for job in [it.job(within="5s")(simple) for it in (app, other)]:
        assert copy.copy(job) is copy.deepcopy([job])[0] is pickle.loads(pickle.dumps(job)) is job


POOL = """
import functools, multiprocessing, duly
from concurrent.futures import ProcessPoolExecutor

app = duly.App("sqlite:///duly.db")

def passing(function):
    return functools.wraps(function)(lambda *args: function(*args))

@app.job(within="5s", name="other.name")
@passing
def double(n): return 2 * n

@passing
@app.job(within="5s")
def covered(n): return 2 * n

def bare(n): return 2 * n

made = app.job(within="5s", name="made")(functools.partial(bare))
jobs = [double, covered, covered.__wrapped__, app.job(within="5s")(bare), made]

if __name__ == "__main__":
    import pool
    for method in ("fork", "spawn"):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as processes:
            for job in jobs + pool.jobs:
                assert list(processes.map(job, [1, 2])) == [2, 4]
"""


def test_a_job_pickles_by_name(local):
    (local.folder / "pool.py").write_text(POOL)
    subprocess.run([sys.executable, "pool.py"], cwd=local.folder, check=True, timeout=120)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_a_lazy_annotation_is_resolved_at_first_use(app):
    @app.on("done")
    def hook(event: OnlyForCheckers): ...  # noqa: F821

    @app.job(within="5s")
    def fine(on: list[Later]) -> OnlyForCheckers: ...  # noqa: F821

    @app.job(within="5s")
    def broken(user: OnlyForCheckers | None): ...  # noqa: F821

    Later = date  # noqa: F841
    signature = fine._definition.signature
    signature.check()
    assert signature.unpack(b'{"on":["2027-01-31"]}')[1] == {"on": [DAY]}
    with pytest.raises(duly.InvalidJob, match=r"OnlyForCheckers.*TYPE_CHECKING"):
        broken._definition.signature.check()
