"""Which job fills each of a child's slots, and until when, in memory shared with its supervisor.

The supervisor can read it even while a job holds the child's GIL, and it costs no message. Each
field has one writer. Times are by the monotonic clock, which a machine's processes share.
"""

import math
import mmap
import os
import struct
import time
from enum import IntEnum
from typing import NamedTuple

from duly.model.history import LogLine
from duly.worker import slot_logs

# A job's step on the event loop counts as blocking the others for what it takes beyond this.
LONG_STEP = 0.01
NO_SLOT = -1  # For a step that is not a running async job's.


class Place(IntEnum):
    THREAD = 0
    LOOP = 1
    PROCESS = 2


class Thread(NamedTuple):
    native_id: int  # As the kernel knows it. In a process slot, the process id.
    ident: int  # As Python does.


class RunningJob(NamedTuple):
    slot: int
    job_id: str
    version: int
    place: Place
    thread: Thread
    started: float
    deadline: float  # With the time that other jobs cost it added on.


class Begun(NamedTuple):
    """The last run in a slot, which may have ended."""

    name: str
    version: int
    place: Place
    started: float
    seconds: float
    log: list[LogLine]  # Not yet masked.


class LoopStep(NamedTuple):
    slot: int
    since: float


class StepOwner(NamedTuple):
    """The job that left code on the loop, if any did, and the loop's thread."""

    name: str
    job_id: str
    thread: Thread


# The header: how long the event loop has been blocked in all, and the step that it is in.
_BLOCKED, _STEP, _HEADER = struct.Struct("d"), struct.Struct("qd"), struct.Struct("dqd")
_OWNER = struct.Struct("800s64sQQ")  # Follows it, for the last step that had no slot.
# A slot begins with what its executor writes: the job's name and id, its version, place and
# thread, the loop's blocked time that is not owed to it, its start, its deadline and its end.
_JOB, _END = struct.Struct("800s64sQQQQdddd"), struct.Struct("dd")
_STOP = struct.Struct("Qd")  # From the dispatcher: whether it must stop, and if forced, since when.
_WAITED = struct.Struct("dd")  # From the supervisor: the run's start, and its wait for the GIL.
_SOFT = struct.Struct("d")  # From a process slot: when its job's soft time-out comes.
_SLOT = struct.Struct("800x64sQQQQddd8xQddd8x")
_STOP_AT, _WAITED_AT = _JOB.size, _JOB.size + _STOP.size
_SOFT_AT = _WAITED_AT + _WAITED.size
_NOT_OWED_AT, _DEADLINE_AT = _JOB.size - 4 * 8, _JOB.size - 2 * 8
_DRAINING_AT = _HEADER.size + _OWNER.size  # From the dispatcher: a byte, padded to a word.
_FIRST_SLOT_AT = _DRAINING_AT + 8
_NO_DEADLINE = bytes(8)


