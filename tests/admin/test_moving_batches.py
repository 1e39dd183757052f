"""Moving the items of a batch job, with something happening before each of the move's writes."""

import itertools
from contextlib import suppress

import pytest

import duly
from duly.stores.memory import MemoryStore
from tests.admin.test_moving import Killed, die, interrupt, move
from tests.features.batches.test_batching import Recorder, call
from tests.features.steps.conftest import Runner
from tests.support.desk import Desk

NUMBERS = [*range(6)]  # A full batch, and two that wait for more.


class End(Recorder):
    """A store with a worker."""

    def __init__(self, store, clock):
        super().__init__(Desk(store, clock))
        self.store, self.runner = store, Runner(self.desk)

        def parent() -> list[int]:
            return duly.current().gather("all", [self.job.prepare(it) for it in NUMBERS])

        self.parent = self.desk.job(parent, name="parent")

    def alone(self):
        self.add(NUMBERS)

    def in_a_workflow(self):
        flow = self.desk.app.workflow()
        for number in NUMBERS:
            flow.add(self.job.prepare(number))
        flow.start()

    def as_children(self):
        self.parent.enqueue()
        self.runner.once()

    def finish(self):
        for _ in range(3):
            self.desk.clock.advance(30)
            self.runner.drain()


@pytest.mark.parametrize("enqueue", [End.alone, End.in_a_workflow, End.as_children])
@pytest.mark.parametrize("event", ["starts", "is swept", "the move dies"])
def test_each_item_runs_once_whatever_befalls_its_batch(clock, enqueue, event):
    for write in itertools.count():
        old, new, running = End(MemoryStore(clock), clock), End(MemoryStore(clock), clock), []
        enqueue(old)
        old.desk.run_tasks()

        def happen(old=old, new=new, running=running):
            if event == "the move dies":
                die()
            for end in old, new:
                if event == "starts":
                    running += [(end.desk, task) for task in end.desk.claim()]
                end.desk.run_tasks()

        has_happened = interrupt([old.store, new.store], write, happen)
        with suppress(Killed):
            move(old.store, new.store)
        if not has_happened():
            break
        new.finish()
        for desk, task in running:
            call(desk, task)
        assert move(old.store, new.store).left == 0
        new.finish()
        assert sorted(old.done + new.done) == NUMBERS, write
        assert old.store.lanes("") == new.store.lanes("") == {}


def test_a_batch_that_was_formed_is_formed_again(store, clock):
    old, new = End(store, clock), End(MemoryStore(clock), clock)
    old.desk.app.enqueue_many(map(old.job.prepare, NUMBERS))
    moved = move(old.store, new.store)
    assert (moved.jobs.total(), moved.left) == (6, 0)
    assert [new.run(), new.run(after=30)] == [[[0, 1, 2, 3]], [[4, 5]]]
