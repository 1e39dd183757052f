"""Retries are suspended while nearly all of a job's runs fail."""

from collections import Counter

import pytest

import duly
from duly.admin.queues import status
from duly.features.circuit_breaker import LONGEST_WAIT
from duly.model.jobs import meta_of
from tests.support.waiting import wait_until

DOWN = OSError("the bank is down")


def open_breakers(desk):
    desk.run_tasks()
    return status(desk.core)[0].held


def fail_many(desk, jobs=20, **options):
    job = desk.job(retry=duly.Retry(attempts=1000, backoff="1s"), **options)
    handles = desk.app.enqueue_many(map(job.prepare, range(jobs)))
    desk.run(error=DOWN)
    return job, handles


@pytest.mark.parametrize(
    ("good", "bad", "expected"), [(0, 19, []), (0, 20, ["job"]), (4, 16, ["job"]), (5, 19, [])]
)
def test_it_takes_four_fifths_of_twenty_jobs_across_all_workers(desk, good, bad, expected):
    other = desk.another()
    job, _ = desk.job(), other.job()
    desk.app.enqueue_many(map(job.prepare, range(good + bad)))
    other.finish(*other.claim(good))
    desk.finish(*desk.claim(1), error=DOWN)
    other.finish(*other.claim(bad // 2), error=DOWN)
    desk.finish(*desk.claim(), error=DOWN)
    other.run_tasks()
    assert open_breakers(desk) == expected


def test_one_job_failing_often_or_many_failing_slowly_opens_no_breaker(desk):
    fail_many(desk, 5)
    for _ in range(4):
        desk.run(after=10, error=DOWN)
    assert open_breakers(desk) == []
    slow = desk.job(name="slow", retry=duly.Retry(backoff="1h"))
    for n in range(30):
        slow.enqueue(n), desk.run(after=5, error=DOWN)
    assert open_breakers(desk) == []


def test_only_probes_spend_attempts_and_one_success_lets_all_flow(desk):
    job, handles = fail_many(desk)
    other = desk.job(name="other")
    assert (desk.run(after=2), open_breakers(desk)) == ([], ["job"])
    job.enqueue("fresh"), other.enqueue("other")
    assert desk.run() == ["fresh", "other"]
    probes = [len(desk.run(after=5, error=DOWN)) for _ in range(60)]
    assert (max(probes), 8 <= sum(probes) <= 14) == (1, True)
    jobs = desk.store.read([handle.id for handle in handles])
    assert sum(meta_of(job).attempts for job in jobs) == 20 + sum(probes)
    assert Counter(job.state for job in jobs)["blocked"] >= 18
    ran = desk.run(after=30) + desk.run(after=1) + desk.run(after=30)
    assert (sorted(ran), open_breakers(desk), desk.leftovers(after=61)) == (list(range(20)), [], [])
    assert desk.store.records("") == {}


def test_no_job_is_suspended_over_six_hours_in_all(desk):
    _, handles = fail_many(desk, 100)
    desk.run(after=2)
    for _ in range(LONGEST_WAIT // 240 - 3):
        assert len(desk.run(after=240, error=DOWN)) == 1
    ran = [key for _ in range(13) for key in desk.run(after=60, error=DOWN)]
    assert (set(ran), open_breakers(desk)) == (set(range(100)), ["job"])
    jobs = desk.store.read([handle.id for handle in handles])
    assert max(meta_of(job).breaker_wait for job in jobs) <= LONGEST_WAIT + 60
    assert not [job for job in jobs if job.lane]


def test_suspended_retries_go_back_through_their_limits(desk):
    fail_many(desk, limits=[duly.Concurrency(20)])
    assert (desk.run(after=2), desk.store.records("permit/")) == ([], {})
    [probe] = desk.claim(after=30)
    assert len(desk.store.records("permit/")) == 1
    desk.finish(probe)
    assert (len(desk.drain()), desk.leftovers(after=61)) == (19, [])


@pytest.mark.slow
def test_a_fleet_opens_a_breaker_and_closes_it(project):
    shop = project.deploy("""
        @app.job(within="5m", retry=duly.Retry(attempts=5, backoff="2s"))
        def charge(key: str) -> None:
            begin(key)
            if not is_open("main"):
                raise OSError("the bank is down")
            note("end", key)
    """)
    project.workers(3)
    shop.app.enqueue_many(shop.charge.prepare(str(n)) for n in range(500))
    wait_until(lambda: project.queue("within_5_minutes").blocked >= 499, "the retries to be held")
    assert len(project.events("start")) < 520
    assert shop.add.enqueue(1, 2).result("30s") == 3
    assert "retries held for shop.charge" in project.cli("status").stdout
    decisions = project.json("autoscale", "--dry-run", "--once")["decisions"]
    assert decisions[1]["queues"][0]["waiting"] <= 1
    project.open_gate()
    project.wait_for("end", count=500, timeout=90)
    assert project.queue("within_5_minutes").held == []
    project.wait_clean()


def test_expired_retries_use_up_no_probes(desk):
    job, _ = fail_many(desk, expires="3s")
    desk.run(after=2)
    job.with_options(expires="1h").enqueue("live"), desk.run(error=DOWN)
    assert (desk.run(after=5), desk.leftovers(after=61)) == (["live"], [])


def test_the_cancelled_hook_hears_once_of_each_held_retry_that_expires(desk):
    _, handles = fail_many(desk, expires="3s")
    desk.run(after=2)
    assert {it.state() for it in handles} == {"blocked"}
    desk.run(after=5)
    watcher, events = desk.another(), []
    watcher.app.on("cancelled")(events.append)
    watcher.scheduler.notices.step()
    assert sorted((it.id, it.expired) for it in events) == sorted((it.id, True) for it in handles)


def test_a_breaker_closes_when_another_process_turns_out_to_be_succeeding(desk):
    other = desk.another()
    other.app.enqueue_many(map(other.job().prepare, range(100)))
    other.run(), fail_many(desk)
    desk.run_tasks(), other.run_tasks(1)
    assert (open_breakers(desk), len(desk.run(after=1))) == ([], 20)
