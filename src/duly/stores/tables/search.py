"""One step of a search among jobs, bounded in the jobs that it tests and in the bytes it reads."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from duly.model.jobs import State, StoredJob
from duly.model.terms import Term, matcher
from duly.stores.protocol import STEP_BYTES, SearchStep, fitting
from duly.stores.tables.ranges import Key, page_queries
from duly.stores.tables.transaction import PageQuery, Reader

_MOST_CANDIDATES = 500
_MOST_LOADS = 16  # Of `STEP_BYTES` each.


def search_step(
    db: Reader,
    where: tuple[str, State] | str,
    terms: Sequence[Term],
    after: Key | None,
    backwards: bool,
    width: int,
) -> SearchStep:
    """It covers about `width` jobs, or fewer if many match or are large."""

    def up_to(end: Key | None, limit: int) -> list[PageQuery]:
        return page_queries(where, db.now, after, end, limit, backwards)

    ends = {key: query for query in up_to(None, width) for key in db.keys(query, skip=width - 1)}
    end = (max if backwards else min)(ends, default=None)
    queries = (replace(query, terms=terms) for query in up_to(end, _MOST_CANDIDATES))
    candidates = [row for query in queries for row in db.page(query, sizes=True)]
    candidates = sorted(candidates, reverse=backwards)[:_MOST_CANDIDATES]
    jobs, tested = _load(db, candidates, terms)
    if tested < len(candidates) or tested == _MOST_CANDIDATES:
        end = candidates[tested - 1][:2]
    looked = _count(db, up_to(end, width), ends.get(end) if end else None)
    return SearchStep(jobs, looked, (end[0] / 1000, end[1]) if end else None)


def _count(db: Reader, queries: Sequence[PageQuery], full: PageQuery | None) -> int:
    """The scan that set the step's end is known to be `full`, so its parts are not counted."""
    if full is None:
        return sum(map(db.count_page, queries))
    others = [q for q in queries if q.where != full.where or not full.first <= q.first <= full.last]
    return full.limit + sum(map(db.count_page, others))


def _load(
    db: Reader, candidates: Sequence[tuple[int, str, Any]], terms: Sequence[Term]
) -> tuple[list[StoredJob], int]:
    """The jobs among the first candidates that have the terms, and how many were tested."""
    jobs: list[StoredJob] = []
    has_terms, tested, loaded = matcher(terms), 0, 0
    for _ in range(_MOST_LOADS):
        if loaded >= STEP_BYTES or not (rest := candidates[tested:]):
            break
        ids = [job_id for _, job_id, _ in rest[: fitting((row[2] for row in rest), STEP_BYTES)]]
        found = {job.id: job for job in db.find_matching(ids, terms)}
        for job in filter(None, map(found.get, ids)):
            loaded += len(text := f"{job.name}\n{job.meta}\n".encode() + job.payload)
            if has_terms(text):
                jobs.append(job)
        tested += len(ids)
    return jobs, tested
