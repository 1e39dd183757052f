"""Searching and counting the jobs that only history still knows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from duly.admin.search.query import Query
from duly.admin.search.values import terms_in
from duly.model.history import Record, parse_record
from duly.model.jobs import State
from duly.model.terms import Term, matcher
from duly.stores.protocol import Store

MOST_COUNTED = 10_000
_MOST_CUT_COUNTED = 50
_CLOCK_SKEW = 5.0  # A worker dates a record, and the store dates its entry.
_BATCH, _CUT_IN_BATCH = 200, 5


class Step(NamedTuple):
    start: str
    records: list[Record]
    looked: int
    is_last: bool


def steps(
    store: Store, query: Query, since: float = 0, until: float | None = None, after: str = ""
) -> Iterator[Step]:
    """The records that may match, newest first. `until` bounds when they were written.

    The query's own end can't, since a dead letter's record is written only when it is deleted.
    """
    has_terms = matcher(terms := query.terms(sees_ids=True))
    terms = terms + terms_in(query.queue)
    if len(query.states) == 1 and query.states[0] is not State.DONE:  # Nearly all are done.
        terms.insert(0, Term(f'"{query.states[0]}"'))
    since = max(since, query.since, _CLOCK_SKEW) - _CLOCK_SKEW
    start: str | None = after
    while start is not None:
        step = store.history.search(terms, since, until, start)
        records = [
            record
            for entry in step.entries
            if (record := parse_record(entry))
            and (not query.conditions or has_terms(_searched_part(record, entry)))
            and query.may_match(record)
        ]
        yield Step(start, records, step.looked, step.next is None)
        start = step.next


def _searched_part(record: Record, entry: bytes) -> bytes:
    """The store also tests the queue and the worker, so `within_5_seconds` passes for a 5."""
    return f"{record.id} {record.name} ".encode() + entry[entry.index(record.arguments) :]


def batches(records: Sequence[Record]) -> Iterator[list[Record]]:
    """Few enough to look up at once. A job whose record was cut may have a megabyte stored."""
    batch: list[Record] = []
    cut = 0
    for record in records:
        batch.append(record)
        cut += record.extras.cut
        if len(batch) == _BATCH or cut == _CUT_IN_BATCH:
            yield batch
            batch, cut = [], 0
    if batch:
        yield batch


def not_stored(store: Store, records: Sequence[Record]) -> list[Record]:
    stored = {job.id for job in store.read([it.id for it in records])} if records else set()
    return [it for it in records if it.id not in stored]


def latest(store: Store, records: Sequence[Record]) -> list[Record]:
    """Those that no later record of the same job has replaced."""
    entries = store.history.read([it.id for it in records]) if records else {}
    last = {it.id: it for each in entries.values() for it in map(parse_record, each) if it}
    return [it for it in records if last.get(it.id, it) == it]


def count(store: Store, queue: str) -> tuple[Counter[State], bool]:
    """How many ended in each state and are no longer stored, and whether there may be more."""
    states: dict[str, State] = {}
    looked = cut = 0
    for step in steps(store, Query(states=(State.DONE, State.CANCELLED), queue=queue)):
        may_be_stored = []
        for record in step.records:
            if record.was_kept:
                may_be_stored.append(record)
            else:
                states[record.id] = State.DONE
        for batch in batches(may_be_stored):
            states |= {it.id: it.state for it in not_stored(store, batch)}
            if (cut := cut + sum(it.extras.cut for it in batch)) > _MOST_CUT_COUNTED:
                return Counter(states.values()), True
        if (looked := looked + step.looked) >= MOST_COUNTED and not step.is_last:
            return Counter(states.values()), True
    return Counter(states.values()), False
