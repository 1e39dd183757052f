"""Batches on every store, in a worker's cycle that is turned by hand."""

from dataclasses import dataclass

import pytest

import duly
from duly.admin import queues
from duly.admin.dead_letters.actions import retry_dead
from duly.features import statistics
from duly.features.batches import lanes
from duly.model.batches import batches
from duly.model.changes import Insert
from duly.model.jobs import State, meta_of
from duly.stores.protocol import ClaimRequest
from tests.support.commands import Commands

QUEUE = "within_1_minute"


@dataclass
class Visit:
    page: str


class Recorder:
    """A batch job that notes its calls, and raises if it is given a bad item."""

    def __init__(self, desk, size=4, **options):
        self.desk, self.calls, self.done, self.bad = desk, [], [], {}

        def record(numbers: list[int]) -> int:
            self.calls.append(numbers)
            for number in self.bad.keys() & numbers:
                raise self.bad[number]
            self.done += numbers
            return len(numbers)

        options = {"name": "record", "within": "1m"} | options
        self.job = desk.app.batch(size=size, **options)(record)

    def add(self, numbers):
        """In calls that are too small to form batches of their own."""
        calls = batches(map(self.job.prepare, numbers), self.job._definition.batch - 1)
        return [handle for some in calls for handle in self.desk.app.enqueue_many(some)]

    def run(self, after=0):
        """Runs all that can start, and returns the calls that were made."""
        self.desk.clock.advance(after)
        before, settled = len(self.calls), None
        while settled != (settled := len(self.desk.settled)):
            for task in self.desk.claim():
                call(self.desk, task)
        return self.calls[before:]


def call(desk, task):
    try:
        args, kwargs = task.arguments
        task.returned(task.definition.function(*args, **kwargs))
    except Exception as error:
        task.error = error
    desk.cycle.finish(task, desk.clock())
    desk.settle()


def states(handles):
    return [handle.state() for handle in handles]


def test_a_batch_starts_when_it_is_full_or_at_half_of_its_oldest_items_target(desk):
    it = Recorder(desk)
    handles = it.add(range(3))
    assert it.run(after=10) == []
    it.add(range(3, 10))
    assert it.run() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert it.run(after=29) == []
    it.add([10])
    assert it.run(after=1) == [[8, 9, 10]]
    it.add([11])
    assert [it.run(after=29), it.run(after=1)] == [[], [[11]]]
    assert states(handles) == ["done"] * 3
    assert desk.leftovers(after=61) == []


def test_a_bulk_enqueue_forms_its_full_batches_at_once(desk):
    it, later = Recorder(desk), desk.job(within="1m").with_options(delay="1h")
    calls = [it.job.with_options(delay="1h").prepare(-1), later.prepare()]
    handles = desk.app.enqueue_many([*calls, *map(it.job.prepare, range(10))])
    assert states(handles) == [*["scheduled"] * 2, *["ready"] * 8, *["blocked"] * 2]
    assert [it.run(), it.run(after=30)] == [[[0, 1, 2, 3], [4, 5, 6, 7]], [[8, 9]]]
    keyed = [it.job.with_options(idempotency_key=f"{n % 3}").prepare(n) for n in range(4)]
    desk.app.enqueue_many(keyed)
    assert [it.run(), it.run(after=30)] == [[], [[0, 1, 2]]]


def test_a_batch_is_one_job_to_slots_status_and_statistics(desk):
    desk.keeps_history, it = True, Recorder(desk, size=50)
    handles = it.add(range(101))
    plain = desk.job(within="1m").enqueue()
    desk.run_tasks(5)
    [row] = queues.status(desk.core)
    assert (row.ready, row.latency, row.blocked) == (3, 5, 101)
    assert states([handles[0], handles[100]]) == ["ready", "blocked"]
    tasks = desk.claim(3)
    [row] = queues.status(desk.core)
    assert (row.running, row.latency) == (3, 0)
    assert states([handles[0], handles[99], plain]) == ["running"] * 3
    desk.finish(*tasks)
    [minute] = statistics.read(desk.store, QUEUE, 0)
    assert (minute.jobs["record"].done, minute.jobs["record"].on_time) == (2, 2)


def test_filling_is_not_latency_unless_nothing_is_forming_batches(desk):
    Recorder(desk).add([1, 2])
    desk.clock.advance(29)
    [row] = queues.explained_status(desk.core)
    assert (row.latency, row.blocked_by[0].reason, row.blocked_by[0].fix) == (0, "batch", "")
    desk.clock.advance(41)
    [row] = queues.status(desk.core)
    assert (row.latency, row.is_late()) == (70, True)


def test_two_processes_never_give_one_item_to_two_batches_or_start_one_early(desk, monkeypatch):
    it, other = Recorder(desk), Recorder(desk.another())
    it.add(range(6))
    write = desk.store.apply_each

    def after_the_other(groups):
        monkeypatch.undo()
        other.desk.scheduler.batcher.step()
        return write(groups)

    monkeypatch.setattr(desk.store, "apply_each", after_the_other)
    desk.scheduler.batcher.step()
    assert it.run() == [[0, 1, 2, 3]]


