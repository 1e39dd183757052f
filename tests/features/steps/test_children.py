from contextlib import contextmanager
from datetime import date

import pytest

import duly
from duly.admin.dead_letters.actions import change_by_id
from duly.client import children as client_children
from duly.features.steps import children
from duly.model.errors import Unavailable
from duly.model.jobs import State

ONCE = duly.Retry(attempts=1)
in_memory = pytest.mark.parametrize("make_store", ["memory"], indirect=True)


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def family(desk, calls, broken):
    def make(count=3, parent_retry=ONCE, **options):
        def page(number: int) -> date:
            calls.append(number)
            if number in broken:
                raise OSError(f"page {number} is torn")
            return date(2027, 1, number % 28 + 1)

        def book() -> list[date]:
            return duly.current().gather("pages", (child.prepare(n) for n in range(count)))

        child = desk.job(page, name="page", retry=ONCE, **options)
        return desk.job(book, name="book", within="1m", keep="1h", retry=parent_retry).enqueue()

    return make


def days(count):
    return [date(2027, 1, number % 28 + 1) for number in range(count)]


def stored(desk, state):
    return desk.store.scan(("within_5_seconds", state))


@pytest.mark.parametrize("count", [0, 1, 5])
def test_results_come_in_order_as_their_type_with_one_slot(desk, runner, family, calls, count):
    handle = family(count)
    assert runner.drain(slots=1) == ["waiting"] * bool(count) + ["done"] * (count + 1)
    assert (handle.result(), calls) == (days(count), [*range(count)])
    assert (desk.leftovers(), stored(desk, State.DONE)) == ([], [])


def test_results_in_many_pages_are_whole(desk, runner, family, monkeypatch):
    monkeypatch.setattr(children, "_PAGE_BYTES", 40)
    monkeypatch.setattr(children, "_READ_AT_ONCE", 4)
    handle = family(10)
    runner.drain()
    assert handle.result() == days(10)


@pytest.mark.parametrize("writes_before_the_crash", [1, 2, 3])
def test_a_crash_starts_no_child_twice(
    desk, runner, family, calls, monkeypatch, writes_before_the_crash
):
    monkeypatch.setattr(client_children, "BATCH", 2)
    apply_each, writes = desk.store.apply_each, []

    def dying(groups):
        applied = apply_each(groups)
        writes.append(groups)
        if len(writes) == writes_before_the_crash:
            raise SystemExit
        return applied

    handle = family(6)
    [task] = desk.claim()
    with monkeypatch.context() as patch:
        patch.setattr(desk.store, "apply_each", dying)
        runner.execute(task)
    desk.crash()
    runner.drain()
    assert (handle.result(), calls) == (days(6), [*range(6)])


def test_a_write_whose_reply_was_lost_starts_no_child_twice(
    desk, runner, family, calls, monkeypatch
):
    apply_each, lost = desk.store.apply_each, [Unavailable("down", uncertain=True)]

    def losing(groups):
        applied = apply_each(groups)
        if lost:
            raise lost.pop()
        return applied

    handle = family()
    monkeypatch.setattr(desk.store, "apply_each", losing)
    assert runner.drain() == ["waiting", *["done"] * 4]
    assert (handle.result(), calls) == (days(3), [0, 1, 2])


def test_children_that_end_before_their_parent_blocks_still_wake_it(desk, runner, family):
    handle = family()
    [parent] = desk.claim()
    runner.execute(parent)
    assert runner.once() == ["done"] * 3
    runner.settle(parent)
    assert runner.drain() == ["done"]
    assert handle.result() == days(3)


def test_children_have_their_own_limits_and_keep(desk, runner, family):
    handle = family(limits=duly.Concurrency(1), keep="1m", unique=True)
    assert [runner.once() for _ in range(5)] == [["waiting"], *[["done"]] * 4]
    assert handle.result() == days(3)
    assert [desk.app.get(job.id).result() for job in stored(desk, State.DONE)] == days(3)
    desk.clock.advance(60)
    assert (desk.leftovers(), stored(desk, State.DONE)) == ([], [])


@pytest.mark.parametrize("slots", [1, 100])
def test_a_dead_child_raises_and_retrying_both_resumes(desk, runner, family, calls, broken, slots):
    broken.add(1)
    handle = family()
    runner.drain()
    [child] = stored(desk, State.DEAD)
    assert runner.error_of(handle).endswith(
        "1 of the 3 children of gather('pages') ended without a result. "
        f"page ({child.id}) is dead: OSError: page 1 is torn"
    )
    broken.clear()
    change_by_id(desk.core, "retry", [handle.id])
    change_by_id(desk.core, "retry", [child.id])
    desk.app._core.catalog.queues = dict(reversed(desk.core.catalog.queues.items()))
    runner.drain(slots=slots)
    assert (handle.result(), calls) == (days(3), [0, 1, 2, 1])
    assert desk.leftovers() == []


