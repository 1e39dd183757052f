"""What `@app.batch` takes and makes."""

import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import (
    Annotated,
    Any,
    Generic,
    Protocol,
    TypeVar,
    get_args,
    get_origin,
    overload,
)

import msgspec

from duly.client.declare import CommonOptions
from duly.client.job import Job
from duly.features.batches.lanes import MOST_ITEMS
from duly.model.callables import innermost
from duly.model.codec.references import evaluated
from duly.model.definition import Definition
from duly.model.errors import InvalidArguments, InvalidJob

Item = TypeVar("Item")
R = TypeVar("R", covariant=True)
Returned = TypeVar("Returned", covariant=True)

_VIA_A_JOB = "Give it to an ordinary job, and have that enqueue the item."
_WAYS_OUT = {
    "cron": _VIA_A_JOB,
    "debounce": _VIA_A_JOB,
    "unique": "Enqueue with idempotency_key=, or drop the duplicates in the function.",
    "limits": "To limit its calls, give it a queue with concurrency= and max_workers=.",
    "fair_by": "A batch mixes everyone's items, in order of due time. Use priority= to rank them.",
}


class BatchOptions(CommonOptions, total=False):
    injected: Sequence[str]


class Batch(Job[[Item], R, Returned], Generic[Item, R, Returned]):
    """What `@app.batch` makes. It is enqueued with one item, and called with a list of them."""

    def __call__(self, items: list[Item], /) -> Returned:  # type: ignore[override]
        returned: Returned = self._definition.function(items)
        return returned


class BatchDecorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[list[Item]], Coroutine[Any, Any, R]], /
    ) -> Batch[Item, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[[list[Item]], R], /) -> Batch[Item, R, R]: ...
    @overload  # For a function that has an injected parameter too.
    def __call__(self, function: Callable[..., R], /) -> Batch[Any, Any, R]: ...


def check_options(size: object, options: Mapping[str, object]) -> None:
    if type(size) is not int or not 1 <= size <= MOST_ITEMS:
        raise InvalidJob(
            f"size={size!r:.60} must be the most items in one call, from 1 to {MOST_ITEMS:,}, "
            "like @app.batch(within='1m', size=500)."
        )
    for name in options:
        if name not in (known := BatchOptions.__annotations__):
            way_out = _WAYS_OUT.get(name) or f"It takes size, {', '.join(known)}."
            raise InvalidJob(f"@app.batch can't take {name}=. {way_out}")


def check_function(job: Definition) -> None:
    parameters = [*job.signature.parameters.values()]
    if len(parameters) != 1 or not _may_take_a_list(job, parameters[0]):
        raise InvalidJob(
            f"{job.name} must take one list, like def record(events: list[Event]), since a batch "
            "is called with only its items. Put any other argument in the item's type."
        )


def _may_take_a_list(job: Definition, parameter: inspect.Parameter) -> bool:
    if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
        return False
    try:
        hint = evaluated(parameter.annotation, innermost(job.function).__globals__, {})
    except Exception:  # It may name a class further down its module. The first enqueue checks it.
        return True
    hint = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    kind = get_origin(hint) or hint
    if kind in (Any, parameter.empty) or not isinstance(kind, type):
        return True
    return kind in list.__mro__ or (kind.__module__ == "collections.abc" and issubclass(list, kind))


def read_item(
    job: Definition, args: Sequence[str], kwargs: Mapping[str, str]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of `enqueue`, for an item as typed on a command line: JSON, or else text."""
    if len(args) != 1 or kwargs:
        raise InvalidArguments(f"{job.name} is a batch job. Give it one item, as JSON or as text.")
    with suppress(InvalidArguments, ValueError):
        [[item]], _ = job.signature.read_typed((f"[{args[0]}]",), {})
        return (item,), {}
    [[item]], _ = job.signature.read_typed((msgspec.json.encode([args[0]]).decode(),), {})
    return (item,), {}
