"""Listing, running and disabling cron schedules."""

import math
from itertools import islice

from msgspec import Struct

from duly.admin.results import Result
from duly.client.core import Core
from duly.client.ticks import AppEnqueuing
from duly.features.cron import schedules
from duly.features.cron.scheduler import CronScheduler, next_run, read_ticks
from duly.features.history.reading import record_of
from duly.model.cron import Every
from duly.model.jobs import State, StoredJob
from duly.model.trouble import trouble_of
from duly.model.units import spell
from duly.stores.protocol import Store


class ScheduleStatus(Struct):
    name: str
    job: str
    cron: str
    every: float | None  # In seconds, if it is an interval.
    tz: str
    enabled: bool
    last: float | None
    last_id: str | None
    last_state: State | None  # Unknown if its job has left no record.
    last_error: str | None
    next: float | None


class SchedulePage(Struct):
    now: float
    schedules: list[ScheduleStatus]
    next: str | None


class Enqueued(Result):
    id: str
    enqueued: bool  # False if a unique or debounced job stands for it.


class ScheduleChanged(Result):
    name: str
    enabled: bool


def list_schedules(core: Core, after: str = "", limit: int | None = None) -> SchedulePage:
    store, now = core.store, core.store.now()
    most = None if limit is None else limit + 1  # One more says that there is another page.
    found = list(islice(schedules.listed(store, core.definitions, after, most or 1000), most))
    rows, every_ticks = [], [read_ticks(store, it)[0] for it in found[:limit]]
    jobs = _jobs(store, [ticks.job for ticks in every_ticks if ticks.job])
    for it, ticks in zip(found, every_ticks, strict=False):
        job = jobs.get(ticks.job)
        row = ScheduleStatus(
            name=it.name,
            job=it.job,
            cron=it.cron.line,
            every=it.cron.interval if isinstance(it.cron, Every) else None,
            tz=it.cron.tz,
            enabled=it.enabled,
            last=ticks.ran,
            last_id=ticks.job or None,
            last_state=job.state if job else State.UNKNOWN if ticks.job else None,
            last_error=trouble_of(job) if job else None,
            next=next_run(it, ticks, now) if it.enabled else None,
        )
        rows.append(row)
    return SchedulePage(now, rows, rows[-1].name if len(found) > len(rows) else None)


def run_now(core: Core, name: str) -> Enqueued:
    schedule = schedules.named(core.store, core.definitions, name)
    scheduler = CronScheduler(core.store, core.definitions, AppEnqueuing(core, has_caller=True))
    job_id, is_new = scheduler.run_now(schedule)
    if is_new:
        return Enqueued(f"Enqueued {schedule.job} as job {job_id}.", job_id, True)
    state = f"is already {job.state}" if (job := core.store.job(job_id)) else "has just run"
    rule = "debounced" if core.definitions[schedule.job].debounce else "unique"
    message = f"No new job was made: {schedule.job} is {rule}, and its job {job_id} {state}."
    return Enqueued(message, job_id, False)


def set_enabled(core: Core, name: str, enabled: bool) -> ScheduleChanged:
    schedule = schedules.named(core.store, core.definitions, name)
    CronScheduler(core.store, core.definitions).set_enabled(schedule, enabled)
    name, now, (ticks, _) = schedule.name, core.store.now(), read_ticks(core.store, schedule)
    if schedule.enabled == enabled:
        message = f"{name} was already {'enabled' if enabled else 'disabled'}, so nothing changed."
    elif not enabled:
        message = f"Disabled {name}. Its ticks are skipped, and a job that it has made still runs."
    elif (wait := next_run(schedule, ticks, now) - now) < math.inf:
        message = f"Enabled {name}. Its next run is in {spell(wait)}."
    else:
        message = f"Enabled {name}, but its line has no more ticks."
    return ScheduleChanged(message, name, enabled)


def _jobs(store: Store, ids: list[str]) -> dict[str, StoredJob]:
    """History comes second, since a job leaves the store in the write that adds its record."""
    jobs = {job.id: job for job in store.read(ids)} if ids else {}
    ended = (record_of(store, job_id) for job_id in ids if job_id not in jobs)
    return jobs | {record.id: record.as_job() for record in ended if record}
