"""The default policy, on traffic of many shapes."""

import copy
import itertools
import math

import pytest

from duly.autoscale.policies.decision import Memory, decide
from duly.autoscale.policies.observation import Boots
from duly.autoscale.simulation.planner import smallest_fixed
from duly.autoscale.simulation.simulator import simulate
from tests.support.traffic import load, log, rules, scenario, seen, stream

HOUR = 3600


def wave(now):
    return 0.55 - 0.45 * math.cos(2 * math.pi * now / (8 * HOUR))


def peak(result):
    return max(workers for _, workers in result.decisions)


@pytest.mark.parametrize(
    ("within", "slots", "rate", "runtime", "most_over_floor"),
    [
        (5, 5, 3, 10, 1.8),
        pytest.param(30, 5, 2, 15, 1.5, marks=pytest.mark.slow),
        pytest.param(60, 5, 2, 15, 1.3, marks=pytest.mark.slow),
        (300, 5, 2, 15, 1.1),
        pytest.param(HOUR, 5, 2, 15, 1.03, marks=pytest.mark.slow),
        (600, 1, 0.05, 400, 1.15),
    ],
)
def test_a_daily_wave_is_on_time_for_little_more_than_its_work(
    within, slots, rate, runtime, most_over_floor
):
    jobs = log(*stream(rate, runtime, 8 * HOUR, shape=wave))
    result = simulate(jobs, scenario(within, concurrency=slots, start=2))
    assert result.on_time >= 0.99
    assert result.worker_hours <= most_over_floor * result.floor_hours


@pytest.mark.slow
def test_traffic_that_has_long_been_smooth_gets_less_headroom():
    jobs = log(*stream(2, 20, 24 * HOUR, shape=lambda now: wave(now / 3)))
    result = simulate(jobs, scenario(5, start=2))
    assert result.on_time >= 0.99
    assert result.worker_hours <= 1.44 * result.floor_hours


@pytest.mark.slow
def test_chance_peaks_in_a_small_smooth_stream_get_no_margin():
    jobs = log(*stream(0.5, 20, 24 * HOUR, shape=lambda now: wave(now / 3)))
    result = simulate(jobs, scenario(5, start=2))
    assert result.on_time >= 0.99
    assert result.worker_hours <= 2.2 * result.floor_hours


@pytest.mark.parametrize(("slots", "kept"), [(1, 90), (2, 60), (4, 36), (9, 18)])
def test_very_long_jobs_keep_the_workers_that_draining_would_pay_for(slots, kept):
    view = seen(5, load(running=[(0, 90)]), ready=100, concurrency=slots)
    assert decide(view, rules(), knowing(q=2 * HOUR))[0].workers == kept


def test_a_flood_uses_the_slack_that_its_target_gives():
    jobs = log(*[(0, 3)] * 6000)
    relaxed, hurried = (simulate(jobs, scenario(within)) for within in (HOUR, 300))
    assert relaxed.on_time == hurried.on_time == 1
    assert peak(relaxed) <= 3
    assert 14 <= peak(hurried) <= 24


def test_a_trickle_is_gathered_into_batches_and_the_pool_sleeps_between():
    result = simulate(log(*stream(0.05, 2, 4 * HOUR)), scenario(300))
    assert result.on_time == 1
    assert result.worker_hours < 0.7


def test_bursts_that_cannot_wait_for_a_boot_get_headroom_and_a_freak_one_is_forgotten():
    bursts = [(600 * n + at, runtime) for n in range(12) for at, runtime in stream(10, 3, 20, n)]
    assert simulate(log(*bursts), scenario(5, min_workers=1, start=10)).on_time >= 0.99

    freak = simulate(log(*stream(0.2, 1, 4 * HOUR), *[(2 * HOUR, 1)] * 3000), scenario(5, start=1))
    assert peak(freak) > 20
    assert freak.decisions[-1] < (2 * HOUR + 1800, 0)
    assert freak.decisions[-1][1] == 1


@pytest.mark.parametrize("boot", [10, 30, 90])
def test_a_pool_at_zero_wakes_ahead_of_scheduled_jobs_by_the_boot_time_that_it_has_seen(boot):
    booked = [(0, 1, hour * HOUR) for hour in (1, 2) for _ in range(50)]
    result = simulate(log((0, 1), *booked), scenario(5, boot=boot))
    assert result.on_time == 100 / 101, "only the job that came unannounced waited for a boot"
    wakes = [at for at, workers in result.decisions if workers and at > 1800]
    assert HOUR - boot - 10 <= wakes[0] <= HOUR - boot
    assert result.worker_hours < 0.6


def test_an_hourly_burst_is_on_time_from_its_third_visit():
    jobs = log(*[(hour * HOUR + 1, 3) for hour in range(20) for _ in range(100)], (0, 3))
    assert simulate(jobs, scenario(15, start=1)).on_time >= 0.9


def test_a_boot_is_timed_before_scheduled_jobs_depend_on_it():
    assert simulate(log(*[(0, 1, HOUR)] * 200), scenario(5, boot=90)).on_time == 1


