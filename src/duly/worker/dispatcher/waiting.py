"""The outcome of a run that gave up its slot, to wait or to go on in another run."""

from copy import copy

from duly.model.changes import Change, Move
from duly.model.finalizers import wait_again
from duly.model.jobs import Metadata, State, StoredJob
from duly.model.steps import Wait
from duly.worker.dispatcher.outcome import Outcome


def waiting(job: StoredJob, meta: Metadata, attempt: int, wait: Wait, now: float) -> Outcome:
    # It has started, so it can't expire. And crashes that are weeks apart must not add up.
    meta.expires, meta.crashes, meta.vanished = None, 0, 0
    meta.masked_signal = wait.masked_signal
    at_once = Outcome("waiting", job, attempt, wait_again(job, copy(meta), now, 0))
    at_once.note = f"it waits for {wait.reason}"
    if wait.until is None and not wait.lane:
        return at_once
    delay = None if wait.until is None else max(wait.until - now, 0)
    if not wait.lane:
        return Outcome(
            "waiting", job, attempt, _asleep(job, meta, now, delay), None, None, delay, at_once.note
        )
    changes = [*wait.changes, *wait_again(job, meta, now, 0, wait.lane)]
    return Outcome(
        "waiting", job, attempt, changes, delay=delay, note=at_once.note, otherwise=at_once
    )


def _asleep(job: StoredJob, meta: Metadata, now: float, delay: float | None) -> list[Change]:
    """Even a limited job is scheduled. It asks for permits when it is next claimed."""
    move, *freed = wait_again(job, meta, now, delay)
    assert isinstance(move, Move)
    move.to, move.lane = State.READY, ""
    return [move, *freed]
