"""Knowing which server holds a namespace."""

from abc import ABC, abstractmethod
from typing import Any

from duly.stores.redis.location import Location
from duly.stores.redis.node import Command, Node
from duly.stores.urls import Address


class Route(ABC):
    """Threads share one without a lock: at worst two of them look for the primary at once."""

    # Sent behind every call, in the same round trip. The replies go to `confirm`.
    checks: tuple[Command, ...] = ()

    def __init__(self, location: Location, key: str) -> None:
        self._location = location
        self._key = key
        self._nodes: dict[Address, Node] = {}
        self._primary: Node | None = None

    def primary(self, until: float) -> Node:
        if not (node := self._primary):
            node = self._primary = self._node(self._locate(until))
        return node

    def doubt(self, node: Node) -> None:
        """Look for the primary afresh, since a call to this one failed."""
        if self._primary is node:
            self._primary = None

    def confirm(self, node: Node, replies: list[Any], until: float) -> None:  # noqa: B027
        """Raise `Fault` if the call that this node just answered may not count."""

    def close(self) -> None:
        for node in list(self._nodes.values()):
            node.close()

    @abstractmethod
    def _locate(self, until: float) -> Address: ...

    def _node(self, address: Address) -> Node:
        node = Node(address, self._location.login, self._location.tls, self._key)
        return self._nodes.setdefault(address, node)
