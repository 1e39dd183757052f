"""What a job leaves behind, with the store's clock in the test's hand."""

import asyncio
import json

import pytest

import duly
from duly.admin import cron, jobs
from duly.admin.job_details import details
from duly.features.history.reach import reach_of
from duly.features.history.trimming import trim
from duly.model import history
from duly.model.changes import Remove
from duly.runtime.run import current_run
from duly.stores.history import Extent
from tests.support.commands import Commands

DAY = 86400


def shown(desk, handle):
    return details(desk.core, jobs.get_job_or_record(desk.core, handle.id))


def outcomes(desk, handle):
    entries = desk.store.history.read([handle.id]).get(handle.id, [])
    return [json.loads(entry)[1] for entry in entries]


def test_a_done_job_is_told_from_one_that_never_was(desk):
    with duly.log_context(request="r-7"):
        handle = desk.job().enqueue("ride", 123)
    desk.run(after=2)
    assert (handle.state(), asyncio.run(handle.astate())) == ("done", "done")
    assert (desk.app.get(handle.id), desk.app.get("never")) == (handle, None)
    assert (desk.store.job(handle.id), outcomes(desk, handle)) == (None, ["done"])
    job = shown(desk, handle)
    assert json.loads(bytes(job.arguments)) == {"key": "ride", "other": 123}
    assert (job.context, job.attempts, job.is_stored) == ({"request": "r-7"}, 1, False)
    assert job.worker.startswith("desk-")
    assert not handle.cancel()


def test_a_timeline_has_each_wait_and_run(desk):
    start = desk.clock()
    handle = desk.job(retry=duly.Retry(backoff=10)).with_options(delay=60).enqueue("a")
    [first] = desk.claim(after=63)
    desk.clock.advance(5)
    desk.finish(first, error=OSError("HTTP 503"))
    assert [it.event for it in shown(desk, handle).timeline] == [
        "enqueued",
        "due",
        "attempt",
        "due",
    ]
    due = desk.store.job(handle.id).due - start
    desk.claim(after=100)
    desk.clock.advance(7)
    desk.crash()
    [third] = desk.claim(after=1)
    desk.clock.advance(2)
    assert shown(desk, handle).timeline[-1].outcome == "running"
    desk.finish(third)
    job = shown(desk, handle)
    assert [(it.event, it.at - start, it.outcome, it.wait, it.runtime) for it in job.timeline] == [
        ("enqueued", 0, None, None, None),
        ("due", 60, None, None, None),
        ("attempt", 63, "failed", 3, 5),
        ("attempt", 168, "crashed", pytest.approx(168 - due, abs=0.002), 7),
        ("attempt", 176, "done", pytest.approx(176 - due, abs=0.002), 2),
        ("done", 178, None, None, None),
    ]
    assert [it["error"] for it in job.history] == ["OSError: HTTP 503", "Crashed: killed"]
    assert "OSError: HTTP 503" in job.timeline[2].traceback


def test_every_way_to_end_leaves_one_record(desk):
    job, flow, other = desk.job(), desk.app.workflow(), desk.app.workflow()
    waiting, stopped, orphaned = job.enqueue(), job.enqueue(), job.enqueue()
    waiting.cancel("a duplicate")
    first, _ = desk.claim()
    stopped.cancel(), orphaned.cancel()
    desk.finish(first)  # It is refused, and the worker reads why.
    desk.cycle.reconcile(desk.clock()), desk.settle(), desk.crash()
    expired, kept = job.with_options(expires=1).enqueue(), desk.job(name="kept", keep=9).enqueue()
    step, dropped = flow.add(job.prepare()), other.add(job.prepare())
    flow.start(), other.start().cancel()
    desk.run(after=2), desk.run_tasks(2 * DAY)
    ends = dict.fromkeys([waiting, stopped, orphaned, expired, dropped], "cancelled")
    for handle, end in (ends | {kept: "done", step: "done"}).items():
        assert (outcomes(desk, handle), handle.state()) == ([end], end)
    assert [it.event for it in shown(desk, expired).timeline] == ["enqueued", "cancelled"]
    assert shown(desk, stopped).timeline[1].outcome == "cancelled"


