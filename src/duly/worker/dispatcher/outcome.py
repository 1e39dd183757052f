"""What became of a job, with the changes that record it."""

from typing import Literal

from msgspec import Struct

from duly.client.events import event_of
from duly.client.extensions import Event
from duly.model.changes import Change
from duly.model.definition import Definition
from duly.model.jobs import Failure, StoredJob
from duly.worker.executors.task import Task

# A parked job waits for code that can run it. A held one waits for a limit or the circuit breaker.
# One that is waiting has asked to: for a time, a signal or its children.
Kind = Literal[
    "done",
    "retry",
    "dead",
    "crashed",
    "snoozed",
    "cancelled",
    "parked",
    "held",
    "handed back",
    "waiting",
    "split",
]


class Outcome(Struct):
    kind: Kind
    job: StoredJob
    attempt: int
    changes: list[Change]
    failure: Failure | None = None
    exception: BaseException | None = None
    delay: float | None = None
    note: str | None = None
    task: Task | None = None  # If it ran.
    otherwise: "Outcome | None" = None  # To be tried if the store refuses this one.
    items: int = 0  # If it is a batch's own outcome, how many it has.
    batch: Task | None = None  # If it is an item's, the run that it was part of.

    def event(self, job: Definition | None = None) -> Event:
        """`job` is needed for the arguments of one that did not run."""
        task = self.batch or self.task
        job = task.definition if task else job
        result = task.result if task and self.kind == "done" else None
        error = self.failure.error if self.failure else None
        return event_of(job, self.kind, self.job, self.attempt, result, error, self.exception)
