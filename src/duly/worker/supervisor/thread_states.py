"""What a child's threads are doing, as Linux shows it. Elsewhere nothing is known."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple


class ThreadState(NamedTuple):
    doing: Literal["running", "waiting for the GIL", "blocked"]
    call: bytes  # The system call that it is in, with its arguments.
    cpu: float  # In seconds, since it started.


class ThreadStates:
    def __init__(self, pid: int, interpreter_data: int) -> None:
        """`interpreter_data` is any address in the static data of that process's interpreter."""
        self._pid = pid
        self._interpreter = range(0)
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
                mapping = range(*(int(it, 16) for it in line.split()[0].split(b"-")))
                if interpreter_data in mapping:
                    self._interpreter = mapping

    def of(self, native_id: int) -> ThreadState | None:
        try:
            call, times = self._read(native_id, "syscall"), self._read(native_id, "schedstat")
        except OSError:  # It has ended, or this system doesn't say.
            return None
        number, *arguments = call.split()
        cpu = int(times.split()[0]) / 1e9
        if number == b"running":
            return ThreadState("running", call, cpu)
        # A waiting thread sleeps on an address. The GIL is the only lock in the interpreter's own
        # data: those that Python code makes are on the heap.
        is_gil = int(arguments[0], 16) in self._interpreter
        return ThreadState("waiting for the GIL" if is_gil else "blocked", call, cpu)

    def _read(self, native_id: int, name: str) -> bytes:
        descriptor = os.open(f"/proc/{self._pid}/task/{native_id}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, 256)
        finally:
            os.close(descriptor)
