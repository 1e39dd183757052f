"""What someone on call sees of a job that lasts, and can do about it."""

from decimal import Decimal

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import duly
from duly.admin.blocked.queues import Blockages
from duly.admin.overview import queue_overviews
from duly.admin.search import finished
from duly.features.workflows import held
from duly.model.changes import Insert, Put
from duly.model.steps import Saved, StepId, key_of
from duly.observe.alerts import conditions
from duly.observe.compatibility import compare
from duly.observe.doctor import examine
from duly.runtime import logs
from duly.stores.records import dump
from duly.testing import Jobs
from tests.support.commands import Commands
from tests.web.conftest import Visitor

QUEUE = "within_5_seconds"
in_memory = pytest.mark.parametrize("make_store", ["memory"], indirect=True)


@pytest.fixture
def commands(desk):
    return Commands(desk.app)


@pytest.fixture
def visitor(desk):
    return Visitor(duly.dashboard(desk.app, auth=lambda _: True), signed_in=False)


@pytest.fixture
def views(commands, visitor):
    """A job as text, as JSON, and as a page."""
    return lambda job_id: [
        commands.cli("jobs", "show", job_id).stdout,
        commands.cli("jobs", "show", job_id, "--json").stdout,
        visitor.get(f"/jobs/{job_id}").text,
    ]


def receiver(desk, runner, kind=bool, name="approval", timeout=None):
    def job() -> str:
        return repr(duly.current().receive(name, kind, timeout=timeout))

    handle = desk.job(job, keep="1h").enqueue()
    assert runner.drain() == ["waiting"]
    return handle


def parent_of(desk, count, failing=()):
    def child(number: int) -> int:
        if number in failing:
            raise duly.Abort("no ink")
        return number

    render = desk.job(child, name="render")
    return desk.job(lambda: duly.current().gather("pages", map(render.prepare, range(count))))


def alerts(desk):
    [queue] = queue_overviews(desk.core, desk.store.stats())
    return [it.kind for it in conditions.of_blocked(queue, Blockages(desk.core))]


def test_each_kind_of_step_is_shown_and_then_kept_in_history(desk, runner, commands, views):
    def decline():
        raise ValueError("card declined")

    def job():
        run = duly.current()
        run.step("charge", lambda: {"cents": 1250})
        with pytest.raises(ValueError, match="declined"):
            run.step("tip", decline)
        with pytest.raises(duly.Timeout):
            run.receive("coupon", str, timeout=0)
        for _ in run.iterate("notify", lambda last: [] if last else [7, 8, 9]):
            pass
        run.sleep("cool-off", "1h")
        run.receive("approval", bool, timeout="1d")

    handle = desk.job(job).enqueue()
    runner.drain()
    sleep = commands.json("jobs", "show", handle.id)["awaits"]
    assert (sleep["name"], sleep["until"]) == (
        "cool-off",
        pytest.approx(desk.clock() + 3600, abs=9),
    )
    handle.send("note", "hello")
    runner.drain(after=3601)
    shown = commands.json("jobs", "show", handle.id)
    assert [(it["kind"], it["name"], it["status"]) for it in shown["steps"]] == [
        ("step", "charge", "done"),
        ("step", "tip", "failed"),
        ("receive", "coupon", "timed out"),
        ("iterate", "notify", "done"),
        ("sleep", "cool-off", "done"),
        ("receive", "approval", "waiting"),
    ]
    assert (shown["steps"][3]["count"], shown["steps"][3]["cursor"]) == (3, "9")
    assert (shown["awaits"]["name"], shown["awaits"]["expects"]) == ("approval", "bool")
    assert [(it["name"], it["value"]) for it in shown["signals"]] == [("note", '"hello"')]
    for text in views(handle.id):
        assert all(it in text for it in ("1250", "ValueError: card declined", "hello", "bool"))

    commands.cli("jobs", "send", handle.id, "approval", "true")
    assert runner.drain() == ["done"]
    shown = commands.json("jobs", "show", handle.id)
    assert (shown["is_stored"], shown["step_count"], shown["awaits"]) == (False, 6, None)
    assert all("cool-off" in text and "1250" not in text for text in views(handle.id))


@in_memory
def test_secrets_are_masked_and_text_stays_text(desk, runner, commands, visitor, views):
    def job(password):
        run = duly.current()
        login = run.step("log in", lambda: {"api_key": "sesame-1-sesame", "user": "<i>ann</i>"})
        run.step("token", lambda: "sesame-2-sesame")
        run.step(f"<b>use</b> {login['api_key']}", lambda: f"{password} \x1b[2J" + "x" * 50_000)
        run.receive(f"go {password}")

    handle = desk.job(job).enqueue("sesame-3-sesame")
    runner.drain()
    handle.send("card", {"cvv": "sesame-4-sesame", "pad": "y" * 2000})
    texts = [*views(handle.id), commands.cli("status").stdout, commands.cli("jobs", "list").stdout]
    for text in [*texts, visitor.get("/").text]:
        assert not any(it in text for it in ("sesame", "\x1b", "x" * 300))
    assert all("xxx" in text and "yyy" in text for text in texts[:3])
    assert "&lt;b&gt;use" in texts[2]
    assert "<i>" not in texts[2]
    assert 'name="name" value=""' in texts[2]
    assert "sesame-2" in commands.cli("jobs", "show", handle.id, "--show-secrets").stdout


