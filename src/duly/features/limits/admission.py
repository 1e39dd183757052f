"""One look at some lanes. It admits what their limits allow, and leaves reminders for the rest.

A lane that must wait for a permit becomes one of that limit's waiters. What only time will change,
a delay or a rate's period, gets a timer. The cost doesn't depend on how many other lanes there are.

Any number may run at once, since the store refuses a permit that is taken. But one may change a
limit's waiters just as another process frees a permit or adds a job, so it then asks to look again.
"""

from collections import deque
from collections.abc import Collection, Iterable, Mapping

from duly.features.limits import permits, waiters
from duly.features.limits.lanes import RELEASED_AT_ONCE, DeclaredLimits, Needs
from duly.features.limits.line import MOST_AT_ONCE, Line
from duly.features.limits.order import Order, Waiting
from duly.features.limits.permits import Bookmark, Permits
from duly.features.limits.reclaiming import reclaim
from duly.features.limits.waiters import Turns, Waiters
from duly.model.changes import Admit, Change, Drop, Group, Put, Release
from duly.model.keys import PAUSED
from duly.model.wake_ups import subject_of, timer, wake_ups
from duly.stores.protocol import JobStore

UNKNOWN_GRACE = 10.0  # In a deploy, another process may know a job that this one doesn't.
_MOST_JOBS_READ = 2000
_JOBS_READ_IF_SHARED = 32
_AFTER_CONFLICT = 0.02


