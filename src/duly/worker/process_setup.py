"""What a child and a process slot both do to themselves before they run any of the app's code."""

import atexit
import fcntl
import gc
import io
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial

from duly.runtime.signals import stop_signals
from duly.worker import open_files


def die_with_parent(lifeline: int) -> None:
    """The parent never writes to this pipe, so its end of file is the parent's death."""
    if sys.platform != "linux":
        threading.Thread(target=_watch, args=[lifeline], name="duly-lifeline", daemon=True).start()
        return
    # The kernel kills the whole process group, even while a job holds the GIL.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    closed = select.poll()
    closed.register(lifeline)
    if closed.poll(0):
        os.killpg(0, signal.SIGKILL)


def survive_signals(on_stop: Callable[[], None] = lambda: None) -> None:
    # Some platforms signal every process at once. Handlers, because SIG_IGN would be inherited.
    for number in stop_signals():
        signal.signal(number, lambda *_: on_stop())
    signal.signal(signal.SIGTSTP, lambda *_: None)


def prepare_for_jobs() -> None:
    # A process that a job forks must die of TERM, or multiprocessing would wait for ever.
    os.register_at_fork(after_in_child=partial(_on_stop_signals, signal.SIG_DFL))
    # These run last to first, so after the app's own, which may still write.
    atexit.register(open_files.finish_all)
    atexit.register(gc.unfreeze)
    # Python drops its handlers as it exits, and a repeated TERM would then look like a crash.
    atexit.register(_on_stop_signals, signal.SIG_IGN)
    # In a file or a pipe, what a job prints would otherwise wait in a buffer that a kill loses.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    open_files.unbuffer_c_output()


def flush_output() -> None:
    """For a last line that has no newline."""
    try:  # noqa: SIM105  # Cheaper than `suppress`, and it follows every job.
        sys.stdout.flush()
    except (AttributeError, OSError, ValueError):
        pass  # The app closed or replaced it, or a full disk has already failed the job's print.


def _watch(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _on_stop_signals(handler: signal.Handlers) -> None:
    for number in stop_signals():
        signal.signal(number, handler)
