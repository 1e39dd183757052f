"""The dashboard and the command line give the same answer to the same question."""

import pytest

import duly
from duly.model.changes import Insert, Put
from duly.model.keys import PAUSED
from tests.support.commands import Commands
from tests.support.servers import PASSWORD

QUEUE = "within_5_seconds"
ROUTED = f"{QUEUE}@tag:eu"


@pytest.fixture
def commands(desk):
    return Commands(desk.app)


def paused(commands):
    return [queue["name"] for queue in commands.json("status")["queues"] if queue["paused"]]


def test_jobs_for_particular_workers_pause_only_with_their_queue(desk, visitor, commands):
    desk.job(), desk.store.apply([Insert("a", ROUTED, "job")])
    for verb in ("pause", "resume"):
        assert f"Name {QUEUE}." in commands.refusal(verb, ROUTED)
        assert f"Name {QUEUE}." in visitor.act(f"/queues/{ROUTED}/{verb}", 400)["error"]
    assert not desk.store.records(PAUSED)
    assert visitor.get("/").text.count("/pause") == 1
    visitor.act(f"/queues/{QUEUE}/pause")
    assert paused(commands) == [QUEUE, ROUTED]


@pytest.mark.parametrize("has_jobs", [True, False])
def test_an_older_dashboards_pause_of_a_routed_queue_shows_and_can_be_resumed(
    desk, visitor, commands, has_jobs
):
    desk.job(), desk.store.apply([Insert("a", ROUTED if has_jobs else QUEUE, "job")])
    for resume in (
        lambda: commands.cli("resume", ROUTED),
        lambda: commands.cli("resume", QUEUE),
        lambda: visitor.act(f"/queues/{ROUTED}/resume"),
    ):
        desk.store.apply([Put(PAUSED + ROUTED, "")])
        assert paused(commands) == [ROUTED]
        assert "eu/resume" in visitor.get("/").text
        resume()
        assert not desk.store.records(PAUSED)


def test_a_paused_queue_is_not_called_late(desk, visitor, commands):
    desk.job().enqueue(), desk.clock.advance(6)
    assert "late," in commands.cli("status").stdout
    commands.cli("pause", QUEUE)
    assert visitor.data("/overview")["queues"][0]["health"] == "paused"
    assert "late," not in commands.cli("status").stdout


def start_flow(desk, steps):
    """Its first step is done, its second is dead, and the others are ready."""
    job, flow = desk.job(), desk.app.workflow()
    for number in range(steps):
        flow.add(job.prepare(number))
    flow.start()
    good, bad = desk.claim(2)
    desk.finish(good), desk.finish(bad, error=duly.Abort())
    return flow


def test_a_workflow_counts_only_its_done_steps_as_done(desk, visitor, commands):
    flow = start_flow(desk, 3)
    for state in ("held", "cancelled"):
        [row] = commands.json("flows", "list")
        assert (row["state"], row["done"], row["total"]) == (state, 1, 3)
        assert visitor.data("/flows")["flows"] == [row]
        assert visitor.data(f"/flows/{flow.id}")["flow"] == row
        for path in ("/flows", f"/flows/{flow.id}"):
            assert "<b>1</b> of 3 done" in visitor.get(path).text
        flow.cancel(), desk.run_tasks()


def test_a_secret_that_only_the_result_names_is_masked_throughout_it(desk, visitor, commands):
    def login() -> dict[str, str]:
        return {"password": PASSWORD, "greeting": f"Welcome, {PASSWORD}"}

    handle = desk.job(login, keep="1h").enqueue()
    desk.finish(*desk.claim())
    result = {"password": "***", "greeting": "Welcome, ***"}
    assert commands.json("jobs", "show", handle.id)["result"] == result
    assert visitor.data(f"/jobs/{handle.id}")["job"]["result"] == result


def test_statistics_of_a_mistyped_queue_are_refused(desk, visitor, commands):
    desk.job()
    assert f"Did you mean '{QUEUE}'" in commands.refusal("stats", "--queue", QUEUE[:-1])
    assert f"Did you mean '{QUEUE}'" in visitor.get(f"/api/stats?queue={QUEUE[:-1]}").text


def test_queues_and_schedules_are_listed_alike(desk, visitor, commands):
    desk.job(cron="@daily").with_options(delay="1h").enqueue()
    assert visitor.data("/queues") == commands.json("status")
    assert visitor.data("/cron")["schedules"] == commands.json("cron") != []
