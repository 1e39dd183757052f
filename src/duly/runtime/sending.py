"""What a back end must know of the callers whose batch it is writing."""

from contextvars import ContextVar
from typing import Protocol


class Withdrawn(Exception):
    """One of them has stopped waiting, so the batch must not be sent as it is."""


class Senders(Protocol):
    callers: int
    is_sent: bool

    def confirm(self) -> None:
        """Raises `Withdrawn`, or marks the batch as sent."""

    def retract(self) -> None:
        """The server is known to have taken none of it."""


senders: ContextVar[Senders | None] = ContextVar("duly.senders", default=None)


def about_to_send() -> None:
    """Every back end calls this before each write, once it has a connection. Raises `Withdrawn`.

    Until then, a caller who gives up is told that nothing was stored.
    """
    if found := senders.get():
        found.confirm()


def is_shared() -> bool:
    """If so, don't wait for a lock that one caller needs. Fail, and the batch is tried in parts."""
    return (found := senders.get()) is not None and found.callers > 1


def unsent() -> Senders | None:
    """The callers, if nothing of theirs has been sent so far."""
    return found if (found := senders.get()) and not found.is_sent else None
