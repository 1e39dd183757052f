import os
import pty
import subprocess
import sys

import pytest

import duly
from duly.model.changes import Insert
from tests.support.commands import Commands
from tests.support.waiting import wait_until


@pytest.fixture
def commands(desk):
    return Commands(desk.app)


def test_status_reports_each_queue(project):
    shop = project.shop
    shop.gated.enqueue("running")
    shop.fail.with_options(priority=1).enqueue("dead")
    project.worker("-q", "within_5_seconds")
    wait_until(lambda: project.queue().dead and project.queue().workers, "a job to die")
    shop.quick.with_options(delay="1h").enqueue()
    shop.bulk.enqueue()
    project.store.apply([Insert("old", "within_1_hour", "gone", lane="parked/")])

    commands = Commands(project.app)
    urgent, bulk, removed_queues = commands.json("status")["queues"]
    counts = {"ready": 0, "running": 1, "scheduled": 1, "blocked": 0, "dead": 1, "workers": 1}
    assert (
        urgent.items() >= {"name": "within_5_seconds", "within": 5, "latency": 0, **counts}.items()
    )
    assert (bulk["ready"], bulk["workers"], bulk["latency"] > 0) == (1, 0, True)
    assert (removed_queues["within"], removed_queues["blocked"], removed_queues["latency"]) == (
        3600,
        1,
        0,
    )
    table = commands.cli("status").stdout.splitlines()
    assert "no workers" in table[2]
    assert "not in the code" in table[3]


def test_a_policy_that_no_autoscaler_will_follow_says_so(desk, commands):
    desk.job()
    done = commands.cli("policy", "set", "-q", "within_5_seconds", "--max", "20")
    assert "No autoscaler is running for within_5_seconds" in done.stderr


def test_a_done_job_shows_its_earlier_error_only_in_its_timeline(desk, commands):
    handle = desk.job(keep="1h").enqueue()
    desk.run(error=OSError("declined"))
    assert "\nerror " in commands.cli("jobs", "show", handle.id).stdout
    desk.run(after=60)
    shown = commands.cli("jobs", "show", handle.id).stdout
    assert ("\nerror " in shown, "OSError: declined" in shown) == (False, True)


def test_dead_letters_can_be_listed_shown_retried_and_purged(desk, commands):
    def fail(key: str) -> None:
        raise ValueError(f"no good: {key}")

    job, _ = desk.job(fail, name="shop.fail", retry=duly.Retry(attempts=2)), desk.job(name="other")
    first, second, third = (job.enqueue(key) for key in ("[b]\x1b[2J", "b", "c"))
    for _ in range(2):
        for task in desk.claim(after=3600):
            with pytest.raises(ValueError, match="no good") as raised:
                fail(*task.arguments[0], **task.arguments[1])
            desk.finish(task, error=raised.value)

    listed = {row["id"]: row for row in commands.json("dead", "list")}
    expected = {"job": "shop.fail", "queue": "within_5_seconds", "attempts": 2, "crashes": 0}
    assert listed[second.id].items() >= (expected | {"error": "ValueError: no good: b"}).items()
    assert r"no good: [b]\x1b[2J" in commands.cli("dead", "list").stdout
    shown = commands.json("dead", "show", second.id)
    assert shown["arguments"] == {"key": "b"}
    assert [entry["attempt"] for entry in shown["history"]] == [1, 2]
    assert "raise ValueError" in shown["traceback"]
    assert "raise ValueError" in commands.cli("dead", "show", second.id).stdout

    assert "--all" in commands.refusal("dead", "purge")
    assert "no job 'nope'" in commands.refusal("dead", "purge", first.id, "nope", status=1)
    assert commands.json("dead", "purge", third.id) == {"purged": 1}
    assert commands.json("dead", "retry", "--job", "other") == {"retried": 0}
    assert "Did you mean 'shop.fail'" in commands.refusal("dead", "retry", "--job", "shop.fial")
    assert commands.json("dead", "retry", "--all") == {"retried": 2}
    assert (len(desk.claim()), commands.json("dead", "list")) == (2, [])


def test_jobs_can_be_enqueued_by_name_looked_up_and_cancelled(project):
    commands = Commands(project.app)
    job_id = commands.cli(
        "enqueue", "shop.gated", "007", "gate=a=b", "--delay", "1h"
    ).stdout.strip()
    assert commands.json("jobs", "show", job_id)["arguments"] == {"key": "007", "gate": "a=b"}
    added = commands.json("enqueue", "shop.add", "--priority", -2, "a=-1", "b=2")["id"]
    assert commands.json("jobs", "show", added)["arguments"] == {"a": -1, "b": 2}
    assert [row["id"] for row in commands.json("jobs", "list", "--state", "scheduled")] == [job_id]
    assert "first 1" in commands.cli("jobs", "list", "--limit", 1).stderr

    cancelled = commands.json("jobs", "cancel", job_id, "--reason", "duplicate")
    assert cancelled == {"id": job_id, "cancelled": True}
    assert commands.json("jobs", "show", job_id)["cancelled"] == "duplicate"
    assert "already ended" in commands.refusal("jobs", "cancel", job_id, status=1)
    assert "not dead" in commands.refusal("dead", "retry", job_id, status=1)


