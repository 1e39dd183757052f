"""Unique jobs and idempotency keys."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from threading import Barrier

import pytest

import duly
from duly.admin.dead_letters.actions import retry_dead
from duly.model.codec import canonical


def test_equal_means_equal_after_binding(desk):
    job = desk.job(unique=True)
    first = job.enqueue(1)
    assert first == job.enqueue(key=1) == job.enqueue(other=0, key=1)
    assert first == asyncio.run(job.aenqueue(1))
    assert len({first, job.enqueue(2), job.enqueue("1"), job.enqueue(1, 1)}) == 4
    assert desk.job(name="else", unique=True).enqueue(1) != first
    assert (len(desk.drain()), desk.leftovers()) == (5, [])


def test_a_duplicate_of_a_job_that_is_due_does_not_read_the_stores_clock(desk, monkeypatch):
    job = desk.job(unique=True)
    first = job.enqueue(1)
    monkeypatch.setattr(desk.store, "now", lambda: pytest.fail("It read the clock."))
    assert job.enqueue(1) == job.with_options(delay="1h").enqueue(1) == first


END = datetime.max.replace(tzinfo=timezone(timedelta(hours=-2)))
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("one", "same", "different"),
    [
        ({"a": 1, "b": [2]}, {"b": [2], "a": 1}, {"a": [2], "b": 1}),
        ({"a", "b", "c"}, {"c", "b", "a"}, {"a", "b"}),
        (Decimal("1.50"), Decimal("1.5"), Decimal("1.51")),
        (Decimal("1e999999"), Decimal("10e999998"), Decimal("1e-999999")),
        (Decimal("1." + "0" * 40), Decimal(1), Decimal("1." + "0" * 40 + "1")),
        (2.0, 2, 2.5),
        ({frozenset([0, 8]), frozenset([1])}, {frozenset([8, 0]), frozenset([1])}, {0, 1, 8}),
        (END, END, END.replace(tzinfo=UTC)),
        (0.0, Decimal("-0.00"), False),
        (NOON, NOON.astimezone(timezone(timedelta(hours=2))), NOON.replace(tzinfo=None)),
        (["a,b"], ["a,b"], ["a", "b"]),
    ],
)
def test_equal_values_have_one_spelling(one, same, different):
    assert canonical(one) == canonical(same) != canonical(different)


def test_a_key_may_be_some_of_the_arguments_and_holds_within_a_batch(desk):
    job = desk.job(unique=("key",))
    handles = desk.app.enqueue_many(job.prepare(n % 2, n) for n in range(5))
    assert list(handles) == [handles[0], handles[1]] * 2 + [handles[0]]
    assert desk.drain() == [0, 1]


def test_a_workflows_step_may_stand_for_a_job_in_a_batch(desk):
    job, flow = desk.job(unique=True), desk.app.workflow()
    step = flow.add(job.prepare(1))
    flow.start()
    handles = desk.app.enqueue_many(job.prepare(n) for n in range(3))
    assert list(handles) == [job.enqueue(0), step, job.enqueue(2)]


def test_all_calls_are_equal_only_if_that_is_spelt_out(desk):
    with pytest.raises(duly.InvalidJob, match="names no argument"):
        desk.job(unique=())
    job = desk.job(unique=duly.Unique(key=()))
    assert job.enqueue(1) == job.enqueue(2)


def test_a_dead_letter_that_has_expired_is_not_run_late(desk):
    handle = desk.job(expires="1m").enqueue("offer")
    desk.run(error=duly.Abort())
    desk.clock.advance(61)
    assert retry_dead(desk.store, [desk.store.job(handle.id)]) == 1
    assert (desk.run(), handle.state()) == ([], "cancelled")


@pytest.mark.parametrize("end", ["done", "dead", "cancelled", "expired"])
def test_the_key_is_free_as_soon_as_the_job_ends(desk, end):
    job = desk.job(unique=True, expires="1m", keep="1h")
    first = job.enqueue("a")
    if end == "cancelled":
        first.cancel()
    desk.run(after=61 * (end == "expired"), error=duly.Abort() if end == "dead" else None)
    assert desk.leftovers() == []
    assert job.enqueue("a") != first


def test_the_key_stays_through_a_run_a_retry_and_a_crash(desk):
    job = desk.job(unique=True)
    first = job.enqueue("a")
    [task] = desk.claim()
    assert job.enqueue("a") == first
    desk.finish(task, error=OSError())
    assert job.enqueue("a") == first
    desk.claim(after=60), desk.crash()
    assert job.enqueue("a") == first
    assert (desk.drain(), desk.leftovers()) == (["a"], [])


def test_until_start_gives_a_change_during_a_run_its_own_run(desk):
    job = desk.job(unique=duly.Unique(until="start"))
    first = job.enqueue("a")
    assert job.enqueue("a") == first
    [task] = desk.claim()
    second = job.enqueue("a")
    desk.finish(task)
    assert first != second == job.enqueue("a")
    assert (desk.drain(), desk.leftovers()) == (["a"], [])


def test_a_job_that_will_not_run_covers_no_other(desk):
    job = desk.job(unique=True)
    stale = job.with_options(expires="1s").enqueue("a")
    desk.clock.advance(2)
    doomed = job.enqueue("a")
    desk.claim(), doomed.cancel()
    assert len({stale, doomed, job.enqueue("a")}) == 3


def test_a_retried_dead_job_takes_its_key_back_but_never_anothers(desk):
    job = desk.job(unique=True)
    dead = [job.enqueue("a"), job.enqueue("b")]
    desk.run(error=duly.Abort())
    newer = job.with_options(delay="1h").enqueue("b")
    retry_dead(desk.store, desk.store.read([handle.id for handle in dead]))
    assert job.enqueue("a") == dead[0]
    desk.drain()
    assert job.enqueue("b") == newer


def test_a_renamed_job_shares_its_keys_with_the_old_code(desk):
    old = desk.job(unique=True)
    new = desk.another().job(name="renamed", aliases=["job"], unique=True)
    assert old.enqueue("a") == new.enqueue("a")
    assert new.enqueue("b") == old.enqueue("b")


@pytest.mark.parametrize(("ttl", "seconds"), [(None, 86400), ("1m", 60)])
def test_an_idempotency_key_outlives_its_job_for_as_long_as_it_says(desk, ttl, seconds):
    job = desk.job()
    once = job.with_options(idempotency_key="ride-7", idempotency_ttl=ttl)
    first = once.enqueue("a")
    assert (desk.run(), once.enqueue("b"), desk.run(after=seconds - 1)) == (["a"], first, [])
    assert once.enqueue("c") == first != job.with_options(idempotency_key="ride-8").enqueue("d")
    desk.clock.advance(1)
    assert once.enqueue("e") != first
    assert desk.drain() == ["d", "e"]


def test_an_idempotency_key_passes_to_the_unique_job_that_stood_in(desk):
    job = desk.job(unique=True)
    first, once = job.enqueue("a"), job.with_options(idempotency_key="k")
    assert (once.enqueue("a"), desk.drain()) == (first, ["a"])
    assert (once.enqueue("a"), desk.drain()) == (first, [])


def test_a_runs_key_is_the_same_in_every_attempt(desk):
    job = desk.job(retry=duly.Retry(attempts=2))
    plain, keyed = job.enqueue(), job.with_options(idempotency_key="ride-7").enqueue()
    for _ in range(2):
        for _ in range(2):
            tasks = desk.claim(after=60)
            assert {task.run.idempotency_key for task in tasks} == {plain.id, "ride-7"}
            desk.finish(*tasks, error=OSError())
        assert retry_dead(desk.store, desk.store.read([plain.id, keyed.id])) == 2


UNIQUE = """
    @app.job(within="5s", unique=True, keep="1h")
    def sync(key: str) -> None:
        begin(key)
        pass_gate("main")
