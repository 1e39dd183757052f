"""Where a queue's jobs travel, if not through the app's store: the protocol, and each broker."""

import importlib
from types import ModuleType
from typing import NamedTuple

from duly import stores
from duly.model.errors import needs_extra
from duly.stores.urls import redact
from duly.transports.protocol import Transport

# A scheme's folder, which is also the name of the extra that installs its driver.
_BROKERS = {"sqs": "sqs", "amqp": "rabbitmq", "amqps": "rabbitmq"}


class Traits(NamedTuple):
    """What a broker does itself. It is known with no driver, and no connection."""

    name: str
    ranks: bool = False  # By priority, and by tenants' turns.
    routes: bool = False
    groups: bool = False  # It delivers each group's messages in order.
    one_queue: bool = False  # Its URL names a queue, and not a server that has many.


def is_broker(url: str) -> bool:
    return url.strip().partition("://")[0].lower() in _BROKERS


def resolve(url: str, namespace: str, queue: str) -> str:
    """Check a queue's URL without loading its driver. Any store can serve as a broker too."""
    if not is_broker(url):
        return stores.resolve(url)
    scheme, _, rest = url.strip().partition("://")
    url = f"{scheme.lower()}://{rest}"
    return str(_broker(url).resolve(url, namespace, queue))


def traits(url: str) -> Traits:
    found: Traits = _broker(url).traits(url) if is_broker(url) else Traits("a store", ranks=True)
    return found


def open_transport(url: str, namespace: str, queue: str) -> Transport:
    """Takes a resolved URL. Connects at first use, not here."""
    if not is_broker(url):
        from duly.transports.carrier import Carrier

        # Its own namespace, since this may be the app's store under another name. There a message
        # would pass for the adopted job, and acknowledging it would delete the only copy.
        return Carrier(stores.open_store(url, f"{namespace}-broker"), namespace, queue)
    with needs_extra(_BROKERS[url.partition(":")[0]], redact(url)):
        transport: Transport = _broker(url).open_transport(url, namespace, queue)
    return transport


def _broker(url: str) -> ModuleType:
    return importlib.import_module(f"duly.transports.{_BROKERS[url.partition(':')[0]]}")
