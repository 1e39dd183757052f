"""Ids that sort by the time they were made."""

import os
import threading
import time
import zlib

_ALPHABET = "0123456789abcdefghjkmnpqrstvwxyz"
_PAIRS = [first + second for first in _ALPHABET for second in _ALPHABET]
_SHIFTS = range(100, -10, -10)
ID_LENGTH = 22
_TIME_LENGTH = 9
_BROKER_FLAG = "u"  # It follows the time in a broker job's id, and is not in the alphabet.


class _Sequence:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.lock = threading.Lock()
        self.last = 0


_sequence = _Sequence()
# A forked child that counted on from its parent's last id would repeat the parent's next one.
os.register_at_fork(after_in_child=_sequence.restart)


def new_id() -> str:
    """45 bits of milliseconds, then 65 that start at random and count up.

    Stores order jobs that are due together by id, so one process's ids never go backwards.
    """
    return _spell(_reserve(1))


def new_ids(count: int) -> list[str]:
    first = _reserve(count)
    if count == 1:
        return [_spell(first)]
    ids: list[str] = []
    while len(ids) < count:
        number = first + len(ids)
        stem, start = _spell(number)[:-2], number & 1023
        ids += [stem + pair for pair in _PAIRS[start : start + count - len(ids)]]
    return ids


def _reserve(count: int) -> int:
    """The first of so many consecutive numbers."""
    millisecond = time.time_ns() // 1_000_000
    with _sequence.lock:
        if millisecond > _sequence.last >> 65:
            _sequence.last = millisecond << 65 | int.from_bytes(os.urandom(8))
        first = _sequence.last + 1
        _sequence.last += count
    return first


def _spell(number: int) -> str:
    return "".join([_PAIRS[number >> shift & 1023] for shift in _SHIFTS])


def made_at(job_id: str) -> float:
    digits = [max(0, _ALPHABET.find(letter)) for letter in reversed(job_id[:_TIME_LENGTH])]
    return sum(digit << 5 * place for place, digit in enumerate(digits)) / 1000


def broker_id(fresh: str, queue: str) -> str:
    """For a job that is sent to a broker, so that any process can tell why it has no record.

    Two more letters hint at its queue, so that a cancel knows where to look.
    """
    flag = _BROKER_FLAG + _hint(queue)
    return f"{fresh[:_TIME_LENGTH]}{flag}{fresh[_TIME_LENGTH + len(flag) :]}"


def may_belong_to(job_id: str, queue: str) -> bool:
    return job_id.startswith(_hint(queue), _TIME_LENGTH + 1)


def _hint(queue: str) -> str:
    return _PAIRS[zlib.crc32(queue.encode()) & 1023]


def is_broker_id(job_id: str) -> bool:
    return len(job_id) == ID_LENGTH and job_id[_TIME_LENGTH] == _BROKER_FLAG
