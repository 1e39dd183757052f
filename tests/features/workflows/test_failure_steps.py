import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count

import pytest

import duly
from duly.admin.blocked.reasons import Explainer
from duly.admin.dead_letters.actions import change_by_id, purge_dead, retry_dead
from duly.admin.moving.mover import move_jobs
from duly.admin.queues import status
from duly.admin.workflows.details import details
from duly.features import workflows
from duly.features.workflows.held import Tour, indexed
from duly.model.changes import Drop
from duly.model.jobs import State
from duly.stores.memory import MemoryStore
from tests.support.clock import MovableClock
from tests.support.desk import Desk, keys_of
from tests.support.waiting import wait_until

BAD = duly.Abort("bad row")


def importing(desk, job=None, **options):
    """Two parts, and then either `publish` or `restore`."""
    job, flow = job or desk.job(), desk.app.workflow("import", **options)
    parts = [flow.add(job.prepare("a")), flow.add(job.with_options(expires="1h").prepare("b"))]
    flow.add(job.prepare("publish"), after=parts)
    flow.add(job.prepare("restore"), after=parts, on_failure=True)
    return flow.start()


def in_memory():
    clock = MovableClock()
    return Desk(MemoryStore(clock), clock)


def retry(desk, step):
    return retry_dead(desk.store, desk.store.read([step.id]))


def held_in(desk):
    Tour(desk.store).step()
    return indexed(desk.store, "within_5_seconds", 10)


def test_a_failure_step_is_skipped_if_its_parents_succeed(desk):
    flow = importing(desk)
    assert (desk.run(), flow.state()) == (["a", "b"], "running")
    assert (desk.drain(), flow.state(), desk.leftovers()) == (["publish"], "done", [])
    assert (flow.counts(), flow.cancel()) == ({"done": 3, "cancelled": 1}, False)
    with pytest.raises(duly.JobFailed, match="it was skipped"):
        flow.steps()[3].result()


def test_a_flow_is_done_as_soon_as_only_its_failure_steps_are_left(desk):
    job, flow = desk.job(), desk.app.workflow()
    flow.add(job.prepare("restore"), after=flow.add(job.prepare("a")), on_failure=True)
    flow.start(), desk.run()
    assert (flow.state(), flow.cancel(), flow.state()) == ("done", False, "done")
    assert (desk.drain(), desk.leftovers()) == ([], [])


@pytest.mark.parametrize(
    ("end", "error"),
    [("dead", "bad row"), ("cancelled", "by hand"), ("expired", "expired"), ("deleted", "purged")],
)
def test_a_parent_without_a_result_fails_the_flow(desk, end, error):
    flow = importing(desk, keep="1h")
    b = flow.steps()[1]
    [a] = desk.claim(1)
    if end in ("dead", "deleted"):
        desk.finish(*desk.claim(), error=BAD)
    if end == "deleted":
        purge_dead(desk.store, desk.store.read([b.id]))
    elif end == "cancelled":
        b.cancel("by hand")
    elif end == "expired":
        desk.claim(after=3601)
    assert (flow.state(), flow.held_by(), held_in(desk)) == ("failed", [], [])
    assert desk.run() == []  # It waits for the other parent.
    desk.finish(a)
    [restore] = desk.claim()
    result, failed = restore.run.inputs
    assert (result, failed.id, error in failed.error) == ("a", b.id, True)
    desk.finish(restore)
    assert (desk.drain(), flow.state(), desk.leftovers()) == ([], "failed", [])
    desk.clock.advance(3600), desk.store.purge()
    assert (flow.state(), desk.store.stats().queues) == ("unknown", {})


def test_the_step_that_it_failed_at_is_the_one_that_set_off_a_failure_step():
    desk = in_memory()
    job, flow = desk.job(), desk.app.workflow()
    flow.add(job.prepare("unrelated"))
    part = flow.add(job.prepare("part"))
    flow.add(job.prepare("restore"), after=part, on_failure=True)
    flow.start(), part.cancel()
    assert details(desk.core, flow.id).failed_by.id == part.id
    tasks = desk.claim()
    desk.finish(*tasks, error=BAD)
    assert sorted(keys_of(tasks)) == ["restore", "unrelated"]
    assert details(desk.core, flow.id).failed_by.id == part.id


def test_a_failure_is_reported_without_the_secrets_of_its_step():
    desk = in_memory()
    job, flow = desk.job(), desk.app.workflow()
    part = flow.add(job.prepare({"password": "open-sesame"}))
    flow.add(job.prepare("restore"), after=part, on_failure=True)
    flow.start(), part.cancel("open-sesame was refused"), desk.drain()
    [queue] = status(desk.core)
    assert "was refused" in queue.failed_flow
    assert "open-sesame" not in queue.failed_flow


