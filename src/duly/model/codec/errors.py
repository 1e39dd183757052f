"""Why a value can't travel."""

from collections.abc import Sequence


class SerializationError(Exception):
    """A value cannot travel as the type that it is declared to be.

    Its text says where in the value, and quotes none of it, since it can't tell what is secret.
    """

    arrival: tuple[object, ...] = ()  # What the whole value would have come back as, if anything.
    secrets: Sequence[object] = ()  # Those in the value that only their type gives away.


class Mismatch(SerializationError):
    """The value is not what its annotation asks for, though it might travel under another."""


def misfit(
    why: str, path: str, kind: type[SerializationError] = SerializationError
) -> SerializationError:
    return kind(f"{why} - at `${path}`" if path else why)


class UnknownClass(Exception):
    """Plain JSON says too little to build the annotated class."""


class DecodeFailed(Exception):
    """Carries what an app's own `decode` raised, past the handlers for a value that misfits."""

    def __init__(self, error: Exception) -> None:
        self.error = error
