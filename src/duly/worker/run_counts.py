"""Runs on their way into the statistics, and where they are kept in case their child dies.

A child sums its runs into an entry once a second. Until then each is in a journal in shared memory,
which its supervisor can read. While runs are few they are also in a record in the store, which
outlives the supervisor too. Recovery counts what is left in either.
"""

import mmap
import os
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import msgspec
from msgspec import Struct

from duly.features import statistics
from duly.model.changes import Put
from duly.model.keys import STATISTICS_UNFLUSHED
from duly.model.statistics import Histogram, Minute, Tally, minute_of
from duly.stores.records import dump

_JOURNAL_BYTES = 2**20
_RECOVERED_KEPT = 3600
_LENGTH = struct.Struct("Q")


class Run(Struct, array_like=True, gc=False):
    """What is still to be counted of one run: its start, its end, or both."""

    job_id: str
    version: int
    queue: str
    name: str
    at: float
    wait: float | None = None  # None if its start has been counted.
    seconds: float | None = None  # None until it ends.
    kind: str = ""  # Of its outcome.
    is_crash: bool = False
    limit_wait: float | None = None
    write: int = 0  # The number of the write that stores its outcome.


class Unflushed(Struct, omit_defaults=True):
    """An owner's record. It is written in the same exchange as the outcomes that it speaks of."""

    at: float = 0  # When the owner was last known to be alive.
    flushed: int = -1  # The runs up to this write are in entries.
    ended: list[Run] = []
    # A running job's start has been counted if it was claimed before this, unless it is listed.
    counted_before: float = 0
    running: list[Run] = []
    is_recovered: bool = False

    def put(self, owner: str) -> Put:
        kept = _RECOVERED_KEPT if self.is_recovered else statistics.KEPT
        return Put(STATISTICS_UNFLUSHED + owner, dump(self), kept)


def entry_for(runs: Iterable[Run], target_of: Callable[[str], float | None]) -> Put:
    groups: dict[tuple[str, float, str], list[Run]] = defaultdict(list)
    for run in runs:
        groups[run.queue, run.at // 60, run.name].append(run)
    minutes = [
        Minute(queue, minute_of(some[0].at), {name: _tally(some, target_of(queue))})
        for (queue, _, name), some in groups.items()
    ]
    return statistics.entry(minutes)


def _tally(runs: list[Run], target: float | None) -> Tally:
    waits = [run.wait for run in runs if run.wait is not None]
    others = [run for run in runs if run.kind != "done"]
    failed = [run for run in others if run.kind in ("retry", "crashed", "dead")]
    dead = sum(run.kind == "dead" for run in failed)
    interrupted = [run.seconds for run in others if run.is_crash or run.kind == "handed back"]
    return Tally(
        on_time=len(waits if target is None else [wait for wait in waits if wait <= target]),
        done=len(runs) - len(others),
        retried=len(failed) - dead,
        dead=dead,
        waits=Histogram.of(waits),
        runs=Histogram.of([run.seconds for run in runs if run.seconds is not None]),
        limit_waits=Histogram.of([run.limit_wait for run in runs if run.limit_wait is not None]),
        crashed=sum(run.is_crash for run in failed),
        interrupted=Histogram.of([seconds for seconds in interrupted if seconds is not None]),
    )


class Journal:
    """Lines of JSON after their total length. The child writes, and is read only once dead."""

    def __init__(self, descriptor: int = -1) -> None:
        if descriptor >= 0 and not os.fstat(descriptor).st_size:
            os.ftruncate(descriptor, _JOURNAL_BYTES)
        self._memory = mmap.mmap(descriptor, _JOURNAL_BYTES)
        self._end = _LENGTH.size

    @property
    def is_half_full(self) -> bool:
        return self._end > _JOURNAL_BYTES // 2

    def append(self, runs: Sequence[Run]) -> None:
        """It fills up only while the store is away. Later runs are then in the child alone."""
        line = msgspec.json.encode(runs) + b"\n"
        if (end := self._end + len(line)) <= _JOURNAL_BYTES:
            self._memory[self._end : end] = line
            self._set_end(end)

    def clear(self) -> None:
        self._set_end(_LENGTH.size)

    def read(self) -> list[Run]:
        [end] = _LENGTH.unpack_from(self._memory)
        lines = msgspec.json.Decoder(list[Run]).decode_lines(self._memory[_LENGTH.size : end])
        return [run for line in lines for run in line]

    def _set_end(self, end: int) -> None:
        self._memory[: _LENGTH.size], self._end = _LENGTH.pack(end), end
