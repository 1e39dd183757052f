import random

import pytest

import duly
from duly.autoscale.controller.load_collector import LoadCollector
from duly.autoscale.simulation.simulator import simulate
from duly.model.changes import Insert
from duly.stores.protocol import ClaimRequest, Lease
from duly.stores.sqlite.store import SqliteStore
from tests.support.clock import MovableClock
from tests.support.traffic import log, scenario, stream


def test_a_small_case_worked_by_hand():
    # Two workers are asked for at 0 and ready at 30. They start jobs at 30, 30 and 40. One is
    # idle and removed at 120, and the other's job ends the run at 130.
    jobs = log((0, 10), (0, 90), (0, 90))
    settings = scenario(35, concurrency=1, max_workers=2, policy=duly.Depth(1, cooldown=0))
    result = simulate(jobs, settings)
    assert result.decisions == [(0, 2), (120, 1)]
    assert result.on_time == 2 / 3
    assert result.wait == {"p50": 30, "p95": 40, "p99": 40, "max": 40}
    assert result.worker_hours * 3600 == pytest.approx(120 + 130)
    assert result.floor_hours * 3600 == pytest.approx(190)


def test_a_worker_that_is_scaled_in_is_paid_until_it_is_idle():
    settings = scenario(5, concurrency=1, start=2, policy=duly.Fixed(1))
    result = simulate(log((0, 100), (0, 200), (1, 10)), settings)
    assert (result.worker_hours * 3600, result.wait["max"]) == (pytest.approx(400), 99)


@pytest.mark.parametrize(
    "policy", [duly.Deadline(), duly.Depth(), duly.Latency()], ids=lambda p: p.kind
)
@pytest.mark.parametrize("within", [5, 120])
def test_later_arrivals_and_unfinished_run_times_leave_earlier_decisions_unchanged(policy, within):
    cut, rng = 900, random.Random(5)
    rows = stream(2, 20, 1800) + [(at, 5, at + 300) for at, _ in stream(0.2, 1, 1800, seed=2)]

    def decisions(rows):
        made = []
        simulate(log(*rows), scenario(within, policy=policy), lambda *pair: made.append(pair))
        return [pair for pair in made if pair[0].now <= cut], made

    def changed(at, runtime, *due):
        unfinished = (due[0] if due else at) + runtime > cut
        return (at, runtime * rng.uniform(1, 20) if unfinished else runtime, *due)

    other = [changed(*row) for row in rows if row[0] <= cut] + [(cut + 1, 9, cut + 2)] * 500
    (before, whole), (after, other_whole) = decisions(rows), decisions(other)
    assert before == after
    assert whole != other_whole


def test_the_simulator_and_the_live_loop_see_the_same_queue(tmp_path):
    rows = [(n * 0.25, 1000) for n in range(80)] + [(n, 1, 100 + n) for n in range(20)]
    views = {}
    settings = scenario(60, start=1, policy=duly.Fixed(1))
    jobs = [job._replace(name=f"job{n % 3}") for n, job in enumerate(log(*rows))]
    simulate(jobs, settings, lambda seen, _: views.setdefault(seen.now, seen))

    origin = 1_800_000_000
    clock, app = MovableClock(origin), duly.App()
    app.queue("replay", within=60)
    store = SqliteStore(str(tmp_path / "duly.db"), "same", clock)
    store.heartbeat([Lease("worker", 600, new=True)])
    for turn, job in enumerate(jobs, 1):
        clock.advance(origin + job.enqueued - clock())
        store.apply([Insert(f"{turn:03}", "replay", job.name, at=origin + job.due)])
        free = 5 - len(store.jobs_of("worker"))
        store.exchange("worker", turn, [], ClaimRequest(free, [("replay", free)]))
    clock.advance(origin + 20 - clock())
    catalog = app._core.catalog
    [live] = LoadCollector(store, catalog, store.stats(), {}).loads(catalog.pool("replay"), {}, {})

    [simulated] = views[20].loads
    for part in ("ready", "scheduled", "running", "waiting_names", "running_names"):
        assert [(at - origin, it) for at, it in getattr(live, part)] == getattr(simulated, part)
    assert (live.name, live.within, live.recent) == (
        simulated.name,
        simulated.within,
        simulated.recent,
    )
