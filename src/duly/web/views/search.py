"""Browsing and searching jobs."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, tzinfo

from duly.admin.job_details import JobPreview
from duly.admin.search.page import JobPage, Pager
from duly.admin.search.places import ORDER
from duly.admin.search.query import read_query
from duly.admin.search.times import zone_named
from duly.client.core import Core
from duly.model.errors import Error
from duly.model.jobs import State
from duly.web.streaming import Gradual
from duly.web.views.common import Params, Views

_FILTERS = "state", "queue", "job", "since", "until"
_LONGEST_SILENCE = 0.1


class Results:
    """For a page that is already being sent, where an error can only be one more part of it."""

    def __init__(self, pager: Pager) -> None:
        self._pager = pager
        self.error = ""
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[list[JobPreview]]:
        """It pauses with no rows now and then, so that the server can see if the reader left."""
        paused = time.monotonic()
        try:
            for rows in self._pager.steps():
                if rows or time.monotonic() - paused > _LONGEST_SILENCE:
                    yield rows
                    paused = time.monotonic()
            self.notes = self._pager.coverage().notes
        except Error as error:
            self.error = str(error)


class _JobsView(Gradual):
    now: float
    pager: Pager
    results: Results
    is_long: bool  # It reads the store, which must fail before the page starts, if at all.
    states: tuple[State, ...] = ORDER

    def whole(self, is_wanted: Callable[[], bool]) -> JobPage:
        return self.pager.page(is_wanted)


def _jobs(core: Core, params: Params) -> _JobsView:
    zone: tzinfo = UTC
    with suppress(ValueError):
        zone = zone_named(params["zone"])
    filters = {name: params[name] for name in _FILTERS}
    where = params["where"].split("\n")
    query = read_query(core.store.now(), zone, line=params["q"], where=where, **filters)
    pager = Pager(core, query, params["after"])
    return _JobsView(pager.search.stats.now, pager, Results(pager), pager.is_long)


VIEWS: Views = {"/jobs": ("jobs", _jobs)}
