import asyncio

import pytest
from msgspec.structs import replace

import duly
from duly.admin.dead_letters.actions import purge_dead
from duly.features import workflows
from duly.model.jobs import State


def spread(desk):
    """A flow with a step in every state, on two queues."""
    job, flow = desk.job(), desk.app.workflow()
    steps = [flow.add(job.prepare(number)) for number in range(6)]
    flow.add(desk.job(name="slow", within="1h").with_options(delay="1h").prepare())
    flow.add(job.prepare(), after=steps)
    flow.start()
    done, dead, deleted, _ = desk.claim(4)
    desk.finish(done), desk.finish(dead, deleted, error=duly.Abort()), steps[4].cancel()
    purge_dead(desk.store, desk.store.read([deleted.job.id]))
    return flow


def test_counts_have_every_state_and_read_no_step(desk, monkeypatch):
    flow = spread(desk)
    monkeypatch.setattr(desk.store, "read", lambda ids: pytest.fail("A step was read."))
    assert flow.counts() == asyncio.run(flow.acounts()) == dict.fromkeys(State, 1)
    assert flow.state() == "held"


def test_a_healthy_flows_state_reads_only_its_failure_steps(desk, monkeypatch):
    job, flow = desk.job(), desk.app.workflow()
    parts = [flow.add(job.prepare(number)) for number in range(6)]
    restore = flow.add(job.prepare("restore"), after=parts[0], on_failure=True)
    flow.start()
    read, real, states = set(), desk.store.read, []
    for task in desk.claim():
        desk.finish(task)
        with monkeypatch.context() as patch:
            patch.setattr(desk.store, "read", lambda ids: read.update(ids) or real(ids))
            states.append(flow.state())
        desk.run_tasks()
    assert (states, read) == (["running"] * 5 + ["done"], {restore.id})


def test_a_flow_that_lists_no_queues_is_counted_from_its_steps(desk):
    flow = spread(desk)
    record = replace(workflows.flow_of(desk.store, flow.id), queues=[])
    desk.store.apply([workflows.saved(flow.id, record)])
    assert (flow.counts(), flow.state()) == (dict.fromkeys(State, 1), "held")