def test_migrate_can_be_repeated_and_keeps_jobs(project):
    commands = Commands(project.app)
    assert commands.json("migrate")["format"] == 1
    job = project.shop.quick.enqueue()
    assert "format version 1" in commands.cli("migrate").stdout
    assert job.state() == "ready"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("worker -q within_5_secnds", "Did you mean 'within_5_seconds'?"),
        ("worker --pool within_5_mins", "Did you mean 'within_5_minutes'?"),
        ("worker -q within_5_seconds,heavy", "not a weight"),
        ("worker -q a --pool b", "only one"),
        ("worker -t soon", "not a duration"),
        ("worker -c 0", "--concurrency"),
        ("worker -C missing.yml", "can't be read"),
        ("pause within_5_secnds", "Did you mean"),
        ("cron --app shop:app disable nightly", "after `disable`"),
        ("jobs list --state unknown", "No stored job is unknown"),
        ("enqueue shop.ad", "Did you mean 'shop.add'?"),
        ("enqueue shop.add 1", "missing a required argument"),
        ("enqueue shop.add 1 two", "does not fit parameter 'b'"),
        ("enqueue shop.add 1 2 --at 2030-01-01T09:00", "time zone"),
        ("replay missing.csv --within 5s", "can't be read"),
        ("replay missing.csv --within 5s --min 3 --max 2", "above --max"),
    ],
)
def test_wrong_usage_exits_2_with_the_cause(local, arguments, message):
    # A worker checks its queues' names in a child process.
    needs_process = arguments.startswith(("worker -q within_5_secnds", "worker --pool"))
    assert message in (local if needs_process else Commands(local.app)).refusal(*arguments.split())
    assert local.store.stats().queues == {}


@pytest.fixture
def in_project(local, monkeypatch):
    """Commands that import their app from the project's folder."""
    monkeypatch.chdir(local.folder)
    yield Commands(None)
    for name in ("shop", "broken"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no module 'broken'"),
        ("\nimport not_installed", "broken.py:2: ModuleNotFoundError"),
        ("def f(:", "SyntaxError"),
        ("import duly\njobs = duly.App()", "Did you mean broken:jobs?"),
        ("import duly\nduly.App().job()(print)", "neither of within= and queue="),
    ],
)
def test_an_app_that_fails_to_import_gets_one_line(local, in_project, source, message):
    if source:
        (local.folder / "broken.py").write_text(source)
    [line] = in_project.refusal("status", "--app", "broken:app", status=1).splitlines()
    assert message in line


@pytest.mark.parametrize("command", ["worker", "run"])
def test_a_command_that_starts_processes_gives_one_line_for_a_broken_app_too(local, command):
    (local.folder / "broken.py").write_text("\nimport not_installed")
    [line] = local.refusal(command, "--app", "broken:app", status=1).splitlines()
    assert "broken.py:2: ModuleNotFoundError" in line


def test_the_app_comes_from_the_flag_then_the_environment_then_pyproject(local, in_project):
    assert "--app" in in_project.refusal("status", DULY_APP=None)
    (local.folder / "pyproject.toml").write_text('[tool.duly]\napp = "shop:app"')
    in_project.cli("status", DULY_APP=None)
    assert "'other'" in in_project.refusal("status", status=1, DULY_APP="other:app")
    in_project.cli("status", "--app", "shop", DULY_APP="other:app")
    in_project.cli("--app", "shop:app", "status", DULY_APP="other:app")


def test_what_an_app_prints_at_import_stays_out_of_the_json(local):
    local.deploy("print('loading the shop')")
    assert len(local.json("status")["queues"]) == 2


def test_logs_are_readable_on_a_terminal(local):
    job = local.shop.quick.enqueue()
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "duly", "worker"]
    environment = local.environment(NO_COLOR="1")
    with subprocess.Popen(command, cwd=local.folder, env=environment, stderr=terminal) as worker:
        text = ""
        while "runtime=" not in text:
            text += os.read(screen, 4096).decode()
        worker.terminate()
    assert f"job done job=shop.quick id={job.id} queue=within_5_seconds attempt=1 wait=" in text
    assert "\x1b" not in text
