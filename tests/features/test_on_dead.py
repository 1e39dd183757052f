"""The job that follows a death."""

from datetime import UTC, datetime
from decimal import Decimal
from functools import wraps

import pytest

import duly
from duly.admin.job_details import details
from duly.admin.moving.mover import move_jobs
from duly.features.parking import Unparker
from duly.model.changes import Insert, Move
from duly.observe import compatibility
from duly.stores.memory import MemoryStore
from tests.support.desk import Desk

ONCE = duly.Retry(attempts=1)


@pytest.fixture
def handler(desk):
    return desk.job(lambda key="", other=0: None, name="handler", within="5m")


def the_handler(desk, after=0):
    [task] = desk.claim(after=after)
    assert task.run.job == "handler"
    return task


def test_it_is_stored_in_the_write_of_the_death_and_not_before(desk, handler):
    job = desk.job(retry=duly.Retry(attempts=2, backoff=1), on_dead=handler)
    handle = job.with_options(headers={"user": "7"}, timeout=5).enqueue("a")
    assert desk.run(error=OSError("first")) == ["a"]
    assert desk.claim() == []
    [death] = desk.finish(*desk.claim(after=2), error=OSError("second"))
    assert [type(it) for it in death.changes[:2]] == [Move, Insert]
    run = (task := the_handler(desk)).run
    assert run.dead_job == duly.DeadJob(handle.id, "job", "OSError: second")
    assert (run.arguments, run.headers) == ({"key": "a", "other": 0}, {"user": "7"})
    assert (run.queue, run.attempt, task.definition.timeout) == ("within_5_minutes", 1, 3600)


def test_it_follows_neither_success_nor_a_cancel_nor_a_refused_outcome(desk, handler):
    job = desk.job(retry=ONCE, on_dead=handler)
    job.enqueue("done")
    assert desk.drain() == ["done"]
    handle = job.enqueue("cancelled")
    [task] = desk.claim()
    handle.cancel()
    assert desk.finish(task, error=OSError()) == []
    assert desk.claim() == []


def test_it_follows_crashes_even_if_a_worker_without_the_job_claims_it_first(desk, handler):
    handle = desk.job(on_dead=handler).enqueue("a")
    stored = desk.store.job(handle.id)
    crashed = '{"crashes":3,"failures":[{"at":1,"kind":"crash","error":"Crashed: SIGSEGV"}]}'
    assert desk.store.apply([Move(stored.id, stored.version, stored.state, meta=crashed)])
    older = desk.another()
    older.app.queue(within="5s")
    assert (older.claim(), handle.state()) == ([], "blocked")
    Unparker(desk.store, desk.core.definitions).sweep(["within_5_seconds"])
    assert (desk.claim(), handle.state()) == ([], "dead")
    assert the_handler(desk).run.dead_job.error == "Crashed: SIGSEGV"


def test_one_untyped_handler_gets_each_jobs_own_types_and_defaults(desk):
    calls = []
    handler = desk.job(lambda *args, **kwargs: calls.append((args, kwargs)), name="handler")

    def typed(price: Decimal, when: datetime, retries: int = 3): ...

    def variadic(first: int, *rest: Decimal, **more): ...

    now = datetime.now(UTC)
    desk.job(typed, name="typed", retry=ONCE, on_dead=handler).enqueue(Decimal("1.10"), now)
    desk.job(variadic, name="variadic", retry=ONCE, on_dead=handler).enqueue(1, Decimal(2), x=3)
    desk.finish(*desk.claim(), error=OSError())
    assert not compatibility.compare(desk.core, lambda *_: None).problems
    desk.finish(*desk.claim())
    assert sorted(calls, key=lambda call: len(call[0])) == [
        ((), {"price": Decimal("1.10"), "when": now, "retries": 3}),
        ((1, Decimal(2)), {"x": 3}),
    ]


def test_a_unique_and_limited_handler_runs_for_each_death_within_its_limit(desk):
    limit = duly.Concurrency(1, key="shard")
    handler = desk.job(lambda key, shard=0: None, name="handler", unique=True, limits=limit)
    job = desk.job(lambda key: None, retry=ONCE, on_dead=handler)
    job.enqueue("a"), job.enqueue("a")
    desk.run(error=OSError())
    assert desk.claim() == []  # Each is sent to wait for a permit.
    desk.finish(the_handler(desk))
    desk.finish(the_handler(desk))
    assert desk.claim() == []


def test_the_handler_keeps_its_own_result_and_knows_when_it_is_simply_enqueued(desk):
    def report(key: str) -> Decimal:
        return Decimal(key)

    handler = desk.job(report, name="handler", keep="1h")
    desk.job(lambda key: None, retry=ONCE, on_dead=handler).enqueue("1.5")
    desk.run(error=OSError())
    desk.finish(task := the_handler(desk))
    assert desk.app.get(task.job.id).result() == Decimal("1.5")
    handler.enqueue("2")
    assert the_handler(desk).run.dead_job is None


def test_a_handler_that_cannot_follow_is_refused_at_import():
    app = duly.App("sqlite:///unused.db")

    def declare(name, function=lambda key: None, **options):
        return app.job(within="5s", name=name, **options)(function)

    def takes_items(key: list[int]): ...

    refused = {
        r"missing a required argument: 'id'.*parameters \(key\)": declare("a", lambda id: None),
        "unexpected keyword argument 'key'": declare("b", lambda: None),
        "it is debounced": declare("c", debounce=duly.Debounce("1s")),
        "it is a batch job": app.batch(within="5s", size=2)(takes_items),
        "given on_dead= itself": declare("d", on_dead=declare("e")),
        "another of this app's jobs": lambda key: None,
        "must be another": duly.App("sqlite:///unused.db").job(within="5s")(takes_items),
    }
    for message, handler in refused.items():
        with pytest.raises(duly.InvalidJob, match=message):
            declare("job", on_dead=handler)


