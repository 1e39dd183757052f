"""Connections to one server.

The driver's pool is not used, because it connects on the caller's thread, where looking a name up
has no time limit and each step of the handshake has its own.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import redis
from redis.exceptions import NoPermissionError
from redis.utils import HIREDIS_AVAILABLE

from duly.runtime.greenlets import require_shared_sockets
from duly.runtime.threads import run_in_thread
from duly.stores.backoff import CallError
from duly.stores.deadlines import time_until
from duly.stores.pool import IdleConnections
from duly.stores.protocol import OnWait
from duly.stores.redis.errors import GRANT, diagnose, unreachable
from duly.stores.redis.scripts import commands_in_scripts, script
from duly.stores.tls import context_for
from duly.stores.urls import Address

if HIREDIS_AVAILABLE:
    import hiredis

TIMEOUT = 2.0
STRAGGLER_WAIT = 0.25  # Once one server has answered a question, how long the others get.

Command = tuple[Any, ...]
T = TypeVar("T")
_close = redis.Connection.disconnect


class TlsConnection(redis.SSLConnection):
    """The driver's own context trusts the system's CAs even when the URL names another."""

    def __init__(self, tls: dict[str, Any], **options: Any) -> None:
        super().__init__(**tls, **options)
        self._tls_options = tls

    def _wrap_socket_with_ssl(self, sock: Any) -> Any:
        return context_for(self._tls_options, "Redis").wrap_socket(sock, server_hostname=self.host)


class Node:
    def __init__(
        self, address: Address, login: dict[str, Any], tls: dict[str, Any], key: str | None
    ) -> None:
        """`key` is for the permission check, and never exists. It is None for a sentinel."""
        self.address = address
        self._login = login
        self._tls = tls
        self._key = key
        # By whether permissions were checked. Only the namespace's primary can run that check.
        self._checked: IdleConnections[Any] = IdleConnections()
        self._unchecked: IdleConnections[Any] = IdleConnections()

    def acquire(self, deadline: float) -> Any:
        """A connection that may run the scripts, for `send` and then `release`."""
        while not (connection := self._checked.take(_is_alive, _close)):
            # It goes through the pool, so that one that connects too late serves the next call.
            ask_all([self], Node._add_checked, deadline)
        return connection

    def release(self, connection: Any, *, checked: bool = True) -> None:
        if connection._sock:  # Otherwise the driver would reconnect it, on the caller's thread.
            (self._checked if checked else self._unchecked).put(connection)

    def ask(self, *commands: Command) -> list[Any]:
        """Has no overall time limit, so call it only through `ask_all`."""
        checked = self._checked.take(_is_alive, _close)
        connection = checked or self._unchecked_connection()
        try:
            replies = self.send(connection, commands)
        finally:
            self.release(connection, checked=bool(checked))
        if isinstance(replies[0], redis.ResponseError):
            raise replies[0]
        return self.check_replies(replies)

    def send(
        self,
        connection: Any,
        commands: Sequence[Command],
        meanwhile: OnWait = None,
        wait_until: float = 0,
        give_up_at: float = 0,
    ) -> list[Any]:
        """Pipelines the commands. An error reply is returned among the others, not raised.

        The time-out for a reply does not start before `wait_until`, and ends by `give_up_at`.
        """
        replies: list[Any] = []
        try:
            connection.send_packed_command(_pack(connection, commands))
            if meanwhile:
                meanwhile()
            if wait_until:
                connection.can_read(time_until(wait_until))
            if give_up_at and not connection.can_read(time_until(give_up_at)):
                raise self.timed_out()
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except redis.ResponseError as error:
                    replies.append(error)
        except BaseException:
            # Otherwise the connection's next user would read this call's reply.
            connection.disconnect()
            raise
        return replies

    def check_replies(self, replies: Sequence[Any]) -> list[Any]:
        """For commands pipelined after a call. Their errors don't mean that the call failed."""
        for reply in replies:
            if isinstance(reply, redis.ResponseError):
                raise self.explain(reply)
        return list(replies)

    def explain(self, error: redis.RedisError) -> CallError:
        return diagnose(error, tls=bool(self._tls), sentinel=self._key is None)

    def timed_out(self) -> CallError:
        host, port = self.address
        return unreachable(f"Timeout waiting for {host}:{port}", tls=bool(self._tls))

    def close(self) -> None:
        for connection in (*self._checked.drain(), *self._unchecked.drain()):
            connection.disconnect()

    def _unchecked_connection(self) -> Any:
        if connection := self._unchecked.take(_is_alive, _close):
            return connection
        require_shared_sockets()
        kind: Any = partial(TlsConnection, self._tls) if self._tls else redis.Connection
        connection = kind(
            host=self.address[0],
            port=self.address[1],
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            protocol=2,  # The driver's default differs by release, and replies' shapes with it.
            **self._login,
        )
        # Announcing the driver's name would cost a round trip. Its releases differ in these.
        connection.driver_info = connection.lib_name = connection.lib_version = None
        connection.connect()  # If the handshake fails, the driver disconnects.
        return connection

    def _add_checked(self) -> None:
        assert self._key
        connection = self._unchecked_connection()
        try:
            _check_permissions(connection, self._key)
        except BaseException:
            connection.disconnect()
            raise
        self.release(connection)


