"""Debounced jobs, on a worker's cycle that is turned by hand."""

import asyncio
from datetime import UTC, datetime

import pytest

import duly
import duly.testing
from duly.admin.blocked.reasons import Explainer
from duly.admin.dead_letters.actions import change_by_id
from duly.admin.moving.mover import move_jobs
from duly.client.enqueue import send
from duly.features.debounce import storing
from duly.model import keys
from duly.model.jobs import State, meta_of
from duly.stores.memory import MemoryStore
from tests.support.desk import Desk

BY_PRODUCT = duly.Debounce("3s", key="product")


def reindex(title: str, product: int = 1, shop: str = "a"):
    return title


def debounced(desk, rule=BY_PRODUCT, **options):
    return desk.job(reindex, debounce=rule, **{"keep": "1h"} | options)


def fail(desk, *tasks):
    desk.finish(*tasks, error=OSError("down"))
    desk.cycle.reconcile(desk.clock())
    desk.settle()


def test_twelve_edits_a_second_apart_make_one_run_with_the_last_arguments(desk):
    job, handles = debounced(desk), set()
    for number in range(12):
        assert desk.run(after=1) == []
        handles.add(job.enqueue(f"v{number}"))
    [handle] = handles
    assert (desk.run(after=2.999), handle.state()) == ([], "scheduled")
    [task] = desk.claim(after=0.001)
    desk.finish(task)
    assert (handle.result(), task.wait, desk.leftovers()) == ("v11", 0, [])


@pytest.mark.parametrize(("max_wait", "seconds"), [(None, 30), ("5s", 5), ("3s", 3)])
def test_edits_that_never_stop_run_at_the_longest_wait(desk, max_wait, seconds):
    job, runs = debounced(desk, duly.Debounce("3s", key="product", max_wait=max_wait)), []
    for number in range(2 * seconds):
        job.enqueue(str(number))
        runs += desk.run(after=1)
    assert runs == [str(seconds - 1), str(2 * seconds - 1)]


def test_keys_are_apart_and_without_a_key_only_equal_calls_merge(desk):
    job = debounced(desk)
    assert job.enqueue("a", 1) == job.enqueue("b", product=1) != job.enqueue("c", 2)
    assert job.with_options(to="tag:gpu").enqueue("d", 1) != job.enqueue("b", 1)
    equal = debounced(desk, duly.Debounce("3s"), name="equal")
    assert equal.enqueue("x") == equal.enqueue("x", shop="a") != equal.enqueue("y")
    one = debounced(desk, duly.Debounce("3s", key=()), name="one")
    assert one.enqueue("p", 1) == one.enqueue("q", 2)
    assert sorted(desk.run(after=3)) == ["b", "c", "q", "x", "y"]


def test_the_wait_is_not_latency_but_an_edit_hides_none(desk):
    job = debounced(desk)
    first = job.enqueue("old")
    desk.clock.advance(2)
    queue = desk.store.stats().queues[job.queue]
    assert (queue.count(State.READY), queue.latency(desk.clock())) == (0, 0)
    desk.clock.advance(8)
    assert job.enqueue("new") == first
    [task] = desk.claim()
    assert (task.run.id, task.wait, task.job.payload) == (first.id, 7, b'{"title":"new"}')


def test_edits_during_a_run_make_one_more_which_waits_for_it(desk):
    job = debounced(desk)
    first = job.enqueue("v1")
    [task] = desk.claim(after=3)
    second = job.enqueue("v2")
    assert job.enqueue("v3") == second != first
    assert desk.run(after=60) == []
    assert first.id in Explainer(desk.core).reason(desk.store.job(second.id)).waiting_for
    desk.finish(task)
    assert (desk.run(), first.result(), second.result(), desk.leftovers()) == (
        (["v3"], "v1", "v3", [])
    )


def test_the_next_job_has_its_quiet_time_though_the_run_ends_sooner(desk):
    job = debounced(desk)
    job.enqueue("v1")
    [task] = desk.claim(after=3)
    second = job.enqueue("v2")
    desk.finish(task)
    assert (desk.run(after=2), job.enqueue("v3")) == ([], second)
    assert (desk.run(after=2), desk.run(after=1), desk.leftovers()) == ([], ["v3"], [])