def test_a_failure_further_up_runs_it_once_all_before_it_have_ended(desk):
    job, flow = desk.job(), desk.app.workflow()
    parts = [flow.add(job.prepare(key)) for key in "ab"]
    publish = flow.add(job.prepare("publish"), after=flow.add(job.prepare("merge"), after=parts))
    flow.add(job.prepare("restore"), after=publish, on_failure=True)
    flow.add(job.prepare("tidy"), after=publish, always=True)
    flow.add(job.prepare("other"), after=parts[1])
    flow.start()
    a, b = desk.claim()
    desk.finish(a, error=BAD)
    assert desk.run() + desk.run() == []
    desk.finish(b)
    tasks = desk.claim()
    assert sorted(keys_of(tasks)) == ["other", "restore", "tidy"]
    why = f"its workflow failed: step 0, job, is dead: {a.raised.summary}"
    assert [duly.Failed(publish.id, "job", why)] in [task.run.inputs for task in tasks]
    desk.finish(*tasks)
    assert desk.leftovers() == []


def test_the_dead_step_of_a_failed_flow_is_never_retried(desk):
    flow, lone = importing(desk), desk.job(name="lone").enqueue("lone")
    dead = flow.steps()[0]
    a, b, other = sorted(desk.claim(), key=lambda task: keys_of([task]))
    desk.finish(a, other, error=BAD)
    answer = change_by_id(desk.core, "retry", [dead.id, lone.id])  # Before any process has looked.
    assert (answer.count, answer.failed, answer.skipped) == (1, 1, 0)
    assert f"Retried 1 job. Not retried: 1 step of workflow {flow.id}" in answer.message
    desk.finish(b)
    assert (sorted(desk.drain()), retry(desk, dead)) == (["lone", "restore"], 0)
    assert (desk.drain(), dead.state(), flow.cancel()) == ([], "dead", False)


def test_a_dead_failure_step_keeps_its_flow_until_it_is_retried(desk):
    job, flow = desk.job(), desk.app.workflow(keep="1h")
    restore = flow.add(job.prepare("restore"), after=flow.add(job.prepare("a")), on_failure=True)
    notify = flow.add(job.prepare("notify"), after=restore)
    flow.start()
    assert desk.run(error=BAD) + desk.run(error=BAD) == ["a", "restore"]
    assert (desk.run(after=86400), flow.state(), held_in(desk)) == ([], "failed", [])
    assert (retry(desk, restore), desk.run()) == (1, ["restore"])
    assert (desk.run(error=BAD), desk.run(), retry(desk, notify)) == (["notify"], [], 1)
    assert (desk.drain(), desk.leftovers()) == (["notify"], [])


def test_a_step_that_no_failure_step_waits_on_holds_the_flow_until_that_fails(desk):
    job, flow = desk.job(), desk.app.workflow()
    aside = flow.add(job.prepare("aside"))
    flow.add(job.prepare("after"), after=aside)
    flow.add(job.prepare("restore"), after=flow.add(job.prepare("a")), on_failure=True)
    flow.start()
    first, a = desk.claim()
    desk.finish(first, error=BAD)
    assert (desk.run(), flow.state(), retry(desk, aside)) == ([], "held", 1)
    assert (desk.run(error=BAD), len(held_in(desk))) == (["aside"], 1)
    desk.finish(a, error=BAD)
    assert (desk.drain(), held_in(desk), desk.leftovers()) == (["restore"], [], [])


@pytest.mark.parametrize("has_failed", [False, True])
def test_cancelling_the_flow_runs_no_failure_step(desk, has_failed):
    flow = importing(desk)
    if has_failed:
        desk.finish(*desk.claim(1), error=BAD)
    assert (flow.cancel(), desk.drain(), desk.leftovers()) == (True, [], [])
    assert flow.state() == ("failed" if has_failed else "cancelled")


@pytest.mark.parametrize("error", [None, BAD])
def test_its_steps_keep_their_limits(desk, error):
    flow = importing(desk, desk.job(limits=[duly.Concurrency(1)]))
    assert desk.run() + desk.run(error=error) == ["a", "b"]
    assert desk.drain() == ["restore" if error else "publish"]
    assert (flow.state(), desk.leftovers()) == ("failed" if error else "done", [])


