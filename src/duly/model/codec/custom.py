"""The types that an app has taught Duly to carry, with `app.codec`."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct

from duly.model.errors import InvalidJob

_JSON = (object, str, int, float, bool, list, dict, type(None))


class CustomType(Struct, frozen=True):
    kind: type
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]

    @property
    def name(self) -> str:
        return f"{self.kind.__module__}:{self.kind.__qualname__}"


class CustomTypes(dict[type, CustomType]):
    def __init__(self, call: Callable[[Callable[[Any], Any], Any], Any] = operator.call) -> None:
        """Every `decode` is called through `call`, which chooses its thread."""
        self._call = call

    def add(self, kind: type, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
        from inspect import iscoroutinefunction

        if not isinstance(kind, type) or kind in _JSON:
            raise InvalidJob(
                f"app.codec takes a class that JSON lacks, and {kind!r} is not one. "
                "Write it like app.codec(Money, encode=str, decode=Money.parse)."
            )
        if kind in self:
            raise InvalidJob(f"{kind.__name__} has two codecs. Keep one app.codec(...).")
        for what, function in (("encode", encode), ("decode", decode)):
            if not callable(function) or iscoroutinefunction(function):
                raise InvalidJob(
                    f"{what}= of the codec for {kind.__name__} must be a plain function of one "
                    f"value, not {function!r}."
                )
        self[kind] = CustomType(kind, encode, partial(self._call, decode))

    def for_class(self, kind: object) -> CustomType | None:
        """Its own, or that of its nearest base class."""
        bases = kind.__mro__ if self and isinstance(kind, type) else ()
        return next((self[base] for base in bases if base in self), None)

    def named(self, name: str) -> CustomType | None:
        """A class is still found after a move to another module, as from `__main__`."""
        found = [it for it in self.values() if it.name == name] or [
            it for it in self.values() if it.kind.__qualname__ == name.partition(":")[2]
        ]
        return found[0] if len(found) == 1 else None