def test_a_run_that_crashed_is_repeated_before_the_next_and_never_after(desk):
    job = debounced(desk)
    job.enqueue("v1")
    desk.claim(after=3)
    job.enqueue("v2")
    desk.clock.advance(10)
    desk.crash()
    assert (desk.drain(), desk.leftovers()) == (["v1", "v2"], [])


def test_an_edit_replaces_the_arguments_of_a_retry_and_gets_every_attempt(desk):
    job = debounced(desk, retry=duly.Retry(attempts=2, backoff="1h"))
    first = job.enqueue("bad")
    [bad] = desk.claim(after=3)
    fail(desk, bad)
    assert (desk.run(after=100), job.enqueue("good"), desk.run(after=2)) == ([], first, [])
    [good] = desk.claim(after=1)
    assert (good.run.attempt, good.run.idempotency_key == bad.run.idempotency_key) == (1, False)
    fail(desk, good)
    assert (desk.run(after=7200), desk.leftovers()) == (["good"], [])


def test_a_run_that_fails_gives_way_to_the_edit_that_came_meanwhile(desk):
    job = debounced(desk, retry=duly.Retry(backoff="1h"))
    first = job.enqueue("bad")
    [task] = desk.claim(after=3)
    second = job.enqueue("good")
    fail(desk, task)
    assert (desk.run(after=3), desk.run(after=7200), desk.leftovers()) == (["good"], [], [])
    reason = meta_of(desk.store.job(first.id)).cancel.reason
    assert reason == f"job {second.id} replaced it with a later call, after OSError: down"


def test_a_cancel_ends_the_merged_calls_and_no_later_one(desk):
    job = debounced(desk)
    first = job.enqueue("v1")
    assert job.enqueue("v2").cancel()
    second = job.enqueue("v3")
    [task] = desk.claim(after=3)
    assert second.cancel()
    third = job.enqueue("v4")
    desk.cycle.doubted.add(task.job.id)
    desk.cycle.reconcile(desk.clock())
    desk.finish(task)
    assert [it.state() for it in (first, second)] == ["cancelled", "cancelled"]
    assert (desk.run(after=3), third.result(), desk.leftovers()) == (["v4"], "v4", [])


def test_a_retry_takes_edits_again_once_the_job_behind_it_is_cancelled(desk):
    job = debounced(desk, retry=duly.Retry(backoff="1h"))
    first = job.enqueue("v1")
    [task] = desk.claim(after=3)
    job.enqueue("v2").cancel()
    fail(desk, task)
    assert job.enqueue("v3") == first
    assert (desk.run(after=3), desk.leftovers()) == (["v3"], [])


@pytest.mark.parametrize("rival", ["claim", "finish", "cancel", "admit", "edit", "fail"])
def test_an_edit_survives_whatever_happens_between_its_read_and_its_write(desk, monkeypatch, rival):
    job, runs, running = debounced(desk, limits=[duly.Concurrency(1)]), [], []
    first = job.enqueue("old")
    desk.clock.advance(3)
    interfere = {
        "claim": lambda: running.extend(desk.claim()),
        "finish": lambda: runs.extend(desk.run()),
        "cancel": first.cancel,
        "admit": desk.run_tasks,
        "edit": lambda: job.enqueue("rival"),
        "fail": lambda: fail(desk, *desk.claim()),
    }[rival]
    apply_each = desk.store.apply_each

    def late(groups):
        monkeypatch.undo()
        interfere()
        return apply_each(groups)

    monkeypatch.setattr(desk.store, "apply_each", late)
    handle = job.enqueue("new")
    desk.finish(*running)
    runs += desk.run(after=3) + desk.run(after=3)
    assert (runs[-1], handle.result(), desk.leftovers(after=3600)) == ("new", "new", [])
    assert (handle == first) == (rival in ("admit", "edit", "fail"))


def test_the_last_in_a_list_wins(desk):
    job, plain = debounced(desk), desk.job(name="plain")
    waiting = job.enqueue("old", 0)
    calls = [job.prepare(f"v{n}", n % 2) for n in range(1002)]
    handles = list(desk.app.enqueue_many([plain.prepare("plain"), *calls]))
    assert handles[1:] == [waiting, handles[2]] * 501
    assert sorted(desk.run(after=3)) == ["plain", "v1000", "v1001"]


