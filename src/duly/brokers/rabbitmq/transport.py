"""One queue on RabbitMQ."""

import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from duly.brokers.message import Message, encode
from duly.brokers.protocol import Depth, Receiver, Transport
from duly.brokers.rabbitmq.cluster import Cluster, Pool
from duly.brokers.rabbitmq.connection import Connection
from duly.brokers.rabbitmq.errors import ChannelClosed, unavailable
from duly.brokers.rabbitmq.health import API, of_declaration, of_limits, policy_of
from duly.brokers.rabbitmq.publishing import Publication
from duly.brokers.rabbitmq.receiver import RabbitReceiver
from duly.brokers.rabbitmq.topology import RabbitQueue
from duly.brokers.rabbitmq.url import RabbitUrl
from duly.model.errors import InvalidArguments, Unavailable
from duly.runtime.sending import about_to_send
from duly.stores.durability import Durability

T = TypeVar("T")

_RECREATE = "Once it is empty, delete it and run `duly migrate`."
_DEFAULT_LIMIT = 16 * 2**20
# A server reveals a lower limit only by refusing a message.
_TOO_LARGE = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")


class RabbitTransport(Transport):
    durability_ttl = 60.0

    def __init__(self, url: RabbitUrl, namespace: str, queue: str) -> None:
        self._url, self._namespace, self._name = url, namespace, queue
        self._cluster = Cluster(url)
        # Two pools, because an alarm blocks every connection that publishes.
        self._publishers = Pool(self._cluster, f"Duly sending to {queue}")
        self._queries = Pool(self._cluster, f"Duly watching {queue}")
        self._limit, self._limit_until = _DEFAULT_LIMIT, 0.0
        self._queues: dict[str, RabbitQueue] = {}

    def send(self, messages: Sequence[Message], route: str = "") -> None:
        if not messages:
            return
        bodies = [encode(message) for message in messages]
        self._check_sizes(messages, bodies)
        queue = self._queues.get(route) or self._queues.setdefault(route, self._queue(route))
        publication = Publication(queue, bodies, partial(self._check_queue, queue, again=True))
        try:
            with self._publishers.acquire() as connection:
                self._check_queue(queue, connection)
                about_to_send()
                publication.send(connection)
        except Unavailable as error:
            error.uncertain = publication.may_be_stored
            raise
        except OSError as error:
            if found := _TOO_LARGE.search(str(error)):
                self._limit, self._limit_until = int(found[1]), time.monotonic() + 60
                self._check_sizes(messages[:1], bodies[:1])  # Any before it may have been stored.
            raise unavailable(self._url, error, uncertain=publication.may_be_stored) from None

    def receiver(self, hold: float, route: str = "") -> Receiver:
        return RabbitReceiver(self._cluster, self._queue(route), hold)

    def depth(self, route: str = "") -> Depth:
        return Depth(self._ask(self._queue(route).count) or 0)

    def migrate(self) -> None:
        self._ask(self._queue().declare)

    def read_durability(self) -> Durability:
        return self._ask(partial(self._durability_of, self._queue()))

    def warnings(self) -> list[str]:
        def ask(connection: Connection) -> dict[str, Any] | None:
            try:
                return queue.settings(connection)
            except ChannelClosed:  # `durability` reports it.
                return None

        queue = self._queue()
        settings = self._ask(ask)
        if not settings or settings == queue.wanted or any(of_declaration(settings)):
            return []
        names = sorted({name for name, _ in settings.items() ^ queue.wanted.items()})
        return [
            f"RabbitMQ's queue {queue.name} was made with other settings than Duly's "
            f"({', '.join(names)}). {_RECREATE}"
        ]

    def close(self) -> None:
        self._publishers.close()
        self._queries.close()

    def _queue(self, route: str = "") -> RabbitQueue:
        return RabbitQueue(self._namespace, self._name, route)

    def _check_queue(self, queue: RabbitQueue, connection: Connection, again: bool = False) -> None:
        if again:
            self._durable_until.pop(queue.name, None)
        if self.must_be_durable and not queue.expires:
            self.require_durable(lambda: self._durability_of(queue, connection), queue.name)

    def _durability_of(self, queue: RabbitQueue, connection: Connection) -> Durability:
        subject, found = f"The queue {queue.name} on RabbitMQ at {self._url.shown}", Durability()
        try:
            if (settings := queue.settings(connection)) is None:
                return found
            for risk in of_declaration(settings):
                found.risks.append(f"{subject} {risk}. {_RECREATE}")
        except ChannelClosed as error:
            found.unknown.append(
                f"{subject} would not show whether it can lose jobs ({error}). "
                "Run `duly check` as a user who may configure it."
            )
        try:
            policy = {"overflow": "reject-publish"} | policy_of(self._url, queue.name)
        except OSError as error:
            found.unknown.append(
                f"{subject} may have a policy that drops jobs, and ${API} can't tell ({error}). "
                "Check that address, and that the URL's user has the management tag."
            )
        else:
            fix = "Take that out of its policy."
            found.risks += [f"{subject} {it}. {fix}" for it in of_limits(policy)]
        return found

    def _ask(self, question: Callable[[Connection], T]) -> T:
        try:
            with self._queries.acquire() as connection:
                return question(connection)
        except OSError as error:
            raise unavailable(self._url, error) from None

    def _check_sizes(self, messages: Sequence[Message], bodies: list[bytes]) -> None:
        limit = self._limit if time.monotonic() < self._limit_until else _DEFAULT_LIMIT
        for message, body in zip(messages, bodies, strict=True):
            if len(body) > limit:
                raise InvalidArguments(
                    f"{message.job} was not enqueued: it takes {len(body):,} bytes, and RabbitMQ's "
                    f"max_message_size is {limit:,}. Store the data elsewhere and pass its id."
                ) from None
