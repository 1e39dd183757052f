"""What the cycle makes of each job, with no process and no waiting."""

import pytest

import duly
from duly.model.changes import Insert, Move
from duly.model.jobs import State, meta_of
from duly.model.keys import PROGRESS
from duly.runtime import timing


def charges(desk, handle):
    meta = meta_of(desk.store.job(handle.id))
    return meta.attempts, meta.crashes


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (OSError(), 3),
        (KeyError(), 1),
        (duly.Abort("refunded"), 1),
        (ExceptionGroup("a task group wraps even one", [duly.Abort("refunded")]), 1),
        (ExceptionGroup("a task group wraps even one", [OSError()]), 3),
    ],
)
def test_only_the_named_errors_are_retried(desk, error, attempts):
    job = desk.job(retry=duly.Retry(attempts=3, on=(OSError, duly.Abort), backoff=0)).enqueue()
    while desk.run(after=1, error=error):
        pass
    assert (job.state(), charges(desk, job)) == ("dead", (attempts, 0))
    raised = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
    assert meta_of(desk.store.job(job.id)).error.startswith(type(raised).__name__)


@pytest.mark.parametrize(
    "result",
    [object(), "x" * 2**21, [print], type("Odd", (), {"__repr__": None})()],
    ids=["object", "large", "nested", "unprintable"],
)
def test_a_result_that_cannot_be_kept_does_not_make_the_job_run_again(desk, result):
    job = desk.job(lambda key: result, keep="1h").enqueue("charge")
    assert desk.drain() == ["charge"]
    assert job.state() == "done"
    with pytest.raises(duly.JobFailed, match="ran, but its result was not kept"):
        job.result()


def takes_a_list(order: list): ...


@pytest.mark.parametrize(
    ("changed", "named"),
    [(lambda: 0, "order"), (takes_a_list, "order"), (lambda order, tax: 0, "tax")],
)
def test_a_lasting_mismatch_is_parked_and_then_dead_and_never_counts_as_a_run(desk, changed, named):
    job = desk.job(lambda order: 0).enqueue(7)
    deployed = desk.another()
    deployed.job(changed)
    assert (deployed.claim(), job.state()) == ([], "blocked")
    assert deployed.settled[-1].task is None

    parked = desk.store.job(job.id)
    desk.store.apply([Move(job.id, parked.version, State.READY)])
    assert deployed.claim(after=timing.PARKED_TIMEOUT + 1) == []
    with pytest.raises(duly.JobFailed, match=f"'{named}'"):
        job.result()
    assert (desk.store.job(job.id).payload, charges(desk, job)) == (parked.payload, (0, 0))


@pytest.mark.parametrize(
    "damage",
    [
        {"payload": b"[" * 100_000},
        {"payload": b"{}", "meta": "not json"},
        {"payload": b"\x80\x04pickle", "name": "unheard_of"},
    ],
    ids=["nesting", "metadata", "nameless"],
)
def test_a_corrupt_job_is_dead_with_its_bytes(desk, damage):
    desk.job()
    desk.store.apply([Insert("bad", "within_5_seconds", **{"name": "job"} | damage)])
    assert desk.claim() == []
    dead = desk.store.job("bad")
    assert (dead.state, dead.payload) == ("dead", damage["payload"])
    assert "corrupt" in meta_of(dead).error
    assert damage.get("meta", "") in meta_of(dead).error


def test_progress_that_is_still_unsent_when_its_job_ends_goes_with_the_job(desk):
    desk.job().enqueue()
    [task] = desk.claim()
    task.run.progress(1, 2)
    desk.cycle.write_progress()
    desk.finish(task)
    assert desk.store.all_records(PROGRESS) == {}


def test_progress_that_arrives_after_another_worker_ended_the_job_expires(desk):
    job = desk.job().enqueue()
    [task] = desk.claim()
    task.run.progress(1, 2)
    desk.cycle.write_progress()
    desk.store.apply([Move(job.id, task.job.version, State.DEAD)])
    desk.settle()
    assert desk.store.record(PROGRESS + job.id)
    desk.clock.advance(3600)
    assert desk.store.record(PROGRESS + job.id) is None


def test_the_progress_of_a_long_job_is_renewed_and_otherwise_written_once(desk):
    job = desk.job().enqueue()
    [task] = desk.claim()
    task.run.progress(1, 2)
    for _ in range(10):
        desk.cycle.write_progress()
        desk.cycle.write_progress()
        assert len(desk.cycle.buffer.unsent) == 1
        desk.settle()
        desk.clock.advance(300)
        task.progress_written_at -= 300
        assert job.progress() == duly.Progress(1, 2)


def test_an_outcome_that_would_miss_a_cancel_is_replaced(desk):
    job = desk.job().enqueue()
    [task] = desk.claim()
    assert job.cancel("no need")
    assert desk.finish(task) == []
    desk.cycle.reconcile(desk.clock())
    assert [outcome.kind for outcome in desk.settle()] == ["cancelled"]
    assert job.state() == "cancelled"


def test_a_heartbeat_casts_no_doubt_on_a_job_whose_outcome_is_waiting_to_be_sent(desk):
    job = desk.job()
    job.enqueue(), job.enqueue()
    same, changed = desk.claim()
    for task in same, changed:
        desk.cycle.finish(task, desk.clock())
    desk.cycle.compare({same.job.id: same.job.version, changed.job.id: changed.job.version + 1})
    assert desk.cycle.doubted == {changed.job.id}
