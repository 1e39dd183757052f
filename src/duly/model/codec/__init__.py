"""Values to JSON and back, refusing any that would not come back the same."""

import dataclasses
from contextlib import suppress
from datetime import UTC, datetime, time
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any

import msgspec

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 100

_EXACT = (int, bool, type(None))
_UNROUNDED = Context(MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX)


class SerializationError(Exception):
    """A value cannot travel as the type that it is declared to be."""


def _is_model(kind: type) -> bool:
    # Asking by shape spares those who don't use pydantic from installing or importing it.
    return hasattr(kind, "model_validate_json")


def _encode_other(value: Any) -> object:
    if _is_model(type(value)):
        dump = partial(value.model_dump_json, by_alias=True, round_trip=True, warnings=False)
        # Unset fields stay unset, as a partial update needs, unless a default would then differ.
        with suppress(ValueError):
            if dict(value.model_validate_json(text := dump(exclude_unset=True))) == dict(value):
                return msgspec.Raw(text)
        return msgspec.Raw(dump())
    if isinstance(value, PurePath):
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _decode_other(kind: Any, value: object) -> object:
    if _is_model(kind):
        return kind.model_validate_json(msgspec.json.encode(value))
    if isinstance(kind, type) and issubclass(kind, PurePath) and isinstance(value, str):
        return kind(value)
    if kind is object:
        return value
    raise TypeError(f"a {getattr(kind, '__name__', kind)} cannot be built from JSON")


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode


class Codec:
    """Carries values of one annotated type. Raises TypeError for a type that JSON can't carry."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation
        self._decode = msgspec.json.Decoder(annotation, dec_hook=_decode_other).decode

    def encode(self, value: object) -> bytes:
        try:
            data, kind = _encode(value), type(value)
            exact = kind is self._annotation and (kind is str or kind in _EXACT)
            if not exact and len(data) <= MAX_BYTES:  # Anything larger is refused for its size.
                _compare(value, self._decode(data), MAX_DEPTH)
        except Exception as error:  # Users' serialisers, validators and == all run here.
            raise SerializationError(str(error) or type(error).__name__) from None
        return data

    def decode(self, data: bytes | msgspec.Raw) -> Any:
        try:
            return self._decode(data)
        except Exception as error:  # Users' validators run here, and may raise anything.
            raise SerializationError(str(error)) from None


def canonical(value: Any) -> bytes:
    """One spelling for equal values, whatever their order of keys, precision or time zone."""
    if isinstance(value, set | frozenset):
        return b"{%b}" % b",".join(sorted(map(canonical, value)))
    if (parts := _parts(value)) is not None:
        return b"%b[%b]" % (type(value).__name__.encode(), b",".join(map(canonical, parts)))
    if type(value) in (int, float, Decimal) and (number := Decimal(value)).is_finite():
        return b"0" if number.is_zero() else str(number.normalize(_UNROUNDED)).encode()
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return b"@%b" % str(value - datetime.fromtimestamp(0, UTC)).encode()
    try:
        return _encode(value)
    except TypeError:  # A default, which never travels, may be anything.
        return type(value).__name__.encode()


def _compare(sent: Any, back: Any, depth: int) -> None:
    """Stricter than ==, by which a tuple's enum equals its int and True equals 1.

    Its errors quote no value, since it can't tell which are secrets.
    """
    kind = type(sent)
    if kind is not type(back):
        # Type checkers let an int stand for a float, so callers will too.
        if not (kind is int and type(back) is float and sent == back):
            raise SerializationError(
                f"a value of type {kind.__name__} would come back as {type(back).__name__}"
            )
    elif kind is str or kind in _EXACT or (parts := _parts(sent)) is None:
        if _identity(sent) != _identity(back):
            raise SerializationError(f"a value of type {kind.__name__} would come back changed")
    elif depth == 0:
        raise SerializationError(f"it is nested more than {MAX_DEPTH} levels deep")
    elif len(parts) != len(returned := _parts(back) or []):
        raise SerializationError(f"a value of type {kind.__name__} would come back changed")
    else:
        for before, after in zip(parts, returned, strict=True):
            _compare(before, after, depth - 1)


def _parts(value: Any) -> list[Any] | None:
    """What a container holds, in an order that its copy shares. None for anything else."""
    if isinstance(value, Enum):
        return None
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        # A TypedDict comes back with its keys in any order.
        return [part for key in sorted(value, key=_encode) for part in (key, value[key])]
    if isinstance(value, set | frozenset):
        return sorted(value, key=_encode)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, msgspec.Struct):
        return list(msgspec.structs.astuple(value))
    if _is_model(type(value)):
        return [dict(value), value.__pydantic_private__]
    return None


def _identity(value: object) -> object:
    # A named zone travels as its offset, and == would call the two unequal in a repeated hour.
    if isinstance(value, datetime | time):
        return value.replace(tzinfo=None), value.utcoffset()
    return value
