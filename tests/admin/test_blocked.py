"""Each blocked job has a reason, which no backlog can hide if it needs a person."""

import pytest

import duly
from duly.admin.dead_letters.actions import purge_dead, retry_dead
from duly.admin.job_details import details
from duly.admin.queues import explained_status
from duly.features.workflows.held import Tour
from duly.model.changes import Insert
from duly.observe.doctor import examine
from tests.support.commands import Commands
from tests.web.conftest import Visitor

QUEUE = "within_5_seconds"
in_memory = pytest.mark.parametrize("make_store", ["memory"], indirect=True)


def unknown(desk):
    handle = desk.another().job(name="gone").enqueue()
    desk.job(), desk.run()
    return handle.id


def misfit(desk):
    handle = desk.another().job(lambda password, colour: None).enqueue("hunter2hunter2", 1)
    desk.job(lambda password: None), desk.run()
    return handle.id


def limited(desk):
    job = desk.job(limits=[duly.Concurrency(9), duly.Rate(1, per="1h", key="key")])
    job.enqueue(), desk.run()
    return job.enqueue().id


def limited_and_gone(desk):
    desk.job()
    return desk.another().job(name="gone", limits=[duly.Concurrency(1)]).enqueue().id


def delayed(desk):
    return desk.job(limits=[duly.Concurrency(2)]).with_options(delay="1h").enqueue().id


def grouped(desk):
    job = desk.job().with_options(group="a")
    _, second = job.enqueue(), job.enqueue()
    desk.claim()
    return second.id


def chain(desk):
    job, flow, step = desk.job(), desk.app.workflow(), ()
    for _ in range(3):
        step = flow.add(job.prepare(), after=step)
    return flow.start().steps()


def child(desk):
    return chain(desk)[-1].id


def held(desk):
    steps = chain(desk)
    desk.run(error=duly.Abort())
    return steps[-1].id


def failing(desk):
    job = desk.job(retry=duly.Retry(backoff="1s"))
    handles = desk.app.enqueue_many(map(job.prepare, range(20)))
    desk.run(error=OSError()), desk.run(after=2)
    return handles[0].id


def in_lane(lane):
    def insert(desk):
        desk.job(), desk.store.apply([Insert("a", QUEUE, "job", b"{}", lane=lane)])
        return "a"

    return insert


CASES = [
    (unknown, "parked", "a job named gone", True),
    (misfit, "parked", "colour", True),
    (limited, "limit", "a permit from Rate(1, per=", False),
    (limited_and_gone, "limit", "a job named gone", True),
    (delayed, "delayed", "its due time, and then a permit from Concurrency(2)", False),
    (grouped, "group", "its turn in its group, behind job ", False),
    (child, "parents", "its parents in the workflow ", False),
    (held, "held_flow", "-00000, which is dead", True),
    (failing, "retries_held", "circuit breaker", True),
    (in_lane(f"outbox/{QUEUE}"), "outbox", "its broker", False),
    (in_lane("moving/original/x/ready/"), "moving", "duly jobs move", True),
]


@in_memory
@pytest.mark.parametrize(("block", "kind", "words", "needs_person"), CASES)
def test_the_reason_shows_everywhere(desk, block, kind, words, needs_person):
    job_id, commands = block(desk), Commands(desk.app)
    visitor = Visitor(duly.dashboard(desk.app, auth=lambda _: True), signed_in=False)
    [queue] = commands.json("status")["queues"]
    [it] = queue["blocked_by"]
    assert (it["reason"], it["count"], it["exact"]) == (kind, queue["blocked"], True)
    assert bool(it["fix"]) == needs_person
    listed = commands.json("jobs", "list", "--state", "blocked")
    rows = [
        *listed,
        commands.json("jobs", "show", job_id),
        *visitor.data("/jobs", q=job_id)["jobs"],
    ]
    assert all(row["blocked_by"] == kind and words in row["waiting_for"] for row in rows)
    texts = [
        commands.cli(*it).stdout for it in (["status"], ["jobs", "list"], ["jobs", "show", job_id])
    ]
    texts += [
        visitor.get(path).text for path in ("/", f"/queues/{QUEUE}", "/jobs", f"/jobs/{job_id}")
    ]
    assert all(words in text and "hunter2" not in text for text in texts)
    assert any(words in finding.problem for finding in examine(desk.core)) == needs_person


@pytest.mark.parametrize(("block", "kind"), [(unknown, "parked"), (held, "held_flow")])
def test_a_backlog_on_both_sides_hides_no_job_that_needs_a_person(desk, block, kind):
    flood = desk.job(name="flood", limits=[duly.Rate(1, per="1d")])
    desk.app.enqueue_many(map(flood.prepare, range(150)))
    desk.run(), desk.clock.advance(1), block(desk), desk.clock.advance(1)
    desk.app.enqueue_many(map(flood.prepare, range(150)))
    Tour(desk.store).step()
    found = explained_status(desk.core)[0].blocked_by
    assert [(it.reason, it.exact) for it in found] == [(kind, False), ("limit", False)]


@in_memory
def test_a_flow_is_held_only_until_its_step_is_retried_and_for_good_if_that_is_purged(desk):
    first, _, last = chain(desk)

    def waiting_for():
        Tour(desk.store).step()
        [it] = explained_status(desk.core)[0].blocked_by
        assert it.waiting_for == details(desk.core, desk.store.job(last.id)).waiting_for
        return it.waiting_for

    desk.run(error=duly.Abort())
    assert waiting_for().endswith("is dead")
    retry_dead(desk.store, [desk.store.job(first.id)])
    assert waiting_for().startswith("its parents")
    desk.run(error=duly.Abort()), purge_dead(desk.store, [desk.store.job(first.id)])
    assert waiting_for().endswith("was deleted")


def test_the_tour_reaches_every_flow_and_holds_no_step_that_runs_regardless(desk):
    job = desk.job()
    for number in range(130):
        flow = desk.app.workflow()
        flow.add(job.prepare(), after=flow.add(job.prepare()), always=number < 129)
        started = flow.start()
    started.steps()[0].cancel()
    tour = Tour(desk.store)
    tour.step(), tour.step()
    assert list(desk.store.records("flow-held/")) == [f"flow-held/{QUEUE}/{started.id}"]


@in_memory
@pytest.mark.parametrize(("flows", "words"), [(1, "job waiting"), (2, "job, such as one waiting")])
def test_jobs_of_several_flows_are_not_said_to_wait_for_one_step(desk, flows, words):
    job = desk.job()
    for _ in range(flows):
        flow = desk.app.workflow()
        first = flow.add(job.prepare())
        flow.add(job.prepare(), after=first), flow.add(job.prepare(), after=first), flow.start()
    desk.run(error=duly.Abort())
    [it] = explained_status(desk.core)[0].blocked_by
    assert f"{2 * flows} jobs of {words} for the workflow step" in str(it)
