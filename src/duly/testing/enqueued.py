"""Showing a test the jobs that wait."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from duly.model.definition import as_enqueued
from duly.model.jobs import State, StoredJob, meta_of
from duly.model.keys import PARKED_LANE, SIGNAL_LANE
from duly.model.routes import split
from duly.testing.clock import moment
from duly.testing.worker import InlineWorker
from duly.testing.workers import Workers

_SHOWN = 20


@dataclass(frozen=True)
class Enqueued:
    """A job that waits. `arguments` has every parameter by name, as the job will get it."""

    id: str
    job: str
    queue: str
    arguments: dict[str, Any]
    state: State
    due: datetime
    priority: int
    waits_for: str | None = None  # If it has begun, and is in a `sleep`, `receive` or `gather`.
    headers: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None  # In seconds: the call's own, or else the job's.


def all_enqueued(workers: Workers) -> list[Enqueued]:
    found = [shown(worker, job) for worker in workers for job in worker.waiting()]
    return sorted(found, key=lambda it: it.id)


def shown(worker: InlineWorker, job: StoredJob) -> Enqueued:
    meta, arguments, timeout = meta_of(job), {}, None
    wait, queue = worker.wait_of(job), split(job.queue)[0]
    due, reason = moment((wait and wait.until) or job.due), wait.reason if wait else None
    if job.lane.startswith(PARKED_LANE):
        reason = "code that can run it"
    else:
        definition = as_enqueued(worker.core.definitions, worker.core.definition(job.name), meta)
        arguments, timeout = dict(definition.signature.arguments(job.payload)), definition.timeout
    place = job.state, due, job.priority, reason
    return Enqueued(job.id, job.name, queue, arguments, *place, meta.headers, timeout)


def why_unfinished(worker: InlineWorker, job: StoredJob, is_eager: bool) -> str:
    if job.lane.startswith(PARKED_LANE):
        return f"{job.name} is parked, since this code can't run it. A drain has raised why."
    if is_eager and not worker.wait_of(job):
        return (
            f"{job.name} is still {job.state}, and eager jobs run only once they are due. If it is "
            "delayed, debounced, limited or to be retried, let time pass: jobs.drain(over='1h')."
        )
    if not (wait := worker.wait_of(job)):
        return (
            f"{job.name} is still {job.state}, and in a test nothing runs by itself. "
            "Call jobs.drain() first, with over= if time must pass."
        )
    until = f", until {moment(wait.until).isoformat()}" if wait.until else ""
    advice = "Call jobs.drain(), with over= if time must pass."
    if wait.lane.startswith(SIGNAL_LANE):
        advice = "Send it with the handle's send(), and then call jobs.drain()."
    return f"{job.name} waits for {wait.reason}{until}. {advice}"


def spelt(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def listing(jobs: Sequence[Enqueued]) -> str:
    lines = [
        f"\n  {spelt(it.job, it.arguments)}" + (f", for {it.waits_for}" if it.waits_for else "")
        for it in jobs[:_SHOWN]
    ]
    rest = f"\n  and {len(jobs) - _SHOWN:,} more" if len(jobs) > _SHOWN else ""
    return "".join(lines) + rest or " nothing."
