import asyncio
import random
import signal
import subprocess
import sys
from contextlib import suppress
from decimal import Decimal

import pytest

import duly
from duly.admin.dead_letters.actions import purge_dead, retry_dead
from duly.features import workflows
from duly.features.workflows import MOST_STEPS, flow_of
from duly.model.changes import Put
from tests.support.desk import keys_of
from tests.support.waiting import wait_until


def diamond(desk, job, **options):
    flow = desk.app.workflow(**options)
    top = flow.add(job.prepare("top"))
    sides = [flow.add(job.prepare(side), after=top) for side in ("left", "right")]
    flow.add(job.prepare("join"), after=sides)
    flow.add(job.prepare("cleanup"), after=sides, always=True)
    return flow.start()


def test_steps_wait_for_all_their_parents_and_last_as_long_as_the_flow(desk):
    flow = diamond(desk, desk.job(), keep="1h")
    assert [step.state() for step in flow.steps()] == ["ready"] + ["blocked"] * 4
    assert desk.run() == ["top"]
    left, right = desk.claim(after=30 * 86400)
    desk.finish(left)
    assert (desk.run(), flow.state()) == ([], "running")
    desk.finish(right)
    assert (desk.run(), desk.leftovers()) == (["join", "cleanup"], [])
    desk.clock.advance(3599)
    assert (desk.app.get_workflow(flow.id).state(), flow.steps()[0].result()) == ("done", "top")
    desk.clock.advance(1)
    desk.store.purge()
    assert (flow.state(), desk.store.stats().queues, desk.store.records("")) == ("unknown", {}, {})


def test_inputs_are_typed_and_in_the_order_of_after(desk):
    def price(key: str) -> Decimal:
        return Decimal(key)

    job, flow = desk.job(price), desk.app.workflow()
    parts = [flow.add(job.prepare(key)) for key in ("1.5", "2", "3")]
    flow.add(job.prepare("0"), after=[parts[2], parts[0], parts[1], parts[0]], always=True)
    asyncio.run(flow.astart())
    first, second, third = desk.claim()
    desk.finish(first, third), desk.finish(second, error=duly.Abort("no stock"))
    [join] = desk.claim()
    failed = duly.Failed(parts[1].id, "job", "Abort: no stock")
    assert join.run.inputs == [Decimal(3), Decimal("1.5"), failed, Decimal("1.5")]


def test_a_parent_delivered_twice_counts_once(desk):
    diamond(desk, desk.job())
    desk.run()
    [stale] = desk.claim(1)
    desk.crash()
    left, right = desk.claim()
    desk.finish(stale), desk.finish(left), desk.finish(left)
    assert desk.run() == []
    desk.finish(right)
    assert desk.drain() == ["join", "cleanup"]


def test_a_dead_step_holds_its_descendants_until_it_is_retried(desk):
    flow = diamond(desk, desk.job())
    desk.run()
    left, right = desk.claim()
    for _ in range(2):
        desk.finish(left, error=duly.Abort())
        assert (desk.run(), flow.state(), flow.held_by()) == ([], "held", [flow.steps()[1]])
        retry_dead(desk.store, desk.store.read([left.job.id]))
        [left] = desk.claim()
    desk.finish(right)
    assert (desk.drain(), flow.state()) == (["cleanup"], "running")
    desk.finish(left)
    assert (desk.drain(), flow.state(), desk.leftovers()) == (["join"], "done", [])


@pytest.mark.parametrize("end", ["cancelled", "purged"])
def test_a_step_that_is_gone_holds_the_flow_until_that_is_cancelled(desk, end):
    flow = diamond(desk, desk.job())
    desk.run()
    left = flow.steps()[1]
    if end == "purged":
        desk.finish(*desk.claim(1), error=duly.Abort())
        purge_dead(desk.store, desk.store.read([left.id]))
    left.cancel()
    assert (desk.drain(), flow.held_by()) == (["right", "cleanup"], [left])
    assert (flow.cancel(), flow.cancel()) == (True, False)
    assert (flow.state(), desk.leftovers()) == ("cancelled", [])


def test_cancelling_a_flow_starts_nothing_more(desk):
    flow = diamond(desk, desk.job())
    desk.run(), desk.claim(1), flow.cancel("withdrawn"), desk.crash()
    assert (desk.drain(), flow.state(), desk.leftovers()) == ([], "cancelled", [])
    assert [step.state() for step in flow.steps()] == ["done"] + ["cancelled"] * 4


