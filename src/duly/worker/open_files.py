"""Writing out what the app's open files still hold.

Python does that at exit only as it frees each file. It frees none that a daemon thread can reach,
and a forked slot frees nothing at all.
"""

import ctypes
import gc
import io
import sys
from collections.abc import Iterable
from typing import Any

from duly.runtime import logs

# By module and class. What these write is complete only once they are closed.
_COMPRESSORS = (
    ("gzip", "GzipFile"),
    ("bz2", "BZ2File"),
    ("lzma", "LZMAFile"),
    ("compression.zstd", "ZstdFile"),
)
_libc = ctypes.CDLL(None)
_UNBUFFERED = 2  # _IONBF


def instances(objects: Iterable[object], module: str, name: str) -> list[Any]:
    """There are none if the module was never imported."""
    if not (kind := getattr(sys.modules.get(module), name, None)):
        return []
    # Not isinstance, which would evaluate every lazy proxy.
    return [it for it in objects if kind in type(it).__mro__]


class Writers:
    def __init__(self, objects: list[object]) -> None:
        self._text = instances(objects, "io", "TextIOWrapper")
        self._compressors = [it for kind in _COMPRESSORS for it in instances(objects, *kind)]
        binary = io.BufferedWriter, io.BufferedRandom
        self._binary = [it for it in objects if issubclass(type(it), binary)]

    def is_compressing(self) -> bool:
        return any(map(_is_open, self._compressors))

    def flush(self) -> None:
        _each("flush", self._text + self._binary)
        _libc.fflush(None)

    def finish(self) -> None:
        _each("flush", self._text)
        _each("close", self._compressors)
        self.flush()


def finish_all() -> None:
    """Those that `gc.freeze` has hidden are left out."""
    Writers(gc.get_objects()).finish()


def unbuffer_c_output() -> None:
    """Once, since a flush after every job would give up the GIL each time."""
    stdout = ctypes.c_void_p.in_dll(_libc, "stdout" if sys.platform == "linux" else "__stdoutp")
    _libc.setvbuf(stdout, None, _UNBUFFERED, ctypes.c_size_t(0))


def _is_open(file: Any) -> bool:
    try:
        return bool(not file.closed and file.writable())
    except (AttributeError, ValueError):  # It was detached, or never finished opening.
        return False


def _each(method: str, files: list[Any]) -> None:
    for file in filter(_is_open, files):
        try:
            getattr(file, method)()
        except Exception as error:  # The other files must still be written.
            name = str(getattr(file, "name", ""))
            logs.error("an open file could not be written", file=name, error=str(error))
