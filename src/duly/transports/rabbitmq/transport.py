"""One queue on RabbitMQ."""

import re
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from duly.model.errors import InvalidArguments
from duly.transports.message import Message, encode
from duly.transports.protocol import Depth, Receiver, Transport
from duly.transports.rabbitmq.cluster import Cluster
from duly.transports.rabbitmq.faults import unavailable
from duly.transports.rabbitmq.location import Location
from duly.transports.rabbitmq.patience import Patience
from duly.transports.rabbitmq.pool import Pool
from duly.transports.rabbitmq.receiver import RabbitReceiver
from duly.transports.rabbitmq.shipment import Shipment
from duly.transports.rabbitmq.topology import Place
from duly.transports.rabbitmq.wire import Wire

T = TypeVar("T")

_USUAL_LIMIT = 16 * 2**20
# A server tells of a lower limit only by refusing a message.
_TOO_LARGE = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")


class RabbitTransport(Transport):
    def __init__(self, location: Location, namespace: str, queue: str) -> None:
        self._location, self._namespace, self._queue = location, namespace, queue
        self._cluster = Cluster(location)
        # Apart, because an alarm blocks every connection that publishes.
        self._senders = Pool(self._cluster, f"Duly sending to {queue}")
        self._askers = Pool(self._cluster, f"Duly watching {queue}")
        self._limit, self._limit_until = _USUAL_LIMIT, 0.0

    def send(self, messages: Sequence[Message], route: str = "") -> None:
        if not messages:
            return
        bodies = [encode(message) for message in messages]
        self._check_sizes(messages, bodies)
        shipment, patience = Shipment(self._place(route), bodies), Patience()
        try:
            with self._senders.borrow(patience) as wire:
                shipment.send(wire, patience)
        except OSError as error:
            if found := _TOO_LARGE.search(str(error)):
                self._limit, self._limit_until = int(found[1]), time.monotonic() + 60
                self._check_sizes(messages[:1], bodies[:1])  # Any before it may have been stored.
            raise unavailable(self._location, error, uncertain=shipment.may_be_stored) from None

    def receiver(self, hold: float, route: str = "") -> Receiver:
        return RabbitReceiver(self._cluster, self._place(route), hold)

    def depth(self, route: str = "") -> Depth:
        return Depth(self._ask(self._place(route).count) or 0)

    def migrate(self) -> None:
        self._ask(self._place().declare)

    def warnings(self) -> list[str]:
        place = self._place()
        if difference := self._ask(place.difference):
            return [
                f"RabbitMQ's queue {place.queue} was made with other settings than Duly's, and "
                f"may lose jobs ({difference}). Once it is empty, delete it and run `duly migrate`."
            ]
        return []

    def close(self) -> None:
        self._senders.close()
        self._askers.close()

    def _place(self, route: str = "") -> Place:
        return Place(self._namespace, self._queue, route)

    def _ask(self, question: Callable[[Wire, Patience], T]) -> T:
        patience = Patience()
        try:
            with self._askers.borrow(patience) as wire:
                return question(wire, patience)
        except OSError as error:
            raise unavailable(self._location, error) from None

    def _check_sizes(self, messages: Sequence[Message], bodies: list[bytes]) -> None:
        limit = self._limit if time.monotonic() < self._limit_until else _USUAL_LIMIT
        for message, body in zip(messages, bodies, strict=True):
            if len(body) > limit:
                raise InvalidArguments(
                    f"{message.job} was not enqueued: it takes {len(body):,} bytes, and RabbitMQ's "
                    f"max_message_size is {limit:,}. Store the data elsewhere and pass its id."
                ) from None
