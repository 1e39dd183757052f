"""Turning ticks into jobs. A job and the record of its tick are one group, so anyone may try."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from duly.features.cron.agenda import Agenda
from duly.features.cron.edits import Edit
from duly.features.cron.enqueuing import Enqueuing, Refused
from duly.features.cron.schedules import Schedule
from duly.features.debounce.storing import plan_for
from duly.features.entries import Entry, make_entry
from duly.features.unique import equal_job
from duly.model.changes import Change, Drop, Insert, Put
from duly.model.codec import SerializationError
from duly.model.cron import Cron
from duly.model.definition import Definition
from duly.model.errors import InvalidJob
from duly.model.ids import new_id
from duly.model.jobs import ENDED, Metadata, Origin
from duly.model.keys import CRON_CLAIM, CRON_TICKS, SCHEDULE, SCHEDULE_DISABLED
from duly.stores.protocol import RecordStore, Slice, Store
from duly.stores.records import dump, parse

MISSED_AFTER = 5.0
_POLL = 1.0
_LONGEST_REST = 30.0  # The store's clock may be set forward.
# After its next tick. A schedule that has left the code is then forgotten.
_REMEMBERED = 30 * 86400
_LONGEST_PASS = 0.1
_CLAIMED = 3.0  # If its process dies, another takes the tick before it counts as missed.
_LONGEST_RETRY = 300.0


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
    def __init__(
        self, store: Store, jobs: Mapping[str, Definition], enqueuing: Enqueuing | None = None
    ) -> None:
        self.released = False
        self._store = store
        self._jobs = jobs
        self._enqueuing = enqueuing or Enqueuing()
        self._agenda = Agenda(store, jobs)
        self._idle_for = 0.0
        # The wall clock may be set back, and the other stops while a machine is suspended.
        self._idle_since = time.time(), time.monotonic()

    def step(self) -> float:
        self.released, self._idle_for = False, 0
        self._idle_since = time.time(), time.monotonic()
        self._agenda.refresh()
        at, schedule = self._agenda.next_check()
        if schedule is None:
            self._idle_for = math.inf
            return _POLL
        now, started = self._store.now(), time.monotonic()
        while schedule and at <= now and time.monotonic() <= started + _LONGEST_PASS:
            self._agenda.checked(schedule, max(self._tick(schedule, now), now + 0.001))
            at, schedule = self._agenda.next_check()
        left = at - now - (time.monotonic() - started)
        self._idle_for = min(left - 3 * _POLL, _LONGEST_REST)
        return min(left + 0.002, _POLL)

    def needs_step(self, version: str | None) -> bool:
        """Whether a tick is near, or the schedules are no longer those that it has read."""
        wall, monotonic = self._idle_since
        idled = max(time.time() - wall, time.monotonic() - monotonic)
        return idled >= self._idle_for or not self._agenda.is_at(version)

    def upcoming(self, now: float) -> list[tuple[str, Slice]]:
        """The schedules' next jobs, by queue and due time."""
        self._agenda.refresh()
        return self._agenda.upcoming(now, partial(self._predict, now))

    def run_now(self, schedule: Schedule) -> tuple[str, bool]:
        """The job's id, and whether it is new. A unique or debounced job may stand for it."""
        self._store.require_durable()
        entry = self._job(schedule, Ticks(), self._store.now(), "run now")

        def write() -> Sequence[Change]:
            while True:
                ticks, stored = read_ticks(self._store, schedule)
                ticks.ran = now = self._store.now()
                ticks.job, changes = self._plan(entry)
                if self._store.apply([*_saved(schedule, ticks, stored, now), *changes]):
                    entry.id = ticks.job
                    return changes

        changes = self._enqueuing.store(schedule, [entry], write) or ()
        return entry.id, any(type(change) is Insert for change in changes)

    def set_enabled(self, schedule: Schedule, enabled: bool) -> None:
        keys = [SCHEDULE_DISABLED + name for name in schedule.names]
        switches = [Drop(key) if enabled else Put(key, "") for key in keys]
        while schedule.enabled != enabled:
            ticks, stored = read_ticks(self._store, schedule)
            now = self._store.now()
            ticks.seen = now - schedule.offset  # Those that passed meanwhile were not missed.
            edit = Edit(schedule.names, [*_saved(schedule, ticks, stored, now), *switches])
            if all(Edit.perform(self._store, [edit])):
                return

    def _predict(self, now: float, schedule: Schedule, last: float) -> float:
        """For a process that enqueues no ticks. One that has passed is due until it is enqueued."""
        ticks, _ = read_ticks(self._store, schedule)
        since = max(ticks.seen and ticks.seen + schedule.offset, schedule.since or 0)
        if since := max([since, *ticks.lines.values()]):
            return next_run(schedule, ticks, since + 0.001)
        return last or next_run(schedule, ticks, now)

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
        if (job := self._jobs.get(schedule.job)) and (job.unique or job.debounce):
            due = due[-1:]
        upcoming = next_run(schedule, ticks, max(now, ticks.seen + offset + 0.001))
        try:
            if (due or ticks != before) and (wait := self._save(schedule, ticks, stored, due, now)):
                return now + wait
        except Refused:
            # The tick stays missed. Waiting as long as it is late doubles each wait.
            return min(upcoming, now + min(max(now - due[-1], _POLL), _LONGEST_RETRY))
        return min(upcoming, now + _POLL / 4) if ticks.owed else upcoming

    def _save(
        self,
        schedule: Schedule,
        ticks: Ticks,
        stored: Mapping[str, str | None],
        due: Sequence[float],
        now: float,
    ) -> float:
        """Stores the ticks and their jobs. Returns 0, or else how long to wait before a retry."""

        def write() -> Sequence[Change] | None:
            changes: list[Change] = []
            for entry in entries:
                ticks.job, planned = self._plan(entry)
                # A tick that waited for a stalled replica would make other schedules miss theirs.
                changes += [
                    replace(it, awaited=False) if type(it) is Insert else it for it in planned
                ]
            group = [*_saved(schedule, ticks, stored, now), *_unchanged(schedule), *changes]
            return changes if self._store.apply(group) else None

        claim = None
        if due and self._enqueuing.has_middleware():
            # Every process wakes for a tick, and only one's middleware should see it. The claim
            # outlives the write, for the sake of a process that has read the ticks already.
            claim = Put(f"{CRON_CLAIM}{schedule.name}/{due[-1]:.3f}", new_id(), _CLAIMED, None)
            if not self._store.apply([claim]):
                return _POLL / 4
        entries = [self._job(schedule, ticks, tick, "schedule") for tick in due]
        try:
            changes = self._enqueuing.store(schedule, entries, write)
        except Refused:
            self._give_up(claim)
            raise
        if changes is None:
            self._give_up(claim)
            return 0.05
        self.released |= bool(changes)
        return 0

    def _give_up(self, claim: Put | None) -> None:
        if claim:
            self._store.apply([Drop(claim.key, claim.value)])

    def _job(self, schedule: Schedule, ticks: Ticks, tick: float, cause: str) -> Entry:
        ticks.ran, ticks.job = tick, new_id()
        options, origin = schedule.options, Origin(cause, schedule.name)
        try:
            job = self._jobs[schedule.job]
            return make_entry(ticks.job, job, schedule.payload, options, Metadata(origin=origin))
        except (KeyError, SerializationError, InvalidJob):
            # Store it as it is. A worker will park it, where `status` shows it.
            call = schedule.queue, schedule.job, schedule.payload
            meta = Metadata(expires=options.expires, origin=origin, timeout=options.timeout)
            meta.headers, meta.soft_timeout = dict(options.headers), options.soft_timeout
            insert = Insert(ticks.job, *call, priority=options.priority, meta=meta.dump())
            return Entry(ticks.job, insert)

    def _plan(self, entry: Entry) -> tuple[str, Sequence[Change]]:
        """The id of the job that will stand for the entry, and the changes that store it."""
        if entry.debounce:
            [job_id], changes, _ = plan_for(self._store, [entry])
            return job_id, changes
        holder, moves = equal_job(self._store, entry, self._jobs)
        return (holder, moves) if holder else (entry.id, [entry.insert, *entry.unique])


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