def test_only_the_bad_items_are_charged(desk):
    it = Recorder(desk, size=64, retry=duly.Retry(attempts=2))
    it.bad = {5: OSError("no good"), 40: duly.Abort("never")}
    handles = it.add(range(64))
    assert len(it.run()) == 23
    assert sorted(it.done) == [n for n in range(64) if n not in it.bad]
    assert states([handles[5], handles[40]]) == ["scheduled", "dead"]
    assert {it.job.id for it in desk.settled if it.failure} == {handles[5].id, handles[40].id}
    it.add(range(100, 164))
    assert sorted(it.run(after=11)) == [[5], [*range(100, 164)]]
    assert [f.error for f in meta_of(desk.store.job(handles[5].id)).failures] == [
        "OSError: no good"
    ] * 2
    it.bad = {}
    retry_dead(desk.store, desk.store.scan((QUEUE, State.DEAD)))
    assert [sorted(each) for each in it.run(after=1)] == [[5, 40]]
    assert desk.leftovers(after=61) == []


@pytest.mark.parametrize("crashes", [False, True])
def test_an_item_that_a_split_leaves_alone_keeps_its_place_in_the_queue(desk, crashes):
    it, plain = Recorder(desk, size=2), desk.job(within="1m")
    it.bad = {0: duly.Abort("never")}
    it.add([0, 1])
    desk.clock.advance(1)
    backlog = [plain.enqueue() for _ in range(3)]
    [task] = desk.claim(1, after=1)
    desk.crash() if crashes else call(desk, task)
    while not it.done:
        for task in desk.claim(1):
            call(desk, task)
    assert states(backlog) == ["ready"] * 3


def test_a_short_outage_costs_few_calls_and_no_attempts(desk):
    it = Recorder(desk, size=500, retry=duly.Retry(attempts=2))
    it.bad = dict.fromkeys(range(500), ConnectionError())
    it.add(range(500))
    assert len([call for _ in range(4) for call in it.run(after=5)]) < 128
    it.bad = {}
    it.run(after=30)
    assert sorted(it.done) == [*range(500)]
    assert not [outcome for outcome in desk.settled if outcome.failure]


def test_when_every_item_is_bad_each_attempt_costs_under_two_calls_an_item(desk):
    it = Recorder(desk, size=18, retry=duly.Retry(attempts=3, backoff=0))
    it.bad = dict.fromkeys(range(18), ValueError())
    handles = it.add(range(18))
    assert len(it.run()) == 3 * 35
    assert states(handles) == ["dead"] * 18


def test_snoozing_puts_off_the_whole_batch_uncharged(desk):
    it = Recorder(desk, retry=duly.Retry(attempts=1))
    it.bad = {2: duly.Snooze("1h")}
    handles = it.add(range(4))
    assert it.run() == [[0, 1, 2, 3]]
    assert states(handles) == ["scheduled"] * 4
    it.bad = {}
    assert [it.run(after=3599), it.run(after=1)] == [[], [[0, 1, 2, 3]]]


@pytest.mark.parametrize("in_process_slot", [False, True])
def test_crashes_are_traced_to_the_item_that_causes_them(desk, in_process_slot):
    it = Recorder(desk, size=64)
    handles, crashes = it.add(range(64)), 0
    for _ in range(40):
        desk.clock.advance(1)
        for task in desk.claim(1):
            if 9 in task.arguments[1]["numbers"]:
                crashes += 1
                if lanes.is_batch(task.job) and not in_process_slot:
                    desk.crash()
                else:
                    task.crash = "killed"
                    desk.finish(task, error=SystemExit())
            else:
                call(desk, task)
    assert (crashes, handles[9].state()) == (5, "dead")
    assert sorted(it.done) == [n for n in range(64) if n != 9]
    assert desk.leftovers(after=61) == []


def test_items_can_be_delayed_ranked_cancelled_keyed_and_expire(desk):
    it = Recorder(desk)
    later = it.job.with_options(delay="1h").enqueue(0)
    stale = it.job.with_options(expires="10s").enqueue(1)
    early, late, _ = it.add([2, 3, 4])
    assert early.cancel()
    once = it.job.with_options(idempotency_key="five")
    assert once.enqueue(5) == once.enqueue(5)
    desk.run_tasks()
    assert late.cancel()
    for number in range(6, 10):
        it.job.with_options(priority=1).enqueue(number)
    assert it.run(after=11) == [[6, 7, 8, 9], [4, 5]]
    assert states([later, stale, early, late]) == ["scheduled", *["cancelled"] * 3]
    assert it.run(after=3620) == [[0]]


def test_an_item_that_is_cancelled_as_it_runs_stays_cancelled_and_fires_no_hook(desk):
    it = Recorder(desk, size=2)
    gone, kept = it.add([1, 2])
    [task] = desk.claim()
    assert gone.cancel()
    assert [it.job.id for it in desk.finish(task) if it.batch] == [kept.id]
    assert states([gone, kept]) == ["cancelled", "done"]


