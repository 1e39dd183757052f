"""The autoscaler, with real stores and workers."""

import signal
import subprocess
import sys

import psutil
import pytest

import duly
from duly.autoscale.controller import journal
from duly.model.cores import usable_cores
from duly.stores.workers import live_workers
from tests.support.project import is_gone
from tests.support.waiting import wait_until

BULK = "within_5_minutes"
HELD = """
    @app.job(within="5m")
    def held(key: str = "", gate: str = "main"):
        begin(key)
        pass_gate(gate)
"""


def decided(project, pool=BULK):
    decisions = project.json("autoscale", "--dry-run", "--once")["decisions"]
    return next(decision for decision in decisions if decision["pool"] == pool)


def latest(project, pool=BULK):
    return next(iter(journal.latest(project.store, pool, 1, changes_only=False)), None)


def wait_for_workers(project, count, pool=BULK):
    wait_until(lambda: project.queue(pool).workers == count, f"{count} workers on {pool}", 60)


def test_a_dry_run_says_what_it_would_do_and_does_nothing(project):
    project.app.enqueue_many(project.shop.bulk.prepare() for _ in range(11))
    assert decided(project)["reason"].endswith("run time not yet known: 1 worker")
    project.cli(
        "policy",
        "set",
        "--queue",
        BULK,
        "--min",
        1,
        "--max",
        5,
        "--threshold",
        10,
        "--cooldown",
        60,
    )

    decision = decided(project)
    assert (decision["policy"], decision["current"], decision["workers"]) == ("depth", 0, 2)
    assert decision["queues"][0]["waiting"] == 11
    assert f"{BULK}  0 -> 2  11 waiting" in project.cli("autoscale", "--dry-run", "--once").stdout
    assert (project.queue(BULK).ready, latest(project), project.store.stats().owners) == (
        11,
        None,
        [],
    )


def test_a_pool_with_a_slot_for_each_core_is_counted_by_its_workers_cores(local):
    local.deploy('app.queue(within="5m", isolation="process")')
    assert decided(local)["concurrency"] == usable_cores()
    local.worker("--pool", BULK, "-c", usable_cores() + 5)  # As on a larger machine.
    wait_for_workers(local, 1)
    assert decided(local)["concurrency"] == usable_cores() + 5


def test_a_dry_run_ends_when_its_reader_goes_away(local):
    command = [sys.executable, "-m", "duly", "autoscale", "--dry-run", "--tick", "0.05"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=local.folder, env=local.environment(), **pipes) as process:
        try:
            assert process.stdout.readline()
            process.stdout.close()
            assert process.wait(30) == 1
            assert b"BrokenPipeError" not in process.stderr.read()
        finally:
            process.kill()


def test_policy_set_takes_effect_on_a_running_autoscaler_and_reset_undoes_it(project):
    project.deploy("app.queue(within='5m', scaling=duly.Deadline(cooldown=0))")
    project.start("autoscale", "--tick", 0.3)
    wait_until(lambda: latest(project), "a first decision")

    project.cli("policy", "set", "--queue", BULK, "--policy", "fixed", "--threshold", 2)
    wait_for_workers(project, 2)
    [shown] = project.json("policy", "show", "--queue", BULK)["pools"]
    assert (shown["policy"], shown["threshold"], shown["decision"]["workers"]) == ("fixed", 2, 2)
    assert [(c["current"], c["workers"], c["reason"]) for c in shown["changes"]] == [
        (0, 2, "fixed: 2 workers")
    ]
    assert "0 -> 2  fixed" in project.cli("policy", "show", "--queue", BULK).stdout

    assert project.json("policy", "reset", "--queue", BULK)["pools"][0]["policy"] == "deadline"
    wait_for_workers(project, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min 1", "Give --queue"),
        ("--queue within_5_mins --min 1", "Did you mean"),
        (f"--queue {BULK} --min 6 --max 5", "above the maximum"),
        (f"--queue {BULK} --threshold lots", "whole number"),
        (f"--queue {BULK} --policy fixed", "needs --threshold"),
        (f"--queue {BULK} --policy deadline --threshold 3", "no threshold"),
        (f"--queue {BULK} --cooldown soon", "not a duration"),
    ],
)
def test_a_bad_policy_is_refused_and_not_stored(local, flags, message):
    assert message in local.refusal("policy", "set", *flags.split())
    assert local.store.records("autoscaler/") == {}


def test_once_leaves_its_workers_for_the_next_time(local):
    local.deploy("app.queue(within='5s', min_workers=0)")

    def once_with(workers):
        local.cli("policy", "set", "--queue", BULK, "--policy", "fixed", "--threshold", workers)
        [decision] = [
            d for d in local.json("autoscale", "--once")["decisions"] if d["pool"] == BULK
        ]
        return decision["current"], decision["workers"]

    try:
        assert once_with(1) == (0, 1)
        local.shop.bulk.enqueue("served")
        [end] = local.wait_for("end")
        assert once_with(1) == (1, 1)
    finally:
        assert once_with(0) == (1, 0)
    wait_until(lambda: is_gone(end["pid"]), "the worker to be removed")


