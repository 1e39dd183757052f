"""`send`: giving a job a signal, and waking it if it waits for that."""

from typing import NamedTuple

from duly.features.steps import inbox, waking
from duly.model.changes import Drop, Move, Put
from duly.model.errors import InvalidArguments, JobEnded, Unavailable
from duly.model.jobs import State, StoredJob
from duly.model.keys import MOVER
from duly.model.steps import MOST_UNREAD
from duly.runtime import logs
from duly.runtime.operations import Operation
from duly.stores.protocol import ALL
from duly.stores.requests import ReadPrefixes, ReadTime, Write, apply, read_job


class Prepared(NamedTuple):
    job_id: str
    name: str
    signal: list[Put]
    wake_up: Put

    @property
    def records(self) -> list[Put]:
        """For a caller's transaction. A scheduler wakes the job after the commit."""
        return [*self.signal, self.wake_up]


def prepare(job_id: str, name: str, value: str) -> Operation[Prepared]:
    [records] = yield ReadPrefixes((inbox.prefix_of(job_id),), ALL)
    unread = inbox.signals_in(job_id, records)
    if len(unread) >= MOST_UNREAD:
        raise InvalidArguments(
            f"The signal {name!r} was not sent: job {job_id} has {MOST_UNREAD:,} unread, which is "
            "the limit. Check that it is running, and that it receives signals of those names."
        )
    now: float = yield ReadTime()
    order = max(round(now * 1000) * 1000, unread[-1].order + 1 if unread else 0)
    signal = inbox.new_signal(job_id, name, order, value)
    return Prepared(job_id, name, signal, inbox.wake_up(job_id, name, now))


def deliver(it: Prepared, job: StoredJob | None, durable: bool) -> Operation[None]:
    """`job` is as it was read before the signal was prepared."""
    if job and job.lane == inbox.lane_of(job.id, it.name):
        unblock = Move(job.id, job.version, State.READY, 0)
        if (yield Write([[unblock, *it.signal]], durable))[0]:
            return
    yield Write([[*inbox.revised(it.job_id), *it.records]], durable)
    try:
        is_woken = yield from waking.wake({it.wake_up.key: it.wake_up.value}, 0, are_revised=True)
        if job and job.version and not is_woken and not (yield from read_job(job.id)):
            yield from _take_back(it)
    except Unavailable as error:  # To raise would have the caller send it twice.
        logs.warning("a signal is stored, and a worker will wake its job", error=str(error))


def _take_back(it: Prepared) -> Operation[None]:
    """Its job has gone. That is no loss if the job took it first, or if a move will forward it."""
    if (yield from apply([Drop(MOVER, None), *(Drop(put.key, put.value) for put in it.signal)])):
        raise JobEnded(
            f"The signal {it.name!r} was not sent: job {it.job_id} has just ended, "
            "or has been moved to another store."
        )
