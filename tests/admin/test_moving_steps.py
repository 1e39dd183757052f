"""Moving jobs that last, with something happening before each of the move's writes."""

import itertools
from collections import Counter
from contextlib import suppress

import pytest

import duly
from duly.admin.dead_letters.actions import change_by_id
from duly.client import children as client_children
from duly.client.handle import Handle
from duly.features.steps import sending
from duly.model.jobs import State
from duly.model.keys import MOVER
from duly.runtime.operations import run
from duly.stores.memory import MemoryStore
from tests.admin.test_moving import Killed, contents, die, interrupt, move
from tests.features.steps.conftest import Runner
from tests.support.clock import MovableClock
from tests.support.desk import Desk
from tests.support.leftovers import leftovers

ONCE = duly.Retry(attempts=1)
WORD = "é/" * 100  # The longest name.


class End:
    """A store with a worker."""

    def __init__(self, store, clock, calls, broken):
        self.store, self.desk = store, Desk(store, clock)
        self.runner = Runner(self.desk)

        def work(key: str, size: int = 0) -> str:
            if key in broken:
                raise OSError("down")
            calls[key] += 1
            return key + "." * size

        def waiter(key: str) -> list[str]:
            it = duly.current()
            it.step("work", work, key)
            return [it.receive(WORD, str, timeout="1d") for _ in range(2)]

        def sleeper(key: str) -> str:
            duly.current().step("work", work, key)
            duly.current().sleep("nap", "1h")
            return duly.current().step("more", work, f"{key} again")

        def parent(key: str, depth: int) -> list[str]:
            inner = self.parent.prepare(f"{key}c", depth - 1) if depth else None
            parts = [self.work.prepare(f"{key}a"), self.sleeper.prepare(f"{key}b")]
            found = duly.current().gather("parts", parts)
            return found + (duly.current().gather("inner", [inner])[0] if inner else [])

        def top(key: str) -> list[list[str]]:
            return duly.current().gather("all", [self.parent.prepare(key, 0)])

        def wide(count: int, steps: int, size: int) -> int:
            it = duly.current()
            saved = [it.step(f"s{n}", work, f"s{n}", size) for n in range(steps)]
            results = it.gather("all", [self.work.prepare(f"c{n}") for n in range(count)])
            return sum(map(len, saved)) + len(results)

        for function in work, waiter, sleeper, parent, top, wide:
            name = function.__name__
            keep = None if function is work else "30d"
            setattr(self, name, self.desk.job(function, name=name, keep=keep, retry=ONCE))

    def handle(self, handle):
        return Handle(self.desk.core, handle.id)


class World:
    def __init__(self, make_store=MemoryStore):
        self.clock, self.calls, self.broken = MovableClock(1_800_000_000), Counter(), set()
        self.stores = make_store(self.clock), make_store(self.clock)
        self.ends = self.old, self.new = [
            End(it, self.clock, self.calls, self.broken) for it in self.stores
        ]

    def stock(self):
        old, self.flow = self.old, self.old.desk.app.workflow()
        self.waiter, self.ignored = old.waiter.enqueue("w"), old.waiter.enqueue("i")
        self.family, self.dead = old.top.enqueue("f"), old.sleeper.enqueue("d")
        self.flow.add(old.work.prepare("after"), after=self.flow.add(old.parent.prepare("s", 0)))
        self.flow.start()
        old.runner.drain()
        self.dead.send("unread", "x" * 5000)
        self.broken.add("d again")
        self.waiter.send(WORD, "1" * 5000)
        return self

    def work(self):
        for end in self.ends:
            end.runner.drain()
            end.desk.scheduler.closer.tour()

    def finish(self):
        self.work(), self.clock.advance(3601), self.work()
        self.broken.clear()
        for end in self.ends:
            if (job := end.store.job(self.dead.id)) and job.state is State.DEAD:
                change_by_id(end.desk.core, "retry", [job.id])
        self.work()

    def where(self, handle):
        [end] = [it for it in self.ends if it.store.job(handle.id)]
        return end.handle(handle)

    def check(self, second="2"):
        self.finish()
        if second:
            self.where(self.waiter).send(WORD, second)
        self.work()
        assert self.where(self.waiter).result(timeout=0) == ["1" * 5000, "2"]
        assert self.where(self.family).result(timeout=0) == [["fa", "fb again"]]
        assert self.where(self.ignored).state() == "blocked"
        self.clock.advance(86400), self.work()
        with pytest.raises(duly.JobFailed, match="No signal"):
            self.where(self.ignored).result(timeout=0)
        again = [f"{key} again" for key in ("fb", "sb", "d")]
        assert self.calls == Counter(["w", "i", "fa", "fb", "sa", "sb", "d", "after", *again])
        for end in self.ends:
            if end.store.job(self.ignored.id):
                change_by_id(end.desk.core, "delete", [self.ignored.id])
            assert [key for key in end.desk.leftovers() if key != MOVER] == []


