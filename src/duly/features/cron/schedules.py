"""Cron schedules: those in the code, and those added at run time, which are records."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from duly.features.cron.edits import Edit
from duly.model.batches import batches
from duly.model.changes import Drop, Put
from duly.model.cron import Cron, Every
from duly.model.definition import Definition, Options
from duly.model.errors import InvalidJob, suggestion
from duly.model.keys import CRON_TICKS, SCHEDULE, SCHEDULE_DISABLED
from duly.runtime.operations import Operation
from duly.stores.protocol import RecordStore
from duly.stores.records import dump, parse, skip
from duly.stores.requests import ReadTime, read_record, store_operation


class StoredSchedule(Struct, omit_defaults=True):
    job: str
    queue: str
    payload: str
    line: str
    tz: str
    spread: float
    overlap: bool
    catch_up: int
    priority: int = 0
    expires: float | None = None
    since: float = 0  # Its earlier ticks are ignored.
    start: float = 0  # What an interval counts from, if it was edited later.
    is_queue_chosen: bool = False  # Otherwise its jobs follow the code to another queue.
    headers: dict[str, str] = {}
    timeout: float | None = None
    soft_timeout: float | None = None


class Schedule(Struct, frozen=True):
    names: tuple[str, ...]
    cron: Cron
    job: str
    queue: str
    payload: bytes
    options: Options
    enabled: bool
    record: str | None = None  # What it is stored as, if it was added at run time.
    since: float | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def offset(self) -> float:
        return self.cron._offset(self.name)


def arguments_of(cron: Cron) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    return ((), cron.args) if isinstance(cron.args, Mapping) else (tuple(cron.args), {})


def payload_of(job: Definition, cron: Cron) -> bytes:
    return job.signature.pack(*arguments_of(cron))


def load(
    store: RecordStore, jobs: Mapping[str, Definition], known: Mapping[str, Schedule] = {}
) -> dict[str, Schedule]:
    """Every schedule. Those that are `known` and unchanged are not parsed again."""
    off = {key.removeprefix(SCHEDULE_DISABLED) for key in store.all_records(SCHEDULE_DISABLED)}
    found = {}
    for key, text in store.all_records(SCHEDULE).items():
        name = key.removeprefix(SCHEDULE)
        if (it := known.get(name)) and it.record == text:
            found[name] = replace(it, enabled=name not in off)
        elif it := _parsed(name, text, name not in off):
            found[name] = it
    for job in jobs.values():
        if job.cron:
            found[job.name] = _in_code(job, job.cron, off.isdisjoint(job.names))
    return dict(sorted(found.items()))


def read(
    store: RecordStore, jobs: Mapping[str, Definition], names: Iterable[str]
) -> dict[str, Schedule | None]:
    """What `load` would have under each of these names, and under any that one is an alias of."""
    found: dict[str, Schedule | None] = {}
    for some in batches(names, 250):
        declared = {job.name: job for name in some if (job := jobs.get(name))}
        every = {*some, *(name for job in declared.values() for name in job.names)}
        keys = [*(SCHEDULE + name for name in some), *(SCHEDULE_DISABLED + name for name in every)]
        records = store.read_records(keys)
        off = {name for name in every if SCHEDULE_DISABLED + name in records}
        for name in some:
            found[name] = _parsed(name, records.get(SCHEDULE + name), name not in off)
        for name, job in declared.items():
            if job.cron:
                found[name] = _in_code(job, job.cron, off.isdisjoint(job.names))
    return found


def listed(
    store: RecordStore, jobs: Mapping[str, Definition], after: str, page: int
) -> Iterator[Schedule]:
    """In order of name, reading a page at a time."""
    pages = store.record_pages(SCHEDULE, SCHEDULE + after, page)
    stored = (key.removeprefix(SCHEDULE) for keys in pages for key in keys)
    declared = sorted({job.name for job in jobs.values() if job.cron and job.name > after})
    for names in batches((name for name, _ in groupby(heapq.merge(stored, declared))), page):
        found = read(store, jobs, names)
        yield from (it for name in names if (it := found[name]))


def named(store: RecordStore, jobs: Mapping[str, Definition], name: str) -> Schedule:
    found = read(store, jobs, [name]) if name.isprintable() else {}
    if schedule := found.get(name) or next(filter(None, found.values()), None):
        return schedule
    names = [each for it in load(store, jobs).values() for each in it.names]
    raise InvalidJob(f"There is no schedule {name!r}. {suggestion(name, names)}")


@store_operation
def add(
    name: str, job: Definition, payload: bytes, options: Options, cron: Cron
) -> Operation[None]:
    when = cron.line, cron.tz, cron.spread, cron.overlap, cron.catch_up
    wanted = StoredSchedule(
        job.name, job.queue, payload.decode(), *when, options.priority, options.expires
    )
    wanted.is_queue_chosen = bool(options.queue)
    wanted.headers = dict(options.headers)
    wanted.timeout, wanted.soft_timeout = options.timeout, options.soft_timeout
    while True:
        stored = parse(SCHEDULE + name, (yield from read_record(SCHEDULE + name)), StoredSchedule)
        if stored and replace(stored, since=0, start=0) == wanted:
            return
        added = replace(wanted, since=(yield ReadTime()))
        if stored and isinstance(cron, Every) and stored.line == cron.line:
            added.start = stored.start or stored.since
        if (yield Edit([name], [Put(SCHEDULE + name, dump(added))])):
            return


@store_operation
def remove(name: str) -> Operation[bool]:
    while (text := (yield from read_record(SCHEDULE + name))) is not None:
        drops = Drop(SCHEDULE + name, text), Drop(SCHEDULE_DISABLED + name), Drop(CRON_TICKS + name)
        if (yield Edit([name], drops)):
            return True
    return False


def _in_code(job: Definition, cron: Cron, enabled: bool) -> Schedule:
    return Schedule(job.names, cron, job.name, job.queue, payload_of(job, cron), Options(), enabled)


def _parsed(name: str, text: str | None, enabled: bool) -> Schedule | None:
    if (it := parse(SCHEDULE + name, text, StoredSchedule)) is None:
        return None
    try:
        cron = Cron._stored(it.line, it.tz, it.spread, it.overlap, it.catch_up)
    except InvalidJob as error:  # Perhaps a time zone that this machine lacks.
        skip(SCHEDULE + name, str(error))
        return None
    cron = cron._counted_from(it.start or it.since)
    options = Options(
        priority=it.priority,
        expires=it.expires,
        queue=it.queue if it.is_queue_chosen else "",
        headers=it.headers,
        timeout=it.timeout,
        soft_timeout=it.soft_timeout,
    )
    call = it.job, it.queue, it.payload.encode(), options
    return Schedule((name,), cron, *call, enabled, text, it.since)
