"""Calls to the server, each bounded in time, and each safe to repeat."""

import hashlib
import time
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import redis

from duly.model.errors import Error, Unavailable
from duly.stores.protocol import Chore, check_format
from duly.stores.urls import redact

# A silent server costs two tries of 2 s, which keeps a call inside its 5 s.
_TIMEOUT = 2.0
_RETRY_FOR = 2.4
_PAUSE = 0.1
_SCRIPTS = {
    "apply": ("common", "changes", "apply"),
    "exchange": ("common", "changes", "exchange"),
    "upkeep": ("common", "changes", "upkeep"),
    "reads": ("common", "reads"),
}


@cache
def _script(name: str) -> tuple[bytes, str]:
    folder = files("duly.stores.redis") / "lua"
    source = b"".join((folder / f"{part}.lua").read_bytes() for part in _SCRIPTS[name])
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()


class Server:
    def __init__(self, url: str, keys: Sequence[str]) -> None:
        self.name = f"Redis at {redact(url)}"
        self._keys = (len(keys), *keys)
        try:
            self._pool = redis.ConnectionPool.from_url(url, max_connections=2**31)
            # Set afterwards, since the URL's own options would win, and break the 5 s promise.
            self._pool.connection_kwargs.update(
                socket_timeout=_TIMEOUT, socket_connect_timeout=_TIMEOUT, decode_responses=False
            )
            self._pool.connection_class(**self._pool.connection_kwargs)
        except (TypeError, ValueError, redis.RedisError) as error:
            raise Error(f"{redact(url)!r} has an option that can't be used: {error}.") from None

    def run(self, script: str, *arguments: bytes, meanwhile: Chore = None) -> Any:
        source, digest = _script(script)
        call = *self._keys, *arguments
        return self.call(
            "EVALSHA", digest, *call, if_forgotten=("EVAL", source, *call), meanwhile=meanwhile
        )

    def call(
        self, *command: object, if_forgotten: Sequence[object] = (), meanwhile: Chore = None
    ) -> Any:
        started = time.monotonic()
        uncertain = False
        while True:
            connection: Any = None
            try:
                connection = self._pool.get_connection()
                try:
                    return _ask(connection, command, meanwhile)
                except redis.exceptions.NoScriptError:  # The server restarted or failed over.
                    return _ask(connection, if_forgotten)
            except redis.AuthenticationError as error:
                raise self._refused(
                    error, "Check the URL's user and password.", uncertain
                ) from None
            except redis.exceptions.OutOfMemoryError as error:
                advice = "It is full: raise its maxmemory, or let workers drain it."
                raise self._refused(error, advice, uncertain) from None
            except (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError) as error:
                if connection:
                    connection.disconnect()
                    uncertain = uncertain or not isinstance(error, redis.ReadOnlyError)
                if time.monotonic() - started > _RETRY_FOR:
                    raise Unavailable(
                        f"{self.name} can't be reached ({str(error).rstrip('.')}). "
                        "Check that it is running and that the URL is right.",
                        uncertain=uncertain,
                    ) from None
            except redis.RedisError as error:
                if str(error).startswith("DULYFORMAT"):
                    check_format(str(error).split()[1], self.name)
                raise self._refused(error, "Check the server's log.", uncertain) from None
            finally:
                if connection:
                    self._pool.release(connection)
            time.sleep(_PAUSE)

    def close(self) -> None:
        self._pool.disconnect(inuse_connections=False)

    def _refused(self, error: Exception, advice: str, uncertain: bool) -> Unavailable:
        reason = str(error).partition(" script: ")[0].rstrip(".")
        return Unavailable(
            f"{self.name} refused the call ({reason}). {advice}", uncertain=uncertain
        )


def _ask(connection: Any, command: Sequence[object], meanwhile: Chore = None) -> Any:
    try:
        connection.send_command(*command)
        if meanwhile:
            meanwhile()
        return connection.read_response()
    except redis.ResponseError:
        raise
    except BaseException:
        # Interrupted between the two, the connection would give its next user this call's reply.
        connection.disconnect()
        raise