def test_a_thousand_async_edits_at_once_take_a_few_writes(desk, monkeypatch):
    job, writes, apply_each = debounced(desk), [], desk.store.apply_each
    monkeypatch.setattr(desk.store, "apply_each", lambda it: writes.append(1) or apply_each(it))

    async def edit():
        return await asyncio.gather(*(job.aenqueue(f"v{n}") for n in range(1000)))

    assert (len(set(asyncio.run(edit()))), len(writes) < 10) == (1, True)
    assert desk.run(after=3) == ["v999"]


def test_a_burst_that_is_stored_again_after_a_failed_batch_makes_no_second_job(desk):
    job = debounced(desk)
    [entry] = send(desk.core, [job.prepare("v1")])
    assert desk.run(after=3) == ["v1"]
    storing.Debounced.perform(desk.store, [storing.Debounced([entry], False)])
    assert (desk.run(after=3), desk.leftovers()) == ([], [])


def test_an_edit_takes_a_job_to_the_limit_of_its_new_arguments(desk):
    limit = duly.Concurrency(1, key="shop")
    job = debounced(desk, limits=[limit])
    job.enqueue("busy", 9, "a")
    [busy] = desk.claim(after=3)
    job.enqueue("for a", 1, "a")
    assert desk.run(after=3) == []
    job.enqueue("for b", 1, "b")
    assert desk.run() == ["for b"]

    job.enqueue("admitted", 2, "b")
    desk.run_tasks(3)
    job.enqueue("for a after all", 2, "a"), job.enqueue("next for b", 3, "b")
    assert (desk.run(), desk.run(after=3)) == ([], ["next for b"])
    desk.finish(busy)
    assert (desk.run(), desk.leftovers()) == (["for a after all"], [])


def test_a_limited_job_that_waited_for_a_run_then_waits_for_its_permit(desk):
    job = debounced(desk, limits=[duly.Rate(1, per="1m")])
    job.enqueue("v1")
    [task] = desk.claim(after=3)
    second = job.enqueue("v2")
    desk.finish(task)
    assert (desk.run(after=10), desk.run(after=10), job.enqueue("v3")) == ([], [], second)
    assert desk.run(after=41) == ["v3"]


def test_the_last_call_gives_the_tenant_the_priority_and_the_headers(desk):
    job = debounced(desk, fair_by="shop")
    like = job.enqueue("other", 2, "b")
    with duly.log_context(request="first"):
        job.with_options(priority=-5).enqueue("v1", 1, "a")
    with duly.log_context(request="last"):
        handle = job.with_options(priority=5).enqueue("v2", 1, "b")
    [task] = desk.claim(1, after=3)
    assert (task.job.id, task.job.tenant) == (handle.id, desk.store.job(like.id).tenant)
    assert task.meta.headers == {"log.request": "last"}


def test_a_delay_lengthens_the_quiet_time_but_not_an_earlier_calls_longest_wait(desk):
    job = debounced(desk)
    job.with_options(delay="1h").enqueue("late")
    assert (desk.run(after=3599), desk.run(after=1)) == ([], ["late"])
    job.with_options(delay="1h").enqueue("late"), job.enqueue("soon")
    assert desk.run(after=3) == ["soon"]
    job.enqueue("soon"), job.with_options(delay="1h").enqueue("late")
    assert (desk.run(after=29), desk.run(after=1)) == ([], ["late"])
    job.with_options(at=datetime.fromtimestamp(desk.clock() - 60, UTC)).enqueue("past")
    assert (desk.run(after=2), desk.run(after=1)) == ([], ["past"])


def test_a_job_expires_only_when_its_last_call_has(desk):
    job = debounced(desk, expires="5s")
    for number in range(8):
        handle = job.enqueue(f"v{number}")
        desk.clock.advance(2)
    assert desk.run(after=2) == ["v7"]
    handle = job.enqueue("too late")
    assert (desk.run(after=6), handle.state(), desk.leftovers()) == ([], "cancelled", [])


