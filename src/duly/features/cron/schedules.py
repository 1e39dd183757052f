"""Cron schedules: those in the code, and those added at run time, which are records."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from duly.model.changes import Drop, Put
from duly.model.cron import Cron, Every
from duly.model.definition import Definition, Options
from duly.model.errors import InvalidJob, suggestion
from duly.model.ids import new_id
from duly.model.keys import CRON_TICKS, SCHEDULE, SCHEDULE_DISABLED, SCHEDULES_VERSION
from duly.runtime.operations import Operation
from duly.stores.protocol import RecordStore
from duly.stores.records import dump, parse, skip
from duly.stores.requests import (
    ReadTime,
    apply,
    read_record,
    store_operation,
)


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


def payload_of(job: Definition, cron: Cron) -> bytes:
    args, kwargs = ((), cron.args) if isinstance(cron.args, Mapping) else (tuple(cron.args), {})
    return job.signature.pack(args, kwargs)


def load(store: RecordStore, jobs: Mapping[str, Definition]) -> dict[str, Schedule]:
    off = {key.removeprefix(SCHEDULE_DISABLED) for key in store.all_records(SCHEDULE_DISABLED)}
    found = {}
    for key, text in store.all_records(SCHEDULE).items():
        if (it := parse(key, text, StoredSchedule)) is None:
            continue
        try:
            cron = Cron._stored(it.line, it.tz, it.spread, it.overlap, it.catch_up)
            cron = cron._counted_from(it.start or it.since)
        except InvalidJob as error:  # Perhaps a time zone that this machine lacks.
            skip(key, str(error))
            continue
        name, options = key.removeprefix(SCHEDULE), Options(0, 0, it.priority, it.expires)
        call = it.job, it.queue, it.payload.encode(), options
        found[name] = Schedule((name,), cron, *call, name not in off, text, it.since)
    for job in jobs.values():
        if job.cron:
            call = job.name, job.queue, payload_of(job, job.cron), Options()
            found[job.name] = Schedule(job.names, job.cron, *call, off.isdisjoint(job.names))
    return dict(sorted(found.items()))


@store_operation
def add(
    name: str, job: Definition, payload: bytes, options: Options, cron: Cron
) -> Operation[None]:
    when = cron.line, cron.tz, cron.spread, cron.overlap, cron.catch_up
    added = StoredSchedule(
        job.name, job.queue, payload.decode(), *when, options.priority, options.expires
    )
    stored = parse(SCHEDULE + name, (yield from read_record(SCHEDULE + name)), StoredSchedule)
    if stored is None or replace(stored, since=0, start=0) != added:
        if stored and isinstance(cron, Every) and stored.line == cron.line:
            added.start = stored.start or stored.since
        added.since = yield ReadTime()
        yield from apply([Put(SCHEDULE + name, dump(added)), new_version()])


@store_operation
def remove(name: str) -> Operation[bool]:
    while (text := (yield from read_record(SCHEDULE + name))) is not None:
        drops = Drop(SCHEDULE + name, text), Drop(SCHEDULE_DISABLED + name), Drop(CRON_TICKS + name)
        if (yield from apply([*drops, new_version()])):
            return True
    return False


def new_version() -> Put:
    return Put(SCHEDULES_VERSION, new_id())


def named(store: RecordStore, jobs: Mapping[str, Definition], name: str) -> Schedule:
    found = load(store, jobs).values()
    by_name = {each: schedule for schedule in found for each in schedule.names}
    if name not in by_name:
        raise InvalidJob(f"There is no schedule {name!r}. {suggestion(name, by_name)}")
    return by_name[name]
