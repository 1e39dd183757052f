"""Connections to one server.

The driver's pool is not used, because it connects on the caller's thread, where looking a name up
has no time limit and each step of the handshake has its own.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import redis

from duly.stores.protocol import Chore
from duly.stores.redis.faults import GRANT, Fault, diagnose, unreachable
from duly.stores.redis.scripts import commands_in_scripts, script
from duly.stores.urls import Address

TIMEOUT = 2.0
STRAGGLERS = 0.25  # Once one server has answered a question, how long the others get.

Command = Sequence[object]
Answer = TypeVar("Answer")


class Node:
    def __init__(
        self, address: Address, login: dict[str, Any], tls: dict[str, Any], key: str | None
    ) -> None:
        """`key` is one of the namespace's, or None for a sentinel, which holds no data."""
        self.address = address
        self._options = login | tls
        self._tls = bool(tls)
        self._key = key
        self._idle: dict[int, list[Any]] = {}  # By process, so that a forked child has its own.

    def take(self, until: float) -> Any:
        """A connection, for `talk`."""
        while not (connection := self._reuse()):
            # It goes by way of the idle list, so that one made too late serves the next call.
            canvass([self], lambda node: node._keep(node._connect()), until)
        return connection

    def ask(self, *commands: Command) -> list[Any]:
        """Has no overall time limit, so it is for questions put through `canvass`."""
        return self.talk(self._reuse() or self._connect(), commands)

    def talk(
        self,
        connection: Any,
        commands: Sequence[Command],
        meanwhile: Chore = None,
        patient_until: float = 0,
    ) -> list[Any]:
        """Send the commands together and read their replies. This gives the connection back.

        The time-out for a reply does not start before `patient_until`.
        """
        replies: list[Any] = []
        refusal: Exception | None = None
        try:
            if len(commands) == 1:
                connection.send_command(*commands[0])
            else:
                connection.send_packed_command(connection.pack_commands(commands))
            if meanwhile:
                meanwhile()
            if (patience := patient_until - time.monotonic()) > 0:
                connection.can_read(timeout=patience)
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except redis.ResponseError as error:
                    # Once an earlier command has run, this must not read as "nothing happened".
                    refusal = refusal or (self.explain(error) if replies else error)
        except BaseException:
            # Interrupted halfway, the connection would give its next user this call's reply.
            connection.disconnect()
            raise
        self._keep(connection)
        if refusal:
            raise refusal
        return replies

    def explain(self, error: redis.RedisError) -> Fault:
        return diagnose(error, tls=self._tls, sentinel=self._key is None)

    def silence(self) -> Fault:
        host, port = self.address
        return unreachable(f"Timeout waiting for {host}:{port}", tls=self._tls)

    def close(self) -> None:
        idle = self._idle.get(os.getpid(), [])
        with suppress(IndexError):
            while True:
                idle.pop().disconnect()

    def _keep(self, connection: Any) -> None:
        self._idle.setdefault(os.getpid(), []).append(connection)

    def _reuse(self) -> Any:
        while True:
            try:
                connection = self._idle[os.getpid()].pop()
            except LookupError:
                return None
            # A call sent down a connection that was already closed would be left in doubt.
            with suppress(redis.RedisError, OSError):
                if not connection.can_read():
                    return connection
            connection.disconnect()

    def _connect(self) -> Any:
        kind: Any = redis.SSLConnection if self._tls else redis.Connection
        connection = kind(
            host=self.address[0],
            port=self.address[1],
            socket_timeout=TIMEOUT,
            socket_connect_timeout=TIMEOUT,
            protocol=2,  # The driver's default differs by release, and replies' shapes with it.
            **self._options,
        )
        try:
            connection.connect()
            if self._key:
                _check_permissions(connection, self._key)
        except BaseException:
            connection.disconnect()
            raise
        return connection


def _check_permissions(connection: Any, key: str) -> None:
    # A script can't roll back, so one that was denied a command halfway could lose a job.
    needed = [*commands_in_scripts(), b"BZPOPMIN"]
    # As one argument, since a server that wants a password hangs up on a longer call.
    connection.send_command("EVAL", script("permissions")[0], 0, key, b" ".join(needed))
    if denied := connection.read_response():
        # TIME alone takes no key.
        no_keys = set(denied) >= set(needed) - {b"TIME"}
        what = (
            f"use the keys {key.rpartition(':')[0]}:*"
            if no_keys
            else f"run {b', '.join(denied).decode()}"
        )
        raise Fault(f"does not let this user {what}. {GRANT}")


def canvass(
    nodes: Sequence[Node], question: Callable[[Node], Answer], until: float, enough: int = 0
) -> list[Answer]:
    """Ask all at once, so that a silent one hides no other. Raises unless one answers in time."""
    outcomes: SimpleQueue[Answer | Exception] = SimpleQueue()

    def ask(node: Node) -> None:
        try:
            outcomes.put(question(node))
        except redis.RedisError as error:
            outcomes.put(node.explain(error))
        except Exception as error:
            outcomes.put(error)

    for node in nodes if time.monotonic() < until else ():
        try:
            threading.Thread(target=ask, args=(node,), name="duly-redis", daemon=True).start()
        except RuntimeError:  # No thread can start once Python is exiting.
            ask(node)

    answers: list[Answer] = []
    errors: list[Exception] = []
    with suppress(Empty):
        while len(answers) + len(errors) < len(nodes) and len(answers) < (enough or len(nodes)):
            outcome = outcomes.get(timeout=max(0, until - time.monotonic()))
            if isinstance(outcome, Exception):
                errors.append(outcome)
            else:
                answers.append(outcome)
                until = min(until, time.monotonic() + STRAGGLERS)
    if not answers:
        # A wrong password says more than a server that happens to be down.
        errors.sort(key=lambda error: isinstance(error, Fault) and error.passing)
        raise errors[0] if errors else nodes[0].silence()
    return answers
