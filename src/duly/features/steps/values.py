"""Encoding the values that a job saves, and saying what to do about one that doesn't fit."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any
from weakref import WeakKeyDictionary

from duly.model.codec import MAX_BYTES, Codec, SerializationError
from duly.model.codec.custom import CustomTypes
from duly.model.errors import InvalidJob
from duly.model.secrets import scrub, secrets_in
from duly.model.signature import Signature
from duly.model.steps import InvalidStep, StepId

_results: "WeakKeyDictionary[object, tuple[CustomTypes, Codec]]" = WeakKeyDictionary()


def result_codec(function: Callable[..., Any], custom: CustomTypes) -> Codec:
    owner = getattr(function, "__func__", function)  # A bound method is made anew at each use.
    if not inspect.isfunction(owner):
        return _codec(function, custom, lambda it: it.result)
    if (known := _results.get(owner)) is None or known[0] is not custom:
        known = _results[owner] = custom, _codec(function, custom, lambda it: it.result)
    return known[1]


def cursor_codec(source: Callable[..., Any], custom: CustomTypes) -> Codec:
    return _codec(source, custom, lambda it: it.codec_of(next(iter(it.parameters))))


def _codec(
    function: Callable[..., Any], custom: CustomTypes, choose: Callable[[Signature], Codec]
) -> Codec:
    """A library's function may have no signature, or a type that only checkers can import."""
    with suppress(InvalidJob, ValueError, TypeError, StopIteration):
        return choose(Signature(function, "a step", custom=custom))
    return Codec(Any, custom)


def encode(codec: Codec, name: str, value: object) -> str:
    """Raises `SerializationError` with a reason that shows no secret."""
    try:
        data = codec.encode(value)
    except SerializationError as error:
        from duly.model.refusals import explain

        why, given = explain(name, value, error)
        raise SerializationError(f"{why}. {given}".removesuffix(".")) from None
    if len(data) > MAX_BYTES:
        raise SerializationError(f"it takes {len(data):,} bytes and the limit is {MAX_BYTES:,}")
    return data.decode()


def encode_signal(value: object, custom: CustomTypes) -> str:
    """Only the receiver has an annotation, so one is made from the value's own classes."""
    with suppress(SerializationError):
        return encode(Codec(Any, custom), "value", value)
    try:
        codec = Codec(_annotation_of(value), custom)
    except (TypeError, NameError, RecursionError):
        codec = Codec(Any, custom)  # Which says what is wrong with it.
    return encode(codec, "value", value)


def _annotation_of(value: Any) -> Any:
    kind: Any = type(value)
    if kind not in (dict, list, set, frozenset, tuple) or not value:
        return kind
    members = reduce(or_, {*map(_annotation_of, value.values() if kind is dict else value)})
    return kind[{dict: (Any, members), tuple: (members, ...)}.get(kind, members)]


def decode(codec: Codec, step: StepId, text: str) -> Any:
    try:
        return codec.decode(text.encode())
    except SerializationError as error:
        raise InvalidStep(
            f"What {step} saved no longer fits {spelt(codec)}: {masked(error, text)}. Deploy a "
            "type that it fits, or a new name to do that step again. Then run `duly dead retry`."
        ) from None


def masked(error: Exception, text: str) -> str:
    """A validator's message may quote the value."""
    payload = b'{"value":%b}' % text.removeprefix("$").encode()
    return scrub(str(error), secrets_in(payload)).removesuffix(".")


def spelt(codec: Codec) -> str:
    return inspect.formatannotation(codec.annotation)
