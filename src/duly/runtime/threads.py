"""Running a blocking call on a thread, so that its caller can stop waiting for it."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import TypeVar

from duly.runtime.greenlets import adapt_drivers

T = TypeVar("T")


class OwnThread(threading.Thread):
    """A thread in the app's process, which gevent or eventlet may patch while it runs."""

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        super().__init__(target=target, name=name, daemon=True)

    def _delete(self) -> None:
        # As it ends, Python looks it up by `get_ident`, whose answer such a patch has changed.
        with suppress(KeyError):
            super()._delete()  # type: ignore[misc]


class CallThread(OwnThread):
    """A thread that ends with its call to a server."""

    def start(self) -> None:
        try:
            super().start()
        except RuntimeError:  # No thread can start once Python is exiting.
            self.run()


def run_in_thread(name: str, function: Callable[[], T]) -> Future[T]:
    adapt_drivers()  # Every driver makes its connections here.
    future: Future[T] = Future()
    context = copy_context()

    def run() -> None:
        try:
            future.set_result(context.run(function))
        except BaseException as error:
            future.set_exception(error)

    CallThread(name, run).start()
    return future


def join_calls(timeout: float) -> None:
    """Waits for the calls that are under way, even those that their callers have given up on."""
    join_all((it for it in threading.enumerate() if isinstance(it, CallThread)), timeout)


def join_all(threads: Iterable[threading.Thread], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
