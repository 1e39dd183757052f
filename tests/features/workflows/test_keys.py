import asyncio
import subprocess
import sys

import pytest

import duly
from duly.admin.moving.mover import move_jobs
from duly.stores.memory import MemoryStore
from tests.support.desk import Desk


def pair(app, job, name="import", key="file-17", **options):
    flow = app.workflow(name, key=key, **options)
    return flow, flow.add(job.prepare("publish"), after=flow.add(job.prepare("load")))


def test_a_second_start_stores_nothing_and_follows_the_first(desk):
    job = desk.job()
    (first, step), (second, same_step) = pair(desk.app, job), pair(desk.app, job)
    first.start()
    records = desk.store.all_records("")
    assert (second.start().id, same_step) == (first.id, step)
    assert desk.store.all_records("") == records
    assert (desk.drain(), same_step.result()) == (["load", "publish"], "publish")
    assert (pair(desk.app, job)[0].start().state(), desk.drain()) == ("done", [])
    assert desk.leftovers() == []


def test_a_key_belongs_to_a_name(desk):
    job = desk.job()
    flows = [pair(desk.app, job, *it)[0].start() for it in (("a", "k"), ("b", "k"), ("a", "l"))]
    assert len({flow.id for flow in flows}) == 3


@pytest.mark.parametrize(("keep", "lasts"), [("1m", 86400), ("7d", 7 * 86400)])
def test_a_key_lasts_for_keep_and_at_least_a_day(desk, keep, lasts):
    job = desk.job()
    first = pair(desk.app, job, keep=keep)[0].start()
    desk.clock.advance(lasts - 1)
    assert pair(desk.app, job)[0].start().id == first.id
    desk.clock.advance(1)
    assert pair(desk.app, job)[0].start().id != first.id


def test_the_steps_of_a_different_graph_follow_nothing(desk):
    job, other = desk.job(), desk.app.workflow("import", key="file-17")
    first, steps = pair(desk.app, job)[0].start(), [other.add(job.prepare(key)) for key in "xy"]
    assert (other.start().id, [step.state() for step in steps]) == (first.id, ["unknown"] * 2)


def test_async_starts_that_share_a_write_start_one_flow_for_each_key(desk):
    job = desk.job()

    async def start_all():
        flows = [pair(desk.app, job, key=str(n % 2))[0] for n in range(10)]
        return await asyncio.gather(*(flow.astart() for flow in flows))

    assert len({flow.id for flow in asyncio.run(start_all())}) == 2
    assert desk.drain() == ["load", "load", "publish", "publish"]


def test_a_key_follows_its_flow_to_another_store(desk):
    first, there = pair(desk.app, desk.job())[0].start(), Desk(MemoryStore(desk.clock), desk.clock)
    move_jobs(desk.store, there.store, lambda _: None)
    assert pair(there.app, there.job())[0].start().id == first.id
    assert there.drain() == ["load", "publish"]


@pytest.mark.parametrize("key", ["", 17, "x" * 1001, "a\0"], ids=["empty", "int", "long", "null"])
def test_a_bad_key_is_refused(key):
    with pytest.raises(duly.InvalidArguments, match="must be text of 1 to 1,000 characters"):
        duly.App("sqlite:///unused.db").workflow(key=key)


RACER = """
import shop, sys
shop.app._core.store.now()
print("ready", flush=True)
sys.stdin.readline()
for key in range(20):
    flow = shop.app.workflow("import", key=str(key))
    step = flow.add(shop.quick.prepare("child"), after=flow.add(shop.quick.prepare("parent")))
    print(flow.start().id, step.id)
"""


@pytest.mark.slow
def test_racing_processes_start_one_flow_for_each_key(project):
    project.store.now()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", RACER]
    racers = [subprocess.Popen(command, cwd=project.folder, **pipes) for _ in range(4)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 4
    for racer in racers:
        print(file=racer.stdin, flush=True)
    [answers] = {racer.communicate(timeout=60)[0] for racer in racers}
    assert len(set(answers.splitlines())) == project.queue().ready == project.queue().blocked == 20
