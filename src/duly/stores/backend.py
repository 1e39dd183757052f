"""What a store and a broker have in common: a server to set up, check and disconnect from."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

from duly.stores.durability import Durability


class Backend(ABC):
    must_be_durable = True  # False if the URL says durable=false.
    durability_ttl = 10.0  # Seconds between checks. Settings can change while a server runs.

    @abstractmethod
    def migrate(self) -> None:
        """Set it up, or apply the revisions that it lacks. It never takes one back."""

    def read_durability(self) -> Durability:
        """Ask the server how it is configured. It need not be set up."""
        return Durability()

    def durability(self) -> Durability:
        return self.read_durability() if self.must_be_durable else Durability()

    def require_durable(self, read: Callable[[], Durability] | None = None, key: str = "") -> None:
        """Call it before handing over a job's only copy. Raises `Unavailable` if that is unsafe.

        A pass is cached under `key`. `read` replaces `durability`, as on a connection in use.
        """
        if not self.is_known_durable(key):
            (read or self.durability)().require()
            self._durable_until[key] = time.monotonic() + self.durability_ttl

    def is_known_durable(self, key: str = "") -> bool:
        """Whether `require_durable` has passed so lately that it would not ask the server."""
        return time.monotonic() < self._durable_until.get(key, 0)

    def warnings(self) -> list[str]:
        """Whatever about the server could now hold jobs up. Each ends in its fix."""
        return []

    def close(self) -> None:  # noqa: B027
        """Drop idle connections. It still works, and reconnects when next used."""

    def disconnect(self) -> None:
        """Like `close`, but also waits for its driver's threads to end."""
        self.close()

    @cached_property
    def _durable_until(self) -> dict[str, float]:
        return {}
