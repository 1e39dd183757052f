from datetime import UTC, datetime, timedelta

import pytest

import duly


def test_a_job_is_cancelled_instead_of_starting_late(desk):
    job = desk.job(expires="30s")
    late, patient = job.enqueue("late"), job.with_options(expires="31s").enqueue("patient")
    assert desk.run(after=31) == ["patient"]
    assert (late.state(), patient.state()) == ("cancelled", "done")
    with pytest.raises(duly.JobFailed, match="expired"):
        late.result()


def test_a_run_that_started_in_time_may_finish_but_is_not_retried_late(desk):
    job = desk.job(expires="30s", keep="1h")
    handles = job.enqueue(), job.enqueue()
    good, bad = desk.claim()
    desk.clock.advance(60)
    desk.finish(good), desk.finish(bad, error=OSError())
    assert desk.run(after=60) == []
    assert [handle.state() for handle in handles] == ["done", "cancelled"]


def test_an_expired_job_spends_no_permit(desk):
    job = desk.job(limits=[duly.Rate(1, per="1m")])
    job.enqueue("first"), job.with_options(expires="30s").enqueue("stale"), job.enqueue("last")
    assert [desk.run(after=gap) for gap in (0, 60, 0)] == [["first"], [], ["last"]]
    assert desk.leftovers(after=60) == []


def test_a_worker_honours_a_moment(local):
    add, now = local.shop.add, datetime.now(UTC)
    past = add.with_options(expires=now - timedelta(seconds=5)).enqueue(1, 1)
    future = add.with_options(expires=now + timedelta(hours=1)).enqueue(1, 2)
    local.worker()
    assert future.result("30s") == 3
    local.wait_state(past, "cancelled")
    assert "expired" in local.json("jobs", "show", past.id)["cancelled"]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (OSError("disk full"), "before it could be retried, after OSError: disk full"),
        (duly.Snooze("1s"), "before it could run again"),
        ("crash", "before it could be retried, after Crashed: killed"),
        ("never ran", "before it could start"),
    ],
)
@pytest.mark.parametrize("rules", [{}, {"limits": [duly.Concurrency(1)]}])
def test_an_expired_job_says_whether_it_had_run(desk, rules, error, reason):
    handle = desk.job(expires="30s", **rules).enqueue()
    if error == "crash":
        desk.claim(), desk.crash()
    elif error != "never ran":
        desk.run(error=error)
    assert desk.run(after=3600) == []
    with pytest.raises(duly.JobFailed, match=f"cancelled: it expired {reason}$"):
        handle.result()