def test_a_repeated_idempotency_key_brings_no_old_arguments_back(desk):
    job = debounced(desk)
    one, two, three = (job.with_options(idempotency_key=key) for key in "123")
    first = one.enqueue("v1")
    assert two.enqueue("v2") == one.enqueue("v1") == first
    batch = [three.prepare("v3"), three.prepare("again"), two.prepare("v2")]
    assert set(desk.app.enqueue_many(batch)) == {first}
    [task] = desk.claim(after=3)
    desk.finish(task)
    assert (first.result(), task.run.idempotency_key) == ("v3", "3")
    assert (two.enqueue("v2"), desk.run(after=3)) == (first, [])


def test_a_renamed_job_merges_with_its_old_name_and_waits_for_its_run(desk):
    old, other = debounced(desk, name="old"), desk.another()
    new = debounced(other, name="new", aliases=["old"], within="1m")
    first = old.enqueue("v1")
    assert new.enqueue("v2").id == first.id
    [task] = desk.claim(after=3)
    second = new.enqueue("v3")
    assert (old.enqueue("v4").id, other.run(after=3)) == (second.id, [])
    desk.finish(task)
    assert (first.result(), other.run(), other.leftovers()) == ("v2", ["v4"], [])


def test_a_tick_is_a_call_like_any_other(desk):
    job = debounced(desk, cron=duly.Cron("* * * * *", args=("tick",)))
    desk.run()
    desk.clock.advance(59)
    handle = job.enqueue("edit")
    assert (desk.run(after=1), desk.run(after=2), desk.run(after=1)) == ([], [], ["tick"])
    assert (handle.result(), desk.run(after=57), desk.run(after=3)) == ("tick", [], ["tick"])


def test_a_workflows_step_runs_at_once_with_its_own_arguments(desk):
    job, flow = debounced(desk), desk.app.workflow()
    waiting = job.enqueue("before")
    flow.add(job.prepare("child"), after=[flow.add(job.prepare("step"))])
    flow.start()
    assert job.enqueue("after") == waiting
    assert (desk.drain(), desk.run(after=3)) == (["step", "child"], ["after"])


def test_a_dead_letter_that_is_retried_takes_edits_and_keeps_the_order(desk):
    job = debounced(desk, retry=duly.Retry(attempts=1))
    dead = job.enqueue("v1")
    fail(desk, *desk.claim(after=3))
    assert change_by_id(desk.core, "retry", [dead.id]).count == 1
    assert job.enqueue("v2") == dead
    [task] = desk.claim()
    job.enqueue("v3")
    assert desk.run(after=3) == []
    desk.finish(task)
    assert (dead.result(), desk.run()) == ("v2", ["v3"])
    assert desk.leftovers(after=91 * 86400) == []


@pytest.mark.parametrize("later", ["waiting", "done", "dead", "cancelled"])
def test_a_dead_letter_is_not_retried_over_a_later_call(desk, later):
    job = debounced(desk, retry=duly.Retry(attempts=1))
    dead = job.enqueue("v1")
    fail(desk, *desk.claim(after=3))
    second = job.enqueue("v2")
    {
        "waiting": lambda: None,
        "done": lambda: desk.run(after=3),
        "dead": lambda: fail(desk, *desk.claim(after=3)),
        "cancelled": second.cancel,
    }[later]()
    result = change_by_id(desk.core, "retry", [dead.id, *[second.id] * (later == "dead")])
    assert (result.replaced, result.skipped) == (later != "cancelled", 0)
    assert ("a later call had replaced" in result.message) == (later != "cancelled")
    assert desk.run(after=3) == {"done": [], "cancelled": ["v1"]}.get(later, ["v2"])


def test_a_key_that_never_had_a_dead_letter_leaves_no_record(desk):
    debounced(desk).enqueue("v1")
    assert (desk.run(after=3), desk.store.all_records(keys.DEBOUNCE[:-1])) == (["v1"], {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"debounce": "3s"}, "must be a duly.Debounce"),
        (lambda: {"debounce": duly.Debounce(0)}, "quiet=0 is too short"),
        (lambda: {"debounce": duly.Debounce("3s", max_wait="1s")}, "at least as long"),
        (lambda: {"debounce": duly.Debounce("3s", key=7)}, "must name arguments"),
        (lambda: {"debounce": duly.Debounce("3s", key="sku")}, "no argument 'sku'"),
        (lambda: {"debounce": BY_PRODUCT, "unique": True}, "keep only one"),
        (lambda: {"debounce": BY_PRODUCT, "expires": "3s"}, "before it could start"),
    ],
)
def test_what_cannot_work_is_refused_at_import(options, message):
    with pytest.raises(duly.InvalidJob, match=message):
        duly.App("sqlite:///unused.db").job(within="5s", **options())(reindex)


