"""simulate and plan."""

import json
import sys
from types import SimpleNamespace

import pytest

from duly.cli import main
from duly.features import statistics
from duly.model.statistics import Histogram, Minute, Tally, minute_of
from tests.support.traffic import stream

FLAGS = ["--within", "120s", "--concurrency", 5, "--min", 0, "--max", 50, "--start", 1]


def busy_now_and_then(now):
    return 1 if now % 3600 < 900 else 0.05


@pytest.fixture
def logged(local, monkeypatch, capsys):
    """A log needs no app, so its commands run in this process."""

    def cli(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["duly", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        out, err = capsys.readouterr()
        assert caught.value.code == status, out + err
        return SimpleNamespace(stdout=out, stderr=err)

    rows = [f"{at},{runtime}" for at, runtime in stream(3, 10, 7200, shape=busy_now_and_then)]
    (local.folder / "log.csv").write_text("\n".join(["enqueued_at,runtime", *rows]))
    monkeypatch.chdir(local.folder)
    monkeypatch.delenv("DULY_APP", raising=False)
    monkeypatch.setattr(local, "cli", cli)
    return local


def test_simulate_scores_one_policy_or_compares_them_all(logged):
    one = logged.json("simulate", "log.csv", *FLAGS)
    assert one["on_time"] >= 0.99
    assert one["floor_hours"] < one["worker_hours"]
    assert all(at % 5 == 0 and 0 <= workers <= 50 for at, workers in one["decisions"])

    policies = logged.json("simulate", "log.csv", *FLAGS, "--compare")["policies"]
    assert policies["deadline"] == one
    assert policies["fixed"]["on_time"] >= 0.99
    assert policies["fixed"]["worker_hours"] > 2 * one["worker_hours"]
    table = logged.cli("simulate", "log.csv", *FLAGS, "--compare").stdout.splitlines()
    assert [line.split()[0] for line in table[1:5]] == ["deadline", "depth", "latency", "fixed"]

    tuned = logged.json(
        "simulate", "log.csv", *FLAGS, "--policy", "depth", "--threshold", 200, "--cooldown", 5
    )
    assert tuned["worker_hours"] < policies["depth"]["worker_hours"]


def test_a_fixed_policy_begins_from_the_start_that_was_given_and_stays_in_bounds(logged):
    flags = "--within", 5, "--policy", "fixed", "--threshold", 10**8, "--max", 30
    assert logged.json("simulate", "log.csv", *flags)["decisions"] == [[0, 30]]
    unbounded = "--within", 5, "--policy", "fixed", "--threshold", 50
    assert logged.json("simulate", "log.csv", *unbounded)["decisions"] == [[0, 50]]
    assert "ticks" in logged.refusal("simulate", "log.csv", *flags, "--tick", "1ms")


def test_simulate_draws_a_chart(logged):
    logged.cli("simulate", "log.csv", *FLAGS, "--plot", "chart.svg")
    for label in ("latency (s)", "target", "jobs waiting", "workers"):
        assert label in (logged.folder / "chart.svg").read_text()
    assert ".png" in logged.refusal("simulate", "log.csv", *FLAGS, "--plot", "chart.doc")
    assert "can't be written" in logged.refusal(
        "simulate", "log.csv", *FLAGS, "--plot", "no/a.png", status=1
    )


def test_plan_from_a_log_recommends_settings_that_do_what_it_says(logged):
    plan = logged.json("plan", "log.csv", "--within", "2m", "--concurrency", 5, "--price", 0.5)
    [pool] = plan["pools"]
    assert (pool["min"], pool["concurrency"], pool["memory"]) == (0, 5, None)
    assert pool["cost"] == pytest.approx(pool["worker_hours"] / 2, abs=0.01)
    assert pool["cost"] < pool["fixed"]["cost"] / 2
    assert pool["connections"] == (5 + 7) * pool["max"]
    assert plan["connections"] == pool["connections"] + 2 * 3
    assert (plan["job_connections"], plan["own_connections"]) == (
        5 * pool["max"],
        7 * pool["max"] + 2 * 3,
    )

    flags = "--within", "2m", "--concurrency", 5, "--min", pool["min"], "--max", pool["max"]
    result = logged.json("simulate", "log.csv", *flags)
    assert result["on_time"] == pytest.approx(pool["on_time"], abs=0.01)
    assert result["worker_hours"] == pytest.approx(pool["worker_hours"], rel=0.05)
    assert "--within" in logged.refusal("plan", "log.csv")


def record_history(project, ages, jobs_each):
    tally = Tally(waits=Histogram.of([0.01] * jobs_each), runs=Histogram.of([1] * jobs_each))
    now = minute_of(project.store.now())
    minutes = [Minute("within_5_minutes", now - age, {"job": tally}) for age in ages]
    project.store.apply([statistics.entry(minutes)])


@pytest.mark.parametrize(
    ("ages", "jobs_each", "words"),
    [
        ([0], 1, "only 1 job"),
        ([0, 3 * 86400], 20, "only 40 jobs"),
        ([0, 7200], 200, "only 2 h"),
        ([0, 86400], 200, None),
    ],
)
def test_plan_says_when_it_has_too_little_history(local, ages, jobs_each, words):
    record_history(local, ages, jobs_each)
    done = local.cli("plan", "--json")
    [pool] = json.loads(done.stdout)["pools"]
    assert ("too little history" in done.stderr) == bool(words) == bool(pool["warning"])
    assert not words or words in pool["warning"]


def test_plan_holds_only_the_jobs_connections_against_the_budget(local):
    record_history(local, [0], 5)
    plan = local.json("plan")
    for budget, is_over in (plan["job_connections"], False), (plan["job_connections"] - 1, True):
        local.deploy(f"app._core.max_connections = {budget}")
        said = " ".join(local.cli("plan").stdout.split())
        assert f"allow for {plan['connections']} database connections" in said
        assert ("over max_connections" in said) == is_over


def test_plan_reads_the_apps_last_week(local):
    assert "No job has finished" in local.refusal("plan", status=1)
    now, minutes = minute_of(local.store.now()), {}
    for queue, rate, runtime in (("within_5_minutes", 3, 10), ("within_5_seconds", 0.05, 0.1)):
        for at, time in stream(rate, runtime, 7200, shape=busy_now_and_then):
            start = now - 7200 + minute_of(at)
            fresh = Minute(queue, start, {"job": Tally()}, memory=300 * 2**20)
            tally = minutes.setdefault((queue, start), fresh).jobs["job"]
            tally.merge(Tally(waits=Histogram.of([0.01]), runs=Histogram.of([time])))
    long_ago = Minute("within_5_minutes", now - 7 * 86400 - 600, memory=2**40)
    local.store.apply([statistics.entry([*minutes.values(), long_ago])])

    urgent, bulk = local.json("plan")["pools"]
    assert (urgent["min"], urgent["concurrency"], urgent["memory"]) == (1, 2, 384 * 2**20)
    assert (bulk["min"], bulk["concurrency"], bulk["fixed_workers"]) == (0, 10, 3)
    assert bulk["jobs"] == sum(
        m.total().runs.count for m in minutes.values() if m.queue == bulk["pool"]
    )
    assert min(urgent["on_time"], bulk["on_time"]) >= 0.99
    assert "384 MB" in local.cli("plan", "--price", 1).stdout
