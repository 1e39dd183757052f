"""The exchange, and the queue that stands for one of the app's queues or one of its routes."""

import hashlib
from typing import Any

from pika import spec

from duly.model.routes import PROCESS, routed
from duly.transports.rabbitmq.faults import FORBIDDEN, MISMATCHED, MISSING, Refused
from duly.transports.rabbitmq.patience import Patience
from duly.transports.rabbitmq.wire import Wire

EXPIRY = 86400.0  # A process whose slots are all taken may not look for this long.
_LONGEST = 180  # A quorum queue's name and its vhost's must fit in 255 bytes together.
_QUORUM = {
    "x-queue-type": "quorum",
    # 4.x drops a message after 20 deliveries. Its word for no limit, -1, means no repeats on 3.x.
    "x-delivery-limit": 2**31 - 1,
}


class Place:
    def __init__(self, namespace: str, queue: str, route: str) -> None:
        self.exchange = f"duly.{namespace}"
        self.queue = _shorten(f"{self.exchange}.{routed(queue, route)}")  # And its key.
        self.expires = route.startswith(PROCESS)

    def declare(self, wire: Wire, patience: Patience) -> None:
        """Creates only what is missing, so that it needs no right to configure what exists."""
        # As its own alternate, no policy can give it one that would swallow unroutable jobs.
        arguments = {"alternate-exchange": self.exchange}
        exchange = spec.Exchange.Declare(
            0, self.exchange, "direct", durable=True, arguments=arguments
        )
        look = spec.Exchange.Declare(0, self.exchange, "direct", passive=True)
        if not _attempt(wire, look, patience, MISSING, FORBIDDEN):
            wire.call(exchange, patience)
        bind = spec.Queue.Bind(queue=self.queue, exchange=self.exchange, routing_key=self.queue)
        if _attempt(wire, self._look(), patience, MISSING, FORBIDDEN):
            _attempt(wire, bind, patience, FORBIDDEN)
        else:
            wire.call(self._declaration(), patience)
            wire.call(bind, patience)

    def count(self, wire: Wire, patience: Patience) -> int | None:
        """None if there is no such queue. Asking puts off its expiry."""
        found = _attempt(wire, self._look(), patience, MISSING)
        return int(found.message_count) if found else None

    def difference(self, wire: Wire, patience: Patience) -> str:
        """How the queue differs from one that Duly would create, if this user may ask."""
        try:
            if self.count(wire, patience) is not None:
                wire.call(self._declaration(), patience)
        except Refused as error:
            wire.open_channel(patience)
            return str(error) if error.code == MISMATCHED else ""
        return ""

    def _look(self) -> Any:
        return spec.Queue.Declare(queue=self.queue, passive=True)

    def _declaration(self) -> Any:
        passing = {"x-queue-type": "classic", "x-expires": int(EXPIRY * 1000)}
        # Under a policy that limits its length, it would otherwise drop its oldest jobs.
        arguments = {"x-overflow": "reject-publish", **(passing if self.expires else _QUORUM)}
        return spec.Queue.Declare(queue=self.queue, durable=True, arguments=arguments)


def _attempt(wire: Wire, method: Any, patience: Patience, *bearable: int) -> Any:
    try:
        return wire.call(method, patience)
    except Refused as error:
        if error.code not in bearable:
            raise
    wire.open_channel(patience)
    return None


def _shorten(name: str) -> str:
    if len(data := name.encode()) <= _LONGEST:
        return name
    digest = hashlib.sha256(data).hexdigest()[:24]
    return f"{data[: _LONGEST - 25].decode(errors='ignore')}~{digest}"