def test_a_gather_counts_its_children_and_lists_a_dead_one_first(desk, runner, commands, visitor):
    handle = parent_of(desk, 14, failing=[12]).enqueue()
    runner.once()
    tasks = desk.claim(14)
    last = max(tasks, key=lambda task: task.job.id)
    tasks.remove(last)
    for task in tasks:
        runner.execute(task)
    runner.settle(*tasks)
    shown = commands.json("jobs", "show", handle.id)
    [children] = [step["children"] for step in shown["steps"]]
    assert (shown["blocked_by"], shown["fix"]) == ("children", None)
    assert children["counts"] == {"dead": 1, "running": 1, "done": 12}
    dead = children["first"][0]["id"]
    assert dead.endswith("-00012")
    assert f"/jobs/{dead}" in visitor.get(f"/jobs/{handle.id}").text
    page = visitor.get(f"/jobs/{dead}").text
    assert f"/jobs/{handle.id}" in page
    assert "/flows/" not in page
    assert visitor.data("/flows")["flows"] == []
    assert alerts(desk) == []


@in_memory
def test_a_child_is_listed_and_counted_once(desk, runner, commands):
    handle = parent_of(desk, 3).enqueue()
    runner.once(), runner.once()
    assert finished.count(desk.store, QUEUE)[0]["done"] == 0  # They are still stored.
    for _ in range(2):
        children = commands.json("jobs", "list", "--job", "render")
        assert [it["state"] for it in children] == ["done"] * 3
        runner.drain()
    shown = commands.json("jobs", "show", children[0]["id"])
    assert (shown["parent"], shown["workflow"], shown["is_stored"]) == (handle.id, None, False)
    assert "was for its parent" in shown["no_result"]


@in_memory
def test_a_page_of_many_steps_is_small_and_leads_to_the_rest(desk, runner, commands, visitor):
    handle = receiver(desk, runner)
    steps = [Saved(StepId("step", f"s{n}"), "result", n, 1, value="1") for n in range(2, 2001)]
    desk.store.apply([Put(key_of(handle.id, it.step, "result"), dump(it)) for it in steps])
    assert len(visitor.get(f"/jobs/{handle.id}").text) < 50_000
    last = visitor.data(f"/jobs/{handle.id}")["job"]
    earlier = visitor.data(f"/jobs/{handle.id}", before=last["earlier_steps"])["job"]
    assert [it["number"] for it in earlier["steps"] + last["steps"]] == [*range(1901, 2001)]
    assert (last["step_count"], last["awaits"]["name"]) == (2000, "approval")
    assert "the last 100 of 2,000" in commands.cli("jobs", "show", handle.id).stdout
    assert visitor.get(f"/jobs/{handle.id}?before=x").status_code == 400


@in_memory
@pytest.mark.parametrize(
    ("kind", "typed", "received"),
    [
        (bool, ["true"], True),
        (str, ["012345"], "012345"),
        (str, ["123456"], "123456"),
        (str, ["$5 off"], "$5 off"),
        (Decimal, ["0.10"], Decimal("0.10")),
        (dict[str, int], ['{"a": 1}'], {"a": 1}),
        (None, [], None),
    ],
)
def test_a_typed_signal_arrives_as_its_type(desk, runner, commands, kind, typed, received):
    handle = receiver(desk, runner, kind)
    assert commands.json("jobs", "send", handle.id, "approval", *typed)["awaited"]
    assert runner.drain() == ["done"]
    assert handle.result() == repr(received)


@in_memory
def test_a_signal_that_can_do_no_good_is_refused(desk, runner, commands):
    handle = receiver(desk, runner)
    send = "jobs", "send", handle.id
    assert "true or false" in commands.refusal(*send, "approval", "yes")
    assert "can't name" in commands.refusal(*send, "", "true")
    assert "not waiting for that name" in commands.cli(*send, "aproval", "true").stdout
    assert handle.state() == "blocked"
    handle.cancel()
    assert "has ended" in commands.refusal(*send, "approval", "true", status=1)
    assert "no job" in commands.refusal("jobs", "send", "nope", "approval", status=1)


@in_memory
def test_the_page_sends_a_signal_without_a_script(desk, runner, visitor):
    handle, long = receiver(desk, runner, str), "long " * 1000
    path, form = f"/jobs/{handle.id}", {"name": "approval", "value": long}
    assert "Value, of type str" in visitor.get(path).text
    assert visitor.post(f"{path}/send", data=form).status_code == 403
    form |= {"csrf": visitor.data("/csrf")["token"], "back": path}
    reader = Visitor(duly.dashboard(desk.app, auth=lambda _: True, read_only=True), signed_in=False)
    assert "/send" not in reader.get(path).text
    assert reader.post(f"{path}/send", data=form).status_code == 403
    assert handle.state() == "blocked"
    assert "Sent the signal" in visitor.post(f"{path}/send", data=form, follow_redirects=True).text
    runner.drain()
    assert handle.result() == repr(long)
    assert "has ended" in visitor.act(f"{path}/send", 409, name="approval")["error"]