def test_long_jobs_behind_short_ones_are_not_taken_for_a_shared_resource():
    reasons = []
    jobs = log(*[(0, 1)] * 1000, *[(1, 60)] * 500)
    simulate(jobs, scenario(300, start=1), lambda _, decision: reasons.append(decision.reason))
    assert not any("don't raise throughput" in reason for reason in reasons)


def test_a_gap_between_looks_is_not_learned_as_a_boot():
    boots = Boots()
    for now, fleet in ((0, {"a": False}), (300, {"a": True, "b": False}), (305, {"b": True})):
        boots.update(now, 5, fleet)
    assert boots.measured == [5]


def test_a_boot_that_ends_during_a_slow_look_still_lowers_the_first_guess():
    boots = Boots()
    for now, fleet in ((0, {"a": False}), (6, {"a": False}), (7, {"a": True})):
        boots.update(now, 0.3, fleet)
    assert boots.estimate == 7


def test_with_no_history_a_scheduled_burst_is_still_on_time():
    assert simulate(log(*[(0, 20, 600)] * 40), scenario(5)).on_time == 1


def test_workers_that_are_still_booting_count_as_capacity():
    jobs = log((0, 5), *[(1000, 5)] * 2000)
    result = simulate(jobs, scenario(900, boot=90))
    assert result.on_time == 1
    assert peak(result) <= 5


def test_steady_work_that_drains_between_two_looks_does_not_scale_to_zero():
    between_ticks = [(second + 0.5, 0.1) for second in range(HOUR)]
    result = simulate(log((0, 0.1), *between_ticks), scenario(5, start=1))
    assert (result.on_time, result.decisions) == (1, [])


def test_long_jobs_that_have_not_finished_keep_the_pool_growing():
    result = simulate(log(*[(0, 600)] * 60), scenario(900, concurrency=1, max_workers=30))
    assert max(workers for at, workers in result.decisions if at < 600) == 30


def test_running_jobs_count_as_demand_when_the_queue_is_empty():
    busy = load(running=[(0, 12)])
    decision, _ = decide(seen(400, busy, ready=6), rules(), Memory())
    assert decision.workers == 3


def test_jobs_on_workers_that_are_leaving_keep_no_other_worker():
    view = seen(400, load(running=[(0, 12)]), ready=6)
    view.leaving_jobs = 8
    assert decide(view, rules(), Memory())[0].workers == 1


def test_it_scales_in_at_most_once_a_cooldown_and_never_leaves_its_bounds():
    jobs = log(*stream(4, 10, 2 * HOUR, shape=lambda now: now % 600 < 200))
    result = simulate(jobs, scenario(60, min_workers=1, max_workers=7, start=1))
    counts = [(0, 1), *result.decisions]
    downs = [at for (_, before), (at, after) in itertools.pairwise(counts) if after < before]
    assert min(later - earlier for earlier, later in itertools.pairwise(downs)) >= 60
    assert {min(workers for _, workers in counts), peak(result)} == {1, 7}


def knowing(**run_times):
    """The memory of a pool that scales well, and has seen plenty of jobs finish."""
    loads = [load(name, recent=(300, 300, 300 * time)) for name, time in run_times.items()]
    _, memory = decide(seen(0, *loads), rules(), Memory())
    memory.scalability.proven, memory.scalability.waiting_at = True, 1000
    return memory


def test_the_reason_can_be_checked_by_hand():
    waiting = load(ready=[(790, 1200)])
    decision, _ = decide(seen(1000, waiting), rules(most=12), knowing(q=2.1))
    assert decision.reason == (
        "1,200 waiting, oldest due in 90 s, 2.1 s each: 12 workers, the maximum (17 wanted)"
    )


def test_in_a_shared_pool_every_queues_target_counts():
    def workers(*loads):
        return decide(seen(1000, *loads), rules(), knowing(urgent=2, bulk=2))[0].workers

    urgent = {"name": "urgent", "within": 100, "ready": [(1000, 600)]}
    bulk = {"name": "bulk", "within": 36_000, "ready": [(1000, 3000)]}
    alone = workers(load(**urgent))
    assert workers(load(**urgent), load(**bulk)) == alone == 5
    assert workers(load(**urgent, weight=1), load(**bulk, weight=1)) == 9
    assert workers(load(**bulk), load(**urgent)) == 24, "in strict order it waits behind them all"
    assert workers(load(**urgent, cap=1), load(**bulk)) == 21
    assert workers(load("urgent", 100), load(**bulk | {"within": 300})) == 6


def test_a_decision_changes_nothing_that_it_was_given():
    memory, observation = (
        knowing(q=2),
        seen(5, load(within=5, ready=[(0, 90)], running=[(1, 5)]), ready=1),
    )
    before = copy.deepcopy((memory, observation))
    assert decide(observation, rules(), memory) == decide(observation, rules(), memory)
    assert (memory, observation) == before


def test_it_costs_less_than_the_best_fixed_fleet():
    jobs, settings = log(*stream(3, 10, 8 * HOUR, shape=wave)), scenario(5, start=2)
    assert simulate(jobs, settings).worker_hours < smallest_fixed(jobs, settings)[1].worker_hours
