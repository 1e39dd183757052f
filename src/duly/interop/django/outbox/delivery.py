"""Delivers rows' jobs to the store or a broker once, however many relays try.

Each write carries a marker: a record that must be absent. It outlives the job, so a relay that
comes later is refused even if the job has run and left nothing behind.
"""

import time
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress

from msgspec import Struct
from msgspec.structs import replace

from duly.brokers.job_records import receipt
from duly.client import events, signals
from duly.client.core import Core
from duly.features.entries import Entry
from duly.features.unique import has_keys, store_entries
from duly.features.workflows.keys import flow_and_shape, key_in
from duly.features.workflows.records import number_of, step_id
from duly.interop.django.outbox.rows import Body, Row
from duly.model.changes import Drop, Insert, Put
from duly.model.errors import InvalidArguments
from duly.model.ids import new_id
from duly.model.jobs import read_meta
from duly.model.keys import DJANGO_DUPLICATE_OF, DJANGO_RELAYED
from duly.runtime.logs import logger

_DUPLICATE_TTL = 86400
_MARKER_TTL = 400 * 86400
# Once the row is gone, only a relay that read it earlier can try again, and that relay gives up
# after `READ_TTL`. The rest is a margin, for one that is frozen just as it writes.
READ_TTL, _MARKER_TTL_AFTER_DELETE = 60, 900
_SENDING, _SENDING_TTL = "sending", 15
_CLOCKS_AGREE = 0.05


class LoadedRow(Struct):
    row: Row
    body: Body

    @property
    def marked_ids(self) -> list[str]:
        """Jobs with keys are stored one by one, so each needs a marker of its own."""
        entries = self.body.entries
        return [entry.insert.id for entry in entries] if has_keys(entries) else [self.row.key]


def set_times(core: Core, batch: Sequence[LoadedRow]) -> None:
    """Makes each job's age, delay and expiry count from its enqueue, on the store's clock."""
    before, now, after = time.time(), core.store.now(), time.time()
    ahead = max(now - after, 0) + min(now - before, 0)
    ahead = ahead if abs(ahead) > _CLOCKS_AGREE else 0
    for loaded in batch:
        enqueued = min(loaded.row.created + ahead, now)
        for insert in (entry.insert for entry in loaded.body.entries):
            if not loaded.row.group or loaded.row.broker_queue:
                insert.enqueued = enqueued
                continue
            # A group runs in order of due time. Dated by the store as they arrive, its jobs
            # keep their order whatever the clocks of those who enqueued them said.
            if insert.delay:
                insert.at, insert.delay = max(insert.at, enqueued + insert.delay), 0
            if (meta := read_meta(insert.meta)).expires is not None:
                meta.expires = round(meta.expires - (now - enqueued), 3)
                insert.meta = meta.dump()


def destination(core: Core, loaded: LoadedRow) -> tuple[str, bool, bool]:
    """Rows for which this is equal can be delivered together."""
    queue = loaded.row.broker_queue if loaded.row.broker_queue in core.brokers.queues else ""
    return queue, has_keys(loaded.body.entries), bool(loaded.body.signal)


def deliver(core: Core, batch: Sequence[LoadedRow]) -> list[LoadedRow]:
    """Returns those that have arrived, now or before. Another relay is sending any others."""
    core.store.require_durable()
    broker_queue, keyed, are_signals = destination(core, batch[0])
    if broker_queue:
        return _send(core, batch)
    if are_signals:
        for loaded in batch:
            if loaded.body.signal and not has_arrived(core, loaded, loaded.row.key):
                signals.send_committed(core, loaded.body.signal, [_marker(loaded.row.key)])
    elif keyed:
        _store_keyed(core, [entry for loaded in batch for entry in loaded.body.entries])
    else:
        groups = [[_marker(loaded.row.key), *_changes(loaded)] for loaded in batch]
        applied = core.store.apply_each(groups)
        _announce(core, compress(batch, applied))
        stored = zip(batch, applied, strict=True)
        return [loaded for loaded, is_stored in stored if is_stored or _is_settled(core, loaded)]
    return list(batch)


def expire_markers(core: Core, batch: Sequence[LoadedRow]) -> None:
    """Shortens the markers' lives. Call it only once the rows' deletion has committed."""
    ids = [job_id for loaded in batch for job_id in loaded.marked_ids]
    core.store.apply([_marker(job_id, _MARKER_TTL_AFTER_DELETE, fresh=False) for job_id in ids])


def has_arrived(core: Core, loaded: LoadedRow, job_id: str) -> bool:
    marked = job_id if job_id in loaded.marked_ids else loaded.row.key
    return not (core.store.record(DJANGO_RELAYED + marked) or _SENDING).startswith(_SENDING)


def original_of(core: Core, job_id: str) -> str:
    """The id of the earlier job that this one was a duplicate of, or else its own."""
    # The marker names it first, until the other record is written.
    marker, lasting = (
        core.store.record(prefix + job_id) for prefix in (DJANGO_RELAYED, DJANGO_DUPLICATE_OF)
    )
    original = (lasting or marker or job_id).partition(" ")[0]
    flow_id, _, number = job_id.rpartition("-")
    is_step = flow_id and number.isdecimal()
    if is_step and (first := core.store.record(DJANGO_DUPLICATE_OF + step_id(flow_id, 0))):
        return step_id(first.rpartition("-")[0], number_of(job_id))
    return job_id if original == _SENDING else original


