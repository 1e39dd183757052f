import random
from collections import Counter

import duly
from duly.admin import workflows
from duly.features.workflows.held import Tour
from tests.support.commands import Commands
from tests.support.desk import keys_of


def chain(desk, length, name="chain", jobs=None):
    flow, last, jobs = desk.app.workflow(name), (), jobs or [step_job(desk)]
    for number in range(length):
        last = flow.add(jobs[number % len(jobs)].prepare(number), after=last)
    return flow.start()


def step_job(desk):
    desk.step = getattr(desk, "step", None) or desk.job()
    return desk.step


def number_of(task):
    return keys_of([task])[0]


def run(desk, failing=(), stalled=()):
    """Runs all that can run. The steps with these first arguments die, or never end."""
    while tasks := desk.claim(1000):
        ending = [task for task in tasks if number_of(task) not in stalled]
        desk.finish(*[task for task in ending if number_of(task) not in failing])
        error = duly.Abort("no such account")
        desk.finish(*[task for task in ending if number_of(task) in failing], error=error)


def nodes(visitor, flow):
    return [(it["states"], it["after"]) for it in visitor.data(f"/flows/{flow.id}")["nodes"]]


def guarded(desk, name):
    flow, job = desk.app.workflow(name), step_job(desk)
    part = flow.add(job.prepare(name))
    flow.add(job.prepare("publish"), after=part)
    flow.add(job.prepare("restore"), after=part, on_failure=True)
    return flow.start()


def test_the_pages_show_a_failed_flow_and_a_skipped_failure_step(desk, visitor):
    good, bad = guarded(desk, "good"), guarded(desk, "bad")
    run(desk, failing={"bad"})
    listed = visitor.data("/flows")
    assert [(it["state"], it["done"], it["skipped"], it["held_by"]) for it in listed["flows"]] == [
        ("failed", 1, 0, []),
        ("done", 2, 1, []),
    ]
    assert listed["flows"][0]["failed_by"]["id"] == bad.steps()[0].id
    assert [it["id"] for it in visitor.data("/flows", state="failed")["flows"]] == [bad.id]
    assert [states for states, _ in nodes(visitor, good)][1:] == [{"done": 1}, {"skipped": 1}]
    assert f"duly flows show {bad.id}" in visitor.get("/").text
    page = visitor.get(f"/flows/{bad.id}").text
    assert all(it in page for it in ("Failed at", "no such account", "only if a parent fails"))
    assert not any(it in page for it in ("Held by", "/retry", "/cancel"))
    assert "no such account" in visitor.get("/flows").text


def test_a_filter_by_name_keeps_the_chosen_state(desk, visitor):
    chain(desk, 1)
    page = visitor.get("/flows?state=running&name=cha").text
    assert 'name="state" value="running"' in page
    assert 'name="name" value="cha"' in page


def test_a_long_chain_folds_around_its_dead_step(desk, visitor):
    flow = chain(desk, 200, jobs=[desk.job(name=f"step{n}") for n in range(7)])
    run(desk, failing={170})
    assert nodes(visitor, flow) == [({"done": 170}, []), ({"dead": 1}, [0]), ({"blocked": 29}, [1])]
    shown, dead = visitor.data(f"/flows/{flow.id}"), flow.steps()[170].id
    assert [job["id"] for job in shown["held_by"]] == [dead] == [shown["steps"][0]["id"]]
    assert (shown["flow"]["state"], shown["flow"]["done"]) == ("held", 170)


def test_a_deleted_step_keeps_its_place(desk, visitor):
    long, short = chain(desk, 30), chain(desk, 4)
    run(desk, failing={2})
    for flow in (long, short):
        visitor.act(f"/jobs/{flow.steps()[2].id}/delete")
    assert nodes(visitor, long) == [
        ({"done": 2}, []),
        ({"deleted": 1}, [0]),
        ({"blocked": 27}, [1]),
    ]
    assert [after for _, after in nodes(visitor, short)] == [[], [0], [1], [2]]
    [held] = visitor.data(f"/flows/{long.id}")["held_by"]
    assert (held["id"], held["state"]) == (long.steps()[2].id, "deleted")
    assert "deleted" in Commands(desk.app).cli("flows", "show", long.id).stdout


def test_a_step_that_is_deleted_from_a_fan_stays_in_the_fan(desk, visitor):
    job, flow = desk.job(), desk.app.workflow()
    root = flow.add(job.prepare(-1))
    flow.add(job.prepare(-2), after=[flow.add(job.prepare(n), after=root) for n in range(20)])
    flow.start(), run(desk, failing={0})
    visitor.act(f"/jobs/{flow.steps()[1].id}/delete")
    found = visitor.data(f"/flows/{flow.id}")["nodes"]
    assert [(it["stage"], it["states"]) for it in found] == [
        (0, {"done": 1}),
        (1, {"deleted": 1}),
        (1, {"done": 19}),
        (2, {"blocked": 1}),
    ]


