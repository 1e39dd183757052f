"""From JSON to a value of the annotated type, where msgspec alone can't do it."""

import collections.abc as abstract
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from datetime import date
from enum import Enum
from functools import lru_cache
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from duly.model.codec import classes, plain, scalars, tags
from duly.model.codec.custom import CustomType, CustomTypes
from duly.model.codec.errors import DecodeFailed, Mismatch, SerializationError, UnknownClass, misfit
from duly.model.codec.writing import step

_JSON = (str, int, float, bool, type(None), list, dict)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)


@dataclass(eq=False)
class Named:
    """An instance of a class that only an annotation or a codec can supply."""

    tag: str
    name: str
    state: Any
    tree: Any  # The state, as it was written.
    detail: Any  # A model's unset fields, or the name of a defaultdict's factory.


def parse(tree: Any) -> Any:
    """Turns each tag into the value that it stands for, as far as the tag alone can say."""
    tag, body = tags.tag_of(tree)
    if not tag:
        if type(tree) is dict:
            return {key: parse(member) for key, member in tree.items()}
        return [parse(member) for member in tree] if type(tree) is list else tree
    if tag in tags.NAMED:
        return Named(tag, body[0], parse(body[1]), body[1], body[2] if body[2:] else [])
    if tag == tags.PAIRS:
        return {parse(key): parse(member) for key, member in body}
    if tag in tags.COLLECTIONS:
        return tags.COLLECTIONS[tag](map(parse, body))
    if tag not in scalars.BY_TAG:
        raise SerializationError(f"only a later release of Duly can read its {tag}")
    return scalars.BY_TAG[tag].read(body)