def _is_settled(core: Core, loaded: LoadedRow) -> bool:
    """For a row that was refused. It was relayed before, or is a workflow whose key is taken."""
    if not (key := key_in(loaded.body.records)) or has_arrived(core, loaded, loaded.row.key):
        return True
    if not (value := core.store.record(key.key)):
        return False  # The key has just lapsed, so the next try starts the workflow.
    (ours, shape), (first, first_shape) = flow_and_shape(key.value), flow_and_shape(value)
    ttl = (key.ttl or 0) + _DUPLICATE_TTL
    records = [_marker(loaded.row.key), _leading(ours, first, ttl)]
    if shape == first_shape:  # Its first step's record stands for all of its steps.
        records.append(_leading(step_id(ours, 0), step_id(first, 0), ttl))
    core.store.apply(records)
    return True


def _store_keyed(core: Core, entries: Sequence[Entry]) -> None:
    """Equal unique jobs are merged first, or one could end before the next was found equal."""
    store, firsts, kept, merged = core.store, dict[object, Entry](), [], []
    # One that an earlier relay stored may have run before its equal was committed.
    is_new = cache(lambda job_id: store.record(DJANGO_RELAYED + job_id) is None)
    for entry in entries:
        insert = entry.insert
        marked = replace(entry, idempotency=(_marker(insert.id), *entry.idempotency))
        if entry.unique and not entry.idempotency and read_meta(insert.meta).expires is None:
            identity = entry.unique[0].key, entry.enqueued_by, insert.delay, insert.at
            if identity in firsts and is_new(firsts[identity].insert.id):
                merged.append((entry, firsts[identity]))
                continue
            firsts[identity] = marked
        kept.append(marked)
    inserted = store_entries(store, kept, (), core.definitions)  # Each id is now its original's.
    events.fire(core, events.enqueued(core, (it.insert for it in kept if it.insert.id in inserted)))
    records = [_marker(entry.insert.id, fresh=False) for entry, _ in merged]
    records += [_redirect(core, entry, first.id) for entry, first in merged]
    records += [_redirect(core, entry, entry.id) for entry in kept if entry.id != entry.insert.id]
    if records:
        store.apply(records)


def _redirect(core: Core, entry: Entry, original: str) -> Put:
    """The record that leads a duplicate's handle to the job that was stored instead."""
    insert, job = entry.insert, core.definitions.get(entry.insert.name)
    wait = max(insert.delay, insert.at - time.time(), read_meta(insert.meta).due_by)
    ttl = wait + ((job and job.keep) or 0) + _DUPLICATE_TTL
    return _leading(insert.id, original, ttl)


def _leading(duplicate: str, original: str, ttl: float) -> Put:
    return Put(DJANGO_DUPLICATE_OF + duplicate, f"{original} {time.time() + ttl:.0f}", ttl)


def _send(core: Core, batch: Sequence[LoadedRow]) -> list[LoadedRow]:
    """A broker's write can't carry a marker, so one is taken before it and completed after."""
    store, token = core.store, f"{_SENDING} {new_id()}"
    arrived, ours, busy = [], [], set()
    for loaded in batch:
        key = DJANGO_RELAYED + loaded.row.key
        if loaded.row.group in busy:
            continue
        if store.apply([Put(key, token, _SENDING_TTL, expect=None), *_receipts(core, loaded)]):
            ours.append(loaded)
        elif has_arrived(core, loaded, loaded.row.key):
            arrived.append(loaded)
        elif loaded.row.group:
            busy.add(loaded.row.group)
    if not ours:
        return arrived
    markers = [_marker(loaded.row.key, fresh=False) for loaded in ours]
    try:
        core.brokers.send(store, [entry.insert for loaded in ours for entry in loaded.body.entries])
    except Exception as error:
        if not isinstance(error, InvalidArguments) or len(ours) > 1:
            store.apply_each([[Drop(marker.key, token)] for marker in markers])
            raise
        logger.warning(
            f"The job {ours[0].row.key} will run from the store, not its broker. {error}"
        )
        store.apply([replace(markers[0], expect=token), *_changes(ours[0])])
    else:
        store.apply(markers)
    _announce(core, ours)
    return arrived + ours


def _announce(core: Core, stored: Iterable[LoadedRow]) -> None:
    """Of all the relays that read a row, only the one that stored it calls the hooks."""
    inserts = (entry.insert for loaded in stored for entry in loaded.body.entries)
    events.fire(core, events.enqueued(core, inserts))


def _receipts(core: Core, loaded: LoadedRow) -> list[Put]:
    jobs = [(it.insert, core.definitions.get(it.insert.name)) for it in loaded.body.entries]
    return [receipt(job, loaded.row.created) for job, known in jobs if not known or known.keep]


def _changes(loaded: LoadedRow) -> list[Put | Insert]:
    return [*loaded.body.records, *(entry.insert for entry in loaded.body.entries)]


def _marker(job_id: str, ttl: float = _MARKER_TTL, fresh: bool = True) -> Put:
    marker = Put(DJANGO_RELAYED + job_id, f"{job_id} {time.time() + ttl:.0f}", ttl)
    return replace(marker, expect=None) if fresh else marker
