"""Telling the log, the statistics and the app's hooks what happened to each job."""

import logging
import threading
from collections.abc import Callable
from queue import Queue
from typing import Any

from duly.api.core import Core
from duly.api.extensions import Event
from duly.flow import history
from duly.model.statistics import Minute, Tally, minute_of
from duly.stores.changes import Put
from duly.worker.logs import log, logger
from duly.worker.slots import Task
from duly.worker.verdicts import Verdict, describe

_LEVELS = {"retry": logging.WARNING, "parked": logging.WARNING, "dead": logging.ERROR}
_MOST_UNHEARD = 1000


class Reporter:
    def __init__(self, core: Core, call: Callable[..., Any]) -> None:
        self.targets: dict[str, float | None] = {}
        self._hooks = core.hooks
        self._call = call
        self._minutes: dict[tuple[str, int], Minute] = {}
        self._events: Queue[Event] = Queue()
        if any(self._hooks[kind] for kind in ("done", "retry", "dead")):
            threading.Thread(target=self._announce, name="duly-hooks", daemon=True).start()

    @property
    def backed_up(self) -> bool:
        """Hooks run one at a time. If they fall far behind, claims wait for them."""
        return self._events.unfinished_tasks > _MOST_UNHEARD

    def started(self, task: Task, now: float) -> None:
        tally = self._tally(task.job.queue, task.definition.name, now)
        tally.waits.add(task.wait)
        target = self.targets.get(task.job.queue)
        tally.on_time += target is None or task.wait <= target
        if logger.isEnabledFor(logging.DEBUG):
            run = task.run
            fields = {"job": run.job, "id": run.id, "queue": run.queue, "attempt": run.attempt}
            log(logging.DEBUG, "job started", **fields, wait=round(task.wait, 3))

    def settled(self, verdict: Verdict, now: float) -> None:
        kind, job, task = verdict.kind, verdict.job, verdict.task
        name = task.definition.name if task else job.name
        tally = self._tally(job.queue, name, now)
        tally.done += kind == "done"
        tally.retried += kind == "retry"
        tally.dead += kind == "dead"
        if task:
            tally.runs.add(task.finished - task.started)
        level = _LEVELS.get(
            kind, logging.WARNING if kind == "done" and verdict.note else logging.INFO
        )
        if logger.isEnabledFor(level):
            log(level, f"job {kind}", **_fields(verdict, name))
        if self._hooks.get(kind):
            error = verdict.failure.error if verdict.failure else None
            result = task.result if task and kind == "done" else None
            self._events.put(
                Event(
                    kind, job.id, name, job.queue, verdict.attempt, result, error, verdict.exception
                )
            )

    def take_statistics(self) -> Put | None:
        minutes, self._minutes = list(self._minutes.values()), {}
        return history.entry(minutes) if minutes else None

    def finish(self) -> None:
        self._events.join()

    def call_hooks(self, moment: str, *event: Event) -> None:
        for hook in self._hooks[moment]:
            try:
                self._call(hook, *event)
            except BaseException as error:
                summary, lines = describe(error)
                log(logging.ERROR, "hook failed", hook=moment, error=summary, traceback=lines)

    def _announce(self) -> None:
        while True:
            event = self._events.get()
            self.call_hooks(event.kind, event)
            self._events.task_done()

    def _tally(self, queue: str, name: str, now: float) -> Tally:
        key = queue, minute_of(now)
        minute = self._minutes.get(key) or self._minutes.setdefault(key, Minute(*key))
        return minute.jobs.get(name) or minute.jobs.setdefault(name, Tally())


def _fields(verdict: Verdict, name: str) -> dict[str, object]:
    job, task = verdict.job, verdict.task
    fields = {"job": name, "id": job.id, "queue": job.queue, "attempt": verdict.attempt}
    fields["wait"] = round(task.wait if task else max(0, job.at - job.due), 3)
    if task:
        fields["runtime"] = round(task.finished - task.started, 6)
    if verdict.delay is not None:
        fields["retry_in"] = round(verdict.delay, 3)
    if verdict.note:
        fields["reason"] = verdict.note
    if verdict.failure:
        fields["error"] = verdict.failure.error
        if verdict.failure.traceback:
            fields["traceback"] = verdict.failure.traceback
    return fields
