"""The job that is enqueued when another dies, in the same write as the death."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from duly.model.changes import Insert
from duly.model.definition import Definition
from duly.model.errors import InvalidJob
from duly.model.ids import new_id
from duly.model.jobs import Metadata, Origin, StoredJob, meta_of, storable
from duly.model.signature import Signature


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

    @property
    def result(self) -> Any:
        return self._handler.result

    def unpack(self, payload: bytes) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.call_with(super().arguments(payload))

    def arguments(self, payload: bytes) -> Mapping[str, Any]:
        return self._as_handler_names(super().arguments(payload))

    def values(self, payload: bytes, *, may_lack: bool = False) -> Mapping[str, Any]:
        return self._as_handler_names(super().values(payload, may_lack=may_lack))

    def call_with(self, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """By name wherever the dead job's parameters allow it."""
        return self._as_passed(dict(arguments), 0)

    def _as_handler_names(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        bound = self._handler.bind(*self.call_with(arguments))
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
    signature = _Forwarded(job.signature, handler.signature)
    example: dict[str, Any] = {}
    for name, it in job.signature.parameters.items():
        more = {it.VAR_POSITIONAL: (None,), it.VAR_KEYWORD: {f"**{name}": None}}
        example[name] = more.get(it.kind)  # type: ignore[call-overload]
    try:
        handler.signature.bind(*signature.call_with(example))
    except TypeError as error:
        raise InvalidJob(
            f"{handler.name} can't be the on_dead= of {job.name}, whose arguments it would be "
            f"given: {error}. Give it the parameters ({', '.join(example)}), or (*args, **kwargs)."
        ) from None
    return replace(handler, signature=signature)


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
