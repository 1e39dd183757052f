"""History on PostgreSQL.

A row for each entry would cost a busy worker too much, so entries that are written together share
rows. A row's key is a prefix of all its ids, and one that few other ids have:

- the whole id, if it has only one;
- its stem, which is all but the last two letters, and which jobs that are enqueued together share;
- its moment, which is the 32 ms in which it was made, for jobs that were enqueued one by one.

So a job's entries are under one of three keys.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from duly.model.batches import batches
from duly.model.changes import Append, Group
from duly.model.errors import InvalidArguments
from duly.model.ids import made_at
from duly.model.terms import Term
from duly.stores.clock import to_milliseconds
from duly.stores.history import Extent, History, HistoryStep
from duly.stores.postgres.terms import containing
from duly.stores.protocol import STEP_BYTES, fitting
from duly.stores.records import dump
from duly.stores.sql.transaction import MOST_IDS
from duly.stores.tables.terms import matching_lines
from duly.stores.tables.transaction import END_OF_TIME

Placed = tuple[int, Append]  # With the position of its group.

_STEM, _MOMENT, _MILLISECOND = slice(-2), slice(8), slice(9)
_YEAR = 365 * 86400
_ROW_BYTES = 1900  # PostgreSQL would compress a larger row, and fit fewer than four in a page.
_TRIMMED_ROWS = 5000
_STEP_ROWS = (
    500  # A step of a search ends after this many rows that match, are large or are sampled.
)
_SAMPLED = 64  # About one row is sampled for every so many entries.

# OFFSET 0 keeps the planner from merging a query with the one around it.
_READ = """SELECT written, number, lines
    FROM jsonb_to_recordset(CAST(? AS text)::jsonb) AS asked (key text, parts text[]), LATERAL (
        SELECT written, number, lines FROM $history WHERE key = asked.key COLLATE "C"
            AND EXISTS (SELECT FROM unnest(parts) AS part WHERE strpos(lines, part) > 0)
        OFFSET 0) AS found"""
_IN_RANGE = "FROM $history WHERE written >= ? AND (written, number) < (?, ?)"
# The sample bounds a step that finds nothing, and says how far it came. To count every row instead
# would add a third to its time.
_IS_SAMPLED = f"number % {_SAMPLED} < entries"
_SEARCH = f"""SELECT written, number, {_IS_SAMPLED}, CASE WHEN {{test}} THEN lines END
    {_IN_RANGE} AND ({_IS_SAMPLED} OR size > {2 * _ROW_BYTES} OR {{test}})
    ORDER BY written DESC, number DESC LIMIT {_STEP_ROWS}"""
_EXTENT = """SELECT coalesce(max(dropped) + 1, min(oldest)),
    coalesce(sum(entries), 0)::bigint, coalesce(sum(size), 0)::bigint FROM $history_counts"""


class _Entry(Struct, array_like=True):
    id: str


_decode_entry = msgspec.json.Decoder(_Entry).decode


class PostgresHistory(History):
    def __init__(self, rows: Callable[..., Sequence[Any]], call: Callable[..., bytes]) -> None:
        self._rows = rows
        self._call = call

    def read(self, ids: Sequence[str]) -> dict[str, list[bytes]]:
        found = defaultdict(list)
        for some in batches([it for it in dict.fromkeys(ids) if "\0" not in it], MOST_IDS):
            wanted = set(some)
            for *_, lines in sorted(self._rows(_READ, dump(_look_ups(some)))):
                for entry in lines.encode().split(b"\n"):
                    if (job_id := _decode_entry(entry).id) in wanted:
                        found[job_id].append(entry)
        return dict(found)

    def search(
        self, terms: Sequence[Term], since: float = 0, until: float | None = None, after: str = ""
    ) -> HistoryStep:
        start = END_OF_TIME if until is None else to_milliseconds(until), END_OF_TIME
        start = min(start, _place(after)) if after else start
        bounds = to_milliseconds(since), *start
        test, values = containing(["lines"], terms)
        rows = self._rows(_SEARCH.format(test=test), *values, *bounds, *values)
        found = [(lines or "").encode() for *_, lines in rows]
        found = found[: fitting(map(len, found), STEP_BYTES)]
        entries = matching_lines(b"\n".join(filter(None, reversed(found))), terms)[::-1]
        if len(found) == len(rows) < _STEP_ROWS:
            [(looked,)] = self._rows(f"SELECT sum(entries) {_IN_RANGE}", *bounds)
            return HistoryStep(entries, looked or 0, None)
        written, number, *_ = rows[len(found) - 1]
        looked = _SAMPLED * sum(is_sampled for _, _, is_sampled, _ in rows[: len(found)])
        return HistoryStep(entries, looked, f"{written}-{number}")

    def extent(self) -> Extent:
        [(since, entries, size)] = self._rows(_EXTENT)
        return Extent(since and since / 1000, entries, size, self.limit)

    def trim(self, before: float) -> bool:
        values = to_milliseconds(before), self.limit, _TRIMMED_ROWS
        return self._call("trim_history", *values) == b"true"


def history_rows(groups: Sequence[Group]) -> Iterator[tuple[str, list[int], bytes]]:
    """The rows for what these groups append: a key, the group of each line, and the lines."""
    for key, appends in _by_key(groups).items():
        places: list[int] = []
        entries: list[bytes] = []
        size = 0
        for place, append in appends:
            size += len(append.entry) + 1
            if size > _ROW_BYTES and entries:
                yield key, places, b"\n".join(entries)
                places, entries, size = [], [], len(append.entry) + 1
            places.append(place)
            entries.append(append.entry)
        yield key, places, b"\n".join(entries)


def _by_key(groups: Sequence[Group]) -> dict[str, list[Placed]]:
    by_stem: dict[str, list[Placed]] = defaultdict(list)
    for place, group in enumerate(groups):
        for change in group:
            if type(change) is Append:
                by_stem[change.id[_STEM]].append((place, change))
    alone: dict[str, list[str]] = defaultdict(list)
    for appends in by_stem.values():
        if len(appends) == 1:
            job_id = appends[0][1].id
            alone[job_id[_MOMENT]].append(job_id)
    moments = {moment for moment, ids in alone.items() if _were_made_one_by_one(ids)}
    by_key: dict[str, list[Placed]] = defaultdict(list)
    for key, appends in by_stem.items():
        if len(appends) == 1:
            job_id = appends[0][1].id
            key = job_id[_MOMENT] if job_id[_MOMENT] in moments else job_id
        by_key[key] += appends
    return by_key


def _were_made_one_by_one(ids: Sequence[str]) -> bool:
    """If not, any number of ids may begin as these do: a bulk enqueue's, or another system's."""
    return len({it[_MILLISECOND] for it in ids}) > 1 and abs(made_at(ids[0]) - time.time()) < _YEAR


def _look_ups(ids: Sequence[str]) -> list[dict[str, object]]:
    """Each key that these ids may be under, with a part of each that JSON never escapes."""
    parts = defaultdict(list)
    for job_id in ids:
        part = max(re.split(r"[^\w-]", job_id, flags=re.ASCII), key=len)
        for key in {job_id, job_id[_STEM], job_id[_MOMENT]}:
            parts[key].append(part)
    return [{"key": key, "parts": some} for key, some in parts.items()]


def _place(after: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", after)):
        raise InvalidArguments(
            f"{after[:40]!r} is not a place in this store's history. Start the search again."
        )
    return int(found[1]), int(found[2])
