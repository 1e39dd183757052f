"""Cancelling a job, and reading its progress, from outside its worker.

A job on a broker can be neither seen nor deleted, so a tombstone stops it when a worker receives
it. It reads as cancelled before then only if it is known to be waiting still: every worker that its
queue has had since it was sent has answered or stopped cleanly, and none lists it as delivered.
"""

import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import msgspec

from duly.brokers import delivered, job_records
from duly.brokers.combined import CombinedStats
from duly.brokers.handoff import hand_off_first
from duly.brokers.registry import REDELIVERED_WITHIN, Brokers, announced_routes
from duly.features import statistics
from duly.features.history.reading import record_of
from duly.features.steps.closing import close_if_over
from duly.model.errors import Error
from duly.model.ids import is_broker_id, made_at, may_belong_to
from duly.model.jobs import ENDED, Cancellation, Progress, State, storable
from duly.model.keys import OUTBOX_LANE, PROGRESS, TOMBSTONES_VERSION
from duly.model.routes import split
from duly.runtime.operations import Blocking, Operation
from duly.stores.cancel import cancel_stored
from duly.stores.protocol import Store
from duly.stores.requests import (
    read_record,
    store_operation,
)
from duly.stores.workers import live_workers

ANSWER_WITHIN = 5.0
_POLL = 0.02
_SEARCHED, _BATCH = 100, 10


@store_operation
def progress_of(job_id: str) -> Operation[Progress | None]:
    text = yield from read_record(PROGRESS + job_id)
    return None if text is None else msgspec.json.decode(text, type=Progress)


@store_operation
def cancel(
    job_id: str, reason: str, force: bool, brokers: CombinedStats | None = None
) -> Operation[bool]:
    """Says whether the job was unfinished, in which case it ends as cancelled.

    One that went by a broker may be impossible to find. Then it says no, and still bars its start.
    """
    if not is_broker_id(job_id):
        return (yield from _cancel_with_children(job_id, reason, force))
    job = yield from job_records.find.operation(job_id)
    if job.state in ENDED if job else (yield from record_of.operation(job_id)):
        return False
    if job and job.version and not job.lane.startswith(OUTBOX_LANE):
        return (yield from _cancel_with_children(job_id, reason, force))
    stop = partial(_cancel_message, job_id, job.queue if job else None, reason, force, brokers)
    return bool((yield Blocking(stop, seconds=2 * ANSWER_WITHIN)))


def _cancel_with_children(job_id: str, reason: str, force: bool) -> Operation[bool]:
    """A scheduler would cancel them too, but some might start first."""
    if was_unfinished := (yield from cancel_stored.operation(job_id, reason, force)):
        yield from close_if_over(job_id)
    return was_unfinished


def _cancel_message(
    job_id: str,
    queue: str | None,
    reason: str,
    force: bool,
    brokers: CombinedStats | None,
    store: Store,
) -> bool:
    request = Cancellation(storable(str(reason), 1000), force)
    is_stopped = _stop_message(store, brokers.brokers if brokers else None, job_id, queue, request)
    if not (job := store.job(job_id)):
        return is_stopped
    if job.lane.startswith(OUTBOX_LANE) and not is_stopped:
        return False  # It was sent on and has run, and its relay is about to delete this row.
    if cancel_stored(store, job_id, reason, force):
        if job.lane.startswith(OUTBOX_LANE):  # Most likely it was never sent, so this may lapse.
            job_records.put_tombstone(store, job_id, request)
        return True
    # The worker that found its tombstone may have been first.
    return bool((job := job_records.find(store, job_id)) and job.state is State.CANCELLED)


