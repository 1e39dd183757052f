"""The back ends that can carry a queue's jobs in place of the app's store."""

import importlib
from functools import cache
from types import ModuleType
from typing import NamedTuple

from duly import stores
from duly.brokers.protocol import Transport
from duly.model.errors import needs_extra
from duly.stores.durability import DURABLE_OPTION, split_durable
from duly.stores.urls import redact

# A scheme's folder, which is also the name of the extra that installs its driver.
_BROKERS = {"sqs": "sqs", "amqp": "rabbitmq", "amqps": "rabbitmq"}


class Traits(NamedTuple):
    """What a broker does itself. It is known with no driver, and no connection."""

    name: str
    ranks: bool = False  # It orders by priority, and fairly between tenants.
    routes: bool = False
    groups: bool = False  # It delivers each group's messages in order.
    one_queue: bool = False  # Its URL names a queue, and not a server that has many.
    expires: bool = False  # It deletes a message that has waited too long.
    batch: int = 0  # The most messages in one call, if it has a limit.


def is_broker(url: str) -> bool:
    return url.strip().partition("://")[0].lower() in _BROKERS


def resolve(url: str, namespace: str, queue: str) -> str:
    """Check a queue's URL without loading its driver. Any store can serve as a broker too."""
    if not is_broker(url):
        return stores.resolve(url)
    scheme, _, rest = url.strip().partition("://")
    url, durable = split_durable(f"{scheme.lower()}://{rest}")
    url = str(_broker(url).resolve(url, namespace, queue))
    return url if durable else f"{url}{'&' if '?' in url else '?'}{DURABLE_OPTION}=false"


@cache  # Each enqueue to a broker asks.
def traits(url: str) -> Traits:
    if not is_broker(url):
        return Traits("a store", ranks=True)
    found: Traits = _broker(url).traits(split_durable(url)[0])
    return found


def open_transport(url: str, namespace: str, queue: str) -> Transport:
    """Takes a resolved URL. Connects at first use, not here."""
    if not is_broker(url):
        from duly.brokers.store_transport import StoreTransport

        # Its own namespace, since this may be the app's store under another name. There a message
        # would pass for the handed-off job, and acknowledging it would delete the only copy.
        return StoreTransport(stores.open_store(url, f"{namespace}-broker"), namespace, queue)
    url, durable = split_durable(url)
    with needs_extra(_BROKERS[url.partition(":")[0]], redact(url)):
        transport: Transport = _broker(url).open_transport(url, namespace, queue)
    transport.must_be_durable = durable
    return transport


def _broker(url: str) -> ModuleType:
    return importlib.import_module(f"duly.brokers.{_BROKERS[url.partition(':')[0]]}")
