"""Exceptions that a job caught and went on from. A later run gets them, to take the same branch.

Otherwise a step that raised is not saved, so a retry runs it again.
"""

import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from duly.features.steps.journal import Journal
from duly.model.codec import MAX_BYTES, Codec
from duly.model.steps import InvalidStep, Saved, StepId
from duly.runtime import logs

_CODEC = Codec(Any)
_MOST_UNCOPIED = 100  # They count against no limit, and a long loop may catch millions.


@dataclass(eq=False)
class _Failure:
    step: StepId
    error: Exception
    saved: Saved | None  # None if the exception can't be copied.
    is_caught: bool = False  # The job has gone on to something else.


# Those raised in this thread or task since it last went on. A step that begins in another one
# shows nothing about whether they were caught.
_pending: ContextVar[tuple[_Failure, ...]] = ContextVar("duly.failures", default=())


class Failures:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._tries = Counter[StepId]()
        self._raised = set[_Failure]()
        self._uncopied = deque[_Failure]()
        self._has_warned = False

    def replay(self, step: StepId) -> None:
        """Raises what this try of the step raised in an earlier run, if anything."""
        self.keep_caught(step)
        saved = self._journal.find(step, "failure", self._tries[step])
        if saved and (error := _rebuilt(saved.value)) is not None:
            self._raised.add(_Failure(step, error, saved, is_caught=True))
            self._end_try(step)
            raise error

    @contextmanager
    def noting(self, step: StepId) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, InvalidStep) and not self._journal.control.saw_stop:
                self._note(_Failure(step, error, None))
            self._end_try(step)
            raise

    def keep_caught(self, step: StepId | None = None) -> bool:
        """The job goes on to this step, so it caught what others raised. True if it saved any."""
        pending = [it for it in _pending.get() if it in self._raised]
        if caught := [it for it in pending if it.step != step]:
            _pending.set(tuple(it for it in pending if it.step == step))
        for failure in caught:
            self._keep(failure, waited=False)
        return any(it.saved for it in caught)

    def keep_all(self) -> None:
        """For a run that ends in a wait."""
        for failure in [*self._raised]:
            self._keep(failure, waited=True)

    def drop_causes_of(self, error: BaseException) -> None:
        """For a run that fails, so that its retry runs those steps again."""
        causes = self._causes(error)
        if all(it.is_caught for it in causes):
            # The job raised this itself, perhaps as a summary of the failures that it caught.
            causes += [it for it in [*self._raised] if it.saved and not it.saved.waited]
        for failure in {*causes}:
            if failure.is_caught and failure.saved:
                self._journal.defer(self._journal.forget(failure.saved))

    def _note(self, failure: _Failure) -> None:
        self._raised.add(failure)
        _pending.set((*(it for it in _pending.get() if it in self._raised), failure))
        if text := _encoded(failure.error):
            piece = self._tries[failure.step]
            failure.saved = self._journal.new(failure.step, "failure", piece=piece, value=text)
        else:
            self._uncopied.append(failure)
            if len(self._uncopied) > _MOST_UNCOPIED:
                self._raised.discard(self._uncopied.popleft())

    def _keep(self, failure: _Failure, waited: bool) -> None:
        journal = self._journal
        if failure.saved and not failure.saved.waited:
            failure.saved = replace(failure.saved, waited=waited)
            journal.defer(journal.record(failure.saved))
        elif not failure.saved and not self._has_warned:
            self._has_warned = True
            logs.warning(
                "a caught exception can't be saved",
                id=journal.job.id,
                step=failure.step.name,
                exception=type(failure.error).__name__,
                advice="A later run will call this step again, and may take another branch. "
                "Catch the exception inside the step, and return a value.",
            )
        failure.is_caught = True

    def _causes(self, error: BaseException) -> list[_Failure]:
        by_error = defaultdict(list)
        for failure in [*self._raised]:
            by_error[id(failure.error)].append(failure)
        causes, seen, left = [], set(), [error]
        while left:
            if id(error := left.pop()) in seen:
                continue
            seen.add(id(error))
            causes += by_error[id(error)]
            # A step that fails in an `except` block has that exception as its context.
            if not by_error[id(error)]:
                members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
                left += [
                    it for it in (error.__cause__, error.__context__, *members) if it is not None
                ]
        return causes

    def _end_try(self, step: StepId) -> None:
        self._tries[step] += 1
        self._journal.give_back(step)


def _encoded(error: Exception) -> str | None:
    """None if a copy would lack something, such as an HTTP response, that a handler may read."""
    kind = type(error)
    if any(getattr(base, "__slots__", ()) for base in kind.__mro__):
        return None
    try:
        data = _CODEC.encode([kind.__module__, kind.__qualname__, [*error.args], vars(error)])
        copy = _rebuilt(text := data.decode())
        is_same = type(copy) is kind and str(copy) == str(error)
    except Exception:  # Whatever its `__str__` raises must not take the step's exception's place.
        return None
    return text if is_same and len(data) <= MAX_BYTES else None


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
    except Exception:  # Its own `__new__` may raise anything.
        return None
    error.args = tuple(arguments)
    vars(error).update(attributes)
    return error
