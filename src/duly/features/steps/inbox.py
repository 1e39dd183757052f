"""Where a job's unread signals are kept, and the records that keep a wake-up from being missed.

A job blocks only if its `revision` is still what it read with its signals, and each sender
changes that. So either the job sees the signal, or the sender sees that the job is blocked.
"""

from typing import NamedTuple

from msgspec import Struct

from duly.model.changes import Put
from duly.model.ids import new_id
from duly.model.keys import HAS_STEPS, SAVED, SIGNAL_LANE, WAIT_ENDS
from duly.stores.records import dump

_LARGEST_INLINE = 1000  # Senders read every unread signal, so a larger value is kept apart.
APART = "*"  # Stands for such a value.


class Signal(NamedTuple):
    key: str
    name: str
    order: int  # The microsecond at which it was sent, or just after the signal before.
    value: str  # Or `APART`, if it is at `value_key`.

    @property
    def sent(self) -> float:
        return self.order // 1000 / 1000

    @property
    def value_key(self) -> str:
        return value_key(self.key)

    @property
    def id(self) -> str:
        return self.key.rpartition("\t")[2]


class WakeUp(Struct, omit_defaults=True):
    """Asks for a job to be unblocked, if it is in this lane."""

    job: str
    lane: str
    token: str
    queue: str = ""  # Given for a time-out, which the autoscaler must foresee.


def value_key(signal_key: str) -> str:
    return signal_key.replace("/inbox/", "/value/", 1)


def job_of(key: str) -> str:
    """Whose signal or journal record this is."""
    return key.removeprefix(SAVED).partition("/")[0]


def prefix_of(job_id: str) -> str:
    return f"{SAVED}{job_id}/inbox/"


def revision_key(job_id: str) -> str:
    return prefix_of(job_id) + "revision"  # It sorts before the signals, so it is read first.


def lane_of(job_id: str, name: str) -> str:
    return f"{SIGNAL_LANE}{job_id}/{name}"


def signals_in(job_id: str, records: dict[str, str]) -> list[Signal]:
    """In the order that they were sent."""
    start, signals = prefix_of(job_id) + "signal\t", []
    for key, value in records.items():
        if key.startswith(start):
            _, order, name, _ = key.split("\t")
            signals.append(Signal(key, name, int(order), value))
    return signals


def new_signal(job_id: str, name: str, order: int, value: str) -> list[Put]:
    """Its keys are new, so a caller's transaction locks nothing that a worker needs."""
    signal = Signal(f"{prefix_of(job_id)}signal\t{order:017}\t{name}\t{new_id()}", name, order, "")
    if len(value) <= _LARGEST_INLINE:
        return [Put(signal.key, value, awaited=True)]
    return [Put(signal.key, APART, awaited=True), Put(signal.value_key, value)]


def revised(job_id: str) -> list[Put]:
    return [Put(HAS_STEPS + job_id, token := new_id()), Put(revision_key(job_id), token)]


def wake_up_key(job_id: str, at: float) -> str:
    return f"{WAIT_ENDS}{round(at * 1000):013}/{job_id}"


def time_out(job_id: str, name: str, queue: str, at: float) -> Put:
    return Put(
        wake_up_key(job_id, at), dump(WakeUp(job_id, lane_of(job_id, name), new_id(), queue))
    )


def wake_up(job_id: str, name: str, now: float) -> Put:
    it = WakeUp(job_id, lane_of(job_id, name), new_id())
    return Put(f"{wake_up_key(job_id, now)}/{it.token}", dump(it))