def test_steps_that_succeed_cause_no_look_at_their_flow(desk):
    importing(desk)
    desk.finish(*desk.claim(1))
    assert desk.store.records("flow-check/") == {}


def test_the_tour_makes_up_for_a_mark_that_was_left_out(desk):
    importing(desk), desk.run(error=BAD)
    desk.store.apply([Drop(key) for key in desk.store.records("flow-check/")])
    assert (desk.run(), held_in(desk), desk.drain()) == ([], [], ["restore"])


@pytest.mark.parametrize("moment", ["before", "failing", "closed"])
def test_a_flow_moves_to_another_store_at_any_stage(desk, moment):
    there, flow = Desk(MemoryStore(desk.clock), desk.clock), importing(desk)
    there.job()
    if moment != "before":
        desk.run(error=BAD)
    ran = desk.drain() if moment == "closed" else []
    assert move_jobs(desk.store, there.store, lambda _: None).left == 0
    if moment == "before":
        there.run(error=BAD)
    assert ran + there.drain() + desk.drain() == ["restore"]
    moved = there.app.get_workflow(flow.id)
    assert (moved.state(), retry(there, moved.steps()[0])) == ("failed", 0)
    assert there.leftovers() + desk.leftovers() == []


class Killed(Exception):
    pass


@pytest.mark.parametrize("error", [None, BAD])
def test_a_look_in_the_middle_of_a_move_takes_no_step_for_deleted(monkeypatch, error):
    def looks_before(write):
        here, writes = in_memory(), count()
        there, flow = Desk(MemoryStore(here.clock), here.clock), importing(here)
        there.job(), here.run(error=error)
        for store in here.store, there.store:

            def apply_each(groups, real=store.apply_each):
                if next(writes) == write:
                    here.run_tasks(), there.run_tasks()
                return real(groups)

            monkeypatch.setattr(store, "apply_each", apply_each)
        while move_jobs(here.store, there.store, lambda _: None).left:
            pass
        monkeypatch.undo()
        assert there.drain() == ["restore" if error else "publish"]
        assert there.app.get_workflow(flow.id).state() == ("failed" if error else "done")
        assert there.leftovers() + here.leftovers() == []
        return next(writes) > write

    assert next(write for write in count() if not looks_before(write)) > 8


def test_a_failed_flows_blocked_steps_need_no_person(desk):
    flow = importing(desk)
    desk.finish(*desk.claim(1), error=BAD)
    reason = Explainer(desk.core, is_thorough=True).reason
    waiting = desk.store.read([step.id for step in flow.steps()[2:]])
    assert [reason(job).kind for job in waiting] == ["parents", "parents"]


@pytest.mark.parametrize("event", ["crash", "retry", "rival"])
def test_it_runs_once_whatever_happens_between_two_writes(event):
    def happens_before(write):
        desk, writes = in_memory(), count()
        flow, rival, real = importing(desk), desk.another(), desk.store.apply_each
        desk.run(error=BAD)

        def apply_each(groups):
            if next(writes) == write:
                if event == "crash":
                    raise Killed
                if event == "retry":
                    assert not any(retry(desk, step) for step in flow.steps())
                else:  # This process stalls past its lease.
                    desk.clock.advance(16), rival.scheduler.failure_steps.step()
            return real(groups)

        desk.store.apply_each = apply_each
        with pytest.raises(Killed) if event == "crash" and write < 5 else nullcontext():
            desk.scheduler.failure_steps.step()
        del desk.store.apply_each
        assert desk.run(after=16) + desk.drain() == ["restore"]
        assert (flow.state(), desk.leftovers()) == ("failed", [])
        return next(writes) > write

    assert next(write for write in count() if not happens_before(write)) == 5


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_with_any_failures_runs_just_the_steps_that_it_should(seed):
    desk, chance = in_memory(), random.Random(seed)
    job, flow = desk.job(), desk.app.workflow()
    steps, parents, fates, failing, is_failed = [], [], [], set(), False
    for n in range(14):
        parents.append(chance.sample(range(n), min(n, chance.randrange(4))))
        kind = chance.choice(["", "", "always", "on_failure"]) if parents[n] else ""
        after = [steps[it] for it in parents[n]]
        steps.append(flow.add(job.prepare(n), after=after, **({kind: True} if kind else {})))
        before = {fates[it] for it in parents[n]}
        if not kind and before & {"dead", "lost"}:
            fates.append("lost")
        elif (not kind and "skipped" in before) or (
            kind == "on_failure" and not before & {"dead", "lost"}
        ):
            fates.append("skipped")
        else:
            is_failed |= kind == "on_failure"
            dies = not n or (not parents[n] and chance.random() < 0.3)
            fates.append("dead" if seed % 4 and dies else "done")
            failing |= {n} if fates[n] == "dead" else set()
    flow.start()
    running, ran = [], []
    while running := running + desk.claim():
        for n in keys_of(running):
            assert {steps[it].state() for it in parents[n]} <= {"done", "dead", "cancelled"}
        ran += keys_of([task := running.pop(chance.randrange(len(running)))])
        desk.finish(task, error=BAD if ran[-1] in failing else None)
        assert flow.state() == workflows.read(desk.store, flow.id).state
    if failing and not is_failed:
        assert flow.state() == "held"
    elif flow.state() != "held":
        assert sorted(ran) == [n for n, fate in enumerate(fates) if fate in ("done", "dead")]
        assert (flow.state(), desk.leftovers()) == ("failed" if is_failed else "done", [])
    else:  # A failure step waits for an `always` step, whose parent is held.
        assert flow.cancel()


