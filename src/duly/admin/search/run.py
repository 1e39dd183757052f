"""One run of a search: through the stored jobs by state, then history, then whatever has moved."""

from collections.abc import Iterable, Iterator
from itertools import dropwhile

from duly.admin.search import finished
from duly.admin.search.places import HISTORY, ORDER, Hit, Place, read_place
from duly.admin.search.query import Query
from duly.client.core import Core
from duly.features.history.reading import record_of
from duly.model.history import Record
from duly.model.jobs import ENDED, NOT_STORED, State, StoredJob, storable
from duly.stores.protocol import Cursor, Stats
from duly.stores.records import dump

MOST_REMEMBERED = 250_000  # Past this many matches, one that changes state may be given twice.
LONG = 50_000  # Searching more jobs than this takes long enough to notice.
_MOST_EARLY = 10  # The matches that may be given ahead of their turn.
_NEWEST = 20_000  # How much of history is searched for those.
_FRONT = 2000  # How far a waiting state is searched again, for jobs that have gone back to it.
_MOST_MOVED = 100_000  # The same for the jobs that entered a state during the search.
_TICK = 0.0005
_MAY_BE_DUE_LATER = State.SCHEDULED, State.BLOCKED
_Steps = Iterator[list[Hit]]


class Search:
    """Each job is given once, and a stored job stands in for its record in history."""

    def __init__(self, core: Core, query: Query, stats: Stats, after: str = "") -> None:
        self.query, self.stats = query, stats
        self.looked = 0
        self.ruled_out: StoredJob | None = None  # It was named by its id, and fails another test.
        self.is_by_id = False
        self.reads_history = core.history is not None and query.may_be_in_history
        self._core, self._store = core, core.store
        self._start, self.is_continued = read_place(after), bool(after)
        self._terms = query.terms()
        self._queues = [it for it in sorted(stats.queues) if query.queue in ("", it)]
        self._seen, self._early = set(self._start.shown), self._start.shown

    @property
    def stored(self) -> int:
        """How many stored jobs are in the query's states and queues."""
        queues = (self.stats.queues[name] for name in self._queues)
        return sum(queue.count(state) for queue in queues for state in self.query.states)

    def steps(self) -> _Steps:
        """The matches of each short call to the store, which may be none."""
        if named := self._named_job():
            self.is_by_id, self.looked = True, 1
            self.ruled_out = None if self.query.matches(named, self.stats.now) else named
            yield [] if self.ruled_out else [Hit(named)]
            return
        if self.query.is_narrow and not self.is_continued and self.stored > LONG:
            yield from self._ahead()
        for state in ORDER:
            yield from self._in_order(state)
            if state is State.READY:  # Those claimed meanwhile, before they can fail and move on.
                yield from self._entered(State.RUNNING)
        if self.reads_history:
            yield from self._in_history()
        yield from self._moved()

    def place_after(self, hit: Hit) -> str:
        assert hit.part
        # History's first step starts from its newest entry, so the place says what was new then.
        at = self._store.now() if hit.part[0] == HISTORY else hit.job.at
        return dump(Place(hit.part, (at, hit.job.id), self._early))

    def _named_job(self) -> StoredJob | None:
        for job_id in filter(None, (storable(it.job_id, 100) for it in self.query.conditions)):
            job = self._core.job(job_id) if job_id.isalnum() else self._store.job(job_id)
            is_stored = job and job.version != NOT_STORED
            if not is_stored and self._core.history and (record := record_of(self._store, job_id)):
                return record.as_job()
            if job and job.id == job_id:
                return job
        return None

    def _ahead(self) -> _Steps:
        """A few matches from the start of each part, so that a backlog hides no recent job."""
        for hits in self._starts():
            room = _MOST_EARLY - len(self._early)
            self._seen.difference_update(hit.job.id for hit in hits[room:])
            self._early += tuple(hit.job.id for hit in hits[:room])
            yield hits[:room]
            if len(hits) >= room:
                return

    def _starts(self) -> _Steps:
        for state in ORDER:
            for queue, _ in self._left_of(state):
                if self.stats.queues[queue].count(state):
                    yield from self._again(self._scan(queue, state), _FRONT)
        looked = 0
        for step in finished.steps(self._store, self.query) if self.reads_history else ():
            yield from self._recorded(step.records)
            if (looked := looked + step.looked) >= _NEWEST:
                return

    def _in_order(self, state: State) -> _Steps:
        for queue, after in self._left_of(state):
            if self.stats.queues[queue].count(state):
                for jobs, looked in self._scan(queue, state, after):
                    self.looked += looked
                    yield self._hits(jobs, (ORDER.index(state), queue))

    def _left_of(self, state: State) -> Iterator[tuple[str, Cursor | None]]:
        """The queues that earlier pages did not finish in this state, and where each goes on."""
        for queue in self._queues if state in self.query.states else ():
            if (part := (ORDER.index(state), queue)) >= self._start.part:
                yield queue, self._start.cursor if part == self._start.part else None

    def _scan(
        self, queue: str, state: State, after: Cursor | None = None, since: float = 0
    ) -> Iterator[tuple[list[StoredJob], int]]:
        """Ended jobs come newest first, and others oldest first. It keeps to the query's period."""
        since, backwards = max(since, self.query.since), state in ENDED
        until = None if state in _MAY_BE_DUE_LATER else self.query.until
        if backwards and until is not None:
            after = after or (until + 2 * _TICK, "")
        elif since and not backwards:
            after = after or (max(since - 2 * _TICK, 0), "")
        while True:
            step = self._store.search((queue, state), self._terms, after, backwards)
            yield [job for job in step.jobs if job.at >= since], step.looked
            if not (after := step.next):
                return
            if after[0] < since if backwards else until is not None and after[0] > until:
                return

    def _in_history(self) -> _Steps:
        (part, start), cursor, _ = self._start
        until, last = cursor if cursor and part == HISTORY else (None, "")
        for step in finished.steps(self._store, self.query, 0, until, start if last else ""):
            self.looked += step.looked
            records = step.records
            if last and (records := _from(last, records)):
                records, last = records[1:], ""
            yield from self._recorded(records, (HISTORY, step.start))

    def _recorded(self, records: list[Record], part: tuple[int, str] | None = None) -> _Steps:
        if not records:
            yield []
        for batch in finished.batches(records):
            batch = [it for it in batch if self._is_new_match(it.as_job())]
            batch = finished.not_stored(self._store, batch)
            # Otherwise a later record would have matched too, and has been seen.
            if self.is_continued or any(it.outcome == "dead" for it in batch):
                batch = finished.latest(self._store, batch)
            yield self._remember((it.as_job() for it in batch), part)

    def _moved(self) -> _Steps:
        """Jobs that went to where the search had already been, in the order of a job's life."""
        if len(self._seen) >= MOST_REMEMBERED:
            return
        for state in (State.BLOCKED, State.SCHEDULED, State.READY):
            for queue, after in self._left_of(state):
                yield from self._again(self._scan(queue, state, after), _FRONT)
        for state in (State.READY, State.RUNNING, State.DEAD, State.DONE, State.CANCELLED):
            yield from self._entered(state)
        if self.reads_history:
            started, looked = self.stats.now, 0
            for step in finished.steps(self._store, self.query, started):
                moved = [it for it in step.records if it.enqueued <= started * 1000 < it.ended]
                yield from self._recorded(moved)
                if (looked := looked + step.looked) >= _MOST_MOVED:
                    return

    def _entered(self, state: State) -> _Steps:
        for queue in self._queues if state in self.query.states else ():
            steps = self._scan(queue, state, since=self.stats.now + _TICK)
            yield from self._again(steps, _MOST_MOVED)

    def _again(self, steps: Iterator[tuple[list[StoredJob], int]], most: int) -> _Steps:
        for jobs, looked in steps:
            yield self._hits(job for job in jobs if job.enqueued <= self.stats.now)
            if (most := most - looked) <= 0:
                return

    def _hits(self, jobs: Iterable[StoredJob], part: tuple[int, str] | None = None) -> list[Hit]:
        return self._remember(filter(self._is_new_match, jobs), part)

    def _is_new_match(self, job: StoredJob) -> bool:
        return job.id not in self._seen and self.query.matches(job, self.stats.now)

    def _remember(self, jobs: Iterable[StoredJob], part: tuple[int, str] | None) -> list[Hit]:
        hits = []
        for job in jobs:
            if job.id not in self._seen:
                hits.append(Hit(job, part))
            if len(self._seen) < MOST_REMEMBERED:
                self._seen.add(job.id)
        return hits


def _from(job_id: str, records: list[Record]) -> list[Record]:
    return list(dropwhile(lambda record: record.id != job_id, records))
