"""The transport on Amazon SQS."""

from duly.brokers import Traits
from duly.brokers.protocol import Transport
from duly.brokers.sqs.url import is_fifo, parse


def resolve(url: str, namespace: str, queue: str) -> str:
    return parse(url, namespace, queue).url


def traits(url: str) -> Traits:
    return Traits("SQS", groups=is_fifo(url), one_queue=True, expires=True, batch=10)


def open_transport(url: str, namespace: str, queue: str) -> Transport:
    from duly.brokers.sqs.transport import SqsTransport

    return SqsTransport(parse(url, namespace, queue), namespace)
