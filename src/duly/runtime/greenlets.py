"""Working under gevent or eventlet, which may patch the standard library at any time.

So client code looks each blocking thing up when it is used, as `threading.Event` or `select.poll`,
and never imports one by name. It avoids `queue.SimpleQueue`, which eventlet leaves unpatched.
"""

import select
import sys
from typing import Any

_KEEP_SSL_CONTEXT = {"botocore.httpsession", "urllib3.util.ssl_", "pymongo.ssl_context"}


def is_ready(descriptor: int, events: int, timeout: float) -> bool:
    """Waits for `POLLIN` or `POLLOUT`, and lets other greenlets run meanwhile."""
    poller = getattr(select, "poll", _GreenPoll)()
    poller.register(descriptor, events)
    return bool(poller.poll(timeout * 1000))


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
