"""Retries whose delays are listed, or chosen by the job."""

from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

import duly


def delays_until_dead(desk, error):
    delays = []
    while tasks := desk.claim(after=delays[-1] if delays else 0):
        [outcome] = desk.finish(*tasks, error=error)
        if outcome.kind == "dead":
            return delays
        delays.append(outcome.delay)
    pytest.fail(f"It was not due after {delays}.")


def test_a_list_of_delays_is_exact_and_its_last_repeats(desk):
    desk.job(retry=duly.Retry(attempts=6, backoff=["10s", 60, timedelta(hours=2)])).enqueue()
    assert delays_until_dead(desk, OSError()) == [10, 60, 7200, 7200, 7200]


@pytest.mark.parametrize("backoff", [[], ["10s", "soon"], [["1s"]], b"10s"])
def test_a_bad_list_is_refused(backoff):
    with pytest.raises(duly.InvalidJob, match="backoff="):
        duly.Retry(backoff=backoff)


def test_retry_in_spends_an_attempt_whatever_on_lists_and_names_its_cause(desk):
    handle = desk.job(retry=duly.Retry(attempts=3, on=KeyError), keep="1h").enqueue()
    error = duly.RetryIn("30s")
    error.__cause__ = OSError("429")
    assert delays_until_dead(desk, error) == [30, 30]
    with pytest.raises(duly.JobFailed, match="retried in 30 s, after OSError: 429"):
        handle.result()


@pytest.mark.parametrize("header", [None, "", "tomorrow-ish", "nan", "1e99", "9" * 400])
def test_without_a_readable_header_the_backoff_decides(desk, header):
    desk.job(retry=duly.Retry(attempts=2, on=KeyError, backoff=["5s"])).enqueue()
    assert delays_until_dead(desk, duly.RetryIn(header)) == [5]


def test_retry_in_reads_a_retry_after_header_as_it_came():
    later = datetime.now(UTC) + timedelta(hours=1)
    for given in ("3600", " 3600 ", "1h", 3600, later, format_datetime(later, usegmt=True)):
        assert duly.RetryIn(given).delay == pytest.approx(3600, abs=60)
    for past in (0, "0", -5, "-1", timedelta(-1), "Sun, 06 Nov 1994 08:49:37 GMT"):
        assert duly.RetryIn(past).delay == 0
    with pytest.raises(duly.InvalidArguments, match="time zone"):
        duly.RetryIn(later.replace(tzinfo=None))


def test_a_run_knows_its_last_attempt_which_a_snooze_does_not_bring_nearer(desk):
    desk.job(retry=duly.Retry(attempts=2, backoff=[1])).enqueue()
    seen = []
    for error in (duly.Snooze(1), OSError(), duly.Snooze(1), OSError()):
        [task] = desk.claim(after=1)
        seen.append(task.run.is_last_attempt)
        desk.finish(task, error=error)
    assert seen == [False, False, True, True]


def test_a_batch_that_is_told_to_wait_calls_none_of_its_parts_until_then(desk):
    @desk.app.batch(within="5s", size=4, retry=duly.Retry(attempts=1))
    def send(items: list[int]): ...

    desk.app.enqueue_many(send.prepare(n) for n in range(4))
    [task] = desk.claim()
    assert (task.run.arguments, task.run.is_last_attempt) == ({"items": [0, 1, 2, 3]}, False)
    desk.finish(task, error=duly.RetryIn("1m"))
    assert desk.claim(after=59) == []
    assert len(desk.claim(after=2)) == 2


@pytest.mark.parametrize(
    ("errors", "kind", "delay"),
    [
        (
            [duly.RetryIn(30), ExceptionGroup("", [duly.RetryIn(90), duly.RetryIn(None)])],
            "retry",
            90,
        ),
        ([duly.Snooze(90), duly.Snooze(30)], "snoozed", 90),
        ([OSError(), duly.RetryIn(90)], "retry", 90),
        ([OSError(), OSError()], "retry", 5),
        ([OSError(), duly.Snooze(90)], "retry", 5),
        ([OSError(), duly.Abort("gone")], "dead", None),
        ([KeyError(), duly.RetryIn(90)], "dead", None),
    ],
)
def test_tasks_that_fail_together_count_as_each_would(desk, errors, kind, delay):
    desk.job(retry=duly.Retry(on=OSError, backoff=[5])).enqueue()
    [outcome] = desk.finish(*desk.claim(), error=ExceptionGroup("a task group's", errors))
    assert (outcome.kind, outcome.delay) == (kind, delay)


def test_an_abort_is_not_hidden_by_another_tasks_failure(desk):
    handle = desk.job().enqueue()
    desk.run(error=ExceptionGroup("a task group's", [duly.Abort("gone"), duly.Abort("too")]))
    assert handle.state() == "dead"


def test_retry_in_from_a_step_spends_attempts_and_repeats_no_earlier_step(local):
    shop = local.deploy("""
        def refuse() -> None:
            begin("refused")
            raise duly.RetryIn(0.01)

        @app.job(within="5s", retry=duly.Retry(attempts=3, on=KeyError, backoff="1h"))
        def order() -> None:
            duly.current().step("charge", note, "charged")
            duly.current().step("ship", refuse)
    """)
    handle = shop.order.enqueue()
    local.worker()
    local.wait_state(handle, "dead")
    assert [it["attempt"] for it in local.events("start")] == [1, 2, 3]
    assert len(local.events("charged")) == 1
