"""What queries and actions have in common."""

from msgspec import Struct

from duly.model.errors import Error, InvalidArguments, InvalidJob, Unavailable


class Result(Struct):
    """What an action did. Subclasses add the fields that programs read."""

    message: str  # For a person.


class InvalidField(InvalidArguments):
    """One value was refused. A form shows the message beside the field of this name."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class CutOff(Unavailable):
    """An outage stopped an action. The message says how far it got."""


class NotFound(Error):
    """There is no such job, workflow or queue."""


class UnknownQueue(NotFound, InvalidJob):
    """Also a usage error, since a queue's name comes from the code."""
