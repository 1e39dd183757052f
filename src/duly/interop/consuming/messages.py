"""Another job system's messages, where they come from, and the calls that they are parsed into."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import msgspec
from msgspec import Struct

BATCH = 200
BATCH_BYTES = 4 * 2**20


class Message(Struct):
    key: str  # The same each time that this message is delivered.
    queue: str
    data: bytes
    due: float = 0  # If the broker, and not the message, says when.
    is_new: bool = False  # The broker says that this is its first delivery.
    state: dict[str, str] = {}  # What the old system keeps about it outside the message.


class ForeignCall(Struct):
    """The call that a message asks for."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any] = {}
    or_positional: bool = False  # The keywords may go as one last argument instead, as in Ruby.
    system: str = ""  # The old one, in lower case.
    id: str = ""  # In the old system.
    id_name: str = ""  # What that system calls it.
    headers: dict[str, str] = {}
    enqueued: float = 0
    due: float = 0
    expires: float | None = None
    priority: int = 0
    warning: str = ""  # What the old system would have done with it, and Duly can't.


class Unusable(Exception):
    """Says why a message can't become a job."""

    def __init__(self, reason: str, name: str = "") -> None:
        super().__init__(reason)
        self.name = name


class Source(Protocol):
    """The old system's queues. `take` and `ack` raise `Unavailable`."""

    def take(self) -> Sequence[Message]:
        """Hides some messages from the old workers. They are delivered again until acked."""

    def cancelled(self) -> Collection[str]:
        """The old ids of jobs that `take` has found to be cancelled, and that may have moved."""
        return ()

    def ack(self) -> None:
        """Deletes all that the last `take` gave."""


Parser = Callable[[Message], ForeignCall]


def as_headers(prefix: str, fields: Mapping[str, object], skip: Collection[str]) -> dict[str, str]:
    """A message's other fields, as the job's headers. Text stays text, and the rest is JSON."""
    return {
        f"{prefix}.{name}": value if isinstance(value, str) else msgspec.json.encode(value).decode()
        for name, value in fields.items()
        if name not in skip and value not in (None, "", [], {})
    }