@in_memory
def test_running_a_sleeper_now_says_that_it_will_sleep_again(desk, runner, visitor):
    handle = desk.job(lambda: duly.current().sleep("nap", "1h")).enqueue()
    runner.drain()
    assert "Run now" not in visitor.get(f"/jobs/{handle.id}").text
    assert "sleep again" in visitor.act(f"/jobs/{handle.id}/run")["message"]


def test_a_wait_is_healthy_until_nothing_ends_it(desk, runner, commands, visitor):
    def report():
        [queue] = visitor.data("/overview")["queues"]
        checks = [it.check for it in examine(desk.core) if "wait" in it.check]
        return queue["blocked_by"][0]["reason"], queue["health"], checks, alerts(desk)

    receiver(desk, runner, timeout="1h")
    # Others, on both sides of it, keep it out of the sample.
    for delay in (-5, 5):
        ids = [f"{delay}-{number}" for number in range(110)]
        others = [
            Insert(it, QUEUE, "job", b"{}", delay=delay, lane=f"signal/{it}/go") for it in ids
        ]
        desk.store.apply(others)
    assert report() == ("signal", "idle", [], [])
    desk.clock.advance(3620)
    assert report() == ("overdue_wait", "stuck", ["overdue wait"], ["overdue_wait"])
    assert "the signal 'approval' has timed out" in commands.cli("status").stdout
    desk.run_tasks()
    assert alerts(desk) == []


@in_memory
def test_waiting_parents_do_not_hide_a_held_workflow(desk):
    job, flow = desk.job(), desk.app.workflow()
    flow.add(job.prepare(), after=flow.add(job.prepare()))
    flow.start(), desk.run(error=duly.Abort())
    lanes = [f"join/00{number:04}u/0" for number in range(1000)]
    desk.store.apply([Insert(it[5:-2], QUEUE, "job", b"{}", lane=it) for it in lanes])
    held.Tour(desk.store).step()
    assert len(held.indexed(desk.store, QUEUE, 5)) == 1


@in_memory
def test_check_reports_waiting_jobs_that_the_new_code_could_not_resume(desk, runner):
    desk.job(lambda order: duly.current().receive("go"), name="changed").enqueue(1)
    parent_of(desk, 1).enqueue()
    runner.once()
    deploy = desk.another()
    deploy.job(lambda basket: None, name="changed"), deploy.job(lambda number: 0, name="render")
    found = compare(deploy.core, lambda *_: None).problems
    assert [(it.job, it.kind, it.counts) for it in found] == [
        ("changed", "arguments", {"blocked": 1}),
        ("job", "unknown_job", {"blocked": 1}),
    ]


@in_memory
def test_each_resume_is_a_start_and_only_the_last_is_done(desk, runner, commands):
    def job():
        duly.current().sleep("nap", "1m")
        duly.current().receive("go", timeout="1h")

    desk.keeps_history = True
    handle = desk.job(job).enqueue()
    runner.drain(), runner.drain(after=61)
    desk.clock.advance(600), handle.send("go", None)
    runner.drain(after=8)
    [row] = commands.json("stats")["jobs"]
    assert (row["started"], row["done"], row["failed"]) == (3, 1, 0)
    assert (row["on_time"], row["wait"]["max"]) == pytest.approx((2 / 3, 8), rel=0.1)


@in_memory
def test_the_log_says_what_a_job_waits_for_and_how_long(desk, runner, monkeypatch):
    lines = []
    monkeypatch.setattr(logs, "log", lambda _, message, **fields: lines.append((message, fields)))
    desk.job(lambda: duly.current().sleep("nap", "1m"), name="sleeper").enqueue()
    runner.drain(), receiver(desk, runner, timeout="1h")
    sleep, signal = (fields for message, fields in lines if message == "job waiting")
    assert (sleep["reason"], signal["reason"]) == (
        "it waits for the end of the sleep 'nap'",
        "it waits for the signal 'approval'",
    )
    assert (sleep["resume_in"], signal["timeout_in"]) == pytest.approx((60, 3600), abs=5)


def test_a_wait_is_no_error_in_a_trace():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    app = duly.App("sqlite:///unused.db")
    app.use(duly.Tracing(provider))
    nap = app.job(name="nap", within="5s")(lambda: duly.current().sleep("nap", "1h"))
    with Jobs() as jobs:
        nap.enqueue()
        jobs.drain()
    run = next(it for it in exporter.get_finished_spans() if it.name.startswith("process"))
    assert run.status.is_ok
    assert run.attributes["duly.suspended"]
