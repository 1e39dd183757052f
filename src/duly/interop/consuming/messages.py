"""What a broker hands over, and what a system's reader makes of it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec import Struct

BATCH = 200
BATCH_BYTES = 4 * 2**20


class Message(Struct):
    key: str  # The same each time that this message is handed over.
    queue: str
    data: bytes
    due: float = 0  # If the broker, and not the message, says when.
    is_new: bool = False  # The broker vouches that nobody has had it before.


class Request(Struct):
    """The call that a message asks for."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any] = {}
    or_positional: bool = False  # The keywords may go as one last argument instead, as in Ruby.
    log: dict[str, str] = {}  # Its id in the old system.
    enqueued: float = 0
    due: float = 0
    expires: float | None = None
    priority: int = 0


class Unusable(Exception):
    """Says why a message can't become a job."""

    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(reason)
        self.name = name


class Broker(Protocol):
    """Both methods raise `Unavailable`."""

    def take(self) -> Sequence[Message]:
        """Hides some messages from the old workers. They are given again until released."""

    def release(self) -> None:
        """Deletes all that the last `take` gave."""


Reader = Callable[[bytes], Request]
