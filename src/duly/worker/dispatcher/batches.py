"""What becomes of a batch and of its items."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from duly.features.batches.lanes import MOST_ITEMS, Filling, form, lane_of, size_of
from duly.model.changes import Change, Move, Release, Remove
from duly.model.definition import Definition
from duly.model.finalizers import wait_again
from duly.model.jobs import Metadata, State, StoredJob
from duly.model.queues import Catalog
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.executors.batch import BatchTask
from duly.worker.executors.task import Task

# A crash or a time-out costs far more than an exception, so its item is found in fewer rounds.
_PARTS_AFTER_ERROR, _PARTS_AFTER_LOSS = 2, 8
# Finding a few bad items takes fewer failures in a row than this. An outage takes more.
_OUTAGE = 30
_REREAD_AFTER = 1.0


def without_running(batch: StoredJob, meta: Metadata, job: Definition) -> Outcome | None:
    """For a batch that has just been claimed. None if it should run."""
    size = size_of(batch)
    if not job.batch:
        why, parts = "it is no longer a batch job", _parts(batch, job, 0, 1, batch.due)
        return Outcome("split", batch, 1, parts, note=why, items=size)
    if meta.crashes or meta.timed_out_on:
        why = "it timed out" if meta.timed_out_on else meta.error or ""
        parts = _parts(batch, job, size, _PARTS_AFTER_LOSS, batch.due)
        return Outcome("split", batch, 1, parts, note=why, items=size)
    return None


class BatchClassifier:
    def __init__(self, catalog: Catalog, classify: Callable[[Task, float], Outcome]) -> None:
        """`classify` gives the outcome of an ordinary job."""
        self._catalog = catalog
        self._classify = classify
        self._failures = Counter[str]()  # By job name, the calls that have failed in a row.

    def outcomes(self, task: BatchTask, now: float) -> list[Outcome]:
        """The batch's own comes last: until it has ended, no other may be given its items."""
        contents = task.contents
        succeeded = not (task.has_failed or task.crash or task.unrun_reason)
        done = [*self._done(task, now)] if succeeded else []
        aside = [
            Outcome("held", it, 1, [Move(it.id, it.version, State.READY)])
            for it in contents.set_aside
        ]
        own = self._own(task, succeeded, now)
        own.items = len(contents.items) or size_of(task.job)
        return [*done, *aside, own]

    def _done(self, task: BatchTask, now: float) -> Iterator[Outcome]:
        batch, is_kept = task.job, task.definition.keep is not None
        for item in task.contents.items:
            item.at, item.owner = batch.at, batch.owner  # For history, which says where it ran.
            if is_kept or item.meta:
                outcome = self._classify(task.of_item(item), now)
                outcome.batch = task
                yield outcome
            else:
                yield Outcome("done", item, 1, [Remove(item.id, item.version)], batch=task)

    def _own(self, task: BatchTask, succeeded: bool, now: float) -> Outcome:
        batch, job, contents = task.job, task.definition, task.contents
        if contents.unread:
            later = wait_again(batch, task.meta, now, _REREAD_AFTER)
            return Outcome("handed back", batch, 1, later, note=contents.unread)
        if task.decode_error:  # Its process slot has other code.
            return self._classify(task, now)
        if succeeded:
            changes: list[Change] = [Remove(batch.id, batch.version)]
            if contents.has_more:  # A new batch, since this one's id may be a caller's key.
                rest = size_of(batch) - len(contents.items) - len(contents.set_aside)
                changes += form(lane_of(batch.id), rest, job, batch.priority, batch.due)
            if contents.items:
                del self._failures[job.name]
                return Outcome("done", batch, 1, changes, task=task)
            return Outcome("held", batch, 1, changes, note="it has no items to call with")
        if task.stopped or (task.has_failed and task.raised.kind == "snooze"):
            return self._classify(task, now)
        return self._split(task, now)

    def _split(self, task: BatchTask, now: float) -> Outcome:
        batch, job, contents = task.job, task.definition, task.contents
        size = len(contents.items) if contents.items and not contents.has_more else size_of(batch)
        raised = task.raised if task.has_failed else None
        is_loss = task.crash or (raised and raised.kind == "timeout")
        self._failures[job.name] += 1
        pause = None
        if raised and raised.chosen_delay:
            pause = raised.chosen_delay
        elif raised and raised.delay and self._failures[job.name] > _OUTAGE:
            growing = raised.delay * self._failures[job.name] / _OUTAGE
            pause = min(growing, Filling(job.name, 0).time(self._catalog, job))
        count = _PARTS_AFTER_LOSS if is_loss else _PARTS_AFTER_ERROR
        parts = _parts(batch, job, size, count, now + pause if pause else batch.due)
        why = raised.summary if raised else task.unrun_reason or f"Crashed: {task.crash}"
        return Outcome("split", batch, 1, parts, delay=pause, note=why, task=task)


def _parts(batch: StoredJob, job: Definition, size: int, count: int, due: float) -> list[Change]:
    """Replaces a batch with smaller ones. Any item beyond its size runs as a job of its own."""
    lane, each, changes = lane_of(batch.id), math.ceil(size / count), list[Change]()
    for start in range(0, size, each or 1):
        changes += form(lane, min(each, size - start), job, batch.priority, due)
    return [*changes, Release(lane, MOST_ITEMS), Remove(batch.id, batch.version)]
