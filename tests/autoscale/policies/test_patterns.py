"""Bursts that come back by the clock."""

import copy
import random
import re

import msgspec
import pytest

from duly.autoscale.policies import patterns
from duly.autoscale.policies.bursts import Burst
from duly.autoscale.policies.decision import Memory, decide
from duly.autoscale.policies.patterns import Recurrence
from duly.autoscale.simulation.simulator import simulate
from duly.stores.records import dump
from tests.support.traffic import bursts, log, rules, scenario, stream

HOUR, DAY = 3600, 86400


def learned(*starts, known=None):
    """Each is a time, or a time and a number of jobs."""
    known = known or Recurrence()
    for start, jobs in sorted(it if isinstance(it, tuple) else (it, 500) for it in starts):
        known, _ = patterns.add(known, Burst(start, 20, jobs, jobs / 10, 5))
    return known


def awaited(known, start, jobs=0):
    """Whether workers would be ready for a burst that began then."""
    turns = [(it, it.next_turn(start)) for it in known.patterns]
    return any(at and at - it.margin <= start and it.jobs >= jobs for it, at in turns)


def play(starts, until):
    """The reasons given, and for each burst the workers that were ready as it began."""
    ticks = []
    jobs = log(*stream(0.05, 1, until), *bursts(starts))
    result = simulate(jobs, scenario(5, start=1), lambda *tick: ticks.append(tick))
    return result, ticks, [ticks[int(start // 5)][0].ready for start in starts]


@pytest.mark.parametrize(
    ("period", "jitter"),
    [(120, 0), (420, 20), (2243, 45), (HOUR, 300), (6 * HOUR, 60), (DAY, 900), (7 * DAY, 900)],
)
def test_once_five_turns_have_come_nearly_every_later_one_is_awaited(period, jitter):
    rng, known, found = random.Random(period), Recurrence(), []
    for turn in range(45):
        start = 1234 + turn * period + rng.uniform(0, jitter)
        found.append(awaited(known, start))
        known = learned(start, known=known)
    assert sum(found[5:]) >= 39
    assert not awaited(known, start + period / 2)


@pytest.mark.parametrize("period", [DAY, 7 * DAY])
def test_two_turns_are_enough_for_a_day_or_a_week(period):
    assert awaited(learned(0, period + 200), 2 * period - 100)


def test_two_bursts_at_no_round_interval_are_no_pattern():
    assert not learned(0, 5.43 * HOUR).patterns


@pytest.mark.parametrize(
    ("period", "turns", "move"),
    [(6 * HOUR, 6, HOUR), (DAY, 5, -HOUR), (DAY, 5, HOUR), (7 * DAY, 2, DAY)],
)
def test_a_slow_pattern_that_moves_is_awaited_again_after_two_turns(period, turns, move):
    moved = [turn * period + move for turn in range(turns, turns + 3)]
    assert awaited(learned(*range(0, turns * period, period), *moved[:2]), moved[2])


def test_a_change_of_the_clocks_invents_no_period():
    known = learned(*[day * DAY - HOUR * (day >= 5) for day in range(9)])
    assert {it.period for it in known.patterns} == {DAY}


def test_bursts_at_random_times_seldom_cost_their_headroom():
    rng, known, explained = random.Random(1), Recurrence(), 0
    for start in sorted(rng.uniform(0, 14 * DAY) for _ in range(400)):
        known, turns = patterns.add(known, Burst(start, 20, 500, 50, 5))
        explained += bool(turns)
    assert explained < 0.05 * 400


def test_a_pattern_survives_one_missed_turn_and_not_two():
    known = learned(*range(0, 6 * HOUR, HOUR))
    assert [awaited(known, hour * HOUR) for hour in (6, 7, 8, 9)] == [True, True, False, False]


def test_a_large_daily_burst_is_told_from_the_hourly_one_that_it_falls_on():
    known = learned(*[(hour * HOUR, 500 if hour % 24 else 5000) for hour in range(1, 96)])
    assert awaited(known, 96 * HOUR, jobs=4000)
    assert max(it.jobs for it in known.patterns if it.period == HOUR) < 600


def test_bursts_in_office_hours_are_awaited_from_the_first_of_the_day_and_not_at_night():
    known = learned(*[day * DAY + hour * HOUR for day in range(3) for hour in range(9, 17)])
    assert not awaited(known, 3 * DAY + 3 * HOUR)
    for hour in range(9, 17):
        assert awaited(known, 3 * DAY + hour * HOUR)
        known = learned(3 * DAY + hour * HOUR, known=known)


def test_a_weekly_burst_is_found_among_a_thousand_small_ones_in_bounded_memory():
    rng = random.Random(1)
    small = [(rng.uniform(0, 13 * DAY), 30) for _ in range(1000)]
    known = learned(*small, (DAY, 900), (8 * DAY, 900))
    assert awaited(known, 15 * DAY, jobs=800)
    assert len(dump(known)) < 20_000


def test_workers_are_ready_for_each_turn_and_gone_in_between():
    starts = range(1800, 5 * HOUR, 1800)
    _, ticks, ready = play(starts, 5 * HOUR)
    assert min(ready[2:]) >= 4
    assert [ticks[(start + 900) // 5][1].workers for start in starts[4:]] == [1] * 5
    reason = ticks[(4 * HOUR + 1800 - 30) // 5][1].reason
    assert re.fullmatch(
        r"about [56]\d jobs expected at 04:30 UTC, as in the last 4 hours: .*", reason
    )


def test_headroom_lasts_three_hours_from_the_second_burst_and_not_the_first():
    _, _, ready = play([600, 7000, 15_000], 15_100)
    assert ready[2] >= 4


def test_a_pattern_that_stops_is_soon_not_paid_for():
    result, _, _ = play(range(600, HOUR, 600), 3 * HOUR)
    assert result.decisions[-1][0] < HOUR + 900
    assert result.decisions[-1][1] == 1


def test_a_pattern_that_moves_is_late_only_once():
    moved = range(6 * 1800 + 700, 7 * HOUR, 1800)
    _, ticks, ready = play([*range(1800, 6 * 1800, 1800), *moved], 7 * HOUR)
    assert ready[5] == 1
    assert min(ready[6:]) >= 4
    assert ticks[(moved[-2] + 900) // 5][1].workers == 1


def test_all_that_it_remembers_can_be_stored_and_no_decision_changes_it():
    _, ticks, _ = play(range(180, 1200, 180), 1200)
    memory = Memory()
    for observation, decision in ticks:
        given = msgspec.json.decode(dump(memory), type=Memory)
        before = copy.deepcopy(given)
        again, memory = decide(observation, rules(), given)
        assert (again, given) == (decision, before)
    assert memory.estimates["replay"].recurrence.patterns