class RunningJobs:
    def __init__(self, descriptor: int, slots: int) -> None:
        self.slots = slots
        size = _offset(slots) + slots * slot_logs.SLOT_SIZE
        if not os.fstat(descriptor).st_size:
            os.ftruncate(descriptor, size)
        self._memory = mmap.mmap(descriptor, size)
        self.logs = slot_logs.SlotLogs(self._memory, _offset(slots))
        self._loop_blocked = 0.0

    def set(
        self,
        slot: int,
        name: str,
        job_id: str,
        version: int,
        place: Place,
        thread: Thread,
        started: float,
        deadline: float,
    ) -> None:
        job = name.encode(), job_id.encode(), version, place, *thread
        _JOB.pack_into(self._memory, _offset(slot), *job, self._loop_blocked, started, deadline, 0)

    def clear(self, slot: int, ended: float) -> None:
        _END.pack_into(self._memory, _offset(slot) + _DEADLINE_AT, 0, ended)

    def add_log_line(self, slot: int, started: float, number: int, line: LogLine) -> None:
        # A thread or a fork that a job left behind may log when another job has the slot.
        if _JOB.unpack_from(self._memory, _offset(slot))[-3] == started:
            self.logs.add(slot, started, number, line)

    def set_stop(self, slot: int, must_stop: bool, forced_at: float = 0) -> None:
        _STOP.pack_into(self._memory, _offset(slot) + _STOP_AT, must_stop, forced_at)

    def must_stop(self, slot: int) -> bool:
        return bool(_STOP.unpack_from(self._memory, _offset(slot) + _STOP_AT)[0])

    def is_forced(self, slot: int) -> bool:
        return bool(_STOP.unpack_from(self._memory, _offset(slot) + _STOP_AT)[1])

    def set_soft_deadline(self, slot: int, deadline: float) -> None:
        """Before the job is `set`, and only for one in a process slot."""
        _SOFT.pack_into(self._memory, _offset(slot) + _SOFT_AT, deadline)

    def soft_deadline(self, slot: int) -> float:
        return float(_SOFT.unpack_from(self._memory, _offset(slot) + _SOFT_AT)[0])

    def set_draining(self, is_draining: bool) -> None:
        self._memory[_DRAINING_AT] = is_draining

    def is_draining(self) -> bool:
        return bool(self._memory[_DRAINING_AT])

    def add_gil_wait(self, job: RunningJob, seconds: float) -> None:
        at = _offset(job.slot) + _WAITED_AT
        started, waited = _WAITED.unpack_from(self._memory, at)
        total = seconds + (waited if started == job.started else 0)
        # Copied in, since packing in place would show a reader zeros in between.
        self._memory[at : at + _WAITED.size] = _WAITED.pack(job.started, total)

    def begin_step(self, slot: int, now: float) -> None:
        _STEP.pack_into(self._memory, _BLOCKED.size, slot, now)

    def end_step(self, slot: int, seconds: float) -> None:
        """A long step delays every job on the loop but its own."""
        if (blocked := seconds - LONG_STEP) > 0:
            self._loop_blocked += blocked
            self._memory[: _BLOCKED.size] = _BLOCKED.pack(self._loop_blocked)
            if slot != NO_SLOT:
                at = _offset(slot) + _NOT_OWED_AT
                [not_owed] = _BLOCKED.unpack_from(self._memory, at)
                self._memory[at : at + 8] = _BLOCKED.pack(not_owed + blocked)
        _STEP.pack_into(self._memory, _BLOCKED.size, 0, 0)

    def loop_step(self) -> LoopStep | None:
        step = LoopStep(*_STEP.unpack_from(self._memory, _BLOCKED.size))
        return step if step.since else None

    def set_step_owner(self, name: str, job_id: str, thread: Thread) -> None:
        owner = _OWNER.pack(name.encode(), job_id.encode(), *thread)
        self._memory[_HEADER.size : _DRAINING_AT] = owner

    def step_owner(self) -> StepOwner:
        name, job_id, *thread = _OWNER.unpack_from(self._memory, _HEADER.size)
        return StepOwner(_text(name), _text(job_id), Thread(*thread))

    def last_begun(self) -> dict[str, Begun]:
        """Each slot's last job, by id. One that has ended may not have had its outcome stored."""
        rows = [_JOB.unpack_from(self._memory, _offset(slot)) for slot in range(self.slots)]
        now, found = time.monotonic(), {}
        # In order of their starts, since a job that was retried may be in two slots.
        for slot, row in sorted(enumerate(rows), key=lambda it: it[1][-3]):
            name, job_id, version, place, *_, started, _, ended = row
            if job_id[0]:
                run = started, (ended or now) - started, self.logs.read(slot, started)
                found[_text(job_id)] = Begun(_text(name), version, Place(place), *run)
        return found

    def name_at(self, slot: int) -> str:
        return _text(_JOB.unpack_from(self._memory, _offset(slot))[0])

    def entry(self, slot: int) -> RunningJob | None:
        job_id, version, place, native_id, ident, not_owed, started, deadline, *rest = (
            _SLOT.unpack_from(self._memory, _offset(slot))
        )
        if not (deadline and job_id[0]):  # It is empty, or in the middle of a write.
            return None
        _, forced_at, waited_in, waited = rest
        if waited_in == started:
            deadline += waited
        if place == Place.LOOP:
            blocked, stepping, since = _HEADER.unpack_from(self._memory)
            deadline += blocked - not_owed
            if since and stepping != slot:
                deadline += max(0, time.monotonic() - since - LONG_STEP)
        deadline, thread = min(deadline, forced_at or math.inf), Thread(native_id, ident)
        return RunningJob(slot, _text(job_id), version, Place(place), thread, started, deadline)

    def entries(self) -> list[RunningJob]:
        first, memory = _offset(0) + _DEADLINE_AT, self._memory
        starts = range(first, _offset(self.slots), _SLOT.size)
        filled = [n for n, at in enumerate(starts) if memory[at : at + 8] != _NO_DEADLINE]
        return [job for job in map(self.entry, filled) if job]


def _offset(slot: int) -> int:
    return _FIRST_SLOT_AT + slot * _SLOT.size


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="replace")