class Reader:
    """Fits a parsed value to an annotation.

    With `originals`, a codec's values are looked up there, and not decoded. With `dry`, nothing is
    decoded or built, which is enough to learn whether the value fits.
    """

    def __init__(
        self,
        custom: CustomTypes,
        originals: dict[tuple[str, bytes], object] | None = None,
        dry: bool = False,
    ) -> None:
        self._custom = custom
        self._originals = originals
        self._dry = dry
        self.wrong_codecs: list[CustomType] = []  # Each gave another class than the annotated one.
        # A union's members are tried with both of these, then with the second, then with neither.
        self._exact = False  # Nothing may be converted.
        self._whole = originals is not None  # No field may be dropped.
        self._enum_values = False  # Inside a model that keeps the values of its enums.

    def read(self, value: Any, hint: Any, path: str = "") -> Any:
        hint, constraints = classes.unwrapped(hint)
        try:
            result = self._read(value, hint, path)
            if constraints and result is not None and not self._dry:
                msgspec.convert(result, Annotated[(type(result), *constraints)])
        except (SerializationError, DecodeFailed):
            raise
        except Exception as error:  # Users' validators run here, and may raise anything.
            raise misfit(str(error) or type(error).__name__, path, Mismatch) from None
        return result

    def _read(self, value: Any, hint: Any, path: str) -> Any:
        kind, arguments = get_origin(hint) or hint, get_args(hint)
        if kind is Union or kind is UnionType:
            return self._one_of(value, arguments, path)
        if kind is Literal:
            return self._literal(value, arguments, path)
        if type(value) is Named:
            return self._named(value, hint, path)
        if kind is Any or kind is object:
            kind = type(value)
        elif not self._exact and (custom := self._custom.for_class(kind)):
            return self._decode(custom, value, value, path, kind)
        if classes.has_fields(kind):
            return self._from_json(value, hint, path)
        if type(value) is dict and (kind in _MAPPINGS or _is_abstract(kind, value)):
            keys, members = (*arguments, Any, Any)[:2]
            found = {
                self._key(key, keys, path): self.read(member, members, step(path, key))
                for key, member in value.items()
            }
            if kind is defaultdict:
                return defaultdict(None, found)
            return kind(found) if kind in _MAPPINGS else found
        if type(value) in _SEQUENCES and (kind in _SEQUENCES or _is_abstract(kind, value)):
            return self._collection(value, kind, arguments, path)
        if type(value) is kind or (type(value) is not bool and _is_base(kind, value)):
            return value
        if self._enum_values and issubclass(kind, Enum):
            return kind(value).value
        if self._exact:
            raise _unexpected(value, kind, path)
        return self._converted(value, hint, path)

    def _with(self, **changes: bool) -> "Reader":
        vars(reader := copy(self)).update({f"_{name}": it for name, it in changes.items()})
        return reader

    def _one_of(self, value: Any, hints: tuple[Any, ...], path: str) -> Any:
        if value is None and type(None) in hints:
            return None
        if len(hints := tuple(it for it in hints if it is not type(None))) == 1:
            return self.read(value, hints[0], path)
        if type(value) is Named:  # Its own class comes first, though a conversion is needed inside.
            hints = tuple(it for it in hints if _is_named(it, value.name)) or hints
        problems = {}
        stricter = [] if self._exact else [self._with(exact=True, whole=True)]
        for reader in [*stricter, *([] if self._whole else [self._with(whole=True)]), self]:
            for hint in hints:
                try:
                    return reader.read(value, hint, path)
                except SerializationError as error:
                    problems[_name(hint)] = error
        reasons = "; ".join(f"as {name}, {error}" for name, error in problems.items())
        raise Mismatch(f"it fits no member of the union: {reasons}")

    def _literal(self, value: Any, choices: tuple[Any, ...], path: str) -> Any:
        is_subclass = type(value) is Named and value.tag == tags.SUBCLASS
        bare = self.read(value.state, Any, path) if is_subclass else value
        for choice in choices:
            is_member = isinstance(choice, Enum)
            own = choice.value if is_member else choice
            if type(own) is not type(bare) or own != bare:
                continue
            if self._enum_values and not is_subclass:
                return own
            if is_member == is_subclass or not self._exact:
                return choice
        raise misfit(f"Expected one of {', '.join(map(repr, choices))}", path, Mismatch)

    def _key(self, key: Any, hint: Any, path: str) -> Any:
        if type(key) is str and classes.unwrapped(hint)[0] in (int, float) and not self._exact:
            return msgspec.convert(key, hint, strict=False)  # Plain JSON has only text for keys.
        return self.read(key, hint, path)

    def _collection(self, value: Any, kind: Any, arguments: tuple[Any, ...], path: str) -> Any:
        if self._exact and not isinstance(value, kind):
            raise _unexpected(value, kind, path)
        hints = [arguments[0] if arguments else Any] * len(value)
        if kind is tuple and arguments and arguments[-1] is not ...:
            hints = list(arguments)
        if len(hints) != len(value):
            raise misfit(f"Expected {len(hints)} items, got {len(value)}", path, Mismatch)
        members = [self.read(it, hints[n], f"{path}[{n}]") for n, it in enumerate(value)]
        return (kind if kind in _SEQUENCES else type(value))(members)

    def _named(self, value: Named, hint: Any, path: str) -> Any:
        kind = get_origin(hint) or hint
        is_open = kind is Any or kind is object
        if value.tag == tags.CODEC:
            custom = self._custom.named(value.name) or self._custom.for_class(kind)
            if custom is None:
                raise misfit(f"the app has no codec for {value.name.partition(':')[2]}", path)
            if not is_open and not _are_related(kind, custom.kind):
                raise _unexpected(value, kind, path)
            return self._decode(custom, self.read(value.state, Any, path), value.tree, path, kind)
        if value.tag == tags.SECRET:
            if is_open and value.name in ("SecretStr", "SecretBytes", "Secret"):
                import pydantic

                kind = getattr(pydantic, value.name)
            if plain.is_secret_class(kind):
                return kind(self.read(value.state, (*get_args(hint), Any)[0], path))
        elif value.tag == tags.SUBCLASS:
            if issubclass(kind, Enum):
                return kind(self.read(value.state, Any, path))
            return self._with(exact=False).read(value.state, hint, path)
        elif value.tag == tags.DEFAULTDICT:
            return self._defaultdict(value, hint, path)
        elif is_open:
            raise misfit(f"nothing would say how to rebuild its {value.name}", path)
        elif value.tag == tags.PYDANTIC:
            return _adapter(hint).validate_json(tags.dump(tags.untag(value.tree)))
        elif classes.has_fields(kind) and not classes.is_typed_dict(kind):
            return self._object(value.state, hint, value.detail, path)
        elif self._originals is not None and not self._exact and _takes_a_tuple(kind):
            return self.read((*value.state.values(),), hint, path)  # Only a named tuple will match.
        raise _unexpected(value, kind, path)

    def _defaultdict(self, value: Named, hint: Any, path: str) -> Any:
        found = self.read(value.state, hint, path)
        if type(found) is defaultdict and value.detail is not None:
            if value.detail not in tags.FACTORIES:
                raise misfit("its default_factory is not a built-in type, like int or list", path)
            found.default_factory = tags.FACTORIES[value.detail]
        return found

    def _decode(self, custom: CustomType, state: Any, tree: Any, path: str, kind: Any) -> Any:
        if self._dry:
            return object()
        if self._originals is None:
            try:
                decoded = custom.decode(state)
            except Exception as error:
                raise DecodeFailed(error) from None
            is_narrower = kind is not custom.kind and issubclass(kind, custom.kind)
            if not is_narrower or isinstance(decoded, kind):
                return decoded
            self.wrong_codecs.append(custom)
            raise misfit(
                f"the codec for {custom.kind.__name__} gave a {type(decoded).__name__}, and the "
                f"annotation says {kind.__name__}. Give {kind.__name__} an app.codec of its own",
                path,
            )
        with suppress(KeyError, TypeError):
            original = self._originals[custom.name, tags.dump(tags.untag(tree))]
            if not issubclass(kind, custom.kind) or isinstance(original, kind):
                return original
        raise _unexpected(state, kind if kind is not object else custom.kind, path)

    def _from_json(self, value: Any, hint: Any, path: str) -> Any:
        """For a class with fields, given a value that doesn't name a class."""
        kind = get_origin(hint) or hint
        if classes.is_typed_dict(kind) and type(value) is dict:
            if self._whole:
                _require_known(value, hint, path)
            return self._fields(value, hint, path)
        # At enqueue, a dict never stands for an object.
        if type(value) not in _JSON or self._exact or self._originals is not None:
            raise _unexpected(value, kind, path)
        if self._whole and type(value) is dict:
            _require_known(value, hint, path)
        try:
            if decode := plain.decoder(hint):
                return decode(plain.encode(value))
        except (UnknownClass, msgspec.ValidationError) as error:
            if not (self._custom or isinstance(error, UnknownClass)) or plain.is_model(kind):
                raise
        return self._object(value, hint, [], path)

    def _fields(self, value: Any, hint: Any, path: str) -> dict[str, Any]:
        if type(value) is not dict:
            raise _unexpected(value, hint, path)
        fields = classes.fields_of(hint)
        for name, field in fields.items():
            if field.is_required and name not in value:
                raise misfit(f"Object missing required field `{name}`", path, Mismatch)
        return {
            name: self.read(member, fields[name].hint, step(path, name))
            for name, member in value.items()
            if name in fields
        }

    def _object(self, state: Any, hint: Any, unset: list[str], path: str) -> Any:
        kind = get_origin(hint) or hint
        if not plain.is_model(kind):
            fields = self._fields(state, hint, path)
            return object() if self._dry else classes.build(kind, fields)
        config = kind.model_config
        fields = self._with(enum_values=bool(config.get("use_enum_values")))._fields(
            state, hint, path
        )
        rest = {name: self.read(state[name], Any, path) for name in state if name not in fields}
        if self._dry:
            return object()
        # It was validated when it was made, and a validator may not be safe to run twice.
        private = {name: rest.pop(name) for name in kind.__private_attributes__ if name in rest}
        fields |= rest if config.get("extra") == "allow" else {}
        model = kind.model_construct(_fields_set=fields.keys() - set(unset), **fields)
        for name, member in private.items():
            setattr(model, name, member)
        return model

    def _converted(self, value: Any, hint: Any, path: str) -> Any:
        """A single value, from its plain JSON."""
        kind = get_origin(hint) or hint
        if hasattr(kind, "__get_pydantic_core_schema__"):
            return _adapter(hint).validate_python(value)
        if type(value) not in _JSON:
            raise _unexpected(value, kind, path)
        if issubclass(kind, Enum):
            return kind(value)
        if kind not in _JSON and type(value) in (str, int, float) and issubclass(kind, type(value)):
            return kind(value)
        with suppress(UnknownClass):
            if decode := plain.decoder(hint):
                return decode(plain.encode(value))
        if type(value) is str and kind in scalars.BY_CLASS:
            return scalars.BY_CLASS[kind].read(value)
        raise _unexpected(value, kind, path)


