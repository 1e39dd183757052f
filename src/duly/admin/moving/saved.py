"""Reading, copying and deleting what jobs have saved, a little at a time."""

from collections.abc import Iterable, Iterator, Sequence

from duly.admin.moving.records import LockedStore
from duly.features.steps import inbox
from duly.model.batches import batches
from duly.model.changes import Drop, DropAll, Put
from duly.model.finalizers import children_lane, children_revised
from duly.model.ids import new_id
from duly.model.keys import HAS_STEPS, STEPS_ENDED
from duly.model.steps import Kind, Saved, journal_prefix
from duly.stores.protocol import PAGE, RecordStore
from duly.stores.records import parse

# A record may take 1 MB. Most jobs have only a few, so the first read is of many jobs.
_JOBS_AT_ONCE, _FIRST_RECORDS, _RECORDS_AT_ONCE = 25, 8, 50


def with_steps(store: RecordStore, ids: Iterable[str]) -> set[str]:
    """By their records, since the last release drops the flag from a job's metadata."""
    found = (store.read_records([HAS_STEPS + it for it in some]) for some in batches(ids, 500))
    return {key.removeprefix(HAS_STEPS) for some in found for key in some}


def pages_under(store: RecordStore, prefixes: Iterable[str]) -> Iterator[dict[str, str]]:
    for some in batches(prefixes, _JOBS_AT_ONCE):
        firsts = store.records_under(some, _FIRST_RECORDS)
        yield {key: text for page in firsts for key, text in page.items()}
        for prefix, page in zip(some, firsts, strict=True):
            if len(page) == _FIRST_RECORDS:
                yield from store.record_pages(prefix, next(reversed(page)), _RECORDS_AT_ONCE)


def _calls(store: RecordStore, ids: Iterable[str], kind: Kind) -> Iterator[tuple[str, Saved]]:
    for page in pages_under(store, (f"{journal_prefix(it)}{kind}\t" for it in ids)):
        for key, text in page.items():
            if saved := parse(key, text, Saved):
                yield inbox.job_of(key), saved


def gathers(store: RecordStore, ids: Iterable[str]) -> list[tuple[str, Saved]]:
    """Each job, with the state of each of its gathers that still has children."""
    return [(job_id, it) for job_id, it in _calls(store, ids, "gather") if it.part == "state"]


def time_outs(store: RecordStore, ids: Iterable[str]) -> list[tuple[str, str, float]]:
    """The job, the signal's name and the deadline of each `receive` that has not ended."""
    deadlines, ended = {}, set()
    for job_id, it in _calls(store, ids, "receive"):
        if it.part == "result":
            ended.add((job_id, it.step))
        elif it.until is not None:
            deadlines[job_id, it.step] = it.until
    return [
        (job, step.name, at) for (job, step), at in deadlines.items() if (job, step) not in ended
    ]


def copy_journals(source: LockedStore, destination: LockedStore, ids: Sequence[str]) -> None:
    destination.apply([[Put(HAS_STEPS + job_id, new_id())] for job_id in ids])
    for page in pages_under(source.store, map(journal_prefix, ids)):
        destination.apply([[Put(key, text)] for key, text in page.items()])


def remove_journals(source: LockedStore, destination: LockedStore, ids: Sequence[str]) -> None:
    """With the records that they name. Signals stay until they are forwarded."""
    flows = [state.flow for _, state in gathers(source.store, ids)]
    for some in batches(flows, PAGE):
        # With every child blocked, a count is of those that the parent has yet to start.
        counts = source.store.read_records([*map(children_lane, some)])
        destination.apply([[Put(key, count)] for key, count in counts.items()])
    keys = [
        *map(children_lane, flows),
        *(children_revised(flow, "").key for flow in flows),
        *{inbox.wake_up_key(job_id, at) for job_id, _, at in time_outs(source.store, ids)},
        *(STEPS_ENDED + job_id for job_id in ids),
    ]
    source.apply([[Drop(key)] for key in keys])
    source.apply([[DropAll(journal_prefix(job_id))] for job_id in ids])