class Admission:
    def __init__(
        self, store: JobStore, declared: DeclaredLimits, bookmarks: dict[str, Bookmark], now: float
    ) -> None:
        self.released = 0  # Jobs, or whole lanes, that are no longer blocked.
        self.reminders = 0  # For lanes that were waiting with none.
        self.again: dict[str, float] = {}  # Lanes that need another look at once, with their lags.
        self._store = store
        self._declared = declared
        self._bookmarks = bookmarks
        self._now = now
        self._ticket = permits.new_ticket()
        self._lines: dict[str, Line] = {}
        self._lanes: dict[str, Waiting] = {}
        self._paused: Collection[str] = ()
        self._admits: list[Admit] = []
        self._other_groups: list[Group] = []
        self._records: list[Change] = []
        self._timers: list[Put] = []

    def run(self, lags: Mapping[str, float]) -> None:
        """Takes each lane with how long ago its limits would have let its next job start."""
        woken = self._describe(lags)
        lines = self._read_lines(woken)
        rivals = self._describe({it: 0 for it in self._read_waiters(lines) if it not in lags})
        self._read_lines(rivals)
        self._read_lanes(woken + rivals)
        for needs in woken:
            for line in self._lines_of(needs):
                line.lags[needs.queue] = max(line.lags.get(needs.queue, 0), lags[needs.lane])
        for line in self._lines.values():
            line.recall_lags(self._declared)
        # The most contested first, or a lane would take their permits in another limit's order.
        contested = [line for line in self._lines.values() if line.lanes]
        for line in sorted(contested, key=lambda line: -len(line.lanes)):
            self._serve(line)
            line.room = 0
        for lane in self._lanes.values():
            self._leave_waiting(lane)
        for line in self._lines.values():
            self._record(line)
        for needs in woken:
            if any(not (it.waiters.is_whole or it.is_full) for it in self._lines_of(needs)):
                self._look_again(needs)
        self._write()

    def _describe(self, lags: Mapping[str, float]) -> list[Needs]:
        """Leaves out the lanes that are from other code, and sees to those."""
        found = {lane: self._declared.needs(lane) for lane in lags}
        others = [lane for lane, needs in found.items() if not needs]
        firsts = self._store.first_in_lanes(others, 1) if others else []
        for lane in (lane for lane, jobs in zip(others, firsts, strict=True) if jobs):
            if self._declared.knows(subject_of(lane)) or lags[lane] >= UNKNOWN_GRACE:
                # A worker will run each job, send it to its new lane, or park it.
                self._other_groups.append([Release(lane, RELEASED_AT_ONCE)])
                self.released, self.again[lane] = self.released + 1, UNKNOWN_GRACE
            else:
                self._records += wake_ups({lane: None}, self._now)
        return [needs for needs in found.values() if needs]

    def _read_lines(self, lanes: list[Needs]) -> list[Line]:
        store, lines = self._store, self._lines
        limits = {at: it for needs in lanes for at, it in needs.limits.items() if at not in lines}
        if not limits:
            return []
        waiting = store.records_under([*map(waiters.prefix_of, limits)], waiters.PAGE)
        taken = store.records_under([*limits], permits.PAGE)
        for (prefix, limit), entries, page in zip(limits.items(), waiting, taken, strict=True):
            is_shared = bool(self._declared.queues_sharing(limit))
            its = Permits(store, prefix, limit, page, self._bookmarks.pop(prefix, None), self._now)
            lines[prefix] = Line(prefix, limit, is_shared, its, Waiters(prefix, entries))
        return [lines[prefix] for prefix in limits]

    def _read_waiters(self, lines: list[Line]) -> Iterable[str]:
        for line in lines:
            if not line.waiters.is_whole and (line.is_shared or not line.is_full):
                wanted = line.permits.count_free(MOST_AT_ONCE) + 1
                line.room = line.waiters.read_more(self._store, wanted)
            yield from line.waiters.lanes.values()

    def _read_lanes(self, lanes: list[Needs]) -> None:
        if not lanes:
            return
        size = min(max(map(self._worth_reading, lanes)), max(_MOST_JOBS_READ // len(lanes), 2))
        found = self._store.first_in_lanes([needs.lane for needs in lanes], size)
        for needs, jobs in zip(lanes, found, strict=True):
            due = deque([job for job in jobs if job[0] <= self._now])
            next_due = jobs[len(due)][0] if len(due) < len(jobs) else None
            lane = self._lanes[needs.lane] = Waiting(needs, due, next_due, len(due) == size)
            for line in self._lines_of(needs) if due else ():
                line.lanes.append(lane)
        shared = [line.limit for line in self._lines.values() if line.is_shared and line.lanes]
        if queues := {it for limit in shared for it in self._declared.queues_sharing(limit)}:
            paused = self._store.read_records([PAUSED + queue for queue in queues])
            self._paused = {key.removeprefix(PAUSED) for key in paused}

    def _worth_reading(self, needs: Needs) -> int:
        """As many jobs as could be admitted, and one more to show whether any is left."""
        lines = self._lines_of(needs)
        free = min([line.permits.count_free(MOST_AT_ONCE) for line in lines])
        return max(free + 1, _JOBS_READ_IF_SHARED * any(line.is_shared for line in lines))

    def _serve(self, line: Line) -> None:
        if len(line.lanes) == 1 and not (line.turns or line.is_shared):
            while self._admit(line.lanes[0], 0):  # The usual case has no order to work out.
                pass
            return
        line.turns = line.turns or Turns()
        lanes = [lane for lane in line.lanes if lane.due]
        if lanes and line.turns.tenant is None and (line.permits.taken or line.waiters.lanes):
            # The tenant that was waiting alone has had the last turn.
            line.turns.tenant = min(lanes, key=lambda lane: lane.due[0]).needs.tenant
        order = Order(self._declared, line.limit, line.turns, lanes, self._paused, self._now)
        for lane in order:
            if not line.has_room:
                break
            if self._admit(lane, order.waited(lane.needs.queue)):
                order.served(lane.needs)
                if lane.has_more and not lane.due:  # Its next job may be ahead of the others.
                    break
        line.resumes_at = order.resumes_at

    def _admit(self, lane: Waiting, waited: float) -> bool:
        needs, ticket, job_id = lane.needs, self._ticket, ""
        lines = self._lines_of(needs)
        if not (lane.due and all(line.has_room for line in lines)):
            return False
        if any(line.is_shared for line in lines):
            ticket = permits.signed(ticket, needs.queue, job_id := lane.due[0][1])
        taken = {line.take(): line.limit.per for line in lines}
        admit = permits.admit(needs, taken, ticket, max(waited, self._lag(needs)), self._now)
        admit.id = job_id
        self._admits.append(admit)
        lane.due.popleft()
        return True

    def _leave_waiting(self, lane: Waiting) -> None:
        needs = lane.needs
        if lane.next_due:
            self._timers.append(timer(needs.lane, lane.next_due, {needs.lane: None}))
        if lane.due or lane.has_more:
            lines = self._lines_of(needs)
            full = [line for line in lines if line.is_full]
            # At its narrowest limit, so that a wider one has fewer to pass over.
            narrowest = max(full or lines, key=lambda it: (not it.is_shared, len(it.limit.key)))
            if not (full and lane.due and narrowest.is_only_for(lane)):
                narrowest.blocked.append(lane)
            if not (full and lane.due):
                self._look_again(needs)

    def _record(self, line: Line) -> None:
        if line.permits.is_paged:
            self._bookmarks[line.prefix] = line.permits.bookmark()
        if line.blocked or line.waiters.lanes:
            self._record_waiters(line)
        if line.blocked and line.limit.per:
            self._records += line.date_permits(self._now)
            self._timers += filter(None, [line.rate_timer(self._now)])
        owed = self._reclaim(line) if line.is_shared and line.blocked and line.is_full else ()
        line.remember_lags(self._declared)
        if line.turns or line.permits.surplus:
            self._records += filter(None, [line.save_turns(owed, self._now)])

    def _record_waiters(self, line: Line) -> None:
        stored, wanted = line.waiters.lanes, line.wanted_waiters(self._now)
        added = [Put(key, lane) for key, lane in wanted.items() if key not in stored]
        self._records += added
        if added and line.waiters.is_whole:
            self.reminders += len(added)
            if not line.gave_permit:  # Or that job's end will find them.
                self._look_again(line.blocked[0].needs)
        for key, name in stored.items():
            lane = self._lanes.get(name)
            if key not in wanted and (lane or not self._declared.needs(name)):
                self._records.append(Drop(key))
                if lane and not lane.due:
                    self._look_again(lane.needs)

    def _reclaim(self, line: Line) -> Collection[str]:
        """Returns the queues that gave way."""
        needs, now = line.blocked[0].needs, self._now
        if line.gave_permit and line.turns and len(line.turns.since) > 1:
            self._look_again(needs)  # Once that job is ready, it may be one that must give way.
            return ()
        lanes = [(lane, self._full_limits(lane.needs)) for lane in line.blocked]
        found = reclaim(self._store, self._declared, line.permits, lanes, self._paused, now)
        if found.groups and line.turns:
            self._other_groups += found.groups
            self._bookmarks.pop(line.prefix, None)
            self.again |= dict.fromkeys(found.lanes, 0)
            for queue, since in found.owed_since.items():
                line.turns.since[queue] = min(since, line.turns.since.get(queue, now))
        elif found.again_at:
            self._timers.append(timer(line.prefix, found.again_at, {needs.lane: 0}))
        return found.owed_since

    def _write(self) -> None:
        store, timers = self._store, {put.key: put for put in self._timers}
        for key in store.read_records([*timers]) if timers else ():
            del timers[key]
        self.reminders += len(timers)
        groups = [*([admit] for admit in self._admits), *self._other_groups]
        if records := [*self._records, *timers.values()]:
            groups.append(records)
        applied = store.apply_each(groups)[: len(self._admits)] if groups else []
        self.released += sum(applied)
        refused = {it.lane: it.lag for it, ok in zip(self._admits, applied, strict=True) if not ok}
        if refused:
            store.apply([timer(self._ticket, self._now + _AFTER_CONFLICT, refused)])
            self.again = {lane: lag for lane, lag in self.again.items() if lane not in refused}

    def _look_again(self, needs: Needs) -> None:
        self.again[needs.lane] = self._lag(needs)

    def _lag(self, needs: Needs) -> float:
        return max([line.lags.get(needs.queue, 0) for line in self._lines_of(needs)])

    def _full_limits(self, needs: Needs) -> set[str]:
        return {line.prefix for line in self._lines_of(needs) if line.is_full}

    def _lines_of(self, needs: Needs) -> list[Line]:
        return [self._lines[prefix] for prefix in needs.limits]
