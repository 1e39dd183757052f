"""Forwarding the unread signals of jobs that have left the source, each exactly once.

Their job may be running at the destination, and may take a signal as soon as it is there. So a
receipt goes with each, which tells a later move to delete it at the source and not send it again.
"""

from collections.abc import Iterator, Sequence

from duly.admin.moving import saved
from duly.admin.moving.records import LockedStore
from duly.admin.moving.stages import pages_of
from duly.features.steps import inbox
from duly.features.steps.waking import Waker
from duly.model.batches import batches
from duly.model.changes import Drop, Group, Put
from duly.model.keys import FORWARDED, HAS_STEPS, SIGNAL_LANE
from duly.model.steps import journal_prefix
from duly.stores.protocol import PAGE, RecordStore

_AT_ONCE = 20  # Each may take 1 MB.


def forward(source: LockedStore, destination: LockedStore, ids: Sequence[str]) -> None:
    # Read first. A signal that comes later changes its job's token, and `stragglers` finds that.
    tokens = source.store.read_records([HAS_STEPS + job_id for job_id in ids])
    for some in batches(_unread(source.store, ids), _AT_ONCE):
        values = source.store.read_records([it.value_key for it in some if it.value == inbox.APART])
        now, groups = destination.store.now(), list[Group]()
        for signal in some:
            job_id, value = inbox.job_of(signal.key), values.get(signal.value_key)
            receipt = Put(f"{FORWARDED}{source.id}/{signal.id}", signal.key)
            puts = [
                Put(signal.key, signal.value),
                *([Put(signal.value_key, value)] if value else []),
            ]
            groups.append([*puts, receipt, inbox.wake_up(job_id, signal.name, now)])
        destination.apply(groups)
        delete_forwarded(source, destination)
    source.apply(
        [
            [Drop(key, token), Drop(inbox.revision_key(key.removeprefix(HAS_STEPS)))]
            for key, token in tokens.items()
        ]
    )


def delete_forwarded(source: LockedStore, destination: LockedStore) -> None:
    if receipts := destination.store.all_records(f"{FORWARDED}{source.id}/"):
        keys = [it for key in receipts.values() for it in (key, inbox.value_key(key))]
        source.apply([[Drop(key)] for key in keys])
        destination.apply([[Drop(key)] for key in receipts])


def stragglers(source: LockedStore, destination: LockedStore) -> Iterator[list[str]]:
    """The jobs that have moved, and were sent a signal at the source as they left."""
    wake_due(source)
    for page in source.store.record_pages(HAS_STEPS, size=PAGE):
        ids = {key.removeprefix(HAS_STEPS) for key in page}
        if gone := ids - {job.id for job in source.store.read([*ids])}:
            moved = [job.id for job in destination.store.read([*gone])]
            journals = saved.pages_under(source.store, map(journal_prefix, moved))
            # A job with a journal here is not one that this release has moved.
            if found := {*moved} - {inbox.job_of(key) for some in journals for key in some}:
                yield sorted(found)


def wake_due(end: LockedStore) -> None:
    """A signal that was sent in a transaction is not listed with its job until this is done."""
    waker = Waker(end.store)
    while waker.step() <= 0:
        pass


def restore_wake_ups(end: LockedStore, ids: Sequence[str]) -> None:
    """A signal or a time-out that came while its job was on the way has woken nothing."""
    for page in pages_of(end, ids):
        waiting = {job.id: job for job in page if job.lane.startswith(SIGNAL_LANE)}
        lanes, now = {job.lane for job in waiting.values()}, end.store.now()
        signalled = {(inbox.job_of(it.key), it.name) for it in _unread(end.store, [*waiting])}
        puts = [inbox.wake_up(*it, now) for it in signalled if inbox.lane_of(*it) in lanes]
        puts += [
            inbox.time_out(job_id, name, waiting[job_id].queue, at)
            for job_id, name, at in saved.time_outs(end.store, waiting)
            if inbox.lane_of(job_id, name) in lanes
        ]
        end.apply([[put] for put in {put.key: put for put in puts}.values()])


def _unread(store: RecordStore, ids: Sequence[str]) -> Iterator[inbox.Signal]:
    for page in saved.pages_under(store, map(inbox.prefix_of, ids)):
        for job_id in dict.fromkeys(map(inbox.job_of, page)):
            yield from inbox.signals_in(job_id, page)
