"""Each slot's last log lines, in shared memory, where they outlive a process that is killed."""

import mmap
import struct

from duly.model.history import LOG_LINES, LogLine

# The run's start, which tells its lines from an earlier run's, then the line's number, time, level,
# logger and message. Memory is taken only as lines are written.
_LINE = struct.Struct("dqq20s100s1136s")
SLOT_SIZE = LOG_LINES * _LINE.size


class SlotLogs:
    def __init__(self, memory: mmap.mmap, start: int) -> None:
        self._memory = memory
        self._start = start

    def add(self, slot: int, started: float, number: int, line: LogLine) -> None:
        """Lines are numbered from 0, and each replaces the oldest."""
        texts = line.level.encode(), line.logger.encode(), line.message.encode()
        at = self._offset(slot, number % LOG_LINES)
        self._memory[at : at + _LINE.size] = _LINE.pack(started, number, line.at, *texts)

    def read(self, slot: int, started: float) -> list[LogLine]:
        """Oldest first."""
        lines = {}
        for place in range(LOG_LINES):
            run, number, at, *texts = _LINE.unpack_from(self._memory, self._offset(slot, place))
            if run != started:
                break
            lines[number] = LogLine(at, *(it.rstrip(b"\0").decode(errors="ignore") for it in texts))
        return [lines[number] for number in sorted(lines)]

    def _offset(self, slot: int, place: int) -> int:
        return self._start + slot * SLOT_SIZE + place * _LINE.size
