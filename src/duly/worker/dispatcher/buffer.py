"""Outcomes, and other writes, on their way to the store. It does no input or output."""

import itertools
from collections.abc import Iterable

from duly.model.changes import Group
from duly.worker.dispatcher.outcome import Outcome


class OutcomeBuffer:
    """Writes are numbered, and go out in the order in which they were added."""

    def __init__(self) -> None:
        self.unsent: dict[int, Group] = {}
        self.unsettled: dict[int, Outcome | None] = {}  # Sent or not, until they are answered.
        self._numbers = itertools.count()

    def add(self, changes: Group, outcome: Outcome | None = None) -> int:
        number = next(self._numbers)
        self.unsent[number], self.unsettled[number] = changes, outcome
        return number

    def take(self) -> dict[int, Group]:
        writes, self.unsent = self.unsent, {}
        return writes

    def answered(self, numbers: Iterable[int]) -> list[Outcome]:
        return [it for it in map(self.unsettled.pop, numbers) if it is not None]