def test_steps_keep_their_limits_delays_and_keys(desk):
    job, flow = desk.job(limits=[duly.Concurrency(1)], unique=True), desk.app.workflow()
    top = flow.add(job.prepare("top"))
    steps = [flow.add(job.prepare(key), after=top) for key in "ab"]
    flow.add(job.with_options(delay="1h").prepare("late"), after=steps)
    flow.start()
    assert job.enqueue("top") == top
    assert [keys for _ in range(9) if (keys := desk.run())] == [["top"], ["a"], ["b"]]
    assert (desk.run(after=3600) + desk.run(), desk.leftovers()) == (["late"], [])


def test_any_graph_runs_each_step_once_after_its_parents(desk):
    job, flow, chance = desk.job(), desk.app.workflow(), random.Random(5)
    steps, parents, done = [], [], []
    for n in range(40):
        parents.append(chance.sample(range(n), min(n, chance.randrange(4))))
        after = [steps[parent] for parent in parents[n]]
        steps.append(flow.add(job.prepare(n), after=after, always=chance.random() < 0.3))
    flow.start()
    running = []
    while running := running + desk.claim():
        assert all(set(parents[n]) <= set(done) for n in keys_of(running))
        done += keys_of([task := running.pop(chance.randrange(len(running)))])
        desk.finish(task)
    assert (sorted(done), desk.leftovers()) == (list(range(40)), [])


SUMS = """
    @app.job(within="5s")
    def part(n: int) -> int:
        if n == 500:
            begin("middle")
            pass_gate("main")
        return n

    @app.job(within="5s")
    def total() -> int:
        note("total")
        return sum(duly.current().inputs)

    def fan_in(size):
        flow = app.workflow()
        flow.add(total.prepare(), after=[flow.add(part.prepare(n)) for n in range(size)])
        return flow
"""


@pytest.mark.slow
def test_a_wide_join_fires_once_though_a_worker_is_killed(project):
    flow = project.deploy(SUMS).fan_in(2000).start()
    doomed = project.worker()
    project.wait_for("start")
    project.workers(2)
    doomed.signal(signal.SIGKILL, everyone=True)
    project.open_gate()
    assert flow.steps()[-1].result("150s") == sum(range(2000))
    project.wait_clean()
    assert (len(project.events("total")), flow.state()) == (1, "done")


@pytest.mark.parametrize("delay", [0.02, pytest.param(0.1, marks=pytest.mark.slow)])
def test_a_creator_killed_in_mid_start_leaves_the_whole_flow_or_none(project, delay):
    project.deploy(SUMS)
    script = f"""if True:
        import os, shop, threading
        flow, store = shop.fan_in(3000), shop.app._core.store
        real = store.apply_each
        store.now()
        def apply_each(groups):
            threading.Timer({delay}, os.kill, (os.getpid(), 9)).start()
            return real(groups)
        store.apply_each = apply_each
        flow.start()
    """
    creator = subprocess.run([sys.executable, "-c", script], cwd=project.folder, check=False)
    assert creator.returncode == -signal.SIGKILL

    def found():
        row = project.queue()
        return row.ready, row.blocked, len(project.store.records("flow/"))

    assert wait_until(lambda: (seen := found()) == found() and seen, "a steady store") in (
        (0, 0, 0),
        (3000, 1, 1),
    )


def test_the_commands_show_what_holds_a_flow_and_resume_or_cancel_it(local):
    shop = local.shop

    def start(name):
        flow = shop.app.workflow(name)
        flow.add(shop.add.prepare(1, 2), after=flow.add(shop.fail.prepare(name)))
        return flow.start()

    resumed, dropped = start("resumed"), start("dropped")
    local.worker()
    wait_until(lambda: resumed.state() == dropped.state() == "held", "both to be held")
    dead, child = resumed.steps()
    assert [(f["name"], f["state"]) for f in local.json("flows", "list")] == [
        ("resumed", "held"),
        ("dropped", "held"),
    ]
    shown = local.json("flows", "show", resumed.id)
    assert (shown["held_by"], shown["steps"][1]["after"]) == ([dead.id], [dead.id])
    assert f"Held by {dead.id}" in local.cli("flows", "show", resumed.id).stdout
    local.cli("flows", "cancel", dropped.id)
    local.open_gate()
    local.cli("dead", "retry", "--all")
    assert (child.result("30s"), dropped.state()) == (3, "cancelled")
    assert "already ended" in local.refusal("flows", "cancel", resumed.id, status=1)
    assert "no record" in local.refusal("flows", "show", "nothing", status=1)
    local.wait_clean()


