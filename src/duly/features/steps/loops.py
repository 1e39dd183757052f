"""`iterate`: a loop that remembers the key of the last item that it finished."""

import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from duly.features.steps import values
from duly.features.steps.journal import Journal
from duly.features.steps.scopes import Scope
from duly.model.codec import Codec, SerializationError
from duly.model.steps import InvalidStep, Wait
from duly.runtime.operations import Operation
from duly.runtime.run import running


class Loop:
    """Its source is asked again, for what follows the last item, until it gives nothing."""

    def __init__(
        self, journal: Journal, name: str, codec: Codec, key: Callable[[Any], Any]
    ) -> None:
        self.scope = Scope(journal.job.id, name)
        self._journal = journal
        self._name = name
        self._codec = codec
        self._key = key
        self._current = self._first_of_page = ""  # Keys, encoded.
        self._is_new_page = False  # The source was called, and has given nothing yet.
        self._began = self._longest = 0.0
        self._has_progressed = False

    def open(self) -> Operation[bool]:
        """False if an earlier run finished it."""
        journal = self._journal
        step = yield from journal.begin("iterate", self._name)
        if journal.find(step, "result"):
            return False
        if not (state := journal.find(step, "state")):
            journal.check_room(step)
            journal.defer(journal.record(state := journal.new(step, "state")))
        self._state = self._first_state = state
        self._began = time.monotonic()
        return True

    def cursor(self) -> Any:
        """For the next call of the source."""
        self._is_new_page, state = True, self._state
        return values.decode(self._codec, state.step, state.value) if state.value else None

    @property
    def is_exhausted(self) -> bool:
        return self._is_new_page

    def start(self, item: object) -> None:
        control = self._journal.control
        # A run that may not have time for another item ends here, where that costs no attempt.
        is_leaving = running.is_draining() or control.time_left() < 2 * self._longest
        if control.stop or (is_leaving and self._has_progressed):
            self._journal.suspend(Wait(f"another run, to go on with {self._name!r}"))
        self._current = self._key_of(item)
        if self._is_new_page:
            self._is_new_page, self._first_of_page = False, self._current
        self.scope.enter(self._current)

    def finish(self) -> None:
        """The body has come back for another item."""
        self.scope.leave()
        now = time.monotonic()
        self._journal.check_finished()
        if fatal := self._journal.fatal:  # The body caught it.
            raise fatal
        if wait := self._journal.wait:  # The body caught its suspension.
            self._journal.suspend(wait)
        self._began, self._longest = now, max(self._longest, now - self._began)
        self._state = replace(self._state, value=self._current, count=self._state.count + 1)
        self._has_progressed = True
        self._journal.defer(self._journal.record(self._state))

    def close(self) -> Operation[None]:
        journal, state = self._journal, self._state
        yield from journal.save(
            journal.record(journal.new(state.step, "result", count=state.count))
        )

    def rewind(self) -> None:
        """To where this run took it up, since any item after that may be unfinished."""
        journal = self._journal
        journal.defer(journal.record(self._first_state))
        if result := journal.find(self._first_state.step, "result"):
            journal.defer(journal.forget(result))

    def _key_of(self, item: object) -> str:
        step = self._state.step
        if (key := self._key(item)) is None:
            raise InvalidStep(f"An item of {step} has the key None, which stands for the start.")
        try:
            text = values.encode(self._codec, "key", key)
        except SerializationError as error:
            raise InvalidStep(
                f"The key of an item of {step} can't be stored: {error}. "
                "Give a key= that returns what the source takes, such as the item's id."
            ) from None
        if text in (self._state.value, self._first_of_page):
            raise InvalidStep(
                f"{step} met the same key twice, so it could skip items or never end. Keys must be "
                "unique, and the source must give only the items after the key that it is given."
            )
        return text