def each_write(event, step=1):
    """Gives a stocked world for each write of a move, after a move with this event before it."""
    for at in itertools.count(0, step):
        world = World().stock()
        happened = interrupt(world.stores, at, lambda world=world: event(world))
        with suppress(Killed):
            move(*world.stores)
        is_last = not happened()
        for store in world.stores:
            del store.apply_each
        if is_last:
            assert at > 50
            return
        yield world


EVERY = pytest.mark.parametrize(
    "step", [11, pytest.param(1, marks=pytest.mark.slow)], ids=["some", "every"]
)


def test_jobs_that_last_arrive_whole(make_store):
    world = World(make_store).stock()
    assert move(*world.stores).left == 0
    assert (contents(world.old.store), leftovers(world.old.store)) == ({}, [])
    world.check()


@EVERY
@pytest.mark.parametrize("direction", [1, -1], ids=["onward", "back"])
@pytest.mark.parametrize("has_workers", [False, True])
def test_a_move_killed_at_any_write_is_finished_by_the_next(direction, has_workers, step):
    for world in each_write(lambda _: die(), step):
        if has_workers:  # For long enough that a closer would take a missing job for gone.
            world.clock.advance(3601), world.work()
        source, destination = world.stores[::direction]
        assert move(source, destination).left == 0
        assert leftovers(source) == []
        world.check()


@EVERY
def test_workers_may_run_at_both_ends_at_any_moment(step):
    for world in each_write(lambda world: (world.clock.advance(3601), world.work()), step):
        world.check()


@EVERY
def test_a_family_with_a_member_claimed_at_any_moment_stays_whole(step):
    def claim(world):
        world.tasks = world.old.desk.claim(after=3601)

    for world in each_write(claim, step):
        assert not [it for store in world.stores for it in store.lanes("moving/")]
        for task in world.tasks:
            world.old.runner.execute(task)
        world.old.runner.settle(*world.tasks)
        assert move(*world.stores).left == 0
        world.check()


@EVERY
@pytest.mark.parametrize("end", ["old", "new"])
def test_a_signal_sent_at_any_moment_arrives_once_or_is_refused(end, step):
    def send(world):
        world.work()
        try:
            getattr(world, end).handle(world.waiter).send(WORD, "2")
            world.unsent = None
        except duly.JobEnded:
            world.unsent = "2"

    for world in each_write(send, step):
        world.check(world.unsent)


@pytest.mark.parametrize("in_transaction", [False, True])
@pytest.mark.parametrize("has_steps", [False, True])
def test_a_signal_that_is_written_after_its_job_was_seen_is_not_lost(has_steps, in_transaction):
    for at in itertools.count():
        world = World()
        source, handle, refused = world.old.store, world.old.waiter.enqueue("w"), []
        if has_steps:
            world.work()
        job, signal = source.job(handle.id), run(sending.prepare(handle.id, WORD, '"1"'), source)

        def deliver(source=source, signal=signal, job=job, refused=refused):
            try:
                if in_transaction:
                    source.apply(signal.records)
                else:
                    run(sending.deliver(signal, job, False), source)
            except duly.JobEnded:
                refused.append(signal)

        happened = interrupt(world.stores, at, deliver)
        move(*world.stores)
        if not happened():
            break
        if in_transaction:  # It may commit after the last look.
            move(*world.stores)
        for word in ["1"] * len(refused) + ["2"]:
            world.new.handle(handle).send(WORD, word)
        world.work()
        assert sorted(world.new.handle(handle).result(timeout=0)) == ["1", "2"]
    assert at > 5


