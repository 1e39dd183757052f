"""Telling the log, the circuit breaker and the app's hooks what happened to each job."""

import logging
from collections.abc import Iterable
from typing import Any

from duly.client.error_tracker import ErrorTracker
from duly.model.jobs import StoredJob, meta_of
from duly.model.queues import Queue
from duly.model.secrets import masked, secrets_in
from duly.runtime import logs
from duly.runtime.log_context import log_fields
from duly.worker import problems
from duly.worker.dispatcher.hooks import Hooks
from duly.worker.dispatcher.outcome import Outcome
from duly.worker.executors.task import Task
from duly.worker.maintenance.scheduler import Scheduler

_LEVELS = dict.fromkeys(("done", "retry", "parked", "split"), logging.WARNING) | {
    "dead": logging.ERROR,
    "crashed": logging.ERROR,
    "held": logging.DEBUG,
}


class Reporter:
    def __init__(
        self,
        hooks: Hooks,
        scheduler: Scheduler,
        queues: Iterable[Queue],
        tracker: ErrorTracker | None,
    ) -> None:
        self.hooks = hooks
        self._tracker = tracker
        self.targets: dict[str, float | None] = {}
        self._scheduler = scheduler
        self._unreported: list[tuple[list[Outcome], float]] = []
        self.serve(queues)

    @property
    def is_behind(self) -> bool:
        return bool(self._unreported)

    def serve(self, queues: Iterable[Queue]) -> None:
        self.targets = {queue.name: queue.within for queue in queues}

    def started(self, tasks: list[Task]) -> None:
        if logs.logger.isEnabledFor(logging.DEBUG):
            for task in tasks:
                logs.debug("job started", **_fields(task.job, task.run.attempt, task))

    def settled(self, outcomes: list[Outcome], now: float) -> None:
        """Routine ones are left for `catch_up`, which runs while the store is at work."""
        if not outcomes:
            return
        self._unreported.append((outcomes, now))
        if any(outcome.kind != "done" for outcome in outcomes):
            self.catch_up()  # Bad news can't wait: the next job might kill the process.

    def catch_up(self) -> None:
        while self._unreported:
            self._report(*self._unreported.pop(0))

    def _report(self, outcomes: list[Outcome], now: float) -> None:
        routine, breaker = [], self._scheduler.breaker
        for outcome in outcomes:
            if outcome.batch and outcome.kind == "done" and not outcome.note:
                if "done" in self.hooks.kinds:  # Its batch's line in the log stands for it.
                    self.hooks.settled(outcome)
                continue
            kind, job, task = outcome.kind, outcome.job, outcome.task
            fields = _fields(job, outcome.attempt, task)
            if task:
                fields["runtime"] = (task.finished - task.started) * 1e6 // 1 / 1e6
            if outcome.items:
                fields["items"] = outcome.items
                if kind == "done":  # It counts each item that fails. The batch counts as one below.
                    breaker.succeeded(fields["job"], outcome.items - 1, now)
            if kind == "done" and not outcome.note:
                routine.append(fields)
            else:
                logs.log(
                    _LEVELS.get(kind, logging.INFO), f"job {kind}", **fields | _details(outcome)
                )
                if self._tracker:
                    problems.report_outcome(self._tracker, outcome)
                if outcome.failure and breaker.failed(fields["job"], job, now):
                    self._scheduler.saw_failures()
                if kind == "waiting" and outcome.otherwise and outcome.delay is not None:
                    self._scheduler.hurry("time-outs", outcome.delay)
                elif kind == "cancelled" and task and task.meta.has_steps:
                    self._scheduler.hurry("closing steps")
            if self.hooks.kinds:
                self.hooks.settled(outcome)
        logs.log_many("job done", routine)
        names = [fields["job"] for fields in routine if fields["attempt"] == 1]
        for name in set(names):
            breaker.succeeded(name, names.count(name), now)


def _fields(job: StoredJob, attempt: int, task: Task | None) -> dict[str, Any]:
    name = task.definition.name if task else job.name
    wait = task.wait if task else job.wait
    fields = {"job": name, "id": job.id, "queue": job.queue, "attempt": attempt, "wait": wait}
    if job.meta:
        if task and task.limit_wait is not None:
            fields["limit_wait"] = task.limit_wait
        headers = (task.meta if task else meta_of(job)).headers
        if context := log_fields(headers):
            return dict(masked(context, secrets_in(job.payload, headers))) | fields
    return fields


def _details(outcome: Outcome) -> dict[str, object]:
    failure = outcome.failure
    details: dict[str, object] = {
        "retry_in": None if outcome.delay is None else round(outcome.delay, 3),
        "reason": outcome.note,
        "error": failure and failure.error,
        "traceback": (failure and failure.traceback) or None,
    }
    details = {key: value for key, value in details.items() if value is not None}
    if outcome.kind == "waiting" and "retry_in" in details:
        is_blocked = outcome.otherwise is not None
        details["timeout_in" if is_blocked else "resume_in"] = details.pop("retry_in")
    if outcome.note or failure:
        job = outcome.job
        return dict(masked(details, secrets_in(job.payload, meta_of(job).headers)))
    return details
