"""A job with `soft_timeout` is interrupted once, and then has until its time-out to clean up."""

import functools

import pytest

import duly
from tests.support.project import is_gone
from tests.support.waiting import wait_until


def test_a_job_that_cleans_up_and_returns_is_done_and_its_process_is_replaced(local):
    local.set_timing(STOP_WINDOW=0.05)
    shop = local.deploy("""
        import socket

        @app.job(within="5s", soft_timeout=0.2, keep="1m")
        def export():
            helper = subprocess.Popen(["sleep", "600"])
            ours, theirs = socket.socketpair()
            try:
                try:
                    ours.recv(1)
                except OSError:  # As a network library would.
                    return "hidden"
            except duly.SoftTimeout:
                note("cleaning", helper=helper.pid)
                time.sleep(0.5)
                return duly.current().stopping, helper.poll()
    """)
    local.worker()
    assert shop.export.enqueue().result("30s") == (False, None)
    [it] = local.events("cleaning")
    wait_until(lambda: is_gone(it["pid"]) and is_gone(it["helper"]), "its processes to go")


def test_one_that_is_not_caught_is_a_failure_like_any_other(local):
    shop = local.deploy("""
        retry = duly.Retry(attempts=2, on=duly.SoftTimeout, backoff=0.01)

        @app.job(within="5s", soft_timeout=0.1, timeout=None, retry=retry)
        def export():
            time.sleep(600)
    """)
    local.worker("-c", "1")
    local.wait_state(job := shop.export.enqueue(), "dead")
    failures = local.meta(job).failures
    assert [failure.kind for failure in failures] == ["timeout"] * 2
    assert "SoftTimeout: The job ran for over its soft_timeout" in local.meta(job).error
    assert "time.sleep(600)" in failures[-1].traceback


def test_a_clean_up_that_hangs_meets_the_time_out(local):
    shop = local.deploy("""
        @app.job(within="5s", soft_timeout=0.1, timeout=2, retry=once)
        def export():
            for _ in range(2):
                try:
                    time.sleep(600)
                except Exception as error:
                    note("caught", type(error).__name__)
    """)
    local.worker()
    local.wait_state(shop.export.enqueue(), "dead")
    assert local.keys("caught") == ["SoftTimeout", "Timeout"]


def test_it_never_reaches_the_next_job_in_the_slot(local):
    shop = local.deploy("""
        @app.job(within="5s", soft_timeout=0.5, keep="1m")
        def brief():
            return os.getpid()

        @app.job(within="5s", isolation="process", keep="1m")
        def long():
            time.sleep(0.8)
            return os.getpid()
    """)
    first, second = shop.brief.enqueue(), shop.long.enqueue()
    local.worker("-c", "1")
    assert first.result("30s") == second.result("30s")


def test_a_call_may_have_its_own(local):
    shop = local.deploy("""
        @app.job(within="5s", soft_timeout="1m", timeout="10m", keep="1m", retry=once)
        def export():
            try:
                time.sleep(600)
            except duly.SoftTimeout as error:
                return str(error)

        @app.job(within="5s", soft_timeout=0.05, timeout=5, keep="1m", retry=once)
        def brief():
            time.sleep(0.3)
            return "not interrupted"
    """)
    local.worker()
    sooner = shop.export.with_options(soft_timeout=0.2, timeout="20s")
    assert "of 200 ms" in sooner.enqueue().result("30s")
    assert shop.brief.with_options(soft_timeout=4).enqueue().result("30s") == "not interrupted"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give the job one"),
        ({"soft_timeout": "1m", "timeout": "2m"}, "no time to clean up"),
        ({"soft_timeout": "1m", "debounce": duly.Debounce("1s")}, "debounced"),
    ],
)
def test_one_for_a_call_that_could_not_work_is_refused(options, message):
    job = duly.App().job(within="1m", **options)(plain)
    with pytest.raises(duly.InvalidArguments, match=message):
        job.with_options(soft_timeout="5m")


def plain(): ...


async def asynchronous(): ...


@functools.wraps(asynchronous)
def decorated():
    return asynchronous()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (plain, {"soft_timeout": "2h"}, "timeout of 60 min leaves it no time"),
        (plain, {"soft_timeout": "1m", "timeout": "60s"}, "leaves it no time"),
        (plain, {"soft_timeout": "1m", "isolation": "thread"}, "can't interrupt a thread"),
        (plain, {"soft_timeout": "soon"}, "soft_timeout"),
        (plain, {"soft_time_limit": 60}, "Did you mean soft_timeout="),
        (asynchronous, {"soft_timeout": "1m"}, "asyncio.timeout"),
        (decorated, {"soft_timeout": "1m"}, "asyncio.timeout"),
    ],
)
def test_one_that_could_not_work_is_refused_at_import(function, options, message):
    with pytest.raises(duly.InvalidJob, match=message):
        duly.App().job(within="5s", **options)(function)
