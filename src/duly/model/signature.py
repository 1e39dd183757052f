"""A function's arguments and result, as they travel through a store."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import msgspec

from duly.model.callables import signature_of
from duly.model.codec import MAX_BYTES, Codec, SerializationError, canonical
from duly.model.codec.custom import CustomTypes
from duly.model.errors import Corrupt, InvalidArguments, InvalidJob

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


def members_of(payload: bytes) -> dict[str, msgspec.Raw]:
    try:
        return _split(payload)
    except (ValueError, RecursionError) as error:
        raise Corrupt(f"its arguments are not a JSON object: {error}") from None


def digest(values: Mapping[str, Any], names: Sequence[str] | None) -> str:
    """The same for equal values of these arguments, or of all of them."""
    import hashlib

    chosen = [values[name] for name in (sorted(values) if names is None else names)]
    return hashlib.blake2b(canonical(chosen), digest_size=16).hexdigest()


class Signature:
    """A payload is a JSON object with a member for each argument that the caller passed.

    Arguments go by name and defaults stay out, so a deploy may reorder parameters, add one with
    a default, or change a default, while jobs wait.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        injected: Sequence[str] = (),
        custom: CustomTypes | None = None,
    ) -> None:
        self._function = function
        self._name = name
        self._custom = custom
        whole = signature_of(function)
        self._signature = whole.replace(
            parameters=[it for it in whole.parameters.values() if it.name not in injected]
        )
        self.parameters = self._signature.parameters
        self._required = {
            name
            for name, parameter in self.parameters.items()
            if parameter.default is _Parameter.empty and parameter.kind not in _VARIADIC
        }
        kinds = {parameter.kind for parameter in self.parameters.values()}
        plain = kinds <= {_Parameter.POSITIONAL_OR_KEYWORD}
        self._names = tuple(self.parameters)
        self._positions = len(self.parameters) if plain else None
        self._by_keyword = kinds <= {_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY}

    def check(self) -> None:
        """Raises `InvalidJob` for a parameter whose type can't be resolved or can't travel."""
        _ = self._codecs

    def pack(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bytes:
        members = {}
        # The usual call needs no binding.
        usual = not kwargs and len(args) == self._positions
        bound = zip(self._names, args) if usual else self._bind(args, kwargs).items()  # noqa: B905
        for name, value in bound:
            try:
                members[name] = msgspec.Raw(self._codecs[name].encode(value))
            except SerializationError as error:
                raise InvalidArguments(
                    f"{self._name} was not enqueued: argument {name!r} can't travel as JSON "
                    f"({error}). Annotate the parameter with the value's type, or pass an id."
                ) from None
        payload = msgspec.json.encode(members)
        if len(payload) > MAX_BYTES:
            raise InvalidArguments(
                f"{self._name} was not enqueued: its arguments take {len(payload):,} bytes and "
                f"the limit is {MAX_BYTES:,} (1 MB). Store the data elsewhere and pass its id."
            )
        return payload

    def unpack(self, payload: bytes) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Raises `SerializationError` if only another version of the function could take it."""
        arguments = {}
        for name, data in members_of(payload).items():
            if name not in self.parameters:
                raise SerializationError(f"it has no parameter {name!r}")
            try:
                arguments[name] = self._codecs[name].decode(data)
            except SerializationError as error:
                raise SerializationError(f"argument {name!r} does not fit: {error}") from None
        if missing := self._required - arguments.keys():
            raise SerializationError(f"argument {min(missing)!r} is missing")
        if self._by_keyword:
            return (), arguments
        bound = self._signature.bind_partial()
        bound.arguments.update(arguments)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def values(self, payload: bytes) -> Mapping[str, Any]:
        """Every parameter's value as the job will get it, defaults included."""
        args, kwargs = self.unpack(payload)
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def without_defaults(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of a call's `values` that would differ if it passed only what it must."""

        def is_default(parameter: _Parameter, value: Any) -> bool:
            if parameter.kind in _VARIADIC:
                return not value
            default = parameter.default
            return parameter.name not in self._required and (
                value is default or canonical(value) == canonical(default)
            )

        return {k: v for k, v in values.items() if not is_default(self.parameters[k], v)}

    def read_typed(
        self, args: tuple[str, ...], kwargs: Mapping[str, str]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments as typed on a command line: each is JSON, or else plain text."""
        bound = self._signature.bind_partial()
        for name, typed in self._bind(args, kwargs).items():
            kind = self.parameters[name].kind
            codec = self._codec(name, self.parameters[name].annotation)
            if kind is _Parameter.VAR_POSITIONAL:
                bound.arguments[name] = tuple(self._read(codec, name, text) for text in typed)
            elif kind is _Parameter.VAR_KEYWORD:
                bound.arguments[name] = {key: self._read(codec, key, typed[key]) for key in typed}
            else:
                bound.arguments[name] = self._read(codec, name, typed)
        return bound.args, bound.kwargs

    @cached_property
    def result(self) -> Codec:
        return self._codec("return", self._signature.return_annotation)

    def _read(self, codec: Codec, name: str, text: str) -> Any:
        try:
            return codec.decode(text.encode(errors="replace"))
        except SerializationError:
            try:
                return codec.decode(msgspec.json.encode(text))
            except (SerializationError, UnicodeError) as error:
                raise InvalidArguments(
                    f"{self._name} was not enqueued: {text!r:.60} does not fit "
                    f"parameter {name!r} ({error})."
                ) from None

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidArguments(
                f"{self._name} was not enqueued: {error}. It takes {self._signature}."
            ) from None

    # Built at first use, because an annotation may name a class defined further down its module.
    @cached_property
    def _codecs(self) -> dict[str, Codec]:
        parameters = self.parameters.values()
        return {it.name: self._codec(it.name, it.annotation, it.kind) for it in parameters}

    def _codec(self, name: str, annotation: Any, kind: object = None) -> Codec:
        # One annotation at a time, so that a return type imported only for type checkers is no
        # obstacle to a job whose result is not kept.
        declared = Any if annotation is _Parameter.empty else annotation
        holder = SimpleNamespace(__annotations__={name: declared})
        scope = getattr(inspect.unwrap(self._function), "__globals__", {})
        try:
            hint = typing.get_type_hints(holder, scope, include_extras=True)[name]
            if kind is _Parameter.VAR_POSITIONAL:
                hint = tuple[hint, ...]  # type: ignore[valid-type]
            elif kind is _Parameter.VAR_KEYWORD:
                hint = dict[str, hint]  # type: ignore[valid-type]
            return Codec(hint)
        except Exception as error:  # An annotation in a string is code, and may raise anything.
            raise InvalidJob(
                f"The annotation of {name!r} in {self._name} can't be used: {error}. "
                "Use a type that JSON can carry and that is importable at run time."
            ) from None
