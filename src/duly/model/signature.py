"""A function's arguments and result, as they travel through a store."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Optional

import msgspec

from duly.model import callables
from duly.model.codec import MAX_BYTES, Codec, SerializationError, canonical, tags
from duly.model.codec.custom import CustomTypes
from duly.model.codec.references import evaluated
from duly.model.errors import Corrupt, InvalidArguments, InvalidJob

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_Call = tuple[tuple[Any, ...], dict[str, Any]]
_PREFIX = tags.PREFIX[0]
_OTHER_ARGUMENTS = (
    " If a decorator takes other arguments than the function beneath it, make the job a plain "
    "function that takes those and calls the decorated one."
)


def members_of(payload: bytes) -> dict[str, msgspec.Raw]:
    try:
        return _split(payload)
    except (ValueError, RecursionError) as error:
        raise Corrupt(f"its arguments are not a JSON object: {error}") from None


def passed_by_position(payload: bytes) -> int:
    """Only the payload of a decorated function says how many arguments were."""
    return len(payload) - len(payload[2:].lstrip(b" ")) - 2 if payload.startswith(b"{ ") else 0


def digest(values: Mapping[str, Any], names: Sequence[str] | None) -> str:
    """The same for equal values of these arguments, or of all of them."""
    import hashlib

    chosen = [values[name] for name in (sorted(values) if names is None else names)]
    return hashlib.blake2b(canonical(chosen), digest_size=16).hexdigest()


class _Codecs(dict[str, Codec]):
    """Each is built at first use, since an annotation may name a class further down its module."""

    def __init__(self, build: Callable[[str], Codec]) -> None:
        self._build = build

    def __missing__(self, name: str) -> Codec:
        return self.setdefault(name, self._build(name))


class Signature:
    """A payload is a JSON object with a member for each argument that the caller passed.

    Arguments go by name and defaults stay out, so a deploy may reorder parameters, add one with
    a default, or change a default, while jobs wait.

    A decorator can tell how each was passed. So its function's payload has a space after the
    opening brace, and one more for each positional argument. A member would say it more plainly,
    but a worker of the last release parks a job with a member that it doesn't know.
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
        self._injected = injected
        self._custom = CustomTypes() if custom is None else custom
        self._codecs = _Codecs(self._parameter_codec)
        whole = callables.signature_of(function)
        own = [it for it in whole.parameters.values() if it.name not in injected]
        self._signature = whole.replace(parameters=own)
        self.parameters = self._signature.parameters
        self._required = {
            it.name for it in own if it.default is it.empty and it.kind not in _VARIADIC
        }
        kinds = {it.kind for it in own}
        self._names = tuple(it.name for it in own if it.kind in _POSITIONAL)
        self._positions = len(own) if kinds <= {_Parameter.POSITIONAL_OR_KEYWORD} else None
        self._by_keyword = kinds <= {_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY}
        self._is_decorated = callables.is_decorated(function)
        # What follows a parameter that is supplied by keyword can only be passed by keyword.
        self._most_positional = len(self._names)
        for place, it in enumerate(whole.parameters.values()):
            if it.name in injected and callables.passes_by_keyword(function, it.name):
                before = [each for each in [*whole.parameters][:place] if each not in injected]
                self._most_positional = min(self._most_positional, len(before))

    def check(self, *, result: bool = False) -> None:
        """Raises `InvalidJob` for a parameter's type, or the result's, that can't be used."""
        for name in [*self.parameters, *(["return"] if result else [])]:
            codec = self.result if name == "return" else self._codecs[name]
            try:
                codec.check()
            except Exception as error:  # An annotation in a string is code.
                raise self._unusable(name, error) from None

    def pack(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bytes:
        members = {}
        # The usual call needs no binding.
        usual = not kwargs and len(args) == self._positions
        bound = zip(self._names, args) if usual else self._bind(args, kwargs).items()  # noqa: B905
        for name, value in bound:
            try:
                members[name] = self._codecs[name].encode(value)
            except SerializationError as error:
                raise self._refusal(name, value, error) from None
        payload = self.join(members, len(args))
        if len(payload) > MAX_BYTES:
            raise InvalidArguments(
                f"{self._name} was not enqueued: its arguments take {len(payload):,} bytes and "
                f"the limit is {MAX_BYTES:,} (1 MB). Store the data elsewhere and pass its id."
            )
        return payload

    def encode(self, name: str, value: object) -> bytes:
        return self._codecs[name].encode(value)

    def codec_of(self, name: str) -> Codec:
        return self._codecs[name]

    def join(self, encoded: Mapping[str, bytes], positional: int) -> bytes:
        """The payload of a call that passed this many of its arguments by position."""
        members: dict[str, Any] = {}
        tagged: tuple[str, ...] = ()
        for name, data in encoded.items():
            if data[0] == _PREFIX:
                data, tagged = data[1:], (*tagged, name)
            members[name] = msgspec.Raw(data)
        if tagged:
            members[tags.TAGGED] = tagged
        payload = msgspec.json.encode(members)
        if self._is_decorated:
            return b"{ %b%b" % (b" " * min(positional, len(self._names)), payload[1:])
        return payload

    def unpack(self, payload: bytes) -> _Call:
        """Raises `SerializationError` if only another version of the function could take it.

        Whatever the `decode` of an app's codec raises passes through, as the job's own error.
        """
        arguments = self._decode(self._members(payload))
        if self._is_decorated and payload.startswith(b"{ "):
            return self._as_passed(arguments, passed_by_position(payload))
        if self._by_keyword:
            return (), arguments
        bound = self._with_defaults(arguments)
        return bound.args, bound.kwargs

    def verify(self, payload: bytes) -> None:
        """Raises as `unpack` would, but calls no codec's `decode`, which may query a database."""
        self._decode(self._members(payload), dry=True)

    def uses_codecs(self, payload: bytes) -> bool:
        """Whether `unpack` may call a codec's `decode`, and so may block."""
        return bool(self._custom) and tags.has_codec(payload)

    def arguments(self, payload: bytes) -> Mapping[str, Any]:
        """Every parameter's value as the job will get it, defaults included."""
        return self._with_defaults(self._decode(self._members(payload))).arguments

    def values(self, payload: bytes, *, may_lack: bool = False) -> Mapping[str, Any]:
        """The `arguments`, for a digest: one with a secret or a codec's value is plain data."""
        members = self._members(payload, may_lack)
        opaque = {
            name: tags.untag(msgspec.json.decode(data[1:]))
            for name, data in members.items()
            if type(data) is bytes and tags.is_opaque(data)
        }
        rest = (
            {name: it for name, it in members.items() if name not in opaque} if opaque else members
        )
        values = self._with_defaults(self._decode(rest) | opaque).arguments
        for name in values if self._custom else ():
            if name not in opaque:
                values[name] = self._as_data(name, values[name])
        return values

    def defaults(self) -> dict[str, Any]:
        """What each parameter that a call may leave out is then given."""
        return dict(self._with_defaults({}).arguments)

    def without_defaults(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of a call's `values` that would differ if it passed only what it must."""

        def is_default(parameter: _Parameter, value: Any) -> bool:
            if parameter.kind in _VARIADIC:
                return not value
            name, default = parameter.name, parameter.default
            return name not in self._required and (
                value is default or canonical(value) == canonical(self._as_data(name, default))
            )

        return {k: v for k, v in values.items() if not is_default(self.parameters[k], v)}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        """Raises TypeError for a call that doesn't match the parameters."""
        for name in self._injected:
            if name in kwargs:
                raise TypeError(f"{name!r} is injected, so its decorator supplies it")
        return self._signature.bind(*args, **kwargs)

    def read_typed(self, args: tuple[str, ...], kwargs: Mapping[str, str]) -> _Call:
        """Arguments as typed on a command line: each is JSON, or else plain text."""
        arguments: dict[str, Any] = {}
        for name, typed in self._bind(args, kwargs).items():
            kind = self.parameters[name].kind
            codec = self._codec(name)
            if kind is _Parameter.VAR_POSITIONAL:
                arguments[name] = tuple(self._read(codec, name, text) for text in typed)
            elif kind is _Parameter.VAR_KEYWORD:
                arguments[name] = {key: self._read(codec, key, typed[key]) for key in typed}
            else:
                arguments[name] = self._read(codec, name, typed)
        return self._as_passed(arguments, len(args))

    @cached_property
    def result(self) -> Codec:
        return self._codec("return")

    def _members(self, payload: bytes, may_lack: bool = False) -> Mapping[str, bytes | msgspec.Raw]:
        members: dict[str, Any] = members_of(payload)
        if tags.TAGGED in members:
            try:
                for name in msgspec.json.decode(members.pop(tags.TAGGED), type=set[str]):
                    members[name] = tags.PREFIX + bytes(members[name])
            except (ValueError, KeyError):
                raise Corrupt("its list of tagged arguments is damaged") from None
        for name in members:
            if name not in self.parameters:
                raise SerializationError(f"it has no parameter {name!r}")
        if not may_lack and (missing := self._required - members.keys()):
            raise SerializationError(f"argument {min(missing)!r} is missing")
        return members

    def _decode(
        self, members: Mapping[str, bytes | msgspec.Raw], dry: bool = False
    ) -> dict[str, Any]:
        arguments = {}
        for name, data in members.items():
            try:
                arguments[name] = self._codecs[name].decode(data, dry=dry)
            except SerializationError as error:
                raise SerializationError(f"argument {name!r} does not fit: {error}") from None
        return arguments

    def _with_defaults(self, arguments: Mapping[str, Any]) -> inspect.BoundArguments:
        bound = self._signature.bind_partial()
        bound.arguments.update(arguments)
        bound.apply_defaults()
        return bound

    def _as_passed(self, arguments: dict[str, Any], count: int) -> _Call:
        """The first parameters go by position, whichever they are since a deploy."""
        rest, more, needed = (), dict[str, Any](), 0
        for place, it in enumerate(() if self._by_keyword else self.parameters.values()):
            if it.kind is it.VAR_KEYWORD:
                more = arguments.pop(it.name, more)
            elif it.kind is it.VAR_POSITIONAL and (rest := arguments.pop(it.name, ())):
                needed = place
            elif it.kind is it.POSITIONAL_ONLY and it.name in arguments:
                needed = place + 1
        args = [arguments.pop(it, self.parameters[it].default) for it in self._names[:needed]]
        for name in self._names[needed : min(count, self._most_positional)]:
            if name not in arguments:
                break
            args.append(arguments.pop(name))
        return (*args, *rest), arguments | more

    def _as_data(self, name: str, value: object) -> object:
        """For a default, or an argument from plain JSON, what `values` gives if it is tagged."""
        if self._custom and type(value) not in (str, int, bool, type(None)):
            with suppress(SerializationError):  # A default, which never travels, may be anything.
                if tags.has_codec(data := self.encode(name, value)) and data[0] == _PREFIX:
                    return tags.untag(msgspec.json.decode(data[1:]))
        return value

    def _read(self, codec: Codec, name: str, text: str) -> Any:
        if not text.startswith("$"):  # That is no JSON, but would be read as a tagged value.
            with suppress(Exception):  # It is tried as text next, and any error is reported then.
                return codec.decode(text.encode(errors="replace"))
        try:
            return codec.decode(msgspec.json.encode(text))
        except Exception as error:  # An app's own `decode` may raise anything.
            from duly.model.refusals import explain

            why, given = explain(name, text, SerializationError(error))
            raise InvalidArguments(
                f"{self._name} was not enqueued: the value does not fit parameter {name!r} "
                f"({why}). {given}"
            ) from None

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            return self.bind(args, kwargs).arguments
        except TypeError as error:
            advice = ""
            if self._is_decorated and str(error).startswith("missing") and not self._injected:
                # Either the one that is missing, or a first one that took another's argument.
                missing = str(error).rpartition(" ")[2]
                names = dict.fromkeys([*map(repr, self._names[:1] if args else ()), missing])
                options = " or ".join(f"injected=({name},)" for name in names)
                advice = f" If a decorator supplies an argument, give the job {options}."
            advice += _OTHER_ARGUMENTS if self._is_decorated else ""
            raise InvalidArguments(
                f"{self._name} was not enqueued: {error}. It takes {self._signature}.{advice}"
            ) from None

    def _refusal(self, name: str, value: object, error: SerializationError) -> InvalidArguments:
        from duly.model.refusals import explain, is_mismatch

        why, given = explain(name, value, error)
        others = _OTHER_ARGUMENTS if self._is_decorated else ""
        if self.parameters[name].annotation is not _Parameter.empty:
            kind = inspect.formatannotation(annotation := self._codecs[name].annotation)
            if is_mismatch(annotation, value, error):
                return InvalidArguments(
                    f"{self._name} was not enqueued: argument {name!r} doesn't match its "
                    f"annotation ({why}). {given} The parameter takes {kind}. Pass a value of "
                    f"just that type, or change the annotation.{others}"
                )
            advice = f"The parameter takes {kind}. Pass a value of just that type"
        elif "how to rebuild" in why or "come back as" in why:
            advice = "Annotate the parameter with the value's type"
        else:
            advice = "Pass plain data"
        return InvalidArguments(
            f"{self._name} was not enqueued: argument {name!r} can't travel as JSON ({why}). "
            f"{given} {advice}, give its class an app.codec(...), or pass an id.{others}"
        )

    def _parameter_codec(self, name: str) -> Codec:
        return self._codec(name, self.parameters[name].kind)

    def _codec(self, name: str, kind: object = None) -> Codec:
        # One annotation at a time, so that a return type imported only for type checkers is no
        # obstacle to a job whose result is not kept. It is read afresh, as more may be defined.
        signature, inner = (
            callables.signature_of(self._function),
            callables.innermost(self._function),
        )
        is_result = name == "return"
        annotation = (
            signature.return_annotation if is_result else signature.parameters[name].annotation
        )
        declared = Any if annotation is _Parameter.empty else annotation
        scope = getattr(inner, "__globals__", {})
        variables = {it.__name__: it for it in getattr(inner, "__type_params__", ())}
        try:
            hint = evaluated(declared, scope, variables)
            if kind is _Parameter.VAR_POSITIONAL:
                hint = tuple[hint, ...]  # type: ignore[valid-type]
            elif kind is _Parameter.VAR_KEYWORD:
                hint = dict[str, hint]  # type: ignore[valid-type]
            elif not is_result and hint is not Any and signature.parameters[name].default is None:
                hint = Optional[hint]  # noqa: UP045  `name: str = None` is common in older code.
            return Codec(hint, self._custom)
        except Exception as error:  # An annotation in a string is code, and may raise anything.
            raise self._unusable(name, error) from None

    def _unusable(self, name: str, error: Exception) -> InvalidJob:
        reason = str(error).partition("\n")[0].removesuffix(".")
        advice = "Use a type that JSON can carry"
        if isinstance(error, NameError):
            advice = (
                "Import that name at run time, at the top of the module and not under TYPE_CHECKING"
            )
        if self._is_decorated and name != "return":
            advice += f", or if a decorator supplies it, give the job injected=({name!r},)"
        return InvalidJob(
            f"The annotation of {name!r} in {self._name} can't be used: {reason}. {advice}."
        )