def test_a_failure_step_needs_parents_and_is_not_also_always():
    desk = in_memory()
    call, flow = desk.job().prepare(), desk.app.workflow()
    with pytest.raises(duly.InvalidArguments, match="could never run"):
        flow.add(call, on_failure=True)
    with pytest.raises(duly.InvalidArguments, match="both always= and on_failure="):
        flow.add(call, after=flow.add(call), on_failure=True, always=True)


IMPORTS = """
    @app.job(within="5s")
    def part(key: str, is_bad: bool = False) -> None:
        if is_bad and not is_open("main"):
            raise duly.Abort("bad row")

    def start(key, size):
        flow = app.workflow("import")
        parts = [flow.add(part.prepare(key, n == 0)) for n in range(size)]
        publish = flow.add(quick.prepare(f"{key} publish"), after=parts)
        flow.add(quick.prepare(f"{key} restore"), after=publish, on_failure=True)
        return flow.start()
"""


def test_the_commands_show_a_failed_flow_and_leave_its_step_dead(local):
    flow = local.deploy(IMPORTS).start("x", 2)
    local.worker(), flow.steps()[-1].result("30s"), local.open_gate()
    dead = flow.steps()[0].id
    assert f"Not retried: 1 step of workflow {flow.id}" in local.cli("dead", "retry", dead).stdout
    [listed] = local.json("flows", "list", "--state", "failed")
    assert (listed["failed_by"]["id"], listed["held_by"]) == (dead, [])
    shown = local.cli("flows", "show", flow.id).stdout
    assert all(it in shown for it in ("import has failed", f"failed at {dead}", "(on failure)"))
    assert local.keys("end") == ["x restore"]


def test_the_commands_say_why_a_flow_failed_though_nothing_watches_for_alerts(local):
    flow = local.deploy(IMPORTS).start("x", 2)
    flow.steps()[1].cancel("the file was withdrawn"), local.open_gate()
    local.worker(), flow.steps()[-1].result("30s")
    for command in (["status"], ["flows", "show", flow.id]):
        assert "cancelled: the file was withdrawn." in local.cli(*command).stdout


@pytest.mark.slow
@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_a_flow_of_ten_thousand_steps_fails_and_is_closed(project_on, url_of, store):
    project = project_on(url_of(store))
    flow = project.deploy(IMPORTS).start("large", 10_000)
    project.worker()
    wait_until(lambda: workflows.flow_of(project.store, flow.id).ended, "it to be closed", 120)
    assert (flow.state(), project.keys("end")) == ("failed", ["large restore"])
    assert flow.counts() == {"done": 10_000, "dead": 1, "cancelled": 1}


@pytest.mark.slow
def test_retries_and_killed_workers_never_run_both_branches(project):
    shop = project.deploy(IMPORTS)
    flows = [shop.start(str(number), 20) for number in range(30)]
    doomed, _ = project.worker(), project.worker()

    def retry_until_closed():
        for page in project.store.pages(("within_5_seconds", State.DEAD)):
            assert retry_dead(project.store, page) == 0
        return all(flow.ended for _, flow in workflows.listed(project.store))

    with ThreadPoolExecutor() as threads:
        retrying = threads.submit(wait_until, retry_until_closed, "all to be closed", 90)
        wait_until(lambda: flows[5].state() == "failed", "some to fail")
        doomed.signal(signal.SIGKILL, everyone=True)
        retrying.result()
    assert set(project.keys("end")) == {f"{number} restore" for number in range(30)}
    assert {flow.state() for flow in flows} == {"failed"}