@lru_cache(256)
def _adapter(hint: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(hint)


def _require_known(value: dict[Any, Any], hint: Any, path: str) -> None:
    if unknown := value.keys() - classes.fields_of(hint).keys():
        raise misfit(f"{_name(hint)} has no field `{min(unknown, key=str)}`", path, Mismatch)


def _is_abstract(kind: Any, value: object) -> bool:
    return kind.__module__ == abstract.__name__ and isinstance(value, kind)


def _takes_a_tuple(kind: Any) -> bool:
    return kind in (list, tuple) or _is_abstract(kind, ())


def _is_base(kind: Any, value: object) -> bool:
    """As `Path` is of a `PosixPath`. A datetime is a date too, but would surprise a job."""
    if type(value) in (*_SEQUENCES, dict) or kind is date:
        return False
    with suppress(TypeError):  # A protocol may refuse the question.
        return isinstance(value, kind)
    return False


def _are_related(kind: Any, other: type) -> bool:
    # Only a type checker can say what fits a protocol.
    if getattr(kind, "_is_protocol", False):
        return True
    return issubclass(other, kind) or issubclass(kind, other)


def _is_named(hint: Any, name: str) -> bool:
    hint = classes.unwrapped(hint)[0]
    kind = get_origin(hint) or hint
    if kind is Union or kind is UnionType:
        return any(_is_named(it, name) for it in get_args(hint))
    return getattr(kind, "__name__", None) == name


def _name(hint: Any) -> str:
    return hint.__name__ if isinstance(hint, type) else str(hint)


def _unexpected(value: Any, hint: Any, path: str) -> SerializationError:
    got = value.name.rpartition(":")[2] if type(value) is Named else type(value).__name__
    return misfit(f"Expected `{_name(hint)}`, got `{got}`", path, Mismatch)
