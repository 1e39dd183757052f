"""Rebuilding a job log from a pool's statistics."""

import pytest

from duly.autoscale.simulation import planner
from duly.autoscale.simulation.planner import jobs_from_history
from duly.model.statistics import Histogram, Minute, Tally


def tally(waits, runs):
    return Tally(waits=Histogram.of(waits), runs=Histogram.of(runs))


def test_each_job_keeps_its_name_and_that_names_run_time():
    first = {"notify": tally([0] * 90, [1] * 90), "export": tally([0] * 10, [])}
    minutes = [Minute("q", 0, first), Minute("q", 60, {"export": tally([], [60] * 10)})]
    jobs = jobs_from_history(minutes, 300)
    assert sorted((job.name, round(job.runtime)) for job in jobs) == (
        [("export", 60)] * 10 + [("notify", 1)] * 90
    )


def test_a_name_that_has_never_finished_takes_the_run_time_of_the_others():
    minute = Minute("q", 0, {"old": tally([0], [7]), "new": tally([0], [])})
    assert [job.runtime for job in jobs_from_history([minute], 300)] == pytest.approx([7, 7])


def test_only_short_jobs_are_bundled_and_many_names_stay_within_the_limit(monkeypatch):
    monkeypatch.setattr(planner, "MOST_JOBS", 100)
    jobs = {f"rare{n}": tally([0], [0.1]) for n in range(20)}
    jobs |= {"notify": tally([0] * 100, [0.1] * 100), "export": tally([0] * 3, [60] * 3)}
    found = jobs_from_history([Minute("q", 60 * n, jobs) for n in range(10)], 300)
    assert 50 < len(found) <= 100
    assert {round(job.runtime) for job in found if job.name == "export"} == {60}
