"""A copy of a child from just after the app's import, which does nothing but fork process slots.

The child itself can't be forked later: by then its threads hold locks, and its jobs connections.
"""

import atexit
import gc
import logging
import os
import signal
import socket
import struct
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from duly.worker import open_files, process_setup
from duly.worker.executors.processes.fork_safety import Inheritance

_NUMBER = struct.Struct("q")
_FORK = 0  # Any other request is the id of a process to reap.
# Is given a slot's socket. Says whether to wait for the threads that its jobs left.
Serve = Callable[[int], bool]


class ServerGone(Exception):
    pass


class ForkServer:
    def __init__(self, inheritance: Inheritance, serve: Serve, unwanted: list[int]) -> None:
        """`serve` runs in each slot. The server closes the `unwanted` files."""
        self._socket, theirs = socket_pair()
        self._lock = threading.Lock()
        _flush_streams()  # Or each fork would write it again.
        gc.freeze()  # A collection writes to every object, which would copy the shared pages.
        self.pid = os.fork()
        if not self.pid:
            self._socket.close()
            for descriptor in unwanted:
                os.close(descriptor)
            _run_and_exit(partial(_answer_requests, theirs, inheritance, serve))
        theirs.close()

    def fork(self, channel_socket: int, lifeline: int) -> int:
        if (pid := self._ask(_FORK, [channel_socket, lifeline])) < 0:
            raise OSError(-pid, os.strerror(-pid))
        return pid

    def wait(self, pid: int) -> int:
        """Reaps a slot that has been killed, and returns its exit code."""
        return self._ask(pid, [])

    def close(self) -> None:
        with self._lock:
            if self._socket.fileno() >= 0:
                self._socket.shutdown(socket.SHUT_RDWR)  # A job's fork may have a copy.
                self._socket.close()
                with suppress(ChildProcessError):  # The app may reap every process itself.
                    os.waitpid(self.pid, 0)

    def _ask(self, request: int, descriptors: list[int]) -> int:
        with self._lock:
            try:
                socket.send_fds(self._socket, [_NUMBER.pack(request)], descriptors)
                answer: int = _NUMBER.unpack(self._socket.recv(_NUMBER.size))[0]
            except (OSError, struct.error):
                raise ServerGone from None
        return answer


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # The app may have set a default time-out for sockets.
    return pair


def _answer_requests(requests: socket.socket, inheritance: Inheritance, serve: Serve) -> None:
    process_setup.survive_signals()
    _forget_exit_functions()
    # If the app ignores this signal, or reaps on it, a slot's exit code would be lost.
    apps_handler, forks = signal.signal(signal.SIGCHLD, signal.SIG_DFL), 0
    while True:
        data, descriptors, _, _ = socket.recv_fds(requests, _NUMBER.size, 2)
        if not data:
            return
        if (request := _NUMBER.unpack(data)[0]) != _FORK:
            answer = os.waitstatus_to_exitcode(os.waitpid(request, 0)[1])
        else:
            forks += 1
            try:
                answer = os.fork()
            except OSError as error:
                answer = -(error.errno or 1)
            if not answer:
                requests.close()
                signal.signal(signal.SIGCHLD, apps_handler or signal.SIG_DFL)
                _run_and_exit(partial(_be_a_slot, inheritance, serve, forks, *descriptors))
            for descriptor in descriptors:
                os.close(descriptor)
        requests.sendall(_NUMBER.pack(answer))


def _forget_exit_functions() -> None:
    """What the import registered, such as removing a folder, is for the child to do once."""
    atexit._clear()
    finalize: Any = weakref.finalize  # It has one such function, for all its objects.
    for each in [*finalize._registry]:
        each.atexit = False
    finalize._registered_with_atexit = False


def _be_a_slot(
    inheritance: Inheritance, serve: Serve, number: int, channel_socket: int, lifeline: int
) -> None:
    os.setsid()  # So that its job's subprocesses can be ended with it.
    for descriptor in (channel_socket, lifeline):
        os.set_inheritable(descriptor, False)
    process_setup.die_with_parent(lifeline)
    inheritance.take_over(number)
    if serve(channel_socket):
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    logging.shutdown()
    open_files.finish_all()
    inheritance.flush()


def _run_and_exit(work: Callable[[], None]) -> NoReturn:
    """A fork must never return into its parent's code, or finalize its parent's objects."""
    status = 1
    try:
        work()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _flush_streams()
        os._exit(status)


def _flush_streams() -> None:
    process_setup.flush_output()
    with suppress(AttributeError, OSError, ValueError):  # There is nowhere left to say so.
        sys.stderr.flush()