"""


@pytest.mark.parametrize("kind", ["unique", "idempotent"])
def test_fifty_racing_enqueues_make_one_job(project, kind):
    shop, line = project.deploy(UNIQUE), Barrier(50)
    job = shop.sync if kind == "unique" else shop.quick.with_options(idempotency_key="k")

    def race(_):
        line.wait()
        return job.enqueue("a")

    with ThreadPoolExecutor(50) as pool:
        assert len(set(pool.map(race, range(50)))) == 1
    assert project.queue().ready == 1


@pytest.mark.slow
def test_the_key_of_a_killed_workers_job_stays_with_it(project):
    job = project.deploy(UNIQUE).sync
    first, doomed = job.enqueue("a"), project.worker()
    project.wait_for("start")
    project.workers(2)
    doomed.signal(signal.SIGKILL, everyone=True)
    assert job.enqueue("a") == first
    project.wait_for("start", count=2)
    assert job.enqueue("a") == first
    project.open_gate()
    first.result("30s")
    project.wait_clean()


def test_a_batch_that_fails_halfway_does_not_say_that_nothing_was_stored(desk, monkeypatch):
    def fail(keys):
        raise duly.Unavailable("It went down.")

    job = desk.job(unique=True)
    job.enqueue("old")
    monkeypatch.setattr(desk.store, "read_records", fail)
    with pytest.raises(duly.Unavailable, match="may or may not be stored"):
        desk.app.enqueue_many(map(job.prepare, ["new", "old"]))


def test_a_unique_job_can_enqueue_its_own_successor(project):
    shop = project.deploy("""
        @app.job(within="5s", unique=True)
        def poll() -> None:
            note("end")
            if (HERE / "ledger").read_text().count("\\n") < 20:
                poll.enqueue()

        @app.job(within="5s", unique=True, keep="1h")
        async def again(key: str) -> bool:
            later = again.with_options(delay="1d")
            first, second = await later.aenqueue(key), await later.aenqueue(key)
            return first.id == second.id != duly.current().id
    """)
    shop.poll.enqueue()
    project.worker()
    project.wait_for("end", count=20, timeout=30)
    assert shop.again.enqueue("a").result("30s")
    assert (len(project.keys("end")), project.queue().scheduled) == (20, 1)


@pytest.mark.parametrize("rules", [{}, {"limits": [duly.Concurrency(1)]}])
def test_the_earlier_of_two_equal_jobs_times_wins(desk, rules):
    job = desk.job(unique=True, **rules)
    first = job.with_options(delay="2d").enqueue("a")
    assert job.with_options(delay="1h").enqueue("a") == first
    assert job.with_options(delay="3d").enqueue("a") == first
    assert (desk.run(after=3599), desk.run(after=1)) == ([], ["a"])
    tomorrow = datetime.fromtimestamp(desk.clock() + 86400, UTC)
    batch = desk.app.enqueue_many([job.with_options(at=tomorrow).prepare("b"), job.prepare("b")])
    assert (len(set(batch)), desk.run(), desk.leftovers()) == (1, ["b"], [])


def test_a_job_due_now_does_not_wait_out_an_equal_ones_backoff(desk):
    job = desk.job(unique=True, retry=duly.Retry(backoff="1h"))
    first = job.enqueue("a")
    desk.run(error=OSError())
    assert (desk.run(), job.enqueue("a"), desk.run()) == ([], first, ["a"])


def test_runs_that_equal_enqueues_bring_forward_spend_no_attempts(desk):
    job = desk.job(unique=True, retry=duly.Retry(attempts=3, backoff="10m"))
    first = job.enqueue("a")
    desk.run(error=OSError()), desk.run(after=3600, error=OSError())
    for _ in range(5):
        assert job.with_options(delay="1s").enqueue("a") == job.enqueue("a") == first
        assert desk.run(error=OSError()) == ["a"]
    assert (desk.run(after=3600, error=OSError()), first.state()) == (["a"], "dead")


def test_a_successor_may_come_from_a_thread_that_the_job_started(local):
    shop = local.deploy("""
        @app.job(within="5s", unique=True)
        async def poll() -> None:
            note("end")
            if (HERE / "ledger").read_text().count("\\n") < 5:
                await asyncio.get_running_loop().run_in_executor(None, poll.enqueue)
    """)
    shop.poll.enqueue()
    local.worker()
    local.wait_for("end", count=5, timeout=20)


def test_a_tick_brings_an_equal_job_forward(desk):
    job = desk.job(unique=True, cron=duly.Cron("* * * * *", args=("a",)))
    job.with_options(delay="2d").enqueue("a")
    assert (desk.run(), desk.run(after=60), desk.run()) == ([], ["a"], [])
    assert desk.store.stats().queues == {}


@pytest.mark.parametrize("expires", ["1h", None])
def test_a_job_does_not_expire_with_the_equal_one_that_covers_it(desk, expires):
    job = desk.job(unique=True)
    first = job.with_options(expires="10s").enqueue("a")
    assert job.with_options(expires=expires).enqueue("a") == first
    assert job.with_options(expires="1s").enqueue("a") == first
    assert desk.run(after=60) == ["a"]


def test_a_workflows_step_keeps_its_time_and_an_earlier_equal_job_is_new(desk):
    job, flow = desk.job(unique=True), desk.app.workflow()
    step = flow.add(job.with_options(delay="1d").prepare("a"))
    flow.start()
    assert job.enqueue("a") != step
    assert (desk.drain(), step.state()) == (["a"], "scheduled")


@pytest.mark.parametrize(
    ("before", "first", "after", "second", "equal"),
    [
        (lambda a: a, (1,), lambda a, b=0: a, (1,), True),
        (lambda a: a, (1,), lambda a, b=0: a, (1, 0), True),
        (lambda a: a, (1,), lambda a, b=0: a, (1, 5), False),
        (lambda: 0, (), lambda a=None: a, (), True),
        (lambda a, c=2: a, (1, 2), lambda a, b=0, c=2: a, (1,), True),
        (lambda a, c=2: a, (1, 3), lambda a, c=2, b=0: a, (1, 3), True),
        (lambda a, c=2: a, (1, 3), lambda a, b=0, c=2: a, (1, 3), False),
        (lambda a: a, (1,), lambda a, *more, **extra: a, (1,), True),
        (lambda a, b: a, (1, 2), lambda a, b=2: a, (1,), True),
        (lambda a, b=2: a, (1,), lambda a, b=3: a, (1,), True),
        (lambda a, b=2: a, (1,), lambda a, b=3: a, (1, 2), False),
        (lambda a, b=2: a, (1, 2), lambda a, b=3: a, (1,), False),
        (lambda a: a, (1,), lambda b: b, (1,), False),
    ],
)
def test_across_a_deploy_equal_means_equal_as_the_new_code_runs_them(
    desk, before, first, after, second, equal
):
    old, new = desk.job(before, unique=True), desk.another().job(after, unique=True)
    assert (old.enqueue(*first) == new.enqueue(*second)) == equal


def test_equal_calls_to_different_workers_are_different_jobs(desk):
    job = desk.job(unique=True)
    first, second = (job.with_options(to=f"host:{name}").enqueue("a") for name in "ab")
    assert len({first, second, job.enqueue("a")}) == 3
    assert job.with_options(to="host:a").enqueue("a") == first
