"""Connecting to whichever of a URL's nodes will answer, and keeping connections between calls."""

import errno
import os
import socket
import ssl
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from select import POLLIN, POLLOUT
from typing import Any

from pika import spec

from duly.brokers.rabbitmq.connection import FRAME_MAX, Connection, TimeBudget, command
from duly.brokers.rabbitmq.errors import ConnectionClosed, blocked
from duly.brokers.rabbitmq.url import RabbitUrl
from duly.runtime.sending import Withdrawn
from duly.runtime.threads import run_in_thread
from duly.stores.pool import IdleConnections
from duly.stores.tls import context_for
from duly.stores.urls import Address

_CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "publisher_confirms",
)
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
# Load balancers and NAT silently drop a quiet connection, commonly after a minute.
MAX_IDLE = 30.0


class Cluster:
    def __init__(self, url: RabbitUrl) -> None:
        self.url = url
        self._first = 0

    def connect(self, purpose: str, budget: TimeBudget, heartbeat: int = 0) -> Connection:
        count, first = len(self.url.hosts), self._first
        errors: list[OSError] = []
        for tried in range(count):
            node = (first + tried) % count
            # A node that hangs must leave time for the next.
            share = budget.share(max(1.0, budget.left / (count - tried)))
            try:
                connection = Connection(self._open_socket(self.url.hosts[node], share), node, share)
                try:
                    self._log_in(connection, purpose, heartbeat)
                except BaseException as error:
                    connection.drop()
                    # TLS 1.3 rejects a client's certificate only after the handshake.
                    lost = isinstance(error, ConnectionError)
                    if self.url.tls and lost and not isinstance(error, ConnectionClosed):
                        raise ssl.SSLEOFError from None
                    raise
            except OSError as error:
                errors.append(error)
                self._first = (node + 1) % count
                if budget.left <= 0:
                    break
            else:
                self._first, connection.budget = node, budget
                return connection
        # A node that gave a reason says more than one that is down.
        raise max(errors, key=lambda error: isinstance(error, ConnectionClosed | ssl.SSLError))

    def avoid(self, connection: Connection) -> None:
        """Try its node last. It may accept connections and yet be cut off from the rest."""
        if self._first == connection.node:
            self._first = (connection.node + 1) % len(self.url.hosts)

    def _open_socket(self, address: Address, budget: TimeBudget) -> socket.socket:
        context = context_for(self.url.tls, "RabbitMQ") if self.url.tls else None
        *others, last = _look_up(address, budget)
        for found in others:
            with suppress(OSError):
                sock = _tcp_connect(found, budget, budget.left / 2)
                break
        else:
            sock = _tcp_connect(last, budget, budget.left)
        return _start_tls(sock, context, address[0], budget) if context else sock

    def _log_in(self, connection: Connection, purpose: str, heartbeat: int) -> None:
        connection.write(b"AMQP\0\0\x09\x01")
        connection.reply()
        about = {
            "product": "Duly",
            "connection_name": f"{purpose}, in process {os.getpid()}",
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
        }
        login = f"\0{self.url.user}\0{self.url.password}"
        offer = connection.call(spec.Connection.StartOk(about, "PLAIN", login), channel=0)
        connection.frame_max = min(offer.frame_max or FRAME_MAX, FRAME_MAX)
        connection.write(command(spec.Connection.TuneOk(1, connection.frame_max, heartbeat), 0))
        connection.call(spec.Connection.Open(self.url.vhost), channel=0)
        connection.open_channel()


class Pool:
    """Its connections have no heartbeats, since a job that holds the GIL would miss them. Each is
    checked before use.
    """

    def __init__(self, cluster: Cluster, purpose: str) -> None:
        self._cluster, self._purpose = cluster, purpose
        self._idle: IdleConnections[Connection] = IdleConnections(MAX_IDLE)
        self._blocked: IdleConnections[Connection] = IdleConnections()

    @contextmanager
    def acquire(self) -> Iterator[Connection]:
        budget = TimeBudget()
        # Fail fast while a memory or disk alarm blocks a connection, which is told when it ends.
        # New connections would pile up on the server, each with a job that it may yet store.
        if waiting := self._blocked.take(_is_still_blocked, Connection.drop):
            self._blocked.put(waiting)
            raise blocked(waiting.blocked)
        idle = self._idle.take(_is_alive, lambda it: it.close(budget.share(0.05)))
        connection = idle or self._cluster.connect(self._purpose, budget)
        connection.budget = budget
        try:
            yield connection
        except BaseException as error:
            if connection.blocked:
                self._blocked.put(connection)
            elif isinstance(error, Withdrawn):
                self._idle.put(connection)
            elif isinstance(error, TimeoutError) or not isinstance(error, Exception):
                self._cluster.avoid(connection)
                for each in (connection, *self._idle.drain()):  # Each would time another call out.
                    each.drop()
            else:
                connection.close(budget.share(0.25))
            raise
        self._idle.put(connection)

    def close(self) -> None:
        budget = TimeBudget(1.0)
        for connection in (*self._idle.drain(), *self._blocked.drain()):
            connection.close(budget)


def _is_alive(connection: Connection) -> bool:
    try:
        return not connection.read()
    except OSError:
        return False


def _is_still_blocked(connection: Connection) -> bool:
    try:
        connection.read()
    except OSError:
        return False
    return bool(connection.blocked)


def _look_up(address: Address, budget: TimeBudget) -> list[Any]:
    with suppress(socket.gaierror):
        return socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    # The resolver takes no time-out.
    found = run_in_thread("duly-dns", lambda: socket.getaddrinfo(*address, type=socket.SOCK_STREAM))
    while not budget.spend(lambda seconds: wait([found], seconds).done):
        pass
    if found.exception():
        raise OSError("its name has no address")
    return found.result()


def _tcp_connect(found: Any, budget: TimeBudget, seconds: float) -> socket.socket:
    family, kind, protocol, _, address = found
    sock = socket.socket(family, kind, protocol)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        if (code := sock.connect_ex(address)) == errno.EINPROGRESS:
            budget.share(seconds).wait_for(sock, POLLOUT)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def _start_tls(
    plain: socket.socket, context: ssl.SSLContext, host: str, budget: TimeBudget
) -> socket.socket:
    sock = context.wrap_socket(plain, server_hostname=host, do_handshake_on_connect=False)
    try:
        while True:
            try:
                sock.do_handshake()
                return sock
            except ssl.SSLWantReadError:
                budget.wait_for(sock, POLLIN)
            except ssl.SSLWantWriteError:
                budget.wait_for(sock, POLLOUT)
    except BaseException:
        sock.close()
        raise