def test_when_the_connection_budget_binds_the_most_urgent_pool_is_served_first(local):
    shop = local.deploy(
        HELD
        + """
    app._core.max_connections = 7
    for within in ("5s", "5m"):
        app.queue(within=within, concurrency=2, min_workers=0, max_workers=5, scaling=duly.Depth(1))
    """
    )
    shop.app.enqueue_many(shop.held.prepare("bulk", "bulk") for _ in range(6))
    shop.app.enqueue_many(shop.held.prepare("bulk", "never") for _ in range(30))
    runner = local.start("autoscale", "--tick", 0.3, "--grace", 0)
    local.wait_for("start", "bulk", count=6, timeout=60)
    assert "max_connections" in latest(local).reason

    shop.app.enqueue_many(shop.gated.prepare("urgent") for _ in range(20))
    wait_until(lambda: len(local.store.records("quiet/")) == 3, "the bulk workers to be told")
    assert len(psutil.Process(runner.pid).children()) == 3, "their jobs still hold the connections"
    local.open_gate("bulk")
    local.wait_for("start", "urgent", count=6, timeout=60)
    assert (local.queue().running, local.queue(BULK).running) == (6, 0)


def test_a_budget_that_would_starve_a_pool_is_reported_at_start_up(local):
    local.deploy("app._core.max_connections = 15")
    runner = local.start("autoscale")
    runner.wait_for("scaling up")
    assert [line["pool"] for line in runner.lines() if "NO WORKER" in line["message"]] == [BULK]


def test_an_app_takes_a_connection_budget():
    assert duly.App(max_connections=80)._core.max_connections == 80
    with pytest.raises(duly.InvalidJob, match="max_connections=0"):
        duly.App(max_connections=0)


@pytest.mark.slow
def test_with_the_store_unreachable_it_holds_the_count(project_on, own_redis):
    server = own_redis()
    project = project_on(server.url)
    sizing = "concurrency=1, max_workers=2, scaling=duly.Depth(1, cooldown=0)"
    shop = project.deploy(f"{HELD}    app.queue(within='5m', {sizing})")
    shop.app.enqueue_many(shop.held.prepare() for _ in range(5))
    runner = project.start("autoscale", "--tick", 0.3)
    wait_for_workers(project, 2)
    workers = {child.pid for child in psutil.Process(runner.pid).children()}

    server.freeze()
    runner.wait_for("store unavailable, retrying")
    server.thaw()
    project.wait_state(shop.add.enqueue(1, 1), "done")
    assert {child.pid for child in psutil.Process(runner.pid).children()} == workers
    assert not runner.lines("scaling down")


@pytest.mark.slow
def test_an_autoscaler_that_was_frozen_past_its_lease_stands_by(project_on, shared_redis):
    project = project_on(shared_redis.url)
    first = project.start("autoscale", "--tick", 0.3)
    wait_until(lambda: latest(project), "a first decision")
    second = project.start("autoscale", "--tick", 0.3)
    first.signal(signal.SIGSTOP)
    second.wait_for("scaling up")
    first.signal(signal.SIGCONT)
    first.wait_for("standing by: another autoscaler holds this pool")
    wait_until(lambda: not first.children(), "the first to give up its workers")
    assert project.queue().workers <= 1


# On a busy machine MongoDB hands out jobs more slowly than this lock would let them through.
@pytest.mark.slow
@pytest.mark.parametrize("url", ["sqlite", "redis", "postgres", "mysql"], indirect=True)
def test_a_live_pool_whose_jobs_share_one_lock_settles_small_and_says_why(project):
    shop = project.deploy("""
        import fcntl

        app.queue("ledger", within="5s", concurrency=2, max_workers=8)

        @app.job(queue="ledger")
        def post():
            with (HERE / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                time.sleep(0.05)
    """)
    shop.app.enqueue_many(shop.post.prepare() for _ in range(5000))
    runner = project.start("autoscale", "--tick", 1, "--grace", 0)

    def settled():
        decision = latest(project, "ledger")
        return decision and "don't raise throughput" in decision.reason and decision.current <= 2

    wait_until(settled, "the pool to settle", 120)
    assert max(line["to"] for line in runner.lines("scaling up")) <= 4


@pytest.mark.slow
def test_a_live_pool_of_long_independent_jobs_keeps_growing(local):
    shop = local.deploy(
        HELD.replace('within="5m"', 'within="10s"')
        + "    app.queue(within='10s', concurrency=1, max_workers=6)"
    )
    shop.app.enqueue_many(shop.held.prepare() for _ in range(40))
    local.start("autoscale", "--tick", 0.5, "--grace", 0)
    local.wait_for("start", count=6, timeout=90)
    wait_until(
        lambda: "the maximum" in latest(local, "within_10_seconds").reason, "it to ask for more"
    )


@pytest.mark.slow
def test_a_worker_that_goes_idle_leaves_in_place_of_a_busy_one(local):
    sizing = "concurrency=1, scaling=duly.Fixed(2)"
    shop = local.deploy(f"{HELD}    app.queue(within='5m', {sizing})")
    shop.app.enqueue_many(shop.held.prepare(key, key) for key in "ab")
    runner = local.start("autoscale", "--only", BULK, "--tick", 0.3, "--grace", 0)
    started = local.wait_for("start", count=2, timeout=60)
    local.cli("policy", "set", "--queue", BULK, "--threshold", 1, "--cooldown", 0)
    (quiet,) = wait_until(lambda: local.store.records("quiet/"), "one to be chosen")
    chosen = live_workers(local.store.stats())[quiet.removeprefix("quiet/")].pid
    (other,) = (it for it in started if psutil.Process(it["pid"]).ppid() != chosen)
    local.open_gate(other["key"])
    assert runner.wait_for("worker stopped")["worker"] != quiet.removeprefix("quiet/")
