"""Whether a process that has imported the app can be forked without sharing anything by mistake.

A fork shares every open connection, and has none of the threads. So if the import left either
behind, each process slot imports the app for itself instead.
"""

import fcntl
import gc
import os
import random
import socket
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from duly.worker.open_files import Writers, instances

_DESCRIPTORS = Path("/proc/self/fd")
_THREADS = Path("/proc/self/task")

# Clients that connect again by themselves, by module and class, and how to disconnect each.
_POOLS: dict[tuple[str, str], Callable[[Any], object]] = {
    ("django.db.backends.base.base", "BaseDatabaseWrapper"): lambda it: it.close(),
    ("httpcore", "ConnectionPool"): lambda it: it.close(),
    ("redis", "ConnectionPool"): lambda it: it.disconnect(),
    ("sqlalchemy.pool", "QueuePool"): lambda it: it.dispose(),
    ("urllib3", "PoolManager"): lambda it: it.clear(),
}


def open_descriptors() -> set[int]:
    if sys.platform != "linux":
        return set()
    # The listing has its own descriptor, which is closed by now.
    return {int(it.name) for it in [*_DESCRIPTORS.iterdir()] if it.is_symlink()}


class Inheritance:
    """What a fork would inherit from the app's import."""

    def __init__(self, before_import: set[int]) -> None:
        self._before_import = before_import
        self._read_only: dict[int, int] = {}  # Each file's position, by descriptor.
        self._writers = Writers([])
        self._log_buffers: list[Any] = []
        self._generators: list[random.Random] = []
        self._numpy_generators: list[Any] = []

    def prepare(self) -> str | None:
        """Closes what can be closed. Returns what still stands in the way, if anything does."""
        if sys.platform != "linux":
            return "a fork is not safe on this system"
        if threads := [it for it in threading.enumerate() if it is not threading.main_thread()]:
            return f"its import starts the thread {threads[0].name}"
        gc.unfreeze()  # The app may have frozen its objects, which hides them.
        objects = gc.get_objects()
        for kind, disconnect in _POOLS.items() if self._opened() else ():
            for pool in instances(objects, *kind):
                disconnect(pool)
        for descriptor in self._opened():
            if shared := self._shared(descriptor):
                return f"its import leaves open {shared}"
        self._writers = Writers(objects)
        if self._writers.is_compressing():
            return "its import leaves open a compressed file"
        self.flush()  # Or each fork would write it again.
        self._log_buffers = instances(objects, "logging.handlers", "BufferingHandler")
        self._generators = instances(objects, "random", "Random")
        self._numpy_generators = instances(objects, "numpy.random", "BitGenerator")
        return None

    def native_thread(self) -> str | None:
        """Call it after a fork. Libraries that can be forked, like OpenBLAS, end theirs first."""
        others = [it for it in _THREADS.iterdir() if int(it.name) != os.getpid()]
        if not others:
            return None
        return f"its import starts the thread {(others[0] / 'comm').read_text().strip()}"

    def take_over(self, number: int) -> None:
        """In the slot of that number, gives it its own copy of what a fork leaves in common."""
        for descriptor, position in self._read_only.items():
            own = os.open(_DESCRIPTORS / str(descriptor), os.O_RDONLY)
            os.lseek(own, position, os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=False)
            os.close(own)
        for handler in self._log_buffers:
            handler.buffer.clear()  # The child writes those records.
        # Each new seed is drawn from the old stream, so a seed of the app's still decides it.
        for generator in self._generators:
            drawn = random.Random.getrandbits(generator, 256)
            random.Random.seed(generator, drawn << 64 | number)
        for bits in self._numpy_generators:
            bits.__init__([*map(int, bits.random_raw(8)), number])  # It has no other way.

    def flush(self) -> None:
        """The import's files, which a slot can't find again without copying every shared page."""
        self._writers.flush()

    def _opened(self) -> list[int]:
        return sorted(open_descriptors() - self._before_import)

    def _shared(self, descriptor: int) -> str | None:
        """Describes it, if two processes can't both use it."""
        mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
        target = (_DESCRIPTORS / str(descriptor)).readlink()
        if stat.S_ISSOCK(mode):
            return _connection(descriptor)
        if stat.S_ISREG(mode) and flags & os.O_ACCMODE == os.O_RDONLY and target.is_absolute():
            self._read_only[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
        elif not (stat.S_ISCHR(mode) or stat.S_ISDIR(mode) or flags & os.O_APPEND):
            return str(target)
        return None


def _connection(descriptor: int) -> str | None:
    blocks = os.get_blocking(descriptor)
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        os.set_blocking(descriptor, blocks)  # A default time-out would have changed it.
        if copy.type == socket.SOCK_DGRAM:  # Like statsd's or syslog's: each message stands alone.
            return None
        try:
            peer = copy.getpeername()
        except OSError:
            return "a socket"
    address = ":".join(map(str, peer[:2])) if isinstance(peer, tuple) else peer
    return f"a connection to {address}" if address else "a pair of sockets"
