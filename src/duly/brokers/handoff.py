"""Handing a broker's message off to the store. It is written first, and acknowledged second.

From then on it is a job like any other, so retries and dead letters need no code for brokers.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from msgspec import UNSET, Struct

from duly.brokers import delivered
from duly.brokers.job_records import tombstone
from duly.brokers.protocol import Delivery
from duly.brokers.registry import Brokers
from duly.model.changes import Drop, Group, Insert, Move, Remove
from duly.model.finalizers import finalizers_of
from duly.model.jobs import CRASHES_TO_DIE, VANISHED, Cancellation, Failure, State, read_meta
from duly.model.keys import OUTBOX_LANE, SENT, STEPS_DELETED, TOMBSTONE
from duly.model.routes import split
from duly.stores.cancel import cancel_stored
from duly.stores.protocol import JobStore

HANDED_OFF_VERSION = 2  # An insert and a move, as for any job that has been claimed once.
_UNTIL_MOVED = 10.0  # Should the move never come, the job is due after this long.
_REDRIVEN = "The broker set it aside, since it was delivered too often and never finished."
_HIDDEN_FOR, _BATCH, _TIME_LIMIT = 10.0, 10, 3.0  # For messages that no worker has asked for.


class Handoff(Struct, gc=False):
    delivery: Delivery
    queue: str
    owner: str = ""  # Who is running it.
    redriven: bool = False
    is_done: bool = False  # It has run to its end, so a cancel comes too late.


def hand_off(store: JobStore, messages: Sequence[Handoff], now: float) -> None:
    """Once it returns, the store has each one's job, or has ended it. It is safe to repeat."""
    # A group's lane is in order of due time, so each gets a millisecond of its own.
    grouped = [it for it in messages if it.delivery.message.group]
    due_times = {it.delivery.message.id: now + n / 1000 for n, it in enumerate(grouped)}
    cancels: dict[str, Cancellation] = {}
    while messages:
        groups, firsts = list[Group](), []
        for it in messages:
            job_id = it.delivery.message.id
            firsts.append(len(groups))
            groups += _groups(it, now, due_times.get(job_id, 0), cancels.get(job_id))
        applied = store.apply_each(groups)
        refused = [it for it, first in zip(messages, firsts, strict=True) if not applied[first]]
        messages = _still_missing(store, refused, cancels)
    for job_id, cancel in cancels.items():
        cancel_stored(store, job_id, cancel.reason, cancel.force)
        store.apply([Drop(TOMBSTONE + job_id)])
    time.sleep(len(grouped) / 1000)


def hand_off_first(
    store: JobStore,
    brokers: Brokers,
    name: str,
    count: int,
    wanted: Callable[[Delivery], bool] | None = None,
    redriven: bool = False,
) -> list[float]:
    """Receives messages only to hand them off, and returns when each was sent.

    With `redriven`, they come from the broker's dead-letter queue, and become dead letters.
    """
    queue, address = split(name)
    transport, sent, until = brokers.of(queue), list[float](), time.monotonic() + _TIME_LIMIT
    with closing(
        transport.redriven(_HIDDEN_FOR) if redriven else transport.sampler(_HIDDEN_FOR, address)
    ) as receiver:
        for _ in range(0, min(count, 1000), _BATCH):
            if time.monotonic() > until:
                break
            if not (got := [*receiver.receive(min(count, _BATCH)), *receiver.rest()]):
                break
            if not (got := [it for it in got if not wanted or wanted(it)]):
                continue
            hand_off(store, [Handoff(it, name, redriven=redriven) for it in got], store.now())
            brokers.poller(name).invalidate()
            receiver.ack(got)
            if listed := delivered.entries(name, [it.message.id for it in got]):
                store.apply(listed)
            sent += [min(it.message.enqueued, it.stored_at or math.inf) for it in got]
    return sent


def _groups(it: Handoff, now: float, due: float, cancel: Cancellation | None) -> list[Group]:
    message = it.delivery.message
    meta, enqueued = read_meta(message.meta), min(message.enqueued, now)
    meta.cancel = cancel
    if it.redriven:  # A worker makes it dead, since only the app's code knows what follows that.
        meta.crashes = CRASHES_TO_DIE
        meta.add_failure(Failure(now, "crash", _REDRIVEN))
    elif it.delivery.repeated and not it.owner:
        meta.crashes, meta.vanished = meta.crashes + 1, meta.vanished + 1
        meta.add_failure(Failure(now, "crash", f"Crashed: {VANISHED}", 1))
    insert = Insert(
        message.id,
        it.queue,
        message.job,
        bytes(message.arguments),
        at=due,
        priority=message.priority,
        tenant=message.tenant,
        lane=meta.group,
        meta=meta.dump(),
        finalizers=finalizers_of(message.id, meta),
        enqueued=enqueued,
    )
    uncancelled = [] if cancel else [Drop(TOMBSTONE + message.id, UNSET if it.is_done else None)]
    unfinished = Drop(STEPS_DELETED + message.id, None)
    groups: list[Group] = [[insert, Drop(SENT + message.id), unfinished, *uncancelled]]
    if it.owner:
        insert.at = now + _UNTIL_MOVED
        groups.append([Move(message.id, 1, State.RUNNING, enqueued - now, owner=it.owner)])
    return groups


def _still_missing(
    store: JobStore, refused: list[Handoff], cancels: dict[str, Cancellation]
) -> list[Handoff]:
    ids = [it.delivery.message.id for it in refused]
    found = {job.id: job for job in store.read(ids)} if ids else {}
    ended = store.read_records([STEPS_DELETED + job_id for job_id in ids]) if ids else {}
    refused = [it for it in refused if STEPS_DELETED + it.delivery.message.id not in ended]
    for it in refused:
        job_id = it.delivery.message.id
        if not it.is_done and (cancel := tombstone(store, job_id, or_pending=True)):
            cancels[job_id] = cancel
        # The relay that sent it is about to delete this one.
        if (job := found.get(job_id)) and job.lane.startswith(OUTBOX_LANE):
            store.apply([Remove(job_id, found.pop(job_id).version)])
    return [it for it in refused if it.delivery.message.id not in found]
