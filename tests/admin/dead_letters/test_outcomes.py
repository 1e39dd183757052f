"""A retry or a delete says what really happened."""

import pytest

import duly
from duly.admin.dead_letters import actions
from duly.admin.dead_letters.actions import change, change_by_id
from duly.admin.dead_letters.groups import Groups
from duly.admin.jobs import find
from duly.admin.queues import pause
from duly.model.errors import Unavailable
from duly.model.jobs import State, meta_of
from tests.support.commands import Commands
from tests.support.dead_letters import QUEUE, die


def letters(store):
    return list(Groups(find(store, [State.DEAD])))


def test_an_expired_job_is_cancelled_and_not_called_retried(desk):
    handle = desk.job(expires="1m").enqueue()
    desk.run(error=duly.Abort("no")), desk.clock.advance(61)
    result = change_by_id(desk.core, "retry", [handle.id])
    assert result.message == "Cancelled 1 job that had expired, and so can't run."
    assert (result.count, result.cancelled, handle.state()) == (0, 1, "cancelled")
    assert desk.leftovers(after=2 * 86400) == []


def test_an_expired_step_is_not_counted_twice_by_its_workflow(desk):
    job, flow = desk.job(), desk.app.workflow()
    steps = [
        flow.add(job.with_options(**it).prepare()) for it in ({"expires": "1m"}, {"delay": "1h"})
    ]
    flow.add(job.prepare("last"), after=steps, always=True)
    flow.start(), desk.run(error=duly.Abort("no")), desk.clock.advance(61)
    assert change_by_id(desk.core, "retry", [steps[0].id]).cancelled == 1
    assert desk.drain() == []
    assert desk.run(after=3600) + desk.drain() == ["", "last"]


def test_mixed_results_are_each_counted(desk):
    job, unique = desk.job(), desk.job(name="unique", unique=True)
    plain, changed = job.enqueue(), job.enqueue()
    job.with_options(expires="1m").enqueue(), unique.enqueue("taken"), unique.enqueue("twice")
    desk.run(error=duly.Abort("no"))
    unique.enqueue("twice"), desk.run(error=duly.Abort("no"))
    unique.with_options(delay="1h").enqueue("taken")
    die(desk.store, ["E: no"] * 3, name="shop.gone", queue="old@tag:eu")
    pause(desk.store, "old"), desk.clock.advance(61)
    counted = letters(desk.store)
    change_by_id(desk.core, "delete", [changed.id])

    assert change(desk.core, "retry", counted).message == (
        "Retried 7 jobs. Cancelled 1 job that had expired, and so can't run. "
        "Left alone: 1 that had changed since. "
        "3 can't run yet: the code has no job 'shop.gone', "
        "and a worker that has none will park it. "
        "3 won't start while 'old' is paused. "
        "2 will run as well as an equal job that holds the unique key."
    )
    assert sorted(desk.drain()) == ["", "taken", "twice", "twice"]
    assert change(desk.core, "delete", counted[:1]).message.startswith("Nothing was changed.")
    assert plain.state() != "dead"


def test_a_retry_keeps_the_earlier_attempts(desk):
    handle = desk.job(retry=duly.Retry(attempts=2)).enqueue()
    desk.run(error=OSError("first")), desk.run(after=600, error=OSError("second"))
    assert change_by_id(desk.core, "retry", [handle.id]).message == "Retried 1 job."
    failures = meta_of(desk.store.job(handle.id)).failures
    assert [it.error for it in failures] == ["OSError: first", "OSError: second"]


def test_the_command_adds_what_is_out_of_the_ordinary(desk):
    job, commands = desk.job(), Commands(desk.app)
    job.enqueue(), job.with_options(expires="1m").enqueue()
    desk.run(error=duly.Abort("no")), pause(desk.store, QUEUE), desk.clock.advance(61)
    assert commands.json("dead", "retry", "--all") == {"retried": 1, "cancelled": 1, "paused": 1}


@pytest.mark.parametrize(
    ("writes", "uncertain", "words"),
    [
        (0, False, "Nothing was deleted. Gone."),
        (
            2,
            False,
            "Cut off after 6 of 10 jobs had been deleted. The other 4 were not touched. Gone.",
        ),
        (
            1,
            True,
            "Cut off after 3 of 10 jobs had been deleted. Another 3 may or may not have been "
            "deleted. The other 4 were not touched. Gone.",
        ),
    ],
)
def test_an_outage_says_how_far_it_got(local, monkeypatch, writes, uncertain, words):
    store, answers = local.app._core.store, [True] * writes
    die(store, ["E: no"] * 10)
    apply_each = store.apply_each

    def failing(groups):
        if not answers:
            raise Unavailable("Gone.", uncertain=uncertain)
        return answers.pop() and apply_each(groups)

    monkeypatch.setattr(actions, "_JOBS", 3), monkeypatch.setattr(store, "apply_each", failing)
    with pytest.raises(Unavailable) as caught:
        change(local.app._core, "delete", letters(store))
    assert (str(caught.value), len(letters(store))) == (words, 10 - 3 * writes)
