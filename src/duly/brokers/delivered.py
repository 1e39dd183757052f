"""Which jobs have left their broker, so that a cancel can tell one that waits from one that ran.

A broker delivers roughly in order, so only the ids near a queue's front are kept. Those well behind
it are dropped, and a cutoff stands for them all.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec import Struct

from duly.model.changes import Drop, Put
from duly.model.ids import is_broker_id, made_at, may_belong_to, new_id
from duly.model.keys import DELIVERED, DELIVERED_CUTOFF, DELIVERED_REPORT
from duly.stores.protocol import JobStore, RecordStore
from duly.stores.records import dump, parse

KEPT = 14 * 86400
_DISORDER = 600.0  # How many seconds out of order a job may be delivered.
_TRIM_EVERY = 60.0
_SPAN = 32  # The seconds of ids that share a prefix.
_TAIL = 8  # An id's last letters are enough to tell it from the others of its span.


class Report(Struct):
    """Says that a worker's lists are up to date. One that outlives its worker shows a gap."""

    id: str  # A worker that restarts may have the same name.
    worker: str
    queues: list[str]
    until: float = 0  # Unless it is renewed, the worker is gone by then.
    heard: str | None = None  # It has acted on this version of the tombstones.

    def put(self) -> Put:
        return Put(DELIVERED_REPORT + self.id, dump(self), KEPT)

    def drop(self) -> Drop:
        return Drop(DELIVERED_REPORT + self.id)


def reports(store: RecordStore, queues: Collection[str]) -> list[Report]:
    found = (parse(key, text, Report) for key, text in store.all_records(DELIVERED_REPORT).items())
    return [it for it in found if it and any(queue in queues for queue in it.queues)]


def entries(queue: str, ids: Iterable[str]) -> list[Put]:
    tails: dict[str, list[str]] = defaultdict(list)
    for job_id in filter(is_broker_id, ids):
        tails[_prefix(queue, made_at(job_id))].append(job_id[-_TAIL:])
    return [Put(prefix + new_id(), " ".join(them), KEPT) for prefix, them in tails.items()]


def is_listed(store: RecordStore, queue: str, job_id: str) -> bool:
    pages = store.record_pages(_prefix(queue, made_at(job_id)), size=200)
    return any(job_id[-_TAIL:] in tails for page in pages for tails in page.values())


def cutoff(store: RecordStore, queue: str) -> float:
    """Jobs that were enqueued before this are no longer listed, and are taken to have left."""
    return float(store.record(DELIVERED_CUTOFF + queue) or 0)


def may_remain(store: JobStore, queues: Iterable[str], job_id: str) -> bool:
    """Whether the id is of one of these queues, and nothing shows that its job has left it."""
    sent_at, likely = made_at(job_id), [it for it in queues if may_belong_to(job_id, it)]
    if not likely or any(is_listed(store, queue, job_id) for queue in likely):
        return False
    # Read after the lists, since a cutoff is written before the ids behind it are dropped.
    return sent_at >= max(store.now() - KEPT, min(cutoff(store, queue) for queue in likely))


def trim(store: RecordStore, queue: str, front: float) -> None:
    """`front` is when a job that has just been delivered was enqueued."""
    old, new = store.record(DELIVERED_CUTOFF + queue), front - _DISORDER
    if new < float(old or 0) + _TRIM_EVERY:
        return
    if store.apply([Put(DELIVERED_CUTOFF + queue, f"{new:.3f}", KEPT, expect=old)]):
        first_kept = _prefix(queue, new)
        for page in store.record_pages(f"{DELIVERED}{queue}/", size=100):
            if stale := [Drop(key) for key in page if key < first_kept]:
                store.apply(stale)
            if len(stale) < len(page):
                return


def _prefix(queue: str, moment: float) -> str:
    return f"{DELIVERED}{queue}/{max(0, int(moment // _SPAN)):010}/"