def test_any_graph_folds_to_a_page_that_counts_and_lists_every_step(desk, visitor):
    rng, flow, steps = random.Random(1), desk.app.workflow(), []
    jobs = [desk.job(name=f"job{n}") for n in range(30)]
    for number in range(400):
        parents = rng.sample(steps[-12:], min(len(steps), rng.randrange(1, 3)))
        call = rng.choice(jobs).prepare(number)
        steps.append(flow.add(call, after=parents, always=number < 250))
    flow.start(), steps[390].cancel()
    run(desk, failing=set(range(3, 400, 9)), stalled={245, 246})
    states = {step.id: step.state() for step in steps}
    assert {"dead", "running", "cancelled", "done", "blocked"} == set(states.values())

    found, listed = visitor.data(f"/flows/{flow.id}")["nodes"], {}
    assert sum((Counter(it["states"]) for it in found), Counter()) == Counter(states.values())
    for node in found:
        after = ""
        while after is not None:
            page = visitor.data(f"/flows/{flow.id}", **node["filter"], after=after)
            assert page["matching"] == sum(node["states"].values())
            listed |= {step["id"]: step["state"] for step in page["steps"]}
            after = page["next"]
    assert listed == states


def test_a_flow_that_is_too_large_to_read_still_shows_its_trouble(desk, visitor, monkeypatch):
    flow = chain(desk, 100)
    run(desk, failing={50})
    monkeypatch.setattr(workflows.reading, "MOST_BYTES", 2000)
    shown = visitor.data(f"/flows/{flow.id}")
    assert [job["id"] for job in shown["held_by"]] == [flow.steps()[50].id]
    assert (shown["flow"]["state"], shown["flow"]["done"]) == ("held", None)
    assert sum(it["states"].get("dead", 0) for it in shown["nodes"]) == 1
    assert "<b>51</b> of 100 ended" in visitor.get(f"/flows/{flow.id}").text


def test_the_list_has_trouble_first_among_all_flows_and_filters(desk, visitor, monkeypatch):
    done = [chain(desk, 1, f"report {n}") for n in range(35)]
    dead, cut, running = chain(desk, 60, "Import"), chain(desk, 2, "cut"), chain(desk, 2, "slow")
    cut.steps()[0].cancel(), running.steps()[1].cancel()
    later = desk.app.workflow("later")
    later.add(step_job(desk).with_options(delay="1h").prepare())
    later.start(), run(desk, failing={45}), desk.run_tasks(), Tour(desk.store).step()
    expected = [dead.id, cut.id, later.id, running.id, *(flow.id for flow in reversed(done))]

    for most in (10_000, 0):  # The second time, no step is read to find a flow's state.
        monkeypatch.setattr(workflows.listing, "MOST_STEPS", most)
        first = visitor.data("/flows")
        rows = first["flows"] + visitor.data("/flows", after=first["next"])["flows"]
        assert [row["id"] for row in rows] == expected
        assert first["counts"] == {"held": 2, "running": 1, "failed": 0, "cancelled": 1, "done": 35}
        holder = rows[0]["holder"]
        assert (rows[0]["state"], holder["id"]) == ("held", dead.steps()[45].id)
        assert "no such account" in holder["error"]
    for filters, flows in (
        ({"state": "held"}, [dead, cut]),
        ({"name": "IMP"}, [dead]),
        ({"state": "done", "name": "report 34"}, done[34:]),
    ):
        ids = [flow.id for flow in flows]
        assert [row["id"] for row in visitor.data("/flows", **filters)["flows"]] == ids
        flags = [word for name, value in filters.items() for word in (f"--{name}", value)]
        assert [row["id"] for row in Commands(desk.app).json("flows", "list", *flags)] == ids
    [step] = visitor.data(f"/flows/{dead.id}")["held_by"]
    assert (step["queue"], step["attempts"]) == ("within_5_seconds", 1)
    commands, made = Commands(desk.app), sorted(expected)
    assert [row["id"] for row in commands.json("flows", "list")] == made
    assert [row["id"] for row in commands.json("flows", "list", "--limit", "3")] == made[:3]
    assert dead.id in commands.cli("flows", "list", "--limit", "1").stdout
    for query in ("state=stuck", "after=nonsense"):
        assert visitor.get(f"/flows?{query}").status_code == 400