def test_the_items_of_a_cancelled_batch_join_another(desk):
    it = Recorder(desk)
    it.add(range(4))
    desk.run_tasks()
    [batch] = desk.store.scan((QUEUE, State.READY))
    assert desk.app.get(batch.id).cancel()
    desk.run_tasks()
    assert it.run() == [[0, 1, 2, 3]]


def test_an_item_that_does_not_decode_is_parked_or_dead_alone(desk):
    it, lane = Recorder(desk), lanes.Filling("record", 0).name
    for job_id, payload in (("old", b'{"numbers":["x"]}'), ("torn", b'{"numb')):
        desk.store.apply([Insert(job_id, QUEUE, "record", payload, lane=lane)])
    it.add([1, 2])
    assert it.run() == [[1, 2]]
    assert desk.store.job("old").lane.startswith("parked/")
    assert desk.store.job("torn").state == "dead"


def test_a_call_is_given_no_more_than_eight_megabytes(desk):
    sizes = []

    @desk.app.batch(within="1m", size=20)
    def save(texts: list[str]) -> None:
        sizes.append(len(texts))

    desk.app.enqueue_many(save.prepare("x" * 1_000_000) for _ in range(20))
    Recorder(desk).run()
    assert sizes == [8, 8, 4]


def test_a_batch_whose_items_cannot_be_read_waits_and_is_not_split(desk, monkeypatch):
    it = Recorder(desk)
    it.add(range(4))
    desk.run_tasks()

    def fail(*_, **__):
        raise duly.Unavailable("The store is away.")

    with monkeypatch.context() as patch:
        patch.setattr(desk.store, "scan", fail)
        assert it.run() == []
    assert it.run(after=1) == [[0, 1, 2, 3]]


def test_items_can_be_steps_of_a_workflow(desk):
    it, plain, flow = Recorder(desk), desk.job(), desk.app.workflow()
    first = flow.add(plain.prepare("first"))
    items = [flow.add(it.job.prepare(number), after=first) for number in range(4)]
    flow.add(it.job.prepare(4), after=items)
    flow.start()
    assert [it.run(), it.run(after=30)] == [[[0, 1, 2, 3]], [[4]]]
    assert (flow.state(), items[0].result()) == ("done", 4)


def test_each_item_has_its_own_history_and_the_batch_has_none(desk):
    @desk.app.batch(within="1m", size=2, name="count")
    def count(visits: list[Visit]) -> None: ...

    commands = Commands(desk.app)
    home = count.enqueue(Visit("home"))
    shop = commands.json("enqueue", "count", '{"page": "shop"}')["id"]
    Recorder(desk).run()
    rows = commands.json("jobs", "list", "--state", "done")
    assert {row["id"] for row in rows} == {home.id, shop}
    [found] = commands.json("jobs", "list", "--state", "done", "--where", "page=shop")
    assert found["id"] == shop


def test_no_items_secret_reaches_the_log_through_its_batch(desk):
    @desk.app.batch(within="1m", size=2)
    def log_in(users: list[dict[str, str]]) -> None:
        raise ValueError(f"refused {[user['password'] for user in users]}")

    log_in.enqueue({"password": "first-secret"}), log_in.enqueue({"password": "second-secret"})
    Recorder(desk).run()
    assert desk.settled[0].note.startswith("ValueError: refused")
    assert "-secret" not in desk.settled[0].note


def test_a_deploy_may_turn_a_batch_job_into_a_plain_one_and_back(desk):
    def record(numbers: list[int]) -> None: ...

    it, plain = Recorder(desk), desk.another()
    job = plain.job(record, name="record", within="1m")
    it.add(range(5))
    desk.run_tasks()
    assert Commands(plain.app).json("check")["problems"] == []
    assert plain.run() == []
    assert plain.run(after=60) == [[0], [1], [2], [3], [4]]
    job.enqueue([5, 6])
    assert it.run() == [[5, 6]]


def test_a_batch_that_code_without_it_parked_runs_whole(desk):
    it, old = Recorder(desk), desk.another()
    old.job(within="1m")
    it.add(range(4))
    desk.run_tasks()
    assert old.run() == []
    desk.scheduler.unparker.sweep([QUEUE])
    assert it.run() == [[0, 1, 2, 3]]


@pytest.mark.slow
def test_the_largest_batch(desk):
    it = Recorder(desk, size=10_000)
    it.add(range(10_000))
    assert it.run() == [[*range(10_000)]]
    assert desk.leftovers(after=61) == []


def test_a_claim_that_is_dated_before_its_items_still_runs_them_together(desk):
    """A claim that waits for a lock keeps the time at which it began."""
    it = Recorder(desk)
    it.add(range(4))
    desk.run_tasks()
    reply = desk.cycle.exchange(ClaimRequest(1, [(QUEUE, 1)])).reply
    reply.jobs[0].at -= 0.01
    [task] = desk.cycle.prepare(reply.jobs, reply.now)
    assert task.decode() == ((), {"numbers": [0, 1, 2, 3]})
