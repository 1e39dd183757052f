"""From a value to its tagged form, which depends on the value alone."""

import math
from collections import defaultdict, deque
from contextlib import suppress
from datetime import datetime, time
from enum import Enum
from typing import Any

import msgspec

from duly.model.codec import scalars, tags
from duly.model.codec.classes import field_names, lost_attributes
from duly.model.codec.custom import CustomType, CustomTypes
from duly.model.codec.errors import Mismatch, SerializationError, misfit
from duly.model.codec.plain import EXACT, MAX_DEPTH, is_model, is_secret_class

_BASES: dict[type, Any] = {str: str.__str__, int: int.__int__, float: float.__float__}


class Writer:
    """Refuses a value if its tree would leave some of it out, so equal trees mean equal values.

    A tree holds classes, which `tags.dump` writes as their names.
    """

    def __init__(self, custom: CustomTypes) -> None:
        self._custom = custom
        self._encoded: dict[int, tuple[object, Any]] = {}
        self.originals: dict[tuple[str, bytes], object] = {}  # By their codec and what it wrote.

    def write(self, value: Any, path: str = "", depth: int = MAX_DEPTH) -> Any:
        kind = type(value)
        if kind is str or kind in EXACT or (kind is float and math.isfinite(value)):
            return value
        if depth == 0:
            raise SerializationError(f"it is nested more than {MAX_DEPTH} levels deep")
        # A proxy, like Django's request.user, gives the class that it stands for.
        if custom := self._custom.for_class(value.__class__):
            return self._by_codec(custom, value, path, depth - 1)
        if isinstance(value, Enum):
            return {tags.SUBCLASS: [kind, self.write(value.value, path, depth - 1)]}
        if is_model(kind):
            return self._model(value, path, depth - 1)
        if (names := field_names(kind)) is not None:
            return self._object(value, names, path, depth - 1)
        if kind is defaultdict:
            factory = value.default_factory
            name = next((name for name, it in tags.FACTORIES.items() if it is factory), "")
            members = self._dict(value, path, depth - 1)
            return {tags.DEFAULTDICT: [kind, members, None if factory is None else name]}
        if kind is not dict and issubclass(kind, dict) and value != dict(value.items()):
            raise misfit(f"a {kind.__name__} would come back as a dict, with less in it", path)
        if issubclass(kind, dict):
            return self._dict(value, path, depth - 1)
        if issubclass(kind, list | tuple | set | frozenset | deque):
            return self._collection(value, path, depth - 1)
        return self._single(value, path, depth - 1)

    def _by_codec(self, custom: CustomType, value: Any, path: str, depth: int) -> Any:
        if id(value) not in self._encoded:  # Only once, since it may upload or encrypt.
            encoded = custom.encode(value)
            if isinstance(encoded, custom.kind):
                raise misfit(f"the codec for {custom.kind.__name__} encodes it as itself", path)
            tree = self.write(encoded, path, depth)
            self.originals[custom.name, tags.dump(tags.untag(tree))] = value
            self._encoded[id(value)] = value, tree  # Holding the value keeps its id from reuse.
        return {tags.CODEC: [custom.name, self._encoded[id(value)][1]]}

    def _dict(self, value: dict[Any, Any], path: str, depth: int) -> Any:
        pairs = [
            [self.write(key, path, depth), self.write(member, step(path, key), depth)]
            for key, member in value.items()
        ]
        if all(type(key) is str for key, _ in pairs) and not tags.tag_of(found := dict(pairs))[0]:
            return found
        return {tags.PAIRS: pairs}

    def _object(self, value: Any, names: tuple[str, ...], path: str, depth: int) -> Any:
        if lost := lost_attributes(value):
            raise misfit(
                f"an InitVar can't travel, so it would come back without `{lost[0]}`", path
            )
        fields = {name: getattr(value, name) for name in names}
        fields = {name: it for name, it in fields.items() if it is not msgspec.UNSET}
        return {tags.OBJECT: [type(value), self._dict(fields, path, depth)]}

    def _collection(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, deque) and value.maxlen is not None:
            raise misfit("a deque would come back without its maxlen", path)
        members = [self.write(it, f"{path}[{place}]", depth) for place, it in enumerate(value)]
        if isinstance(value, set | frozenset):
            members.sort(key=lambda it: (tags.dump(tags.untag(it)), tags.dump(it)))
        for tag, kind in tags.COLLECTIONS.items():
            if isinstance(value, kind):
                return {tag: members}
        return members

    def _model(self, model: Any, path: str, depth: int) -> Any:
        """By its fields' own names and values, which no alias or serializer has a say in."""
        kind, given = type(model), model.model_fields_set
        fields = {
            name: it
            for name, field in kind.model_fields.items()
            for it in [vars(model)[name]]
            if name in given or type(it) is not type(field.default) or it != field.default
        }
        unset = [name for name in fields if name not in given]
        fields |= model.__pydantic_extra__ or {}
        for name, it in (model.__pydantic_private__ or {}).items():
            if it != kind.__private_attributes__[name].default:
                fields[name] = it
        return {tags.OBJECT: [kind, self._dict(fields, path, depth), unset]}

    def _single(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if is_secret_class(kind):
            return {tags.SECRET: [kind, self.write(value.get_secret_value(), path, depth)]}
        for base in kind.__mro__:
            if base in _BASES and base is not kind:
                return {tags.SUBCLASS: [kind, self.write(_BASES[base](value), path, depth)]}
            if scalar := scalars.BY_CLASS.get(base):
                text = scalar.write(value)
                if kind in (datetime, time) or scalar.read(text) == value:
                    return {scalar.tag: text}
                raise misfit(f"a value of type {kind.__name__} would come back changed", path)
        if hasattr(kind, "__get_pydantic_core_schema__"):
            from pydantic import TypeAdapter

            data = TypeAdapter(kind).dump_python(value, mode="json", round_trip=True)
            return {tags.PYDANTIC: [kind, self.write(data, path, depth)]}
        # A lazy string, like Django's gettext_lazy, is known by acting as its own text.
        if hasattr(value, "casefold") or hasattr(value, "upper"):
            with suppress(TypeError):
                if value == (text := str.__str__(str(value))):
                    return text
        raise misfit(f"a {value.__class__.__name__} has no JSON form", path)


def step(path: str, key: object) -> str:
    return f"{path}.{key}" if type(key) is str and key.isidentifier() else f"{path}[...]"


def compare(sent: Any, back: Any, path: str = "") -> None:
    """Raises unless the tree `back` is `sent`, or what a value like `sent` may stand for."""
    (tag, body), (back_tag, back_body) = _spelt_out(sent), _spelt_out(back)
    if tag == tags.SUBCLASS != back_tag and issubclass(body[0], tuple(_BASES)):
        return compare(body[1], back, path)
    if tag == tags.DEFAULTDICT != back_tag:
        return compare(body[1], back, path)
    if tag == tags.OBJECT != back_tag and issubclass(body[0], tuple):
        return compare({"$tuple": [*body[1].values()]}, back, path)
    if tag == "$tuple" and type(back) is list:
        return compare(body, back, path)
    if type(sent) is int and type(back) is float and sent == back:
        return None
    if _class_of(sent) != _class_of(back):
        before, after = (getattr(it, "__name__", it) for it in map(_class_of, (sent, back)))
        raise misfit(f"a value of type {before} would come back as {after}", path, Mismatch)
    if tag in tags.NAMED:
        return compare(body[1], back_body[1], path)
    if type(body) is list and len(body) == len(back_body):
        for place, (one, other) in enumerate(zip(body, back_body, strict=True)):
            if tag == tags.PAIRS:
                compare(one[0], other[0], path)
                compare(one[1], other[1], step(path, one[0]))
            else:
                compare(one, other, f"{path}[{place}]")
    elif body != back_body:
        raise misfit(f"a value of type {_class_of(sent).__name__} would come back changed", path)
    return None


def _spelt_out(tree: Any) -> tuple[str, Any]:
    tag, body = tags.tag_of(tree)
    return (tags.PAIRS, [*tree.items()]) if type(tree) is dict and not tag else (tag, body)


def _class_of(tree: Any) -> Any:
    tag, body = tags.tag_of(tree)
    if tag in tags.NAMED:
        return body[0]
    if tag in scalars.BY_TAG:
        return scalars.BY_TAG[tag].kind
    return tags.COLLECTIONS.get(tag, type(tree))
