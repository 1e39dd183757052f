"""Queues whose jobs differ, and runs that fail."""

import pytest

from duly.autoscale.policies.decision import Memory, decide
from duly.autoscale.policies.observation import Runs
from duly.autoscale.simulation.simulator import simulate
from tests.support.traffic import load, named, rules, scenario, seen, stream


def after(*ticks):
    """The memory after some ticks, each with the runs that ended in it by name."""
    memory = Memory()
    for tick, runs in enumerate(ticks):
        finished, _, work = map(sum, zip(*runs.values(), strict=True))
        queue = load(recent=(finished, finished, work), runs=runs)
        _, memory = decide(seen(5 * tick, queue), rules(), memory)
    memory.scalability.proven, memory.scalability.waiting_at = True, 1000
    return memory


def test_waiting_jobs_count_for_their_own_names_run_time():
    memory = after({"slow": Runs(20, 0, 1200)}, {"fast": Runs(5000, 0, 5000)})

    def decision(name):
        queue = load(ready=[(900, 400)], waiting_names=[(900, name)] * 400)
        return decide(seen(1000, queue), rules(), memory)[0]

    assert decision("fast").workers <= 1
    assert decision("slow").reason == "400 waiting, oldest due in 3.3 min, 60 s each: 27 workers"
    assert decision("never seen").workers <= 1


def test_slow_jobs_behind_fast_ones_are_on_time_for_less():
    rows = named("slow", [(0, 100)] * 5) + named("fast", stream(0.5, 1, 3000))
    for at in (1000, 2000):
        rows += named("fast", [(at + n / 1000, 1) for n in range(1500)])
        rows += named("slow", [(at + 2 + n / 1000, 100) for n in range(200)])
    jobs, settings = sorted(rows), scenario(120, start=1, max_workers=300)
    result, blind = (
        simulate(jobs, settings),
        simulate([j._replace(name="") for j in jobs], settings),
    )
    assert result.on_time == 1 > blind.on_time
    assert result.worker_hours < blind.worker_hours


def test_a_change_of_job_is_not_taken_for_a_shared_resource():
    reasons = []
    rows = named("slow", [(0, 60)]) + named("fast", stream(2, 1, 400))
    rows += named("fast", [(400 + n / 500, 1) for n in range(1000)])
    rows += named("slow", [(402 + n / 500, 60) for n in range(500)])
    simulate(sorted(rows), scenario(300, start=1), lambda _, it: reasons.append(it.reason))
    assert not any("don't raise throughput" in reason for reason in reasons)


@pytest.mark.parametrize("failing", [Runs(5000, 5000, 50), Runs(5010, 5000, 150)])
def test_runs_that_fail_fast_teach_no_short_run_time(failing):
    known = after({"job": Runs(50, 0, 500)}, *[{"job": failing}] * 20).estimates["q"]
    assert known.run_time == known.names["job"].run_time == pytest.approx(12, abs=3)


def test_a_job_that_has_only_failed_fast_has_no_run_time():
    assert after({"job": Runs(5000, 5000, 50)}).estimates["q"].run_time is None


def test_runs_that_fail_slowly_count_in_full():
    known = after({"job": Runs(50, 0, 50)}, *[{"job": Runs(50, 50, 1500)}] * 9).estimates["q"]
    assert known.run_time == pytest.approx(30, rel=0.05)


def test_runs_that_fail_fast_are_not_throughput():
    memory = after({"job": Runs(50, 0, 500)})
    for now in (5, 10, 15):
        failing = {"recent": (2500, 2500, 25), "runs": {"job": Runs(2500, 2500, 25)}}
        queue = load(ready=[(0, 10**5)], running=[(now, 5)], **failing)
        _, memory = decide(seen(now, queue, ready=1), rules(), memory)
    assert memory.scalability.samples[1].run_time == pytest.approx(10, abs=3)