def _stop_message(
    store: Store, brokers: Brokers | None, job_id: str, queue: str | None, request: Cancellation
) -> bool:
    """Says whether it was stopped in time. If the store has it by now, the caller cancels that.

    `queue` is known if it has a receipt or a row in the outbox. Either would go once it had ended.
    """
    sent_at, has_record = made_at(job_id), queue is not None
    names = [] if queue is None else [queue]
    if brokers and not has_record:
        names = [*brokers.queues, *announced_routes(store, brokers.queues)]
    likely = [name for name in names if may_belong_to(job_id, name)] or names
    # Before the tombstone, which makes a worker take the job off its broker.
    may_wait = has_record or any(brokers and _may_hold(store, brokers, it, job_id) for it in likely)
    tombstone = job_records.put_tombstone(store, job_id, request)
    queues = {split(name)[0] for name in likely}
    answers, is_from_all = _await_workers(store, queues) if brokers else (set(), False)
    # Before the lists, since a worker drops its report as it writes its last one.
    is_complete = is_from_all and _lists_are_complete(store, queues, sent_at, answers)
    if any(delivered.is_listed(store, name, job_id) for name in names):
        job_records.drop_tombstone(store, job_id, tombstone)
        return False
    if not has_record:
        # Read after the lists, since a cutoff is written before the ids behind it are dropped.
        cutoffs = [store.now() - delivered.KEPT, *(delivered.cutoff(store, it) for it in likely)]
        may_wait &= sent_at >= max(cutoffs)
        if brokers and may_wait and not is_complete:
            if not answers:  # Otherwise a worker will soon receive whatever is at the front.
                _search(store, brokers, likely, job_id)
            return False
    return may_wait and job_records.confirm_tombstone(store, job_id, tombstone)


def _await_workers(store: Store, queues: Collection[str]) -> tuple[set[str], bool]:
    """The ids of the reports that have seen the tombstone, and whether every worker has one.

    A worker that has answered will not start the job, and has listed all that it ran.
    """
    until, versions = time.monotonic() + ANSWER_WITHIN, set[str | None]()
    silent, answers = _serving(store, queues), set[str]()
    while silent:
        if time.monotonic() > until:
            return answers, silent.isdisjoint(_serving(store, queues))
        versions.add(store.record(TOMBSTONES_VERSION))  # Each from now on includes it.
        reports = [it for it in delivered.reports(store, queues) if it.heard in versions]
        answers |= {it.id for it in reports}
        silent -= {it.worker for it in reports}
        time.sleep(_POLL if silent else 0)
    return answers, True


def _lists_are_complete(
    store: Store, queues: Collection[str], since: float, answered: Collection[str]
) -> bool:
    """Not if a worker has been killed since then, or was of a release that keeps no lists."""
    reports = delivered.reports(store, queues)
    if any(it.id not in answered and it.until >= since for it in reports):
        return False
    return all(statistics.all_listed(store, queue, since) for queue in queues)


def _search(store: Store, brokers: Brokers, names: Collection[str], job_id: str) -> None:
    """Moves the first messages to the store. If the job is among them, it ends as cancelled."""
    for name in names:
        with suppress(Error):  # It may only be allowed to send. Then the answer stays no.
            for _ in range(0, _SEARCHED, _BATCH):
                is_found = job_records.find(store, job_id)
                if is_found or not _take(store, brokers, name, _BATCH, job_id):
                    break


def _may_hold(store: Store, brokers: Brokers, name: str, job_id: str) -> bool:
    queue, address = split(name)
    try:
        depth = brokers.of(queue).depth(address)
        if depth.count or depth.redriven:
            return True
        is_uncounted = depth.lags and time.time() - made_at(job_id) < REDELIVERED_WITHIN
        return is_uncounted and bool(_take(store, brokers, name, 1, job_id))
    except Error:
        return True  # What workers have listed must decide alone.


def _take(store: Store, brokers: Brokers, name: str, count: int, job_id: str) -> list[float]:
    # An answer is not worth moving a job's only copy to a store that could lose it.
    store.require_durable()
    # If the job was delivered before, it may have run, so finding it proves nothing.
    return hand_off_first(
        store, brokers, name, count, lambda it: not (it.repeated and it.message.id == job_id)
    )


def _serving(store: Store, queues: Collection[str]) -> set[str]:
    workers = live_workers(store.stats())
    return {name for name, it in workers.items() if any(queue in queues for queue in it.queues)}
