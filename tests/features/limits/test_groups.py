"""A group's jobs run one at a time and in order, whatever happens to them."""

import signal

import pytest

import duly
from tests.support.desk import keys_of
from tests.support.waiting import wait_until

POST = """
@app.job(within="5s", keep="1h", retry=duly.Retry(attempts=3, backoff=0.05))
def post(group: str, n: int, failures: int = 0) -> None:
    note("start", group, n=n)
    if duly.current().attempt <= failures:
        raise ValueError
    note("end", group, n=n)
"""


def starts(project, group):
    return [event["n"] for event in project.events("start", group)]


@pytest.mark.slow
def test_order_holds_through_retries_and_a_dead_job_lets_the_next_go(project):
    post = project.deploy(POST).post
    failures = {2: 2, 5: 3}
    project.workers(2)
    for n in range(8):
        for group in "abc":
            post.with_options(group=group).enqueue(group, n, failures.get(n, 0))
    project.wait_for("end", count=21, timeout=60)
    for group in "abc":
        assert starts(project, group) == [0, 1, 2, 2, 2, 3, 4, 5, 5, 5, 6, 7]
    project.wait_clean()


@pytest.mark.slow
def test_a_group_waits_through_a_crash_and_a_cancel_while_others_pass(project):
    shop = project.deploy(POST)
    shop.gated.with_options(group="a").enqueue("head")
    second, third = (shop.post.with_options(group="a").enqueue("a", n) for n in (1, 2))
    worker = project.worker()
    project.wait_for("start", "head")
    assert second.cancel()
    worker.signal(signal.SIGKILL, everyone=True)
    project.worker()
    project.wait_for("start", "head", count=2)
    shop.post.with_options(group="b").enqueue("b", 0).result(timeout=30)
    assert third.state() == "blocked"
    project.open_gate()
    third.result(timeout=30)
    assert starts(project, "a") == [2]
    project.wait_clean()


def test_the_first_job_keeps_its_group_through_a_retry_and_a_crash_until_it_ends(desk):
    claim = desk.claim
    job = desk.job(retry=duly.Retry(attempts=2))
    _, second, _ = (job.with_options(group="a").enqueue(key) for key in ("a1", "a2", "a3"))
    desk.finish(*claim(), error=OSError())
    job.with_options(group="b").enqueue("b1")
    second.cancel()
    other = claim()
    assert keys_of(other) == ["b1"]
    desk.finish(*other)
    assert keys_of(claim(after=60)) == ["a1"]
    desk.crash()
    last = claim(after=60)
    assert keys_of(last) == ["a1"]
    desk.finish(*last, error=OSError())
    assert keys_of(claim()) == ["a3"]


def test_a_grouped_job_keeps_its_limits_and_its_key(local):
    shop = local.deploy("""
        @app.job(within="5s", limits=duly.Concurrency(1))
        def limited(key: str) -> None:
            gated(key)
    """)
    first = shop.limited.with_options(group="a", idempotency_key="k").enqueue("a")
    assert shop.limited.with_options(group="a", idempotency_key="k").enqueue("a") == first
    local.worker()
    local.wait_for("start")
    other = shop.limited.with_options(group="b").enqueue("b")
    wait_until(lambda: local.store.job(other.id).lane.startswith("limit/"), "its limit")
    local.open_gate()
    local.wait_for("end", count=2)
    local.wait_clean()


def test_a_group_keeps_its_order_through_a_move(local, own_redis):
    shop = local.deploy(POST.replace("0.05", "2"))
    for n in range(3):
        shop.post.with_options(group="a").enqueue("a", n, int(n == 0))
    worker = local.worker()
    worker.wait_for("job retry")
    worker.kill()
    local.cli("jobs", "move", "--to", url := own_redis().url)
    local.connect_to(url)
    local.worker()
    wait_until(lambda: 2 in starts(local, "a"), "the last")
    assert starts(local, "a") == sorted(starts(local, "a"))
    assert [event["n"] for event in local.events("end")][:2] == [0, 1]


def test_a_pool_at_zero_wakes_for_a_group(local):
    local.shop.bulk.with_options(group="a").enqueue()
    local.start("autoscale", "--only", "within_5_minutes", "--tick", 0.3)
    local.wait_for("end")


def test_what_can_t_be_grouped_is_refused(local):
    with pytest.raises(duly.InvalidArguments, match="group=7 must be text"):
        local.shop.quick.with_options(group=7)
    with pytest.raises(duly.InvalidArguments, match="after="):
        local.app.workflow().add(local.shop.quick.with_options(group="a").prepare())