def test_limited_steps_are_never_demand(desk):
    flow, metered = desk.app.workflow(), desk.job(name="metered", limits=[duly.Rate(1, per="1h")])
    top = flow.add(desk.job().prepare("top"))
    steps = [flow.add(metered.prepare(n), after=top) for n in range(3)]
    flow.start(), desk.run()
    assert [step.state() for step in steps] == ["blocked"] * 3
    assert [desk.run(after=3600) for _ in steps] == [[0], [1], [2]]
    assert desk.leftovers(after=3600) == []


@pytest.mark.parametrize(("flows", "steps", "closed"), [(120, 1, [100, 120]), (3, 80, [2, 3])])
def test_a_turn_closes_a_bounded_number_of_flows_and_steps(desk, monkeypatch, flows, steps, closed):
    monkeypatch.setattr(workflows.ending, "STEPS_IN_A_PASS", 150)
    call = desk.job().prepare()
    for _ in range(flows):
        flow = desk.app.workflow()
        for _ in range(steps):
            flow.add(call)
        flow.start()
    desk.finish(*desk.claim(flows * steps))

    after = ""
    for count in closed:
        after = workflows.close_ended(desk.store, after)
        assert sum(bool(it.ended) for _, it in workflows.listed(desk.store)) == count
    assert (after, desk.leftovers()) == ("", [])


def test_flows_that_others_are_closing_hide_none_behind_them(desk):
    desk.store.apply([Put(f"flow-changed/a{n}", str(desk.clock())) for n in range(100)])
    desk.store.apply([Put("flow-changed/z", "not a time")])
    workflows.close_ended(desk.store, workflows.close_ended(desk.store))
    assert desk.store.record("flow-changed/z") is None


def test_a_flow_whose_closer_died_is_closed_by_another(desk):
    flow = desk.app.workflow()
    flow.add(desk.job().prepare()), flow.start(), desk.run()
    desk.store.apply([Put(f"flow-changed/{flow.id}", str(desk.clock()))])
    assert (len(desk.leftovers(after=14)), desk.leftovers(after=2)) == (2, [])


@pytest.mark.slow
@pytest.mark.parametrize("store", ["sqlite", "redis", "postgres", "mysql"])
def test_the_largest_flow_starts_fans_out_and_is_cancelled(project_on, url_of, store):
    project = project_on(url_of(store))
    flow, call = project.app.workflow(), project.shop.bulk.prepare()
    top = flow.add(project.shop.quick.prepare())
    for _ in range(MOST_STEPS - 1):
        flow.add(call, after=top)
    flow.start(), project.worker("-q", "within_5_seconds")

    def has_fanned_out():
        with suppress(duly.Unavailable):  # Redis answers nobody until that one write ends.
            return project.queue("within_5_minutes").ready == MOST_STEPS - 1

    wait_until(has_fanned_out, "the fan-out")
    assert flow.cancel()
    wait_until(lambda: flow_of(project.store, flow.id).ended, "it to be closed", 90)
    project.wait_clean()


def too_large(key: str) -> str:
    return "x" * 2**20


def not_an_int(key: str) -> int:
    return None


def unannotated(key: str):
    return object()


@pytest.mark.parametrize(
    ("function", "why"),
    [(too_large, "the limit is"), (not_an_int, "Expected `int`"), (unannotated, "no JSON form")],
)
def test_a_step_whose_result_cannot_be_stored_holds_its_flow(desk, function, why):
    copy, job, flow = desk.job(function, name="copy"), desk.job(), desk.app.workflow()
    copied = flow.add(copy.prepare("copy"))
    delete = flow.add(job.prepare("delete the originals"), after=copied)
    flow.add(job.prepare("tidy"), after=copied, always=True)
    flow.start()
    assert (desk.drain(), desk.run(after=86400)) == (["copy", "tidy"], [])
    assert (flow.state(), flow.held_by(), delete.state()) == ("held", [copied], "blocked")
    with pytest.raises(duly.JobFailed, match=f"ran, but its result can't be stored.*{why}"):
        copied.result()

    mended = desk.another()
    mended.job(name="copy"), mended.job()
    retry_dead(desk.store, desk.store.read([copied.id]))
    assert (mended.drain(), flow.state()) == (["copy", "delete the originals"], "done")
