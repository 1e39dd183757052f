"""Measuring and killing a process that runs jobs, from outside it, and saying how it ended."""

import os
import signal
from contextlib import suppress

import psutil


def kill_tree(pid: int) -> None:
    """The process must lead its group, and must not have been reaped."""
    with suppress(psutil.Error):
        # Stopped first, or a job would see its subprocess die, and end as if by itself.
        psutil.Process(pid).suspend()
    kill_descendants(pid)  # Some may have left the group.
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    kill_group(pid)


def descendants_of(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def kill_descendants(pid: int) -> None:
    kill_each(descendants_of(pid))


def kill_each(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):  # Which also covers an id that has been reused.
            process.kill()


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def memory_of(pid: int) -> int:
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def describe_exit(code: int) -> str:
    """`code` is as `subprocess` gives it."""
    if code >= 0:
        return f"its process exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
    return f"its process was killed by {name}{hint}"
