"""Values as plain JSON, which only their annotation can turn back into what they were."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, time
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum, Flag, auto
from functools import partial
from pathlib import PurePath
from typing import Any

import msgspec

from duly.model.codec.custom import CustomTypes
from duly.model.codec.errors import UnknownClass

MAX_DEPTH = 100

EXACT = (int, bool, type(None))
_UNROUNDED = Context(MAX_PREC, Emin=MIN_EMIN, Emax=MAX_EMAX)


class Loss(Flag):
    """What plain JSON drops from a value that still comes back equal."""

    NOTHING = 0
    ZONE = auto()  # The name of a time's zone, and its fold. The offset stays.
    MASK = auto()  # That a model's field is secret, if its own serializer reveals it.


def is_model(kind: object) -> bool:
    # Asking by shape spares those who don't use pydantic from installing or importing it.
    return hasattr(kind, "model_validate_json")


def is_secret_class(kind: object) -> bool:
    return hasattr(kind, "get_secret_value") and hasattr(kind, "__get_pydantic_core_schema__")


def _encode_other(value: Any) -> object:
    if is_model(type(value)):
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
    if is_model(kind):
        return kind.model_validate_json(msgspec.json.encode(value))
    if isinstance(kind, type) and issubclass(kind, PurePath) and isinstance(value, str):
        return kind(value)
    if kind is object:
        return value
    raise UnknownClass


encode = msgspec.json.Encoder(enc_hook=_encode_other).encode


def decoder(annotation: Any) -> Callable[[bytes | msgspec.Raw], Any] | None:
    """None if msgspec can't take it, as with a union that plain JSON can't tell apart."""
    try:
        return msgspec.json.Decoder(annotation, dec_hook=_decode_other).decode
    except TypeError:
        return None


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
        return encode(value)
    except TypeError:  # A default, which never travels, may be anything.
        return type(value).__name__.encode()


def is_same(
    sent: Any, back: Any, custom: CustomTypes, allowed: Loss, depth: int = MAX_DEPTH
) -> bool:
    """Stricter than ==, by which a tuple's enum equals its int and True equals 1."""
    kind = type(sent)
    if kind is not type(back):
        # Type checkers let an int stand for a float, so callers will too.
        return kind is int and type(back) is float and sent == back
    if kind is str or kind in EXACT:
        return bool(sent == back)
    if custom and custom.for_class(kind):
        return False
    if (parts := _parts(sent)) is None:
        return bool(_identity(sent, allowed) == _identity(back, allowed))
    if depth == 0 or len(parts) != len(returned := _parts(back) or []):
        return False
    if is_model(kind) and Loss.MASK not in allowed and _has_secret(sent):
        return False  # Its own serializer may reveal the secret, which only a tag keeps masked.
    for before, after in zip(parts, returned, strict=True):
        if not is_same(before, after, custom, allowed, depth - 1):
            return False
    return True


def _has_secret(model: Any) -> bool:
    return any(is_secret_class(type(vars(model).get(it))) for it in model.model_fields_set)


def _parts(value: Any) -> list[Any] | None:
    """What a container holds, in an order that its copy shares. None for anything else."""
    if isinstance(value, Enum):
        return None
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        # A TypedDict comes back with its keys in any order.
        return [part for key in sorted(value, key=encode) for part in (key, value[key])]
    if isinstance(value, set | frozenset):
        return sorted(value, key=encode)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, msgspec.Struct):
        return list(msgspec.structs.astuple(value))
    if is_model(type(value)):
        return [dict(value), value.__pydantic_private__]
    return None


def _identity(value: object, allowed: Loss) -> object:
    # In a repeated hour, == calls a time unequal to its own offset's. It also ignores the fold.
    if isinstance(value, datetime | time):
        zone, offset = getattr(value.tzinfo, "key", None), value.utcoffset()
        named = None if Loss.ZONE in allowed else (zone, offset is None and value.fold)
        return value.replace(tzinfo=None), offset, named
    return value
