"""How many tasks wait in Celery's queues, and since when if they say."""

import math
import os
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from typing import Protocol
from urllib.parse import quote

import kombu
import msgspec
import urllib3
from msgspec import Struct, field

from duly.interop.celery.crew import Crew
from duly.interop.foreign.system import Line
from duly.model.errors import Unavailable, needs_extra
from duly.platforms.http import Api
from duly.scaling.platform import PlatformError

_SEPARATOR = "\x06\x16"
_PRIORITIES = ("", *(f"{_SEPARATOR}{step}" for step in (3, 6, 9)))
_SEARCH_EVERY = 60


class Broker(Protocol):
    def queues(self) -> Collection[str]:
        """Those that it knows of. It may be slow, and is called in the background."""

    def read(self, names: list[str], taken: Counter[str], now: float) -> list[Line]:
        """`taken` is how many tasks the workers have reported starting since the last call."""


class _Headers(Struct):
    eta: datetime | None = None


class _Properties(Struct):
    timestamp: float | None = None


class _Message(Struct):
    headers: _Headers = field(default_factory=_Headers)
    properties: _Properties = field(default_factory=_Properties)


def _due_of(text: bytes) -> float | None:
    with suppress(ValueError, RecursionError):
        message = msgspec.json.decode(text, type=_Message)
        eta = message.headers.eta
        return max(message.properties.timestamp or 0, eta.timestamp() if eta else 0) or None
    return None


class OnRedis:
    def __init__(self, url: str) -> None:
        with needs_extra("redis", "Celery on Redis"):
            from duly.interop.foreign.lists import Lists
        self._lists = Lists(url, _due_of)
        self._bindings: list[bytes] = []
        self._searched_at = -math.inf

    def queues(self) -> Collection[str]:
        with self._lists.asking() as client:
            if time.monotonic() - self._searched_at > _SEARCH_EVERY:
                keys = client.scan_iter("_kombu.binding.*", count=10_000)
                self._bindings = [key for key in keys if not key.endswith((b"pidbox", b"celeryev"))]
                self._searched_at = time.monotonic()
            found = client.sunion(self._bindings) if self._bindings else ()
        return {each.decode(errors="replace").rpartition(_SEPARATOR)[2] for each in found}

    def read(self, names: list[str], taken: Counter[str], now: float) -> list[Line]:
        with self._lists.asking():
            found = self._lists.read([name + end for name in names for end in _PRIORITIES], now)
        return [_together(parts) for parts in zip(*[iter(found)] * len(_PRIORITIES), strict=True)]


def _together(parts: tuple[Line, ...]) -> Line:
    is_dated = all(part.ready is not None for part in parts)
    return Line(
        waiting=sum(part.waiting for part in parts),
        ready=sorted(each for part in parts for each in part.ready or ()) if is_dated else None,
        left=sum(part.left for part in parts),
        never_empty=any(part.never_empty for part in parts),
    )


class _Managed(Struct):
    name: str
    exclusive: bool = False
    auto_delete: bool = False
    head_message_timestamp: float | str | None = None


class OnRabbit:
    """No message is fetched to be looked at, since that would count as a delivery."""

    def __init__(self, url: str, crew: Crew) -> None:
        self._crew = crew
        self._depths: dict[str, int] = {}
        self._ahead: Counter[str] = Counter()  # Seen to leave, and not yet reported by a worker.
        self._heads: dict[str, float] = {}
        self._api = None
        if base := os.environ.get("DULY_RABBITMQ_API"):
            login = kombu.Connection(url).info()
            self._api = Api("RabbitMQ's management API", base, plain=login["ssl"] is False)
            self._path = f"/api/queues/{quote(login['virtual_host'], safe='')}"
            basic = urllib3.make_headers(basic_auth=f"{login['userid']}:{login['password']}")
            self._headers = {"Authorization": basic["authorization"]}

    def queues(self) -> Collection[str]:
        if not self._api:
            return ()
        try:
            found = self._api.call("GET", self._path, list[_Managed], self._headers)
        except PlatformError as error:
            raise Unavailable(f"{error} Check DULY_RABBITMQ_API.") from None
        stamps = {it.name: it.head_message_timestamp for it in found}
        self._heads = {name: at for name, at in stamps.items() if isinstance(at, float)}
        return [it.name for it in found if not (it.exclusive or it.auto_delete)]

    def read(self, names: list[str], taken: Counter[str], now: float) -> list[Line]:
        depths, lines = self._depths_now(names), []
        for name in names:
            before, waiting = self._depths.get(name, 0), depths[name]
            # The depth shows departures at once, but only those that arrivals don't hide.
            reported = max(0, taken[name] - self._ahead[name])
            left = max(reported, before - waiting)
            self._ahead[name] = (0 if taken[name] else self._ahead[name]) + left - reported
            oldest = self._heads.get(name) if waiting else None
            lines.append(Line(waiting, None, left, bool(before and waiting), oldest))
        self._depths = depths
        return lines

    def _depths_now(self, names: list[str]) -> dict[str, int]:
        depths = dict.fromkeys(names, 0)
        with self._crew.connected() as connection:
            channel = connection.channel()
            for name in names:
                try:
                    depths[name] = channel.queue_declare(name, passive=True).message_count
                except connection.channel_errors as error:
                    if error.reply_code != 404:
                        raise
                    channel = connection.channel()
        return depths
