"""Steps that end together on a worker's threads are saved together."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import duly
from duly.model.changes import Move
from duly.model.jobs import State
from duly.model.keys import HAS_STEPS
from duly.model.steps import journal_prefix, saving
from duly.runtime.operations import perform_batch
from duly.stores.requests import Write
from tests.support.waiting import wait_until


@pytest.fixture
def watch(desk, monkeypatch):
    """From when it is called, `before` is given the groups of each write."""

    def start(before):
        apply_each = desk.store.apply_each
        monkeypatch.setattr(desk.store, "apply_each", lambda it: (before(it), apply_each(it))[1])

    return start


def test_threads_share_writes_and_only_a_job_that_was_taken_over_is_refused(
    desk, runner, calls, watch
):
    def job(number: int):
        calls.append(duly.current().step("a", abs, number))

    def hold_until_all_are_saving(groups):
        if not sizes:
            wait_until(lambda: sizes or len(desk.core.batcher._sharing()) == 12, "every step")
        sizes.append(len(groups))

    declared, sizes = desk.job(job), []
    handles = [declared.enqueue(number) for number in range(12)]
    tasks, lost = desk.claim(), desk.store.job(handles[5].id)
    assert desk.store.apply([Move(lost.id, lost.version, State.READY)])
    watch(hold_until_all_are_saving)
    with ThreadPoolExecutor(12) as threads:
        list(threads.map(runner.execute, tasks))

    assert sum(sizes) == 12
    assert len(sizes) <= 6
    saved = [n for n, it in enumerate(handles) if desk.store.records(journal_prefix(it.id))]
    assert sorted(calls) == saved == [number for number in range(12) if number != 5]


def test_a_step_that_is_alone_is_saved_on_its_own_thread(desk, runner, calls, watch):
    desk.job(lambda: [duly.current().step(name, int) for name in "ab"]).enqueue()
    [task] = desk.claim()
    watch(lambda _: calls.append(threading.current_thread()))
    runner.execute(task)
    assert calls == [threading.current_thread()] * 2


def test_steps_and_their_worker_lock_jobs_in_the_same_order(desk, runner, calls, watch):
    job = desk.job(lambda: duly.current().step("a", int))
    ids = [job.with_options(delay=delay).enqueue().id for delay in (3, 2, 1)]
    tasks = [task for _ in ids for task in desk.claim(after=1.01)]
    for task in tasks:
        runner.execute(task)

    desk.cycle.buffer.take()
    desk.cycle.write_deferred()
    assert [group[0].id for group in desk.cycle.buffer.take().values()] == ids

    # A job's first step also writes a record whose key sorts before those of any later step.
    keys = [HAS_STEPS + ids[2], journal_prefix(ids[1]), journal_prefix(ids[0])]
    watch(lambda groups: calls.extend(group[0].id for group in groups))
    writes = [Write([saving(it.job, {key: ""})]) for it, key in zip(tasks, keys, strict=True)]
    perform_batch(desk.store, writes)
    assert calls == ids
