"""What annotations say: the fields of a class, and the type behind an alias."""

import dataclasses
import typing
from functools import cached_property, lru_cache
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args, get_origin

import msgspec

from duly.model.callables import signature_of
from duly.model.codec.plain import is_model
from duly.model.codec.references import Reference, evaluated, scope_of, with_references

_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")


class Field(NamedTuple):
    hint: Any
    is_required: bool


def is_typed_dict(kind: Any) -> bool:
    return hasattr(kind, "__required_keys__")  # typing.is_typeddict misses typing_extensions'.


def field_names(kind: Any) -> tuple[str, ...] | None:
    """None unless it is a dataclass, a named tuple, a struct or an attrs class."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def has_fields(kind: Any) -> bool:
    is_class = isinstance(kind, type)
    return is_class and (is_model(kind) or is_typed_dict(kind) or field_names(kind) is not None)


def fields_of(hint: Any) -> dict[str, Field]:
    """For a class that `has_fields`, with its type arguments filled in."""
    kind = get_origin(hint) or hint
    return {
        name: Field(_filled(it.hint, _variables(hint)), it.is_required)
        for name, it in _declared(kind).items()
    }


@lru_cache(1024)
def _declared(kind: Any) -> dict[str, Field]:
    if is_model(kind):
        kind.model_rebuild()  # Raises if it names a class that is still undefined.
        return {
            name: Field(it.annotation, it.is_required()) for name, it in kind.model_fields.items()
        }
    scope = {name: it for base in kind.__mro__[::-1] for name, it in scope_of(base).items()}
    hints = {
        name: with_references(it, scope, {})
        for name, it in typing.get_type_hints(kind, include_extras=True).items()
    }
    if is_typed_dict(kind):
        return {name: Field(it, _is_required_key(kind, name, it)) for name, it in hints.items()}
    optional = _with_defaults(kind)
    return {it: Field(hints.get(it, Any), it not in optional) for it in field_names(kind) or ()}


def _is_required_key(kind: Any, name: str, hint: Any) -> bool:
    # The class itself can't see a qualifier in an annotation that is a string.
    qualifier = getattr(get_origin(hint), "_name", "")
    return qualifier == "Required" or (
        qualifier != "NotRequired" and name in kind.__required_keys__
    )


def _with_defaults(kind: Any) -> set[str]:
    if dataclasses.is_dataclass(kind):
        none = dataclasses.MISSING
        fields = dataclasses.fields(kind)
        return {
            it.name for it in fields if it.default is not none or it.default_factory is not none
        }
    if hasattr(kind, "__attrs_attrs__"):
        from attr import NOTHING

        return {it.name for it in kind.__attrs_attrs__ if it.default is not NOTHING}
    if issubclass(kind, msgspec.Struct):
        return {it.name for it in msgspec.structs.fields(kind) if not it.required}
    return set(kind._field_defaults)


def build(kind: Any, values: dict[str, Any]) -> Any:
    """As msgspec does: a dataclass's `__init__` may not take its fields, so it is not called."""
    if issubclass(kind, tuple | msgspec.Struct):
        return kind(**values)
    built: Any = object.__new__(kind)
    is_attrs = hasattr(kind, "__attrs_attrs__")
    fields: Any = kind.__attrs_attrs__ if is_attrs else dataclasses.fields(kind)
    for field in fields:
        if field.name in values:
            value = values[field.name]
        elif is_attrs and hasattr(default := field.default, "factory"):
            value = default.factory(built) if default.takes_self else default.factory()
        elif not is_attrs and field.default is dataclasses.MISSING:
            value = field.default_factory()
        else:
            value = field.default
        object.__setattr__(built, field.name, value)
    finish = getattr(built, "__attrs_post_init__" if is_attrs else "__post_init__", None)
    if finish and not _has_init_vars(kind):  # Those are gone, and the fields have what they gave.
        finish()
    return built


def lost_attributes(value: Any) -> list[str]:
    """Those that `build` can't give back, for want of the `InitVar` that they were made with."""
    kind: Any = type(value)
    if not _has_init_vars(kind):
        return []
    return [
        name
        for name in getattr(value, "__dict__", ())
        if name not in (*(field_names(kind) or ()), "__orig_class__")
        and not isinstance(getattr(kind, name, None), cached_property)
    ]


@lru_cache(1024)
def _has_init_vars(kind: Any) -> bool:
    others = set(getattr(kind, "__dataclass_fields__", ())) - set(field_names(kind) or ())
    return bool(others and others & signature_of(kind).parameters.keys())  # Not a ClassVar.


def _variables(hint: Any) -> dict[Any, Any]:
    """What each type variable of a generic class or alias, and of its bases, stands for."""
    kind = get_origin(hint) or hint
    found = dict(zip(getattr(kind, "__parameters__", ()), get_args(hint), strict=False))
    for base in getattr(kind, "__orig_bases__", ()):
        found = _variables(_filled(base, found)) | found
    return found


def _filled(hint: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return variables.get(hint, hint)
    if variables and get_origin(hint) and (own := getattr(hint, "__parameters__", ())):
        is_marker = get_origin(hint) in (typing.Generic, typing.Protocol)
        return hint if is_marker else hint[tuple(variables.get(it, it) for it in own)]
    return hint


def unwrapped(hint: Any) -> tuple[Any, list[msgspec.Meta]]:
    """The type beneath any aliases and qualifiers, and the constraints on it."""
    constraints: list[msgspec.Meta] = []
    while type(hint) is not type:
        origin = get_origin(hint)
        if origin is Annotated:
            constraints += [it for it in hint.__metadata__ if isinstance(it, msgspec.Meta)]
            hint = hint.__origin__
        elif getattr(origin, "_name", "") in _QUALIFIERS:
            [hint] = get_args(hint)
        elif type(origin or hint).__name__ == "TypeAliasType":
            hint = _filled(_meaning(origin or hint, "__value__"), _variables(hint))
        elif isinstance(hint, Reference):
            hint = hint.value
        elif isinstance(hint, TypeVar):
            hint = _meaning(hint, "__bound__") if hint.__bound__ else Any
        elif isinstance(hint, typing.NewType):
            hint = _meaning(hint, "__supertype__")
        elif hint is typing.LiteralString:
            hint = str
        else:
            break
    return type(None) if hint is None else hint, constraints


@lru_cache(1024)
def _meaning(alias: Any, attribute: str) -> Any:
    """Any strings in it are read in the alias's own module."""
    own = {it.__name__: it for it in (alias, *getattr(alias, "__type_params__", ()))}
    return evaluated(getattr(alias, attribute), scope_of(alias), own)


def resolve(hint: Any, *, fields: bool, seen: list[Any]) -> None:
    """Raises if any part of it is undefined, or is no type. With `fields`, it looks in classes."""
    if hint in seen:
        return
    seen.append(hint)
    hint = unwrapped(hint)[0]
    kind = get_origin(hint) or hint
    if kind is Literal:
        return
    parts = [it for it in get_args(hint) if it is not ... and not isinstance(it, list | tuple)]
    if is_model(kind):
        kind.model_rebuild()
    elif fields and has_fields(kind):
        parts += [it.hint for it in fields_of(hint).values()]
    elif fields and not isinstance(kind, type) and kind is not typing.Union:
        raise TypeError(f"{hint!r} is not a type")
    for part in parts:
        resolve(part, fields=fields, seen=seen)
