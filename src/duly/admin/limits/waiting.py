"""The jobs that one key of one limit holds back, a page at a time."""

import re
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec import Struct

from duly.admin.job_details import JobPreview, preview
from duly.admin.limits.key_values import Values, values_in
from duly.admin.limits.listing import LimitStatus, bare_status
from duly.admin.limits.usage import Key, Usage
from duly.admin.pagination import BAD_CURSOR
from duly.client.core import Core
from duly.model.batches import batches
from duly.model.errors import InvalidArguments
from duly.model.jobs import StoredJob
from duly.stores.protocol import Cursor
from duly.stores.records import dump

_ROWS, _PAGE_BYTES = 50, 2**20


class WaitingJobs(Struct):
    now: float
    limit: LimitStatus
    key: Values | None  # None if no job is left to show it.
    in_use: int
    jobs: list[JobPreview]
    next: str | None


def waiting_jobs(core: Core, limit: str, digest: str, after: str = "") -> WaitingJobs:
    usage, now = Usage(core.store, core.definitions), core.store.now()
    declared, key = usage.named(limit), Key(limit, digest)
    if not re.fullmatch("[0-9a-f]{32}" if declared.limit.key else "", digest):
        raise InvalidArguments("key= must be the `id` of one of this limit's keys.")
    usage.count([key])
    jobs, rows, values, last = _held(usage, key, now, after), [], None, None
    for job in islice(jobs, _ROWS):
        rows.append(preview(job))
        values = values or values_in(job, core.definitions[job.name], declared.limit.key)
        last = job.lane, job.at, job.id
    rows.sort(key=lambda row: row.due)
    more = dump(last) if next(jobs, None) else None
    return WaitingJobs(now, bare_status(declared), values, usage.in_use[key], rows, more)


def _held(usage: Usage, key: Key, now: float, after: str) -> Iterator[StoredJob]:
    """A lane at a time."""
    first, cursor = _position(after)
    if key in usage.holding(first):
        yield from _due(usage, first, cursor, now)
    for page in usage.lanes_of(key, first) if usage.in_use[key] else ():
        for lanes in batches([lane for lane, due in page.items() if due <= now], usage.batch_size):
            usage.count(each for lane in lanes for each in usage.keys_of(lane))
            for lane in lanes:
                if key in usage.holding(lane):
                    yield from _due(usage, lane, None, now)


def _due(usage: Usage, lane: str, after: Cursor | None, now: float) -> Iterator[StoredJob]:
    while page := usage.store.scan(lane, after, _ROWS + 1, load=_PAGE_BYTES):
        yield from (job for job in page if job.at <= now)
        if (after := (page[-1].at, page[-1].id))[0] > now:
            return


def _position(after: str) -> tuple[str, Cursor | None]:
    if not after:
        return "", None
    try:
        lane, at, job_id = msgspec.json.decode(after, type=tuple[str, float, str])
    except ValueError:
        raise InvalidArguments(BAD_CURSOR) from None
    if not (lane.count(" ") >= 3 and 0 <= at < 10**11 and (lane + job_id).isprintable()):
        raise InvalidArguments(BAD_CURSOR)
    return lane, (at, job_id)
