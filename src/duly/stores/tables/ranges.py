"""The scans of an index that cover a queue's state, or a lane, from one job to another."""

from duly.model.jobs import State
from duly.stores.tables.transaction import END_OF_TIME, PageQuery

Key = tuple[int, str]  # A job's `at` and id.


def page_queries(
    where: tuple[str, State] | str,
    now: int,
    after: Key | None,
    end: Key | None,
    limit: int,
    backwards: bool,
) -> list[PageQuery]:
    """For the jobs beyond `after`, up to and including `end`. Their results need sorting.

    Not every index scan can start or stop at a pair of values, so the jobs that share their `at`
    with either of those get a scan of their own.
    """
    low, high = (end, after) if backwards else (after, end)
    queries = []
    for place, first, last in _spans(where, now):
        for at in {key[0] for key in (after, end) if key and first <= key[0] <= last}:
            after_id, end_id = (key[1] if key and key[0] == at else None for key in (after, end))
            queries.append(PageQuery(place, at, at, after_id, limit, backwards, end_id))
        first = max(first, low[0] + 1) if low else first
        last = min(last, high[0] - 1) if high else last
        if first <= last:
            queries.append(PageQuery(place, first, last, None, limit, backwards))
    return queries


def _spans(
    where: tuple[str, State] | str, now: int
) -> list[tuple[tuple[str, str] | str, int, int]]:
    if isinstance(where, str):
        return [(where, 0, END_OF_TIME)]
    queue, state = where
    if state is State.READY:
        return [((queue, "ready"), 0, END_OF_TIME), ((queue, "scheduled"), 0, now)]
    return [((queue, state.value), now + 1 if state is State.SCHEDULED else 0, END_OF_TIME)]
