"""A file with no name, which a process and its subprocesses can map to share memory."""

import errno
import os
import sys

_NAME = "duly"
_CLOSE_ON_EXEC = 1
# The numbers of the memfd_create system call, on 64-bit machines.
_SYSTEM_CALLS = {"x86_64": 319, "aarch64": 279, "ppc64le": 360, "s390x": 350}


def new_file() -> int:
    """An empty file's descriptor. On Linux it needs no disk, which may be full or read-only."""
    failures = []
    for create in (_in_memory, _on_disk):
        try:
            return create()
        except (OSError, ImportError) as error:
            failures.append(str(error))
    raise OSError(
        f"A worker's processes can't share memory: {'; '.join(failures)}. "
        "Set TMPDIR to a folder that can be written to."
    )


def _in_memory() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(_NAME)
    # A Python that was built against an old C library, as conda's are, lacks what its kernel has.
    import ctypes

    libc, machine = ctypes.CDLL(None, use_errno=True), os.uname().machine
    if hasattr(libc, "memfd_create"):
        descriptor = libc.memfd_create(_NAME.encode(), _CLOSE_ON_EXEC)
    elif sys.platform == "linux" and machine in _SYSTEM_CALLS and sys.maxsize > 2**32:
        number = ctypes.c_long(_SYSTEM_CALLS[machine])
        descriptor = libc.syscall(number, _NAME.encode(), _CLOSE_ON_EXEC)
    else:
        raise OSError(errno.ENOSYS, "this system has no memfd_create")
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"memfd_create: {os.strerror(code)}")
    return int(descriptor)


def _on_disk() -> int:
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