def test_a_handler_must_fit_a_call_that_leaves_the_star_arguments_empty(desk):
    handler = desk.job(lambda other, *rest: None, name="handler")
    with pytest.raises(duly.InvalidJob, match=r"parameters \(first, \*rest\)"):
        desk.job(lambda first, *rest: None, on_dead=handler)


def test_a_decorator_on_both_sees_the_arguments_as_they_were_passed(desk):
    calls = []

    def per_tenant(function):
        @wraps(function)
        def wrapper(*args, **kwargs):
            calls.append((args, kwargs))

        return wrapper

    same = desk.job(per_tenant(lambda tenant, key, size: None), name="same")
    swapped = desk.job(per_tenant(lambda tenant, size, key: None), name="swapped")
    for handler in (same, swapped):
        function = per_tenant(lambda tenant, key, size: None)
        job = desk.job(function, name=f"before {handler.name}", retry=ONCE, on_dead=handler)
        job.enqueue("t", "a", size=1)
        desk.run(error=OSError())
        desk.finish(*desk.claim())
    assert calls == [(("t", "a"), {"size": 1}), (("t",), {"key": "a", "size": 1})]


def test_its_events_have_the_defaults_that_it_is_called_with(desk):
    events = []
    desk.app.on("enqueued")(events.append)
    handler = desk.job(lambda key, size=1, notify=True: None, name="handler")
    desk.job(lambda key, size=2: None, retry=ONCE, on_dead=handler).enqueue("a")
    [death] = desk.finish(*desk.claim(), error=OSError())
    expected = {"key": "a", "size": 2, "notify": True}
    assert death.events(desk.core)[0].arguments == the_handler(desk).run.arguments == expected


def test_it_follows_an_item_that_dies_of_its_batchs_result(desk):
    handler = desk.job(lambda keys: None, name="handler")

    @desk.app.batch(within="5s", size=2, on_dead=handler)
    def items(keys: list[str]) -> int:
        return object()

    flow = desk.app.workflow()
    steps = [flow.add(items.prepare(key)) for key in "ab"]
    flow.start()
    desk.finish(*desk.claim(after=5))
    assert [it.state() for it in steps] == ["dead", "dead"]
    assert sorted(it.run.arguments["keys"] for it in desk.claim()) == [["a"], ["b"]]


def test_a_parked_handler_is_not_blamed_on_arguments_that_fit(desk):
    handler = desk.job(lambda **kwargs: None, name="handler")
    desk.job(retry=ONCE, on_dead=handler).enqueue("a")
    [death] = desk.finish(*desk.claim(), error=OSError())
    older = desk.another()
    older.job()
    assert older.claim() == []
    shown = details(desk.core, desk.store.job(death.changes[1].id))
    assert shown.waiting_for == "a worker whose code has this job"


def test_it_survives_a_move_to_another_store_and_the_renaming_of_both(desk, clock):
    handler = desk.job(lambda **kwargs: None, name="handler")
    handle = desk.job(retry=ONCE, on_dead=handler).enqueue("a")
    desk.run(error=OSError("why"))
    other = Desk(MemoryStore(clock=clock), clock)
    move_jobs(desk.store, other.store, lambda count: None)
    renamed = other.job(lambda **kwargs: kwargs, name="clean up", aliases=["handler"])
    other.job(name="import", aliases=["job"], on_dead=renamed)
    [task] = other.claim()
    assert task.arguments == ((), {"key": "a", "other": 0})
    assert task.run.dead_job == duly.DeadJob(handle.id, "job", "OSError: why")


DYING = """
@app.job(within="5s")
def clean_up(key: str) -> None:
    note("cleaned", key, error=duly.current().dead_job.error)

def declare(name, function, **options):
    return app.job(within="5s", name=name, retry=once, on_dead=clean_up, **options)(function)

def refuse(key):
    raise duly.Abort("no such order")

aborts = declare("aborts", refuse)
crashes = declare("crashes", lambda key: os.kill(os.getpid(), signal.SIGKILL))
crashes_apart = declare("apart", lambda key: os._exit(3), isolation="process")
hangs = declare("hangs", lambda key: time.sleep(600), timeout=0.2)

@app.job(within="5s")
def clean_up_items(keys: list[str]) -> None:
    note("cleaned", ",".join(keys))

@app.batch(within="1s", size=3, retry=once, on_dead=clean_up_items)
def items(keys: list[str]) -> None:
    assert "bad" not in keys
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "error"),
    [("crashes", "Crashed"), ("crashes_apart", "Crashed"), ("hangs", "timed out")],
)
def test_a_real_worker_runs_it_after_a_crash_or_a_time_out(local, job, error):
    getattr(local.deploy(DYING), job).enqueue("a")
    local.worker()
    [cleaned] = local.wait_for("cleaned", "a")
    assert error in cleaned["error"]


def test_it_follows_only_the_item_of_a_batch_that_died(local):
    shop = local.deploy(DYING)
    local.app.enqueue_many(shop.items.prepare(key) for key in ("a", "bad", "c"))
    local.worker()
    assert [it["key"] for it in local.wait_for("cleaned")] == ["bad"]


@pytest.mark.slow
def test_it_follows_a_job_that_came_by_a_broker(brokered):
    brokered.deploy(DYING).aborts.enqueue("a")
    brokered.worker()
    [cleaned] = brokered.wait_for("cleaned", "a")
    assert "no such order" in cleaned["error"]
