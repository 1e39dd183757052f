"""The other job systems that an app can name. Their drivers load when they are first used."""

from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING

from duly.client.core import Core
from duly.model.definition import Definition
from duly.model.errors import InvalidArguments, needs_extra
from duly.model.units import Duration
from duly.runtime.batching import RequestBatcher
from duly.runtime.operations import run
from duly.stores.urls import redact

if TYPE_CHECKING:
    from duly.interop.consuming.messages import Parser, Source
    from duly.interop.sidekiq.client import SidekiqClient

_REDIS = ("redis://", "rediss://")


class _System:
    _name: str
    _schemes: tuple[str, ...]

    def __init__(self, url: str) -> None:
        self._url, self._shown = url, redact(str(url)).partition("?")[0]
        if not isinstance(url, str) or not url.startswith(self._schemes) or url.count("://") > 1:
            raise InvalidArguments(
                f"duly.{self._name} can't use {self._shown!r}. "
                f"Give one URL that starts with {' or '.join(self._schemes)}."
            )

    def __repr__(self) -> str:
        return f"{self._name}({self._shown!r})"

    def _feed(
        self, core: Core, queues: Sequence[str], jobs: dict[str, Definition]
    ) -> Callable[[], float]:
        from duly.interop.consuming.mover import Mover

        connect = partial(self._source, core.namespace, queues)
        return Mover(core, self._name, connect, self._parser(), queues, jobs).step

    def _source(self, namespace: str, queues: Sequence[str]) -> "Source":
        raise NotImplementedError

    def _parser(self) -> "Parser":
        raise NotImplementedError


class Sidekiq(_System):
    """The Redis that a Sidekiq app uses, for `app.consume` or to enqueue to."""

    _name, _schemes = "Sidekiq", _REDIS

    def enqueue(
        self,
        job: str,
        /,
        *args: object,
        queue: str = "default",
        delay: Duration | None = None,
        at: datetime | None = None,
        active_job: bool = False,
    ) -> str:
        """Have Sidekiq run the Ruby class `job` with these JSON arguments. Returns the jid."""
        from duly.interop.sidekiq.pushing import push

        return run(push(job, args, queue, delay, at, active_job), self._client)

    async def aenqueue(
        self,
        job: str,
        /,
        *args: object,
        queue: str = "default",
        delay: Duration | None = None,
        at: datetime | None = None,
        active_job: bool = False,
    ) -> str:
        from duly.interop.sidekiq.pushing import push

        return await self._batcher.arun(push(job, args, queue, delay, at, active_job))

    @cached_property
    def _batcher(self) -> RequestBatcher:
        return RequestBatcher(lambda: self._client, f"Sidekiq's Redis at {self._shown}")

    @cached_property
    def _client(self) -> "SidekiqClient":
        with needs_extra("redis", "Sidekiq"):
            from duly.interop.sidekiq.client import SidekiqClient
        return SidekiqClient(self._url, self._shown)

    def _source(self, namespace: str, queues: Sequence[str]) -> "Source":
        with needs_extra("redis", "Sidekiq"):
            from duly.interop.sidekiq.source import SidekiqSource
        return SidekiqSource(self._url, namespace, queues)

    def _parser(self) -> "Parser":
        from duly.interop.sidekiq.parser import parse

        return parse


class Celery(_System):
    """The broker that a Celery app uses, Redis or RabbitMQ, for `app.consume`."""

    _name, _schemes = "Celery", (*_REDIS, "amqp://", "amqps://", "pyamqp://")

    def _source(self, namespace: str, queues: Sequence[str]) -> "Source":
        if self._url.startswith(_REDIS):
            with needs_extra("redis", "Celery on Redis"):
                from duly.interop.celery.redis_source import RedisSource
            return RedisSource(self._url, namespace, queues)
        with needs_extra("celery", "Celery on RabbitMQ"):
            from duly.interop.celery.rabbitmq_source import RabbitSource
        return RabbitSource(self._url, queues)

    def _parser(self) -> "Parser":
        from duly.interop.celery.parser import parse

        return partial(parse, low_first=self._url.startswith(_REDIS))
