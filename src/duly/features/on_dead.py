"""The job that is enqueued when another dies, in the same write as the death."""

from collections.abc import Mapping
from inspect import Parameter
from itertools import takewhile
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from duly.model.changes import Insert
from duly.model.definition import Definition
from duly.model.errors import InvalidJob
from duly.model.ids import new_id
from duly.model.jobs import Metadata, Origin, StoredJob, meta_of, storable
from duly.model.signature import Signature, passed_by_position


class DeadJob(Struct, frozen=True):
    """What an `on_dead` job is told of the job that died."""

    id: str
    job: str
    error: str


class _Forwarded(Signature):
    """Reads a payload by the dead job's types and defaults, to call another function with."""

    def __init__(self, dead: Signature, handler: Signature) -> None:
        vars(self).update(vars(dead))
        self._handler = handler
        pairs = zip(dead._names, handler._names[: handler._most_positional], strict=False)
        self._same_places = len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])

    @property
    def result(self) -> Any:
        return self._handler.result

    def unpack(self, payload: bytes) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A decorator may read `args[0]`, so positions are kept as far as the two agree."""
        positional = min(passed_by_position(payload), self._same_places)
        return self._as_passed(dict(super().arguments(payload)), positional)

    def arguments(self, payload: bytes) -> Mapping[str, Any]:
        return self.for_handler(super().arguments(payload))

    def values(self, payload: bytes, *, may_lack: bool = False) -> Mapping[str, Any]:
        return self.for_handler(super().values(payload, may_lack=may_lack))

    def defaults(self) -> dict[str, Any]:
        own = self._handler.parameters.values()
        return {
            it.name: it.default for it in own if it.default is not it.empty
        } | super().defaults()

    def for_handler(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """By the handler's parameters. Raises TypeError if it can't take them."""
        bound = self._handler.bind(*self._as_passed(dict(arguments), 0))
        bound.apply_defaults()
        return bound.arguments


def handler_for(job: Definition, handler: Definition) -> Definition:
    """Raises `InvalidJob` unless the handler can be called with all that the job can."""
    if handler.batch or handler.debounce or handler.on_dead:
        what = "a batch job" if handler.batch else "debounced"
        what = "given on_dead= itself" if handler.on_dead else what
        raise InvalidJob(
            f"{handler.name} can't be the on_dead= of {job.name}, since it is {what}. "
            "Name an ordinary job, and have that enqueue it."
        )
    signature, parameters = _Forwarded(job.signature, handler.signature), job.signature.parameters
    try:
        for rest in ((), (None,)):  # With any `*args`, those before them go by position.
            signature.for_handler({name: _example(it, rest) for name, it in parameters.items()})
    except TypeError as error:
        names = (
            str(it.replace(default=it.empty, annotation=it.empty)) for it in parameters.values()
        )
        raise InvalidJob(
            f"{handler.name} can't be the on_dead= of {job.name}, whose arguments it would be "
            f"given: {error}. Give it the parameters ({', '.join(names)}), or (*args, **kwargs)."
        ) from None
    return replace(handler, signature=signature)


def _example(parameter: Parameter, rest: tuple[None, ...]) -> object:
    if parameter.kind is parameter.VAR_KEYWORD:
        return {f"**{parameter.name}": None}
    return rest if parameter.kind is parameter.VAR_POSITIONAL else None


def follow_up(definition: Definition, dead: StoredJob, error: str) -> Insert | None:
    """It takes no key and joins no lane, so that nothing can refuse the death that it goes with.

    If it has limits, the worker that claims it makes it wait for them.
    """
    if not (handler := definition.on_dead):
        return None
    meta = Metadata(
        headers=meta_of(dead).headers,
        expires=handler.expires,
        origin=Origin("death", definition.name, dead.id),
        cause=storable(error, 2000),
    )
    return Insert(new_id(), handler.queue, handler.name, dead.payload, meta=meta.dump())
