"""Working under gevent or eventlet, which may patch the standard library at any time.

So client code looks each blocking thing up when it is used, as `threading.Event` or `select.poll`,
and never imports one by name. It avoids `queue.SimpleQueue`, which eventlet leaves unpatched.
"""

import select
import socket
import sys
import threading
import time
from typing import Any

from duly.model.errors import Error

_KEEP_SSL_CONTEXT = {"botocore.httpsession", "urllib3.util.ssl_", "pymongo.ssl_context"}


def is_ready(descriptor: int, events: int, timeout: float) -> bool:
    """Waits for `POLLIN` or `POLLOUT`, and lets other greenlets run meanwhile."""
    poller = getattr(select, "poll", _GreenPoll)()
    poller.register(descriptor, events)
    return bool(poller.poll(timeout * 1000))


def wait_for(event: threading.Event, timeout: float) -> bool:
    """Lets other greenlets run meanwhile, even if the patch has left events as they were."""
    if not _patch_without_threads():
        return event.wait(timeout)
    until = time.monotonic() + timeout
    while not event.is_set() and time.monotonic() < until:
        time.sleep(0.002)
    return event.is_set()


def require_shared_sockets() -> None:
    """For a driver whose sockets pass between threads. Each of gevent's belongs to one thread."""
    if _patch_without_threads() == "gevent":
        require_whole_patch()


def require_whole_patch() -> None:
    """For a driver whose own locks must let other greenlets run."""
    if library := _patch_without_threads():
        raise Error(
            f"{library}'s monkey-patch with thread=False keeps Duly from sharing its connections. "
            "Apply the patch first, without thread=False."
        )


def _patch_without_threads() -> str | None:
    """The library that has patched sockets and not threads, if any."""
    if threading.Lock.__module__ != "_thread":
        return None
    library = socket.socket.__module__.partition(".")[0]
    return library if library in ("gevent", "eventlet") else None


def adapt_drivers() -> None:
    """For those imported before a patch, as under `gunicorn --preload`. It leaves others be."""
    vars(select).setdefault("poll", _GreenPoll)  # Eventlet removes it, but they still call it.
    context = getattr(sys.modules.get("ssl"), "SSLContext", object)
    if context.__module__.startswith(("gevent", "eventlet")):
        for name in sys.modules.keys() & _KEEP_SSL_CONTEXT:
            # The class that they kept would now recurse for ever in each of its setters.
            vars(sys.modules[name])["SSLContext"] = context


class _GreenPoll:
    """`select.poll` by way of eventlet's `select`, which takes a descriptor of any number."""

    def __init__(self) -> None:
        self._events: dict[int, int] = {}

    def register(self, file: Any, events: int = select.POLLIN | select.POLLOUT) -> None:
        self._events[_descriptor(file)] = events

    modify = register

    def unregister(self, file: Any) -> None:
        del self._events[_descriptor(file)]

    def poll(self, milliseconds: float | None = None) -> list[tuple[int, int]]:
        timeout = None if milliseconds is None or milliseconds < 0 else milliseconds / 1000
        reads = [it for it, events in self._events.items() if events & select.POLLIN]
        writes = [it for it, events in self._events.items() if events & select.POLLOUT]
        reads, writes, _ = select.select(reads, writes, [], timeout)
        return [
            (it, select.POLLIN * (it in reads) | select.POLLOUT * (it in writes))
            for it in {*reads, *writes}
        ]


def _descriptor(file: Any) -> int:
    return file if isinstance(file, int) else int(file.fileno())
