"""The order in which a search goes, and the place in it where the next page starts."""

from contextlib import suppress
from typing import NamedTuple

import msgspec

from duly.admin.search.times import LATEST
from duly.model.errors import InvalidArguments
from duly.model.jobs import State, StoredJob
from duly.stores.protocol import Cursor

ORDER = tuple(map(State, ("running", "ready", "scheduled", "blocked", "dead", "done", "cancelled")))
HISTORY = len(ORDER)


class Place(NamedTuple):
    """Just after a job. It is a match, so a place gives away nothing about any other job."""

    part: tuple[int, str]  # A state's index in `ORDER` and a queue, or `HISTORY` and its step.
    cursor: Cursor | None
    shown: tuple[str, ...] = ()  # The ids of later jobs that were given ahead of their turn.


class Hit(NamedTuple):
    job: StoredJob
    part: tuple[int, str] | None = None  # None if it was found out of order.


def read_place(text: str) -> Place:
    with suppress(ValueError):
        place = msgspec.json.decode(text or '[[0, ""], null]', type=Place)
        at, job_id = place.cursor or (0, "")
        if 0 <= place.part[0] <= HISTORY and 0 <= at < LATEST and job_id.isprintable():
            return place
    raise InvalidArguments("after= must be the `next` of an earlier answer.")