def _pack(connection: Any, commands: Sequence[Command]) -> list[bytes]:
    """The driver looks each argument over in Python first, which takes several times as long."""
    if not HIREDIS_AVAILABLE:
        return list(connection.pack_commands(commands))
    return [b"".join(map(hiredis.pack_command, commands))]


def _is_alive(connection: Any) -> bool:
    # A call sent on a connection that the server had already closed would be left in doubt.
    try:
        return not connection.can_read()
    except (redis.RedisError, OSError):
        return False


def _check_permissions(connection: Any, key: str) -> None:
    # A script can't roll back, so one that was denied a command halfway could lose a job.
    needed = [*commands_in_scripts(), b"BZPOPMIN"]
    # As one argument, since a server that wants a password hangs up on a longer call.
    connection.send_command("EVAL", script("permissions")[0], 1, key, b" ".join(needed))
    try:
        denied = connection.read_response()
    except NoPermissionError as error:
        if "access" not in str(error):
            raise
        keys = f"{key.rpartition(':')[0]}:*"
        raise CallError(f"does not let this user use the keys {keys}. {GRANT}") from None
    if denied:
        raise CallError(f"does not let this user run {b', '.join(denied).decode()}. {GRANT}")


def ask_all(
    nodes: Sequence[Node], question: Callable[[Node], T], deadline: float, enough: int = 0
) -> list[T]:
    """Asks in parallel, so that a hung node delays no other. Raises if none answers in time."""

    def ask(node: Node) -> T:
        try:
            return question(node)
        except redis.RedisError as error:
            raise node.explain(error) from None

    def finish(future: Future[T]) -> None:
        finished.append(future)
        count.release()

    finished: list[Future[T]] = []
    count = threading.Semaphore(0)
    for node in nodes if time_until(deadline) else ():
        run_in_thread("duly-redis", partial(ask, node)).add_done_callback(finish)

    answers: list[T] = []
    errors: list[BaseException] = []
    while len(answers) + len(errors) < len(nodes) and len(answers) < (enough or len(nodes)):
        if not count.acquire(timeout=time_until(deadline)):
            break
        future = finished.pop(0)
        if error := future.exception():
            errors.append(error)
        else:
            answers.append(future.result())
            deadline = min(deadline, time.monotonic() + STRAGGLER_WAIT)
    if not answers:
        # A wrong password says more than a server that happens to be down.
        errors.sort(key=lambda error: isinstance(error, CallError) and error.transient)
        raise errors[0] if errors else nodes[0].timed_out()
    return answers
