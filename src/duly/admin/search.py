"""Browsing and searching jobs, a page at a time."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from duly.admin.blocked.reasons import Explainer
from duly.admin.job_details import JobPreview, preview
from duly.admin.jobs import states_named
from duly.admin.pagination import ScanLimit
from duly.brokers import job_records
from duly.client.core import Core
from duly.model.errors import InvalidArguments
from duly.model.jobs import State, StoredJob
from duly.model.secrets import is_secret, masked, showable
from duly.stores.protocol import Cursor
from duly.stores.records import dump

_ROWS = 50
_ORDER = tuple(
    map(State, ("running", "ready", "scheduled", "blocked", "dead", "done", "cancelled"))
)
_Position = tuple[int, str]  # A state's index in `_ORDER`, and a queue.


class JobPage(Struct):
    now: float
    counts: dict[State, int]
    queues: list[str]
    total: int
    jobs: list[JobPreview] = []
    looked: int = 1  # How many jobs were read to fill this page.
    next: str | None = None


def search(core: Core, text: str, state: str, queue: str, after: str) -> JobPage:
    """`text` is an id, part of a name, or `argument=value`. An empty filter matches all."""
    stats, text = core.metrics.stats(), text.strip()
    states = sorted(states_named(state), key=_ORDER.index)
    queues = {name: it for name, it in sorted(stats.queues.items()) if queue in ("", name)}
    counts = sum((Counter(it.counts) for it in queues.values()), Counter[State]())
    names, total = sorted({*core.catalog.queues, *stats.queues}), sum(counts[it] for it in states)
    page = JobPage(stats.now, {each: counts[each] for each in _ORDER}, names, total)
    reason = Explainer(core).reason
    if text and (found := job_records.find(core.store, text)):
        page.jobs = [preview(found, reason(found))]
        return page
    (start, start_cursor), limit, matches = _read_cursor(after), ScanLimit(), _matcher(text)
    for each, name in ((s, name) for s in states for name, it in queues.items() if it.count(s)):
        if (position := (_ORDER.index(each), name)) < start:
            continue
        cursor = start_cursor if position == start else None
        for job in limit.scan(core.store, name, each, cursor):
            cursor = job.at, job.id
            page.jobs += [preview(job, reason(job))] if matches(job) else []
            if len(page.jobs) == _ROWS:
                break
        if (len(page.jobs) == _ROWS or limit.reached) and limit.scanned < total:
            page.next = dump([position, cursor])
            break
    page.looked = limit.scanned
    return page


def _read_cursor(text: str) -> tuple[_Position, Cursor | None]:
    try:
        position, cursor = msgspec.json.decode(
            text or '[[0, ""], null]', type=tuple[_Position, Cursor | None]
        )
        if cursor and not (0 <= cursor[0] < 10**11 and cursor[1].isprintable()):
            raise ValueError
    except ValueError:
        raise InvalidArguments("after= must be the `next` of an earlier answer.") from None
    return position, cursor


def _matcher(text: str) -> Callable[[StoredJob], bool]:
    path, is_argument, wanted = (part.strip() for part in text.partition("="))
    if not is_argument:
        return lambda job: text.lower() in job.name.lower() or job.id.startswith(text)
    if any(map(is_secret, names := path.split("."))):
        raise InvalidArguments(f"{path!r:.60} is named like a secret, so it can't be searched.")

    def matches(job: StoredJob) -> bool:
        try:
            arguments = msgspec.json.decode(showable(job.payload))
        except (ValueError, RecursionError):
            return False
        # A masked value must not match, or a search could confirm a guess at it.
        return has_value(arguments) and has_value(masked(arguments))

    def has_value(value: Any) -> bool:
        for name in names:
            if not isinstance(value, dict) or name not in value:
                return False
            value = value[name]
        if isinstance(value, str):
            return value == wanted.strip("\"'")
        is_scalar = not isinstance(value, dict | list)  # A container may have a secret inside.
        return is_scalar and msgspec.json.encode(value) == wanted.lower().encode()

    return matches