def test_what_cannot_work_is_refused_at_the_enqueue():
    job = duly.App("sqlite:///unused.db").job(within="5s", debounce=BY_PRODUCT)(reindex)
    with pytest.raises(duly.InvalidArguments, match="can't take group="):
        job.with_options(group="g")
    with pytest.raises(duly.InvalidArguments, match="before it could start"):
        job.with_options(expires="2s")
    with pytest.raises(duly.InvalidArguments, match="can't be broadcast"):
        job.broadcast("v1")


def test_the_testing_clock_drives_the_wait():
    app, runs = duly.App("sqlite:///unused.db"), []

    @app.job(within="5s", debounce=BY_PRODUCT, retry=duly.Retry(backoff="1h"))
    def job(title: str, product: int = 1):
        runs.append(title)
        if title == "v11":
            job.enqueue("mended")
            raise OSError("down")

    with duly.testing.Jobs() as jobs:
        for number in range(12):
            job.enqueue(f"v{number}")
            jobs.drain(over="1s")
        jobs.assert_enqueued(job, "v11")
        with pytest.raises(OSError, match="down"):
            jobs.drain(over="2s")
        jobs.drain(over="3s")
        assert (runs, jobs.enqueued()) == (["v11", "mended"], [])


@pytest.fixture
def elsewhere(desk):
    return Desk(MemoryStore(desk.clock), desk.clock)


def test_a_job_that_moves_keeps_its_wait_and_takes_calls_in_its_new_store(desk, elsewhere):
    first = debounced(desk, duly.Debounce("3s", key="product", max_wait="4s")).enqueue("v1")
    move_jobs(desk.store, elsewhere.store, lambda count: None)
    job = debounced(elsewhere)
    assert (elsewhere.run(after=2), job.enqueue("v2").id) == ([], first.id)
    assert (elsewhere.run(after=1), elsewhere.run(after=1)) == ([], ["v2"])
    assert (desk.store.all_records(keys.DEBOUNCE), elsewhere.leftovers()) == ({}, [])


@pytest.mark.parametrize("later", ["moves too", "is there"])
def test_a_job_that_moves_gives_way_to_a_later_one(desk, elsewhere, later):
    job, there = debounced(desk), debounced(elsewhere)
    first = job.enqueue("v1")
    desk.claim(after=3)
    second = (job if later == "moves too" else there).enqueue("v2")
    desk.crash()
    move_jobs(desk.store, elsewhere.store, lambda count: None)
    assert (there.enqueue("v3").id, elsewhere.app.get(first.id).state()) == (second.id, "cancelled")
    assert (elsewhere.run(after=3), elsewhere.drain(), elsewhere.leftovers()) == (["v3"], [], [])


def test_a_dead_letter_that_moves_is_still_known_to_be_replaced(desk, elsewhere):
    job = debounced(desk, retry=duly.Retry(attempts=1))
    dead = job.enqueue("v1")
    fail(desk, *desk.claim(after=3))
    job.enqueue("v2"), desk.run(after=3)
    move_jobs(desk.store, elsewhere.store, lambda count: None)
    assert change_by_id(elsewhere.core, "retry", [dead.id]).replaced == 1


def test_a_call_that_keeps_losing_races_counts_as_made_before_the_winner(desk, monkeypatch):
    job, apply_each, rivals = debounced(desk), desk.store.apply_each, []
    first = job.enqueue("v1")

    def late(groups):
        with monkeypatch.context() as patch:
            patch.setattr(desk.store, "apply_each", apply_each)
            rivals.append(job.enqueue(f"rival {len(rivals)}"))
        return apply_each(groups)

    with monkeypatch.context() as patch:
        patch.setattr(desk.store, "apply_each", late)
        assert job.enqueue("loser") == first
    assert (rivals, desk.run(after=3)) == ([first] * 2, ["rival 1"])
