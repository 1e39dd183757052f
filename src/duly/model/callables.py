"""Looking through decorators, partials and callable objects, at the function beneath."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

_MOST_LAYERS = 100


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Unlike `inspect.signature`, it allows an annotation whose name is not defined."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def layers(function: Any) -> Iterator[Any]:
    """Itself, and then each callable that it passes a call on to."""
    for _ in range(_MOST_LAYERS):
        yield function
        if hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif isinstance(function, partial):
            function = function.func
        elif callable(function) and not inspect.isroutine(function):
            function = type(function).__call__
        else:
            return


def innermost(function: Callable[..., Any]) -> Any:
    return [*layers(function)][-1]


def is_decorated(function: Callable[..., Any]) -> bool:
    """Whether its signature is that of another function than the one that takes the call."""
    return any(
        hasattr(it, "__wrapped__") or hasattr(it, "__signature__") for it in layers(function)
    )


def entry_point(function: Any) -> Any:
    """The code that a call runs first, which says whether it is async or a generator."""
    while isinstance(function, partial):
        function = function.func
    return function if inspect.isroutine(function) else type(function).__call__


def enclosed(function: Any) -> Iterator[Any]:
    """The values in its closure, which is where a decorator keeps its function and settings."""
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def passes_by_keyword(function: Callable[..., Any], name: str) -> bool:
    """A guess: one of its decorators spells this name, and puts nothing before `*args`."""
    for layer in [*layers(function)][:-1]:
        code = getattr(entry_point(layer), "__code__", None)
        if not code or any(it.opname == "LIST_EXTEND" for it in dis.get_instructions(code)):
            continue
        for value in (*code.co_consts, *enclosed(layer)):
            words = value if type(value) in (tuple, list, set, frozenset, dict) else [value]
            if any(type(word) is str and word == name for word in words):
                return True
    return False