def test_a_result_that_is_gone_says_why(desk):
    unkept, lapsed = desk.job().enqueue(), desk.job(name="kept", keep="1h").enqueue()
    unfit = desk.job(lambda key="": object(), name="unfit", keep="1h").enqueue()
    desk.run()
    assert "result was not kept" in shown(desk, unfit).no_result
    cancelled, deleted = (desk.job(name=name).enqueue() for name in ("one", "two"))
    cancelled.cancel("a duplicate"), desk.run(error=duly.Abort("no such ride"))
    dead = desk.store.job(deleted.id)
    desk.store.apply([Remove(dead.id, dead.version), history.deletion(dead, desk.clock())])
    desk.clock.advance(DAY + 1), desk.store.purge()
    for handle, error, why in (
        (unkept, duly.Error, "is done, but .* has no keep="),
        (lapsed, duly.Error, "is done, but its result has lapsed: keep= kept it for 60 min"),
        (unfit, duly.JobFailed, "is done, but its result was not kept: .*object"),
        (cancelled, duly.JobFailed, "was cancelled: a duplicate"),
        (deleted, duly.JobFailed, "is dead: Abort: no such ride.* deleted from the dead letters"),
    ):
        with pytest.raises(error, match=why):
            handle.result()
    assert [it.event for it in shown(desk, deleted).timeline[-2:]] == ["dead", "deleted"]


def test_no_secret_is_stored(desk):
    def charge(card_number, note):
        raise OSError(f"{card_number} was declined")

    job = desk.job(charge, retry=duly.Retry(backoff=60))
    with duly.log_context(about="4111-1111"):
        handle = job.enqueue("4111-1111", "card 4111-1111 again")
    desk.run(error=OSError("4111-1111 was declined"))
    handle.cancel("4111-1111 is blocked")
    stored = b"".join(desk.store.history.read([handle.id])[handle.id])
    assert (b"4111" in stored, b"*** was declined" in stored) == (False, True)


def test_a_job_says_what_enqueued_it(desk):
    job, nightly = desk.job(), desk.job(name="nightly", cron="@daily")
    parent = job.enqueue()
    assert desk.store.job(parent.id).meta == ""
    [task] = desk.claim()
    token = current_run.set(task.run)
    child = job.enqueue()
    current_run.reset(token), desk.finish(task)
    flow = desk.app.workflow()
    step = flow.add(job.prepare())
    early = desk.app.get(cron.run_now(desk.core, nightly.name).id)
    typed = desk.app.get(Commands(desk.app).json("enqueue", "job")["id"])
    flow_id = flow.start().id
    desk.run(), desk.run(after=DAY - desk.clock() % DAY)
    ticked = desk.app.get(cron.list_schedules(desk.core).schedules[0].last_id)
    found = [shown(desk, it) for it in (parent, child, step, early, typed, ticked)]
    assert [it.origin and [*it.origin.values()] for it in found] == [
        None,
        ["job", "job", parent.id],
        ["workflow", "", flow_id],
        ["run now", "nightly", ""],
        ["command", "", ""],
        ["schedule", "nightly", ""],
    ]


def test_every_answer_says_how_far_back_history_reaches(desk):
    commands = Commands(desk.app)
    assert "History is empty" in commands.refusal("jobs", "show", "never", status=1)
    old = desk.job().enqueue()
    desk.run(), desk.clock.advance(3 * 3600)
    assert "History reaches back 3 h." in commands.refusal("jobs", "show", "never", status=1)
    assert "History reaches back 3 h." in commands.cli("jobs", "show", old.id).stdout
    assert commands.json("jobs", "show", old.id)["reach"]["kept"] == DAY
    trim(desk.store, DAY)
    assert old.state() == "done"
    desk.clock.advance(DAY)
    while trim(desk.store, DAY):
        pass
    assert old.state() == "unknown"
    with pytest.raises(duly.Error, match=r"no record of job .* History"):
        old.result()


def test_a_full_history_says_that_size_is_what_limits_it(desk, monkeypatch):
    extent = Extent(desk.clock() - 600, 1, 250 * 2**20, 256 * 2**20)
    monkeypatch.setattr(type(desk.store.history), "extent", lambda _: extent)
    expected = "History reaches back 10 min, not 24 h, since it is limited to 256 MB."
    assert reach_of(desk.store, DAY).message == expected


def test_a_history_that_gave_all_its_room_to_a_backlog_says_so(desk, monkeypatch):
    extent = Extent(desk.clock() - 2, 0, 0, 30 * 2**10)
    monkeypatch.setattr(type(desk.store.history), "extent", lambda _: extent)
    reach = reach_of(desk.store, DAY)
    expected = "History reaches back 2 s, not 24 h, since the store has almost no room for it."
    assert (reach.is_full, reach.message) == (True, expected)


@pytest.mark.parametrize("bad", ["soon", 0, -1, False, True])
def test_a_setting_that_is_no_duration_is_refused(bad):
    with pytest.raises(duly.InvalidJob, match=r"history=.* say history=None"):
        duly.App("sqlite:///unused.db", history=bad)
