"""A child's calls that its supervisor makes for it: exchanges, and on some stores, all writes.

On a store that writes in steps, a job that seized the GIL while another thread was inside a
transaction would keep its locks from every process, and every heartbeat. The supervisor runs no
jobs, so its transactions always end. It is also where brokers' messages are received.
"""

import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

import msgspec
from msgspec import Struct

from duly.brokers.in_flight import InFlightMessages
from duly.brokers.job_source import BrokerJobSource
from duly.model.changes import Change, Group
from duly.model.errors import Error, LeaseLost, Unavailable
from duly.runtime import logs
from duly.runtime.run import running
from duly.stores.job_source import JobSource, Reply, StoreJobSource
from duly.stores.protocol import ClaimRequest, OnWait, Store


class _Apply(Struct, array_like=True, tag=True):
    groups: Sequence[Sequence[Change]]


class _Exchange(Struct, array_like=True, tag=True):
    writes: Mapping[int, Sequence[Change]]
    request: ClaimRequest


class _Wait(Struct, array_like=True, tag=True):
    request: ClaimRequest
    timeout: float


class _Trim(Struct, array_like=True, tag=True):
    before: float


class _HandOff(Struct, array_like=True, tag=True):
    job_id: str


class _Response(Struct, array_like=True):
    reply: Reply = msgspec.field(default_factory=lambda: Reply(0))
    answers: list[bool] = []
    error: str | None = None
    lease_lost: bool = False
    uncertain: bool = False


_Call = _Apply | _Exchange | _Wait | _Trim | _HandOff
_decode_call = msgspec.msgpack.Decoder(_Call).decode
_decode_response = msgspec.msgpack.Decoder(_Response).decode


def server(
    store: Store, owner: str, messages: InFlightMessages | None
) -> Callable[[socket.socket], None] | None:
    """For the supervisor: what serves this owner's socket, if it needs serving."""
    source = StoreJobSource(store, owner)
    if messages:
        return partial(_serve, store, BrokerJobSource(source, messages, owner))
    return partial(_serve, store, source) if store.writes_in_steps else None


def job_source(store: Store, owner: str, has_brokers: bool, rpc_socket: int) -> JobSource:
    """For the child. If its store needs that, it writes through the supervisor from now on."""
    if not (has_brokers or store.writes_in_steps):
        return StoreJobSource(store, owner)
    remote = _Client(socket.socket(fileno=rpc_socket), None if has_brokers else store)
    store.remote_writer, running.hand_off = remote.apply_each, remote.hand_off
    if store.writes_in_steps:
        store.history.remote_trim = remote.trim
    return remote


def _serve(store: Store, source: JobSource, rpc_socket: socket.socket) -> None:
    """The child passes a new connection through the socket for each of its concurrent calls."""
    with rpc_socket, suppress(OSError):  # The child is gone.
        while descriptors := socket.recv_fds(rpc_socket, 1, 1)[1]:
            arguments = store, source, Connection(descriptors[0])
            threading.Thread(target=_answer, args=arguments, daemon=True).start()


def _answer(store: Store, source: JobSource, connection: Connection) -> None:
    with connection, suppress(EOFError, OSError):  # The child is gone.
        while True:
            response = _respond(store, source, _decode_call(connection.recv_bytes()))
            connection.send_bytes(msgspec.msgpack.encode(response))


def _respond(store: Store, source: JobSource, call: _Call) -> _Response:
    try:
        if isinstance(call, _Exchange):
            return _Response(source.exchange(call.writes, call.request))
        if isinstance(call, _Wait):
            return _Response(answers=[source.wait(call.request, call.timeout)])
        if isinstance(call, _Trim):
            return _Response(answers=[store.history.trim(call.before)])
        if isinstance(call, _HandOff):
            source.hand_off(call.job_id)
            return _Response()
        return _Response(answers=store.apply_each(call.groups))
    except Error as error:
        uncertain = isinstance(error, Unavailable) and error.uncertain
        is_lost = isinstance(error, LeaseLost)
        return _Response(error=str(error), lease_lost=is_lost, uncertain=uncertain)
    except Exception as error:
        summary, lines = logs.describe(error)
        logs.error("a child's call failed", error=summary, traceback=lines)
        return _Response(error=f"The worker's supervisor failed with {summary}", uncertain=True)


class _Client(JobSource):
    def __init__(self, rpc_socket: socket.socket, waits_on: Store | None) -> None:
        """It can wait on the store itself, unless messages must end the wait too."""
        self._socket = rpc_socket
        self._waits_on = waits_on
        self._unsent: dict[int, Group] = {}
        self._idle: dict[int, list[Connection]] = {}  # By process, as a job may fork.

    def apply_each(self, groups: Sequence[Group]) -> list[bool]:
        return self._call(_Apply(groups)).answers

    def hand_off(self, job_id: str) -> None:
        self._call(_HandOff(job_id))

    def trim(self, before: float) -> bool:
        return self._call(_Trim(before)).answers[0]

    def exchange(
        self, writes: Mapping[int, Group], request: ClaimRequest, meanwhile: OnWait = None
    ) -> Reply:
        def sent() -> None:
            self._unsent.clear()
            if meanwhile:
                meanwhile()

        self._unsent.update(writes)
        return self._call(_Exchange(self._unsent, request), sent).reply

    def wait(self, request: ClaimRequest, timeout: float) -> bool:
        if self._waits_on:
            return self._waits_on.wait(request, timeout)
        return self._call(_Wait(request, timeout)).answers[0]

    def _call(self, call: _Call, meanwhile: OnWait = None) -> _Response:
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            connection = self._connection(idle)
            connection.send_bytes(msgspec.msgpack.encode(call))
            if meanwhile:
                meanwhile()
            response = _decode_response(connection.recv_bytes())
        except (EOFError, OSError):
            raise Unavailable("The worker's supervisor is gone.", uncertain=True) from None
        idle.append(connection)
        if response.lease_lost:
            raise LeaseLost(response.error)
        if response.error is not None:
            raise Unavailable(response.error, uncertain=response.uncertain)
        return response

    def _connection(self, idle: list[Connection]) -> Connection:
        with suppress(IndexError):
            return idle.pop()
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # The app may have set a default time-out for sockets.
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        return Connection(ours.detach())
