"""What someone who is used to Celery writes first either works, or names what to write instead."""

from unittest import mock

import pytest

import duly


@pytest.fixture
def job(jobs):
    return duly.App().job(within="5s", name="ping")(lambda: None)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("delay", r"enqueue\(\.\.\.\)"),
        ("delay_on_commit", r"enqueue\(\.\.\.\)"),
        ("apply_async", "with_options"),
        ("si", "prepare"),
        ("apply", "Call it"),
        ("retry", "RetryIn"),
        ("request", "duly.current"),
    ],
)
def test_a_method_of_a_task_names_the_one_to_use(job, name, advice):
    for it in (job, job.with_options(priority=1)):
        with pytest.raises(AttributeError, match=advice):
            getattr(it, name)


@pytest.mark.parametrize(
    ("name", "advice"), [("get", "result"), ("ready", "state"), ("revoke", "cancel")]
)
def test_a_method_of_a_result_names_the_one_to_use(job, name, advice):
    with pytest.raises(AttributeError, match=rf"Use {advice}\("):
        getattr(job.enqueue(), name)


def test_those_names_are_still_absent(job):
    assert not hasattr(mock.create_autospec(job), "delay")
    with pytest.raises(AttributeError, match=r"^'Job' object has no attribute 'enqeue'$"):
        job.enqeue()


def test_a_list_of_schedules_is_refused_with_the_way_out():
    with pytest.raises(duly.InvalidJob, match="a job for each"):
        duly.App().job(within="5s", name="ping", cron=["0 1 * * *", "0 2 * * *"])(lambda: None)
