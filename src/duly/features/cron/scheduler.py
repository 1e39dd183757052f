"""Turning ticks into jobs. A job and the record of its tick are one group, so anyone may try."""

import math
import time
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from duly.features.cron import schedules
from duly.features.cron.schedules import Schedule
from duly.features.debounce.storing import plan_for
from duly.features.entries import make_entry
from duly.features.unique import equal_job
from duly.model.changes import Change, Drop, Insert, Put
from duly.model.codec import SerializationError
from duly.model.cron import Cron, Every
from duly.model.definition import Definition
from duly.model.errors import InvalidJob
from duly.model.ids import new_id
from duly.model.jobs import ENDED, Metadata, Origin
from duly.model.keys import CRON_TICKS, SCHEDULE, SCHEDULE_DISABLED, SCHEDULES_VERSION
from duly.stores.protocol import RecordStore, Store
from duly.stores.records import dump, parse

MISSED_AFTER = 5.0
_POLL = 1.0
# After its next tick. A schedule that has left the code is then forgotten.
_REMEMBERED = 30 * 86400
_LONGEST_PASS = 0.1


class Ticks(Struct, omit_defaults=True):
    seen: float = 0  # The last tick that was dealt with.
    ran: float | None = None
    job: str = ""  # The id of the last job.
    owed: list[float] = []  # Missed ticks that wait for that job to end.
    # When each recent line was first seen. Its earlier ticks are ignored.
    lines: dict[str, float] = {}


def read_ticks(store: RecordStore, schedule: Schedule) -> tuple[Ticks, dict[str, str | None]]:
    stored = {CRON_TICKS + name: store.record(CRON_TICKS + name) for name in schedule.names}
    found = [parse(key, text, Ticks) or Ticks() for key, text in stored.items()]
    return max(found, key=lambda ticks: (ticks.seen, len(ticks.lines))), stored


def next_run(schedule: Schedule, ticks: Ticks, now: float) -> float:
    after = _cron_of(schedule, ticks, now)._after(now - schedule.offset)
    return next(after, math.inf) + schedule.offset


def _cron_of(schedule: Schedule, ticks: Ticks, now: float) -> Cron:
    """An interval in the code counts from when any process first saw it."""
    if schedule.record is not None:
        return schedule.cron
    return schedule.cron._counted_from(ticks.lines.get(_line_of(schedule), now))


def _line_of(schedule: Schedule) -> str:
    return f"{schedule.cron.line} {schedule.cron.tz}"


