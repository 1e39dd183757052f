"""Calls to the server, each with a deadline, and each safe to retry."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import redis
from redis.exceptions import NoScriptError

from duly.model.errors import Unavailable
from duly.runtime.sending import about_to_send
from duly.stores.backoff import Backoff, CallError
from duly.stores.deadlines import deadline_in
from duly.stores.migrations import check_format
from duly.stores.protocol import OnWait
from duly.stores.redis.cluster import ServerOrCluster
from duly.stores.redis.errors import has_made_room, is_from_primary, may_have_acted
from duly.stores.redis.locator import Locator
from duly.stores.redis.node import STRAGGLER_WAIT, TIMEOUT, Command
from duly.stores.redis.scripts import script
from duly.stores.redis.sentinel import Sentinels
from duly.stores.redis.session import Check, Session
from duly.stores.redis.url import parse
from duly.stores.tls import context_for

# Nothing is sent later than this, so that the wait for its reply ends inside the call's 5 s.
_SEND_WITHIN = 2.5
_BACKOFF = Backoff((0.1,), reserve=STRAGGLER_WAIT, jitter=0)
# With this many arguments a late reply is likelier than a lost one, so wait longer for it.
_LONG_CALL = 5000
_WRITES = "apply", "enqueue"


class Server:
    def __init__(self, url: str, keys: Sequence[str]) -> None:
        parsed = parse(url)
        if parsed.tls:
            context_for(parsed.tls, "Redis")  # Reports a bad certificate file before any call.
        self.name = f"Redis at {parsed.shown}"
        self._keys = (b"%d" % len(keys), *map(str.encode, keys))
        self._locator: Locator = (Sentinels if parsed.service else ServerOrCluster)(parsed, keys[1])

    def run(self, name: str, arguments: Command, meanwhile: OnWait, check: Check | None) -> Any:
        command = b"EVALSHA", script(name)[1], *self._keys, *arguments
        return self._retry(command, name, meanwhile, check)

    def call(self, *command: object) -> Any:
        return self._retry(command, "", None, None)

    def close(self) -> None:
        self._locator.close()

    def _retry(self, command: Command, name: str, meanwhile: OnWait, check: Check | None) -> Any:
        deadline = deadline_in(_SEND_WITHIN)
        attempt = partial(self._attempt, command, name, meanwhile, check, deadline)
        try:
            return _BACKOFF.retry(attempt, deadline)
        except CallError as error:
            raise Unavailable(f"{self.name} {error}", uncertain=error.uncertain) from None

    def _attempt(
        self, call: Command, name: str, meanwhile: OnWait, check: Check | None, deadline: float
    ) -> Any:
        locator, wait_until = self._locator, deadline if len(call) >= _LONG_CALL else 0
        node, sent, acted = locator.primary(deadline), False, False
        try:
            connection = node.acquire(deadline)
            try:
                if name in _WRITES:
                    about_to_send()
                sent, follow_up = True, check.command() if check else ()
                commands = [call, *([follow_up] if follow_up else ()), *locator.checks]
                reply, *others = node.send(connection, commands, meanwhile, wait_until)
                if isinstance(reply, NoScriptError) and time.monotonic() < deadline:
                    # It has restarted or failed over.
                    commands[0] = "EVAL", script(name)[0], *call[2:]
                    reply, *others = node.send(connection, commands, meanwhile, wait_until)
                while has_made_room(reply) and time.monotonic() < deadline:
                    reply, *others = node.send(connection, commands, meanwhile, wait_until)
                if isinstance(reply, redis.ResponseError):
                    raise reply
                if others:
                    acted, session = True, Session(locator, node, connection, deadline + TIMEOUT)
                    session.check_primary(others[1:] if follow_up else others)
                    if check and follow_up:
                        check.confirm(session, follow_up, others[0])
                return reply
            finally:
                node.release(connection)
        except CallError as error:
            locator.forget(node)
            error.uncertain = sent
            raise
        except redis.RedisError as error:
            if str(error).startswith("DULYFORMAT"):
                check_format(str(error).split()[1], self.name)
            if not is_from_primary(error):
                locator.forget(node)
            failure = node.timed_out() if isinstance(error, NoScriptError) else node.explain(error)
            failure.uncertain = acted or may_have_acted(error)
            raise failure from None