def test_a_parent_that_caught_a_failure_takes_that_branch_again(desk, runner, calls, broken):
    def part():
        if broken:
            raise OSError("down")

    def whole():
        try:
            duly.current().gather("parts", [child.prepare()])
        except duly.JobFailed:
            calls.append("failed")
        duly.current().sleep("pause", "1m")

    broken.add("all")
    child = desk.job(part, name="part", retry=ONCE)
    desk.job(whole, name="whole").enqueue()
    runner.drain()
    broken.clear()
    change_by_id(desk.core, "retry", [job.id for job in stored(desk, State.DEAD)])
    runner.drain()
    assert runner.drain(after=60) == ["done"]
    assert calls == ["failed", "failed"]
    assert (desk.leftovers(), stored(desk, State.DONE)) == ([], [])


def test_cancelling_a_parent_cancels_its_children_and_theirs(desk, runner):
    def tree(depth: int):
        if depth:
            duly.current().gather("branches", [job.prepare(depth - 1) for _ in range(2)])

    job = desk.job(tree)
    root = job.enqueue(2)
    assert runner.once() + runner.once() == ["waiting"] * 3
    [running] = desk.claim(1)
    assert root.cancel()
    assert len(stored(desk, State.CANCELLED)) == 6
    runner.execute(running)
    runner.settle(running)
    desk.cycle.reconcile(desk.clock())
    desk.settle()
    assert len(stored(desk, State.CANCELLED)) == 7
    assert desk.leftovers() == []
    desk.clock.advance(86400)
    assert stored(desk, State.CANCELLED) == []


def test_a_cancelled_child_raises_in_its_parent(desk, runner, family):
    handle = family()
    runner.once()
    desk.app.get(stored(desk, State.READY)[0].id).cancel("not wanted")
    runner.drain()
    assert runner.error_of(handle).endswith("was cancelled: not wanted")


def test_children_pass_through_middleware_once(desk, runner, family, calls):
    seen = []

    class Noting(duly.Middleware):
        @contextmanager
        def enqueue(self, outgoing):
            seen.append(outgoing.job)
            yield

    desk.app.use(Noting())
    family()
    runner.drain()
    assert seen == ["book", "page", "page", "page"]


@pytest.mark.parametrize(
    ("calls_of", "message"),
    [
        (lambda job: job.prepare(), "needs a list of calls"),
        (lambda job: [job.prepare(), 7], "7 is not a call"),
        (
            lambda job: [job.with_options(idempotency_key="k").prepare()],
            "can't have idempotency_key=",
        ),
        (lambda job: iter(job.prepare, None), "the limit is 20,000"),
    ],
)
def test_bad_calls_start_no_child(desk, runner, calls_of, message):
    child = desk.job(name="child")
    handle = desk.job(lambda: duly.current().gather("a", calls_of(child))).enqueue()
    assert runner.drain() == ["dead"]
    assert message in runner.error_of(handle)


@pytest.mark.parametrize("depth", [0, 2])
def test_a_child_in_the_group_of_a_job_that_waits_for_it_is_refused(desk, runner, depth):
    def descend(left: int):
        job = part if left else part.with_options(group="acme")
        duly.current().gather("parts", [job.prepare(left - 1)] if left >= 0 else [])

    part = desk.job(descend, name="part", retry=ONCE)
    root = part.with_options(group="acme").enqueue(depth)
    runner.drain()
    assert root.state() == "dead"
    assert f"the group 'acme', whose turn part ({root.id}) keeps" in runner.error_of(root)


def test_children_in_a_group_of_their_own_take_turns(desk, runner):
    def whole():
        return duly.current().gather("parts", [part.prepare(key) for key in "abc"])

    part = desk.job(name="part").with_options(group="parts")
    handle = desk.job(whole, name="whole", keep="1h").with_options(group="wholes").enqueue()
    assert [runner.once() for _ in range(5)] == [["waiting"], *[["done"]] * 4]
    assert handle.result() == ["a", "b", "c"]


@pytest.mark.slow
@in_memory
def test_cancelling_reaches_the_end_of_a_long_chain(desk, runner):
    def page(number: int):
        duly.current().gather("next", [job.prepare(number + 1)])

    job = desk.job(page)
    root = job.enqueue(0)
    for _ in range(600):
        runner.once()
    assert root.cancel()
    assert (stored(desk, State.BLOCKED), stored(desk, State.READY)) == ([], [])
    assert desk.leftovers() == []