class CronScheduler:
    def __init__(self, store: Store, jobs: Mapping[str, Definition]) -> None:
        self.released = False
        self._store = store
        self._jobs = jobs
        self._version: str | None = ""
        self._schedules: dict[str, Schedule] = {}
        self._check_at: dict[str, float] = {}
        self._predicted: dict[str, float] = {}

    def step(self) -> float:
        self.released = False
        self._refresh()
        if not self._schedules:
            return _POLL
        now, started = self._store.now(), time.monotonic()
        for _, name in sorted((at, name) for name, at in self._check_at.items() if at <= now):
            self._check_at[name] = self._tick(self._schedules[name], now)
            if time.monotonic() > started + _LONGEST_PASS:
                break
        return min(min(self._check_at.values()) - now - (time.monotonic() - started) + 0.002, _POLL)

    def upcoming(self, now: float) -> list[tuple[str, float]]:
        """The queue and due time of each schedule's next job."""
        self._refresh()
        found = []
        for name, schedule in self._schedules.items():
            at = self._check_at[name] or self._predict(schedule, now)
            if schedule.enabled and at < math.inf:
                job = self._jobs.get(schedule.job)
                found.append((job.queue if job else schedule.queue, at))
        return found

    def run_now(self, schedule: Schedule) -> tuple[str, bool]:
        """The job's id, and whether it is new. A unique or debounced job may stand for it."""
        self._store.require_durable()
        while True:
            ticks, stored = read_ticks(self._store, schedule)
            changes = self._job(schedule, ticks, now := self._store.now(), "run now")
            if self._store.apply([*_saved(schedule, ticks, stored, now), *changes]):
                return ticks.job, any(type(change) is Insert for change in changes)

    def set_enabled(self, schedule: Schedule, enabled: bool) -> None:
        keys = [SCHEDULE_DISABLED + name for name in schedule.names]
        switches = [Drop(key) if enabled else Put(key, "") for key in keys]
        changes = [*switches, schedules.new_version()]
        while schedule.enabled != enabled:
            ticks, stored = read_ticks(self._store, schedule)
            now = self._store.now()
            ticks.seen = now - schedule.offset  # Those that passed meanwhile were not missed.
            if self._store.apply([*_saved(schedule, ticks, stored, now), *changes]):
                return

    def _predict(self, schedule: Schedule, now: float) -> float:
        """For a process that enqueues no ticks. One that has passed is due until it is enqueued."""
        if (at := self._predicted.get(schedule.name, 0)) <= now:
            ticks, _ = read_ticks(self._store, schedule)
            since = max(ticks.seen and ticks.seen + schedule.offset, schedule.since or 0)
            since = max([since, *ticks.lines.values()])
            if since or not at:
                at = next_run(schedule, ticks, since + 0.001 if since else now)
            self._predicted[schedule.name] = at
        return at

    def _refresh(self) -> None:
        if (version := self._store.record(SCHEDULES_VERSION)) != self._version:
            known, self._schedules = self._schedules, schedules.load(self._store, self._jobs)
            self._version, self._predicted = version, {}
            self._check_at = {
                # `jobs move` may have brought the start of an interval from another store.
                name: self._check_at[name]
                if known.get(name) == it and (it.record or not isinstance(it.cron, Every))
                else 0
                for name, it in self._schedules.items()
            }

    def _tick(self, schedule: Schedule, now: float) -> float:
        """Returns when to check it again."""
        ticks, stored = read_ticks(self._store, schedule)
        before, line, cron = replace(ticks), _line_of(schedule), _cron_of(schedule, ticks, now)
        offset = schedule.offset  # A spread schedule keeps a clock that is this far behind.
        if not schedule.since and line not in ticks.lines:
            ticks.lines = dict([*list(ticks.lines.items())[-3:], (line, now)])
        since = max(ticks.seen, (schedule.since or ticks.lines[line]) - offset)
        due = cron._latest(since, now - offset, cron.catch_up or 1)
        ticks.seen = max([ticks.seen, *due])
        due = [at + offset for at in due if cron.catch_up or now - offset - at <= MISSED_AFTER]
        if not schedule.enabled:
            due, ticks.owed = [], []
        elif not cron.overlap and (due or ticks.owed):
            if (last := ticks.job and self._store.job(ticks.job)) and last.state not in ENDED:
                due = []
            else:
                first, *ticks.owed = ticks.owed or due
                due = [first]
        changes: list[Change] = []
        job = self._jobs.get(schedule.job)
        for tick in due[-1:] if job and (job.unique or job.debounce) else due:
            changes += self._job(schedule, ticks, tick, "schedule")
        # A tick that waited for a stalled replica would make every other schedule miss its own.
        changes = [replace(it, awaited=False) if type(it) is Insert else it for it in changes]
        if ticks != before:
            unchanged = _unchanged(schedule)
            if not self._store.apply([*_saved(schedule, ticks, stored, now), *unchanged, *changes]):
                return now + 0.05
            self.released |= bool(changes)
        upcoming = next_run(schedule, ticks, max(now, ticks.seen + offset + 0.001))
        return min(upcoming, now + _POLL / 4) if ticks.owed else upcoming

    def _job(self, schedule: Schedule, ticks: Ticks, tick: float, cause: str) -> Sequence[Change]:
        ticks.ran, ticks.job = tick, new_id()
        options, origin = schedule.options, Origin(cause, schedule.name)
        try:
            job = self._jobs[schedule.job]
            entry = make_entry(ticks.job, job, schedule.payload, options, Metadata(origin=origin))
        except (KeyError, SerializationError, InvalidJob):
            # Store it as it is. A worker will park it, where `status` shows it.
            call = schedule.queue, schedule.job, schedule.payload
            meta = Metadata(expires=options.expires, origin=origin).dump()
            return [Insert(ticks.job, *call, priority=options.priority, meta=meta)]
        if entry.debounce:
            [ticks.job], changes, _ = plan_for(self._store, [entry])
            return changes
        holder, moves = equal_job(self._store, entry, self._jobs)
        if holder:
            ticks.job = holder
            return moves
        return [entry.insert, *entry.unique]


def _saved(
    schedule: Schedule, ticks: Ticks, stored: Mapping[str, str | None], now: float
) -> list[Put]:
    kept = next(schedule.cron._after(now), now) - now + _REMEMBERED
    return [Put(key, dump(ticks), kept, was) for key, was in stored.items()]


def _unchanged(schedule: Schedule) -> list[Change]:
    """So that no job is made once its schedule has been removed, changed or disabled."""
    changes: list[Change] = []
    if schedule.enabled:
        changes.append(Drop(SCHEDULE_DISABLED + schedule.name, None))
    if schedule.record is not None:
        changes.append(Put(SCHEDULE + schedule.name, schedule.record, expect=schedule.record))
    return changes
