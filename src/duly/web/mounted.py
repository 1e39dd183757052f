"""Starts a mounted dashboard's watcher, once it is known to be in a server.

A mounted app is told of no start-up, and it is also imported by workers, scripts and tests, and by
servers that then fork. None of those may be given a thread that sends alerts.
"""

import math
import socket
import sys
import threading
import traceback

import psutil
from starlette.types import ASGIApp, Receive, Scope, Send

from duly.client.core import Core
from duly.observe.watcher import Watcher
from duly.runtime import timing
from duly.runtime.forks import PerProcess
from duly.runtime.periodic import PeriodicTask

_TEST_CLIENT = "http.response.debug"  # Only Starlette's offers this extension.
# The code that imports an app in the process that serves it. gunicorn's --preload forks afterwards.
_SERVERS = "uvicorn.", "hypercorn.", "daphne.", "granian.", "gunicorn.workers."
_watchers = PerProcess(dict[Core, Watcher])  # An app may be mounted twice.
_lock = PerProcess(threading.Lock)


class MountedWatcher:
    def __init__(self, core: Core, read_only: bool) -> None:
        self._core = core
        self._read_only = read_only
        if _is_being_served():  # Otherwise it starts at the first request.
            self._start()

    def around(self, site: ASGIApp) -> ASGIApp:
        async def asgi(scope: Scope, receive: Receive, send: Send) -> None:
            if _TEST_CLIENT not in (scope.get("extensions") or ()):
                self._start()
            await site(scope, receive, send)

        return asgi

    def take_charge(self) -> None:
        if watcher := _watchers().get(self._core):
            watcher.take_charge()

    def _start(self) -> None:
        with _lock():
            if self._core in _watchers():
                return
            watcher = Watcher(self._core, stands_by=True, read_only=self._read_only)
            _watchers()[self._core] = watcher

        def start_in_a_server() -> float | None:
            if not _is_listening():
                return None
            watcher.start()
            waiting.stop()
            return math.inf

        # The delay lets the rest of the app's import declare its jobs and hooks.
        waiting = PeriodicTask("dashboard start", start_in_a_server, timing.MAINTENANCE)
        waiting.start(timing.HEARTBEAT)


def _is_being_served() -> bool:
    """Whether a server is importing the app, or the app is a script that may go on to run one."""
    modules = [
        str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())
    ]
    caller = next((name for name in modules if not name.startswith("duly.")), "")
    return caller == "__main__" or any(name.startswith(_SERVERS) for name in modules)


def _is_listening() -> bool:
    return any(
        it.status == psutil.CONN_LISTEN or (it.family == socket.AF_UNIX and it.laddr)
        for it in psutil.Process().net_connections("all")
    )
