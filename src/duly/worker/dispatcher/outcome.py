"""What became of a job, with the changes that record it."""

from typing import Literal

from msgspec import Struct

from duly.client.core import Core
from duly.client.events import definition_of, enqueued, event_of
from duly.client.extensions import Event
from duly.features.batches.lanes import is_batch
from duly.model.changes import Change, Insert, Move, Put
from duly.model.definition import Definition
from duly.model.jobs import Failure, StoredJob, read_meta
from duly.model.keys import CANCELLED_NOTICE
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
    is_undecoded: bool = False  # It is parked for its arguments, and not for its name.

    def omit_notice(self) -> None:
        """A worker calls the `cancelled` hook itself, in order with the job's other events."""
        notice = CANCELLED_NOTICE + self.job.id
        self.changes = [it for it in self.changes if type(it) is not Put or it.key != notice]

    def event(self, job: Definition | None = None) -> Event:
        """`job` is needed for the arguments of one that did not run."""
        task = self.batch or self.task
        job = task.definition if task else job
        result = task.result if task and self.kind == "done" else None
        learnt = task.control.learnt if task else None
        return event_of(
            job, self.kind, self.job, self.attempt, result, self._error(), self.exception, learnt
        )

    def events(self, core: Core) -> list[Event]:
        """Those that a hook wants: its own, and the enqueue of an `on_dead` job."""
        has_hook = core.hooks.get(self.kind) and not is_batch(self.job)
        found = [self.event(definition_of(core, self.job))] if has_hook else []
        if self.kind == "dead":
            found += enqueued(core, (it for it in self.changes if type(it) is Insert))
        return found

    def _error(self) -> str | None:
        for change in self.changes if self.kind == "cancelled" else ():
            if type(change) is Move and (cancel := read_meta(change.meta or "").cancel):
                return cancel.reason
        return self.failure.error if self.failure else None
