"""Calling the app's hooks, and keeping the context variables that it set as it started."""

import copy
import decimal
import inspect
from collections import ChainMap, deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import Context, copy_context
from typing import Any

from duly.model.errors import Error
from duly.runtime import logs
from duly.runtime.log_masking import about_job

# Values that code changes in place, so that a copy of the variable alone would still share them.
_MUTABLE = (decimal.Context, dict, list, set, deque, ChainMap, bytearray)
Wait = Callable[[Awaitable[Any], Context], object]


class StartUpContext:
    """Each run gets a copy of its own, so it sees what a direct call would, and leaks nothing."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._mutable = [(var, it) for var, it in context.items() if _needs_copy(it)]

    def copy(self) -> Context:
        context = self._context.copy()
        for variable, value in self._mutable:
            context.run(variable.set, copy.copy(value))
        return context


def _needs_copy(value: object) -> bool:
    try:
        return issubclass(type(value), _MUTABLE) and copy.copy(value) is not value
    except Exception:  # A subclass that refuses writes can't be copied, and needs no copy.
        return False


def run_start_hooks(hooks: Iterable[Callable[[], object]], wait: Wait) -> StartUpContext:
    """`wait` runs an async hook to its end, on the loop that async jobs will use."""
    context = copy_context()
    try:
        for hook in hooks:
            if inspect.isawaitable(result := context.run(hook)):
                wait(result, context)
    except BaseException as error:
        summary, lines = logs.describe(error)
        logs.error("hook failed", hook="worker_start", traceback=lines)
        raise Error(f"A worker_start hook raised {summary}") from None
    return StartUpContext(context.copy())


def call_hook(
    moment: str, hook: Callable[[], object], secrets: Callable[[], Sequence[str]] = tuple
) -> None:
    """Its failure is only logged, with the secrets of the job that it is about masked."""
    try:
        with about_job(secrets):
            hook()
    except BaseException as error:
        summary, lines = logs.describe(error, secrets())
        logs.error("hook failed", hook=moment, error=summary, traceback=lines)
