"""Reading, searching and trimming the history. Writes add to it in sql/history.sql."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from duly.model.batches import batches
from duly.model.terms import Term
from duly.stores.clock import to_milliseconds
from duly.stores.history import Extent, History, HistoryStep
from duly.stores.postgres.history_rows import ROW_BYTES, keys_of
from duly.stores.postgres.terms import containing
from duly.stores.protocol import STEP_BYTES, fitting
from duly.stores.records import dump
from duly.stores.sql.transaction import MOST_IDS
from duly.stores.tables.history import bad_cursor, entries_of
from duly.stores.tables.terms import matching_lines
from duly.stores.tables.transaction import END_OF_TIME

_TRIMMED_ROWS = 5000
_STEP_ROWS = 500  # A step of a search ends after so many that match, are large or are sampled.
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
    {_IN_RANGE} AND ({_IS_SAMPLED} OR size > {ROW_BYTES + 500} OR {{test}})
    ORDER BY written DESC, number DESC LIMIT {_STEP_ROWS}"""
_EXTENT = """SELECT coalesce(max(dropped) + 1, min(oldest)),
    coalesce(sum(entries), 0)::bigint, coalesce(sum(size), 0)::bigint FROM $history_counts"""


class PostgresHistory(History):
    def __init__(self, rows: Callable[..., Sequence[Any]], call: Callable[..., bytes]) -> None:
        self._rows = rows
        self._call = call

    def read(self, ids: Sequence[str]) -> dict[str, list[bytes]]:
        found: dict[str, list[bytes]] = {}
        for some in batches([it for it in ids if "\0" not in it], MOST_IDS):
            rows = sorted(self._rows(_READ, dump(_look_ups(some))))
            found |= entries_of(some, (lines.encode() for *_, lines in rows))
        return found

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


def _look_ups(ids: Sequence[str]) -> list[dict[str, object]]:
    """Each key that these ids may be under, with a part of each that JSON never escapes."""
    parts = defaultdict(list)
    for job_id in ids:
        part = max(re.split(r"[^\w-]", job_id, flags=re.ASCII), key=len)
        for key in keys_of(job_id):
            parts[key].append(part)
    return [{"key": key, "parts": some} for key, some in parts.items()]


def _place(after: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", after)):
        raise bad_cursor(after)
    return int(found[1]), int(found[2])
