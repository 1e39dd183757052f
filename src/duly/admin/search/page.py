"""A search's answer, a page of matches at a time. However few they are, it looks at every job."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from duly.admin.blocked.reasons import Explainer
from duly.admin.job_details import JobPreview, preview
from duly.admin.search import finished
from duly.admin.search.notes import Coverage, Unlisted, coverage
from duly.admin.search.places import ORDER, Hit
from duly.admin.search.query import Query
from duly.admin.search.run import LONG, Search
from duly.client.core import Core
from duly.features.history.reach import Reach
from duly.model.jobs import NOT_STORED, State

ROWS = 50
_MOST_BYTES = 6 * 2**20  # Masking the rows of larger jobs would take too long.


class JobPage(Struct):
    now: float
    counts: dict[State, int]  # Of the queue's jobs, whether or not they match.
    at_least: list[State]  # Those that have more jobs than were counted, or may have.
    queues: list[str]
    total: int  # How many jobs there are to search. With a large history, an estimate.
    jobs: list[JobPreview]
    looked: int
    next: str | None
    since: float | None
    until: float | None
    reach: Reach
    unlisted: Unlisted
    notes: list[str]


class Counts(NamedTuple):
    by_state: dict[State, int]
    at_least: list[State]


class Pager:
    """Fills one page, and gives its rows as they are found."""

    def __init__(self, core: Core, query: Query, after: str = "") -> None:
        self._core, self._started = core, time.monotonic()
        stats = core.metrics.stats()
        self.search = Search(core, query, stats, after)
        self.queues = sorted({*core.catalog.queues, *stats.queues})
        self.jobs: list[JobPreview] = []
        self.deleted: set[str] = set()  # The ids of those that are dead, and dead letters no more.
        self.next: str | None = None

    @cached_property
    def counts(self) -> Counts:
        stats, queue = self.search.stats, self.search.query.queue
        queues = [it for name, it in stats.queues.items() if queue in ("", name)]
        counts, has_more = sum((Counter(it.counts) for it in queues), Counter[State]()), False
        if self._core.history is not None:
            ended, has_more = finished.count(self._core.store, queue)
            counts += ended
        at_least = [State.DONE, State.CANCELLED] if has_more else []
        return Counts({state: counts[state] for state in ORDER}, at_least)

    @cached_property
    def is_long(self) -> bool:
        """Whether it may have to go through many jobs to fill the page."""
        is_full_soon = not self.search.query.is_narrow and self._counted > ROWS
        return not is_full_soon and self._most_to_search > LONG

    @property
    def _counted(self) -> int:
        return sum(self.counts.by_state[state] for state in self.search.query.states)

    @property
    def _most_to_search(self) -> int:
        entries = self._core.store.history.extent().entries if self.search.reads_history else 0
        return self.search.stored + entries

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def steps(self) -> Iterator[list[JobPreview]]:
        """The rows that each step of the search adds, which may be none."""
        reason, size = Explainer(self._core).reason, 0
        last: Hit | None = None
        for hits in self.search.steps():
            shown = len(self.jobs)
            for hit in hits:
                # A job that was found out of order would be on no later page.
                if last and hit.part and (len(self.jobs) >= ROWS or size >= _MOST_BYTES):
                    self.next = self.search.place_after(last)
                    break
                job, last = hit.job, hit if hit.part else last
                size += len(job.payload) + len(job.meta)
                self.jobs.append(preview(job, reason(job)))
                if job.state is State.DEAD and job.version == NOT_STORED:
                    self.deleted.add(job.id)
            yield self.jobs[shown:]
            if self.next:
                return

    def coverage(self) -> Coverage:
        return coverage(
            self._core, self.search, is_empty=not (self.jobs or self.search.is_continued)
        )

    def page(self, is_wanted: Callable[[], bool] = lambda: True) -> JobPage:
        """It stops early, with a page that is not whole, once that is no longer wanted."""
        for _ in self.steps():
            if not is_wanted():
                break
        search, covered = self.search, self.coverage()
        total = self._most_to_search if self.counts.at_least else self._counted
        return JobPage(
            now=search.stats.now,
            counts=self.counts.by_state,
            at_least=self.counts.at_least,
            queues=self.queues,
            total=total,
            jobs=self.jobs,
            looked=min(search.looked, total),
            next=self.next,
            since=search.query.since or None,
            until=search.query.until,
            reach=covered.reach,
            unlisted=covered.unlisted,
            notes=covered.notes,
        )
