"""RabbitMQ: a quorum queue for each of the app's queues, and one more for each route."""

from duly.transports import Traits
from duly.transports.protocol import Transport
from duly.transports.rabbitmq.location import parse


def resolve(url: str, namespace: str, queue: str) -> str:
    parse(url)
    return url


def traits(url: str) -> Traits:
    return Traits("RabbitMQ", routes=True)


def open_transport(url: str, namespace: str, queue: str) -> Transport:
    from duly.transports.rabbitmq.transport import RabbitTransport

    return RabbitTransport(parse(url), namespace, queue)
