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

_Line = tuple[int, str, bytes]  # The position of its group, its id, and the entry.

_STEM, _MOMENT, _MILLISECOND = slice(-2), slice(8), slice(9)
_YEAR = 365 * 86400
_ROW_BYTES = 3950  # Two such rows fit in a page, and PostgreSQL would compress a larger one.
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


def history_rows(groups: Sequence[Group]) -> Iterator[tuple[str, Sequence[int], bytes]]:
    """The rows for what these groups append: a key, the group of each line, and the lines."""
    for key, appends in _by_key(groups).items():
        places, _, entries = zip(*appends, strict=True)
        most = _ROW_BYTES // (max(map(len, entries)) + 1) or 1
        for start in range(0, len(entries), most):
            yield key, places[start : start + most], b"\n".join(entries[start : start + most])


def _by_key(groups: Sequence[Group]) -> dict[str, list[_Line]]:
    by_stem: dict[str, list[_Line]] = defaultdict(list)
    for place, group in enumerate(groups):
        for change in group:
            if type(change) is Append:
                by_stem[change.id[_STEM]].append((place, change.id, change.entry))
    by_key = {stem: lines for stem, lines in by_stem.items() if len(lines) > 1}
    by_moment: dict[str, list[_Line]] = defaultdict(list)
    for line, *others in by_stem.values():
        if not others:
            by_moment[line[1][_MOMENT]].append(line)
    for moment, lines in by_moment.items():
        if _were_made_one_by_one([job_id for _, job_id, _ in lines]):
            by_key.setdefault(moment, []).extend(lines)
        else:
            for line in lines:
                by_key.setdefault(line[1], []).append(line)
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
