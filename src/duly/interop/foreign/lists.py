"""Redis lists that jobs enter on the left and leave on the right, read without touching them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from duly.interop.foreign.system import QueueSample
from duly.model.errors import Error, InvalidArguments, Unavailable
from duly.stores.durability import split_durable
from duly.stores.redis.node import TlsConnection
from duly.stores.redis.url import parse
from duly.stores.urls import redact

_TIMEOUT = 4
EARLIEST = 1e9  # A job dated before 2001 has a wrong date, and would call for every worker.
_MOST_ARRIVALS = 200_000  # Between two readings. Finding the count takes as many steps.


class Lists:
    def __init__(self, url: str, due_of: Callable[[bytes], float | None]) -> None:
        self._url = _shown(url)
        self._due_of = due_of
        self._before: dict[str, tuple[int, bytes]] = {}  # Each list's length, and its newest job.
        self.client: Any = _client(url)

    @contextmanager
    def asking(self) -> Iterator[Any]:
        try:
            yield self.client
        except (redis.RedisError, OSError) as error:
            reason, advice = reason_of(error), "Check the URL, and that Redis is up"
            if "unknown command" in reason:
                advice = "Duly needs Redis 6.0.6 or later"
            elif "WRONGTYPE" in reason:
                advice = "Check the database's number, as something else has its keys in this one"
            elif "CERTIFICATE_VERIFY_FAILED" in reason:
                advice = "Add ?ssl_ca_certs=FILE to the URL, or ?ssl_cert_reqs=none for Heroku's"
            elif isinstance(error, redis.AuthenticationError):
                advice = "Check the user and password in the URL"
            elif "permission" in reason:
                advice = "Allow this user +@read +multi +exec +select"
            raise Unavailable(f"{self._url} can't be read: {reason}. {advice}.") from None

    def read(self, keys: Sequence[str], now: float) -> list[QueueSample]:
        batch = self.client.pipeline()
        for key in keys:
            batch.llen(key).lindex(key, 0)
            if key in self._before:
                batch.lpos(key, self._before[key][1], maxlen=_MOST_ARRIVALS)
        replies, samples = iter(batch.execute()), []
        for key in keys:
            sample, newest = QueueSample(next(replies)), next(replies)
            if before := self._before.pop(key, None):
                arrived = next(replies)
                sample.never_empty = arrived is not None
                stayed = sample.waiting - arrived if sample.never_empty else 0
                sample.left = max(0, before[0] - stayed)
            if newest is not None:
                self._before[key] = sample.waiting, newest
            samples.append(sample)
        self._date(keys, samples, now)
        return samples

    def _date(self, keys: Sequence[str], samples: list[QueueSample], now: float) -> None:
        batch = self.client.pipeline(transaction=False)
        for key, sample in zip(keys, samples, strict=True):
            for place in _places(sample.waiting)[:-1]:
                batch.lindex(key, -1 - place)
        jobs = iter(batch.execute())
        for sample in samples:
            sizes = [end - start for start, end in pairwise(_places(sample.waiting))]
            # A job that has been taken since has no more waiting to do.
            times = [now if (job := next(jobs)) is None else self._due(job) for _ in sizes]
            dated = [(min(at, now), n) for at, n in zip(times, sizes, strict=True) if at]
            if len(dated) == len(sizes):
                sample.ready = sorted(dated)
            else:
                sample.ready, sample.oldest = None, times[0]

    def _due(self, job: bytes) -> float | None:
        moment = self._due_of(job)
        return moment if moment and moment > EARLIEST else None


def _client(url: str) -> redis.Redis:
    """The driver's parser would take a mistyped URL for database 0, or for this machine."""
    options: dict[str, Any] = {"socket_timeout": _TIMEOUT, "socket_connect_timeout": _TIMEOUT}
    try:
        place = parse(split_durable(url)[0])  # The URL may be shared with a store of Duly's own.
    except Error as error:
        raise InvalidArguments(str(error).replace(repr(redact(url)), repr(_shown(url)))) from None
    if place.service or len(place.hosts) > 1:
        raise InvalidArguments(
            f"{place.shown} can't be watched through Sentinel or as a cluster. "
            "Give one address that leads to the primary."
        )
    # One retry fixes a dropped connection. The driver's ten would hold a reading for a minute.
    options |= place.login | {"protocol": 2, "retry": Retry(NoBackoff(), 1)}
    if place.tls:
        options |= {"connection_class": TlsConnection, "tls": place.tls}
    [(host, port)] = place.hosts
    return redis.Redis.from_pool(redis.ConnectionPool(host=host, port=port, **options))


def _shown(url: str) -> str:
    """Without its options, since a password may be under any misspelling."""
    return redact(url).partition("?")[0]


def reason_of(error: Exception) -> str:
    """Without the command's arguments, which may be a job's."""
    return str(error).rpartition("caused error: ")[2].partition(", with args")[0].rstrip(".")


def _places(length: int) -> list[int]:
    """From the oldest, ever further apart, and last of all the length."""
    places = [0]
    while places[-1] < length:
        places.append(min(length, places[-1] + 1 + places[-1] // 2))
    return places
