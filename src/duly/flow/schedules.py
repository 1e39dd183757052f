"""Cron schedules: those in the code, and those added at run time, which are records."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from duly.flow.entries import Options
from duly.model.cron import Cron
from duly.model.definition import Definition
from duly.model.ids import new_id
from duly.stores.changes import Drop, Put
from duly.stores.protocol import Store

ADDED, DISABLED, TICKS = "schedule/", "schedule-off/", "cron/"
EDITION = "schedules"  # Changes with any of the first two, so that one read says they have not.


class Added(Struct):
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


@dataclass(frozen=True)
class Schedule:
    names: tuple[str, ...]
    cron: Cron
    job: str
    queue: str
    payload: bytes
    options: Options
    enabled: bool
    record: str | None = None  # What it is stored as, if it was added at run time.

    @property
    def name(self) -> str:
        return self.names[0]


def payload_of(job: Definition, cron: Cron) -> bytes:
    args, kwargs = ((), cron.args) if isinstance(cron.args, Mapping) else (tuple(cron.args), {})
    return job.signature.pack(args, kwargs)


def load(store: Store, jobs: Mapping[str, Definition]) -> dict[str, Schedule]:
    off = {key.removeprefix(DISABLED) for key in store.all_records(DISABLED)}
    found = {}
    for key, text in store.all_records(ADDED).items():
        name, it = key.removeprefix(ADDED), msgspec.json.decode(text, type=Added)
        cron = Cron(it.line, tz=it.tz, spread=it.spread, overlap=it.overlap, catch_up=it.catch_up)
        call = it.job, it.queue, it.payload.encode(), Options(0, 0, it.priority, it.expires)
        found[name] = Schedule((name,), cron, *call, name not in off, text)
    for job in jobs.values():
        if job.cron:
            call = job.name, job.queue, payload_of(job, job.cron), Options()
            found[job.name] = Schedule(job.names, job.cron, *call, off.isdisjoint(job.names))
    return dict(sorted(found.items()))


def add(
    store: Store, name: str, job: Definition, payload: bytes, options: Options, cron: Cron
) -> None:
    when = cron.line, cron.tz, cron.spread, cron.overlap, cron.catch_up
    added = Added(job.name, job.queue, payload.decode(), *when, options.priority, options.expires)
    text = msgspec.json.encode(added).decode()
    if store.record(ADDED + name) != text:
        store.apply([Put(ADDED + name, text), new_edition()])


def remove(store: Store, name: str) -> bool:
    while (text := store.record(ADDED + name)) is not None:
        drops = Drop(ADDED + name, text), Drop(DISABLED + name), Drop(TICKS + name)
        if store.apply([*drops, new_edition()]):
            return True
    return False


def new_edition() -> Put:
    return Put(EDITION, new_id())
