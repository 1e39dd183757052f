"""Exceptions that a job caught before it waited. It gets them again, to take the same branch.

Otherwise a step that raised is not saved, so a retry runs it again.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from duly.features.steps.journal import Journal
from duly.model.codec import MAX_BYTES, Codec, SerializationError
from duly.model.steps import InvalidStep, Saved, StepId

_CODEC = Codec(Any)


class Failures:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._tries = Counter[StepId]()
        self._new: list[Saved] = []
        self._replayed: list[tuple[Exception, Saved]] = []

    def replay(self, step: StepId) -> None:
        """Raises what this try of the step raised in an earlier run, if anything."""
        saved = self._journal.find(step, "failure", self._tries[step])
        if saved and (error := _rebuilt(saved.value)) is not None:
            self._replayed.append((error, saved))
            self._end_try(step)
            raise error

    @contextmanager
    def noting(self, step: StepId) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, InvalidStep) and (text := _encoded(error)):
                piece = self._tries[step]
                self._new.append(self._journal.new(step, "failure", piece=piece, value=text))
            self._end_try(step)
            raise

    def keep(self) -> None:
        """For a run that ends in a wait."""
        records = [self._journal.record(saved) for saved in self._new]
        self._journal.defer({key: text for each in records for key, text in each.items()})

    def drop_causes_of(self, error: BaseException) -> None:
        """For a run that fails, so that its retry runs those steps again."""
        causes = _causes(error, set())
        for replayed, saved in self._replayed:
            if id(replayed) in causes:
                self._journal.defer(self._journal.forget(saved))

    def _end_try(self, step: StepId) -> None:
        self._tries[step] += 1
        self._journal.give_back(step)


def _causes(error: BaseException | None, seen: set[int]) -> set[int]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for each in (error.__cause__, error.__context__, *members):
            _causes(each, seen)
    return seen


def _encoded(error: Exception) -> str | None:
    """None if a copy would lack something, such as an HTTP response, that a handler may read."""
    kind = type(error)
    try:
        data = _CODEC.encode([kind.__module__, kind.__qualname__, [*error.args], vars(error)])
    except SerializationError:
        return None
    copy = _rebuilt(text := data.decode())
    return (
        text if len(data) <= MAX_BYTES and type(copy) is kind and str(copy) == str(error) else None
    )


def _rebuilt(text: str) -> Exception | None:
    """None if its class has gone or changed. It imports nothing, whatever the store says."""
    try:
        module, name, arguments, attributes = _CODEC.decode(text.encode())
        kind: Any = sys.modules[module]
        for part in name.split("."):
            kind = getattr(kind, part)
        if not issubclass(kind, Exception):
            return None
        error: Exception = kind.__new__(kind, *arguments)  # Its own `__init__` may take others.
    except (SerializationError, KeyError, AttributeError, TypeError):
        return None
    error.args = tuple(arguments)
    vars(error).update(attributes)
    return error
