"""Evaluating the strings in an annotation, including those by which an alias names itself."""

import sys
from functools import cached_property
from types import SimpleNamespace, UnionType
from typing import Any, ForwardRef, Union, get_args, get_origin, get_type_hints

Scope = dict[str, Any]


class Reference:
    """The place where a recursive alias repeats. A `ForwardRef` forgets where it was written."""

    def __init__(self, text: str, scope: Scope, variables: Scope) -> None:
        self._text = text
        self._scope = scope
        self._variables = variables

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Reference) and other._scope is self._scope
        return is_alike and repr(other) == self._text

    def __hash__(self) -> int:
        return hash(self._text)

    @cached_property
    def value(self) -> Any:
        return evaluated(self._text, self._scope, self._variables)


def scope_of(declared: Any) -> Scope:
    """The names in the module of a class, an alias or a type variable."""
    return getattr(sys.modules.get(declared.__module__), "__dict__", {})


def evaluated(annotation: Any, scope: Scope, variables: Scope) -> Any:
    holder = SimpleNamespace(__annotations__={"it": annotation})
    hint = get_type_hints(holder, scope, variables, include_extras=True)["it"]
    return with_references(hint, scope, variables)


def with_references(hint: Any, scope: Scope, variables: Scope) -> Any:
    """For what `get_type_hints` gives, which stops at an alias that it is already evaluating."""
    if isinstance(hint, ForwardRef):
        return Reference(hint.__forward_arg__, scope, variables)
    parts = tuple(with_references(it, scope, variables) for it in get_args(hint))
    if parts == get_args(hint):
        return hint
    origin: Any = Union if get_origin(hint) is UnionType else get_origin(hint)
    return origin[parts if len(parts) > 1 else parts[0]]
