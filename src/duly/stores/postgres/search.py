"""One step of a search of the jobs, tested in the server."""

from collections.abc import Sequence
from itertools import takewhile

from duly.model.jobs import State
from duly.model.terms import Term
from duly.stores.clock import to_milliseconds
from duly.stores.postgres.terms import Condition, either, has_all, in_bytes, in_text
from duly.stores.protocol import STEP_BYTES, Cursor, SearchStep, fitting
from duly.stores.sql.transaction import UNEXPIRED, Transaction
from duly.stores.tables.transaction import END_OF_TIME

_TESTED_BYTES = 2**23
_ROW_BYTES = 200  # Reading a row takes about as long as testing this much.
_MOST_ROWS = 1000

# A payload's length is known without fetching it. Once the step has tested enough, rows are
# returned untested, so that the limit ends the scan.
_STEP = f"""SELECT at, id, size, looked, is_last, is_match FROM (
    SELECT at, id, size, looked, is_last, spent,
        CASE WHEN spent - size - {_ROW_BYTES} < {_TESTED_BYTES} THEN {{test}} END AS is_match
    FROM (
        SELECT *, row_number() OVER so_far AS looked, lead(at) OVER so_far IS NULL AS is_last,
            sum(size + {_ROW_BYTES}) OVER so_far AS spent
        FROM (
            SELECT at, id, name, trail, payload, octet_length(payload) + octet_length(trail) AS size
            FROM ({{ranges}}) AS ranges ORDER BY {{order}}) AS ordered
        WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)) AS summed
) AS tested WHERE spent >= {_TESTED_BYTES} OR is_last OR is_match LIMIT {_MOST_ROWS}"""


def search_step(
    db: Transaction,
    where: tuple[str, State] | str,
    terms: Sequence[Term],
    after: Cursor | None,
    backwards: bool,
) -> SearchStep:
    test, ranges = has_all(terms, _in_job), _ranges(db.now, where, after, backwards)
    sql = _STEP.format(
        test=test.sql,
        ranges=" UNION ALL ".join(it.sql for it in ranges),
        order="at DESC, id DESC" if backwards else "at, id",
    )
    rows = db.rows(sql, *test.values, *(value for it in ranges for value in it.values))
    rows = list(takewhile(lambda row: row[-1] is not None, rows))
    rows = rows[: fitting((size * is_match for _, _, size, *_, is_match in rows), STEP_BYTES)]
    if not rows:
        return SearchStep([], 0, None)
    jobs = list(db.find_jobs([job_id for _, job_id, *_, is_match in rows if is_match]))
    jobs.sort(key=lambda job: (job.at, job.id), reverse=backwards)
    at, job_id, _, looked, is_last, _ = rows[-1]
    return SearchStep(jobs, looked, None if is_last else (at / 1000, job_id))


def _in_job(term: Term) -> Condition:
    return either(in_bytes("payload", term), in_text("name", term), in_text("trail", term))


def _ranges(
    now: int, where: tuple[str, State] | str, after: Cursor | None, backwards: bool
) -> list[Condition]:
    """A query for each range of an index that has such jobs."""

    def between(first: int, last: int, place: str, *values: str) -> Condition:
        # The scan is given one place to start, since of two it might take the earlier.
        start: tuple[int, str] = (last + 1, "") if backwards else (first, "")
        if after:
            start = (min if backwards else max)(start, (to_milliseconds(after[0]), after[1]))
        bounds = "(at, id) < (?, ?) AND at >= ?" if backwards else "(at, id) > (?, ?) AND at <= ?"
        sql = f"SELECT * FROM $jobs WHERE {place} AND {bounds} AND {UNEXPIRED}"
        return Condition(sql, (*values, *start, first if backwards else last, now))

    if isinstance(where, str):
        return [between(0, END_OF_TIME, "lane <> '' AND lane = ?", where)]
    queue, state = where
    of_state = "state <> '' AND queue = ? AND state = ?"
    first = now + 1 if state is State.SCHEDULED else 0
    stored = between(first, END_OF_TIME, of_state, queue, state.value)
    if state is State.READY:
        return [stored, between(0, now, of_state, queue, "scheduled")]
    return [stored]