def test_a_late_signal_is_forwarded_once_though_the_move_is_killed():
    for at in itertools.count():
        world = World()
        source, handle = world.old.store, world.old.waiter.enqueue("w")
        signal = run(sending.prepare(handle.id, WORD, '"1"'), source)
        move(*world.stores), source.apply(signal.records)
        happened = interrupt(world.stores, at, die)
        with suppress(Killed):
            move(*world.stores)
        if not happened():
            break
        world.new.runner.drain(), move(*world.stores), world.work()
        world.new.handle(handle).send(WORD, "2"), world.work()
        assert (world.new.handle(handle).result(timeout=0), leftovers(source)) == (["1", "2"], [])
    assert at > 5


@EVERY
@pytest.mark.parametrize("end", ["old", "new"])
@pytest.mark.parametrize("killed", [False, True])
def test_a_parent_cancelled_at_any_moment_takes_its_children_with_it(end, killed, step):
    def cancel(world):
        world.is_cancelled = getattr(world, end).handle(world.family).cancel()
        world.work()
        if killed:
            die()

    for world in each_write(cancel, step):
        move(*world.stores), world.finish()
        assert world.where(world.family).state() == ("cancelled" if world.is_cancelled else "done")
        assert world.calls["fb again"] == (not world.is_cancelled)
        kept = [key for end in world.ends for key in end.desk.leftovers()]
        assert [it for it in kept if world.waiter.id not in it and world.ignored.id not in it] == []


@EVERY
def test_a_child_cancelled_at_any_moment_fails_its_parent(step):
    def cancel(world):
        jobs = [job for job in contents(world.old.store).values() if b'"fb"' in job.payload]
        world.is_cancelled = any(world.old.handle(job).cancel() for job in jobs)

    for world in each_write(cancel, step):
        world.finish()
        assert world.where(world.family).state() == ("dead" if world.is_cancelled else "done")


def test_a_dead_parent_and_its_dead_child_can_be_retried_where_they_arrive():
    world = World()
    world.broken.add("fa")
    handle = world.old.parent.enqueue("f", 1)
    world.work(), world.clock.advance(3601), world.work()
    assert move(*world.stores).jobs == {"dead": 2, "done": 1}
    world.broken.clear()
    dead = [job.id for job in contents(world.new.store).values() if job.state is State.DEAD]
    change_by_id(world.new.desk.core, "retry", dead)
    world.work(), world.clock.advance(3601), world.work()
    assert world.new.handle(handle).result(timeout=0) == ["fa", "fb again", "fca", "fcb again"]
    assert set(world.calls.values()) == {1}


def test_a_parent_that_had_started_only_some_children_starts_the_rest(monkeypatch):
    monkeypatch.setattr(client_children, "BATCH", 2)
    world = World()
    handle, [task] = world.old.wide.enqueue(5, 0, 0), world.old.desk.claim()
    interrupt([world.old.store], 1, die)
    world.old.runner.execute(task), world.old.desk.crash()
    assert move(*world.stores).jobs.total() == 3
    world.work()
    assert (world.new.handle(handle).result(timeout=0), world.calls.total()) == (5, 5)
    assert [it.desk.leftovers() for it in world.ends] == [[], []]


def test_a_third_store_is_refused_while_a_family_is_on_its_way():
    world = next(it for it in each_write(lambda _: die()) if it.old.store.lanes("moving/"))
    with pytest.raises(duly.Error, match="Run that one again"):
        move(world.old.store, MemoryStore(world.clock))
    move(*world.stores), world.check()


@pytest.mark.slow
@pytest.mark.parametrize(("children", "steps"), [(20_000, 0), (1, 64)])
def test_the_largest_job_moves(make_store, children, steps):
    world = World(make_store)
    handle = world.old.wide.enqueue(children, steps, 10**6)
    world.old.runner.once()
    assert move(*world.stores) == ({"ready": children + 1}, [], 0)
    assert leftovers(world.old.store) == []
    world.new.runner.drain(slots=1000)
    assert world.new.handle(handle).result(timeout=0) >= children + steps * 10**6
    assert (world.calls.total(), len(world.calls)) == (children + steps,) * 2
