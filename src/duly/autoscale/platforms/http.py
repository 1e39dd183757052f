"""Calls to a platform's API. None is retried here: the reconciler reads the count first."""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import urllib3

from duly.autoscale.platforms.protocol import Busy, PlatformError
from duly.model.errors import InvalidArguments
from duly.model.jobs import storable
from duly.model.secrets import scrub
from duly.runtime import timing
from duly.stores.urls import is_loopback

T = TypeVar("T")
_LONGEST_BACKOFF = 300


class Refused(PlatformError):
    def __init__(self, message: str, status: int, body: dict[str, Any]) -> None:
        super().__init__(message)
        self.status = status
        self.body = body


class Api:
    def __init__(
        self, name: str, base: str, *, per_minute: int = 0, plain: bool = False, **connection: Any
    ) -> None:
        """With `plain`, http:// is allowed beyond this machine."""
        self.name = name
        self.base = _checked_url(name, base, plain)
        self._per_minute = per_minute
        self.headers: Mapping[str, str] = {}  # Of the latest reply.
        self.advice: Mapping[int, str] = {}  # What to add to a refusal, by its status.
        self._secrets: deque[str] = deque(maxlen=8)
        self._calls: deque[float] = deque()
        self._backoff_until = 0.0
        self._lock = threading.Lock()
        connection |= {"retries": False, "maxsize": 32, "timeout": timing.PLATFORM_TIMEOUT}
        if proxy := connection.pop("proxy", None):
            self._pool: urllib3.PoolManager = urllib3.ProxyManager(proxy, **connection)
        else:
            self._pool = urllib3.PoolManager(**connection)

    def hide(self, secret: str) -> None:
        if secret and secret not in self._secrets:
            self._secrets.append(secret)

    def call(
        self, method: str, path: str, kind: type[T], headers: dict[str, str], body: object = None
    ) -> T:
        return self.exchange(method, path, kind, headers, body)[0]

    def exchange(
        self, method: str, path: str, kind: type[T], headers: dict[str, str], body: object = None
    ) -> tuple[T, Mapping[str, str]]:
        """Gives the reply's headers too."""
        self._throttle()
        self.hide(headers.get("Authorization", "").rpartition(" ")[2])
        what = f"{method} {path.partition('?')[0]}"
        headers = {"Accept": "application/json", "User-Agent": "duly", **headers}
        if body is not None:
            headers.setdefault("Content-Type", "application/json")
        sent = None if body is None else msgspec.json.encode(body)
        try:
            reply = self._pool.request(
                method, self.base + path, body=sent, headers=headers, redirect=False
            )
        except (urllib3.exceptions.HTTPError, OSError) as error:
            reason = self.safe(error.__cause__ or error)
            raise PlatformError(f"{self.name} did not answer {what}: {reason}") from None
        except ValueError:  # Its message would quote the header.
            raise PlatformError(f"The token for {self.name} can't go in a header.") from None
        self.headers = reply.headers
        if not 200 <= reply.status < 300:
            raise self._refusal(what, reply)
        try:
            return msgspec.json.decode(reply.data or b"null", type=kind), reply.headers
        except ValueError as error:
            reason = self.safe(error)
            raise PlatformError(f"{self.name}'s reply to {what} makes no sense: {reason}") from None

    def safe(self, text: object) -> str:
        return storable(" ".join(scrub(str(text), [*self._secrets]).split()), 400)

    def _throttle(self) -> None:
        with self._lock:
            now = time.monotonic()
            if now < self._backoff_until:
                raise PlatformError(f"{self.name}'s rate limit was reached, so Duly is waiting.")
            while self._calls and self._calls[0] < now - 60:
                self._calls.popleft()
            if self._per_minute and len(self._calls) >= self._per_minute:
                raise Busy(f"Duly is keeping under {self.name}'s rate limit.")
            self._calls.append(now)

    def _refusal(self, what: str, reply: urllib3.BaseHTTPResponse) -> Refused:
        body: dict[str, Any] = {}
        with suppress(ValueError):
            body = msgspec.json.decode(reply.data, type=dict[str, Any])
        if reply.status == 429:  # The limit is the account's, so every pool waits.
            asked = reply.headers.get("Retry-After", "")
            backoff = int(asked[:9]) if asked.isdecimal() else 4 * timing.PLATFORM_POLL
            self._backoff_until = time.monotonic() + min(backoff, _LONGEST_BACKOFF)
        words = body.get("message") or body.get("error") or _field_errors(body) or reply.reason
        reason, advice = self.safe(words).rstrip("."), self.advice.get(reply.status, "")
        message = f"{self.name} answered {what} with {reply.status}: {reason}. {advice}"
        return Refused(message.rstrip(), reply.status, body)


def setting(platform: str, meaning: str, *names: str) -> str:
    for name in names:
        if value := os.environ.get(name, "").strip():
            return value
    raise InvalidArguments(f"To scale on {platform}, set {names[0]} to {meaning}.")


def token(platform: str, name: str) -> str:
    value = setting(platform, "a token that may scale the app", name)
    if not re.fullmatch(r"[!-~]+", value):
        raise InvalidArguments(
            f"{name} has a space, a line break or another character that no token has. "
            "Set it to the token alone."
        )
    return value


def _field_errors(body: dict[str, Any]) -> object:
    """From {"app": ["is booting"]} to "app is booting"."""
    if not isinstance(errors := body.get("errors"), dict):
        return errors
    return "; ".join(
        f"{field} {message}"
        for field, messages in errors.items()
        for message in (messages if isinstance(messages, list) else [messages])
    )


def _checked_url(name: str, base: str, plain: bool) -> str:
    with suppress(ValueError):
        url = urllib3.util.parse_url(base)
        host = (url.host or "").strip("[]")
        is_safe = url.scheme == "https" or (url.scheme == "http" and (plain or is_loopback(host)))
        if host and is_safe and not url.auth:
            return base.rstrip("/")
    raise InvalidArguments(
        f"The address of {name} must begin with https:// and have no password in it. "
        "Plain http:// would show the token, so it is only for this machine."
    )
