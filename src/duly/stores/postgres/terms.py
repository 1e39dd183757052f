"""The terms of a search, as a condition in SQL."""

import re
from collections.abc import Sequence

from duly.model.terms import Term
from duly.stores.tables.terms import for_server

Condition = tuple[str, list[object]]

_BYTEA = "payload"  # It need not be text in any encoding. Every other column is.
_LONG = 600


def containing(columns: Sequence[str], terms: Sequence[Term]) -> Condition:
    """Holds if each term is in one of the columns."""
    choices = sorted(map(_choices, for_server(terms)), key=len)
    tests = [_joined("OR", [_has(column, one_of) for column in columns]) for one_of in choices]
    sql, values = _joined("AND", tests or [("TRUE", [])])
    return f"{sql} IS TRUE", values  # As one expression, so that the planner keeps its order.


def _choices(term: Term) -> Sequence[Term]:
    return term.one_of if term.one_of and all(it.text for it in term.one_of) else [term]


def _has(column: str, one_of: Sequence[Term]) -> Condition:
    whole, others = [it for it in one_of if it.whole], [it for it in one_of if not it.whole]
    # A regular expression costs many times as much as LIKE, so it is tried only where text occurs.
    tests = [_joined("AND", [_has_text(column, whole), _matches(column, whole)])] if whole else []
    short, values = _joined("OR", tests + ([_has_text(column, others)] if others else []))
    if len(one_of) == 1:
        return short, values
    # But its cost is mostly in starting, and it reads a long text once for all of the choices.
    long, patterns = _matches(column, one_of)
    sql = f"CASE WHEN octet_length({column}) > {_LONG} THEN {long} ELSE {short} END"
    return sql, patterns + values


def _matches(column: str, one_of: Sequence[Term]) -> Condition:
    # The digits of an escaped byte are no part of a number that follows it.
    before = r"(?:^|[^0-9]|\\[0-7]{3})" if column == _BYTEA else "(?:^|[^0-9])"
    patterns = []
    for term in one_of:
        literal = re.sub(r"[ -/:-@\[-`{-~]", r"\\\g<0>", _as_stored(column, term.text))
        patterns.append(f"{before}{literal}(?:[^0-9a-z]|$)" if term.whole else literal)
    return f"{_as_text(column)} ~* ?", ["|".join(patterns)]


def _has_text(column: str, one_of: Sequence[Term]) -> Condition:
    texts = [term.text for term in one_of]
    if any(re.search("[A-Za-z]", text) for text in texts):
        patterns = [_like(_as_stored(column, text)).lower().decode() for text in texts]
        return _like_any(f"lower({_as_text(column)})", "text", patterns)
    if column == _BYTEA:
        return _like_any(column, "bytea", [_like(text) for text in texts])
    return _like_any(_as_text(column), "text", [_like(text).decode() for text in texts])


def _as_text(column: str) -> str:
    # With this collation only ASCII letters have case, whatever the database's locale.
    return (f"encode({column}, 'escape')" if column == _BYTEA else column) + ' COLLATE "C"'


def _as_stored(column: str, text: str) -> str:
    """As `_as_text` would show it."""
    if column != _BYTEA:
        return text
    doubled = text.replace("\\", "\\\\").encode()
    return "".join(chr(byte) if byte < 128 else f"\\{byte:o}" for byte in doubled)


def _like(text: str) -> bytes:
    return b"%" + re.sub(rb"[%_\\]", rb"\\\g<0>", text.encode()) + b"%"


def _like_any(subject: str, kind: str, patterns: Sequence[object]) -> Condition:
    marks = ", ".join([f"CAST(? AS {kind})"] * len(patterns))
    return f"{subject} LIKE ANY (ARRAY[{marks}])", list(patterns)


def _joined(operator: str, conditions: Sequence[Condition]) -> Condition:
    sql = f" {operator} ".join(sql for sql, _ in conditions)
    return f"({sql})", [value for _, values in conditions for value in values]
