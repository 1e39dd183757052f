"""A debounced job that has saved steps keeps the arguments that they were made with."""

import pytest

import duly
from duly.admin.dead_letters.actions import change_by_id

RULE = duly.Debounce("3s", key=())


@pytest.fixture
def publish(desk, calls):
    def make(then=lambda title: None, **options):
        def publish(title: str) -> str:
            rendered = duly.current().step("render", str.upper, title)
            then(title)
            calls.append((title, rendered))
            return rendered

        return desk.job(publish, debounce=RULE, keep="1h", **options)

    return make


def drain(desk, runner, after):
    desk.clock.advance(after)
    return runner.drain()


def test_an_edit_while_it_sleeps_makes_a_job_that_waits_for_it(desk, runner, publish, calls):
    job = publish(lambda title: duly.current().sleep("cool-off", "10m"))
    first = job.enqueue("old")
    assert drain(desk, runner, 3) == ["waiting"]
    second = job.enqueue("newer")
    assert job.enqueue("new") == second != first
    assert drain(desk, runner, 599) == []
    drain(desk, runner, 1), drain(desk, runner, 600)
    assert (calls, desk.leftovers()) == ([("old", "OLD"), ("new", "NEW")], [])


@pytest.mark.parametrize("attempts", [1, 2])
def test_one_that_fails_is_finished_and_not_replaced(desk, runner, publish, calls, attempts):
    errors = [OSError("down")]

    def fail_once(title):
        if errors:
            job.enqueue("new")
            raise errors.pop()

    job = publish(fail_once, retry=duly.Retry(attempts=attempts, backoff="1m"))
    first = job.enqueue("old")
    drain(desk, runner, 3)
    desk.cycle.reconcile(desk.clock()), desk.settle()
    if attempts == 1:
        assert change_by_id(desk.core, "retry", [first.id]).count == 1
    drain(desk, runner, 120), drain(desk, runner, 3)
    assert sorted(calls) == [("new", "NEW"), ("old", "OLD")]


@pytest.mark.parametrize("has_saved", [True, False])
def test_one_whose_worker_died_takes_an_edit_only_if_it_had_saved_nothing(desk, publish, has_saved):
    job = publish()
    first = job.enqueue("old")
    [task] = desk.claim(after=3)
    if has_saved:
        task.run.step("render", str.upper, "old")
    desk.crash()
    assert (job.enqueue("new") == first) != has_saved


def test_a_child_is_not_debounced(desk, runner, calls):
    def page(number: int) -> int:
        return number

    def book() -> list[int]:
        return duly.current().gather("pages", [child.prepare(n) for n in range(3)])

    child = desk.job(page, name="page", debounce=RULE)
    handle = desk.job(book, name="book", keep="1h").enqueue()
    runner.drain()
    assert (handle.result(), desk.leftovers()) == ([0, 1, 2], [])
