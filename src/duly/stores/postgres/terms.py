"""The terms of a search, as conditions in SQL."""

import re
from collections.abc import Callable, Sequence

from msgspec import Struct

from duly.model.terms import Term

_LONGEST_PATTERN = 500  # A longer term is only looked for as text, which passes no less.


class Condition(Struct, frozen=True):
    sql: str
    values: tuple[object, ...] = ()


def has_all(terms: Sequence[Term], test: Callable[[Term], Condition]) -> Condition:
    # A term without letters needs no change of case, and a long one rules out the most.
    ordered = sorted(terms, key=lambda term: (_has_letters(term.text), -len(term.text)))
    return _joined("AND", [test(term) for term in ordered] or [Condition("true")])


def either(*conditions: Condition) -> Condition:
    return _joined("OR", conditions)


def in_text(column: str, term: Term) -> Condition:
    if "\0" in term.text:
        return Condition("false")
    return _occurs(column, term, "^|[^0-9]")


def in_bytes(column: str, term: Term) -> Condition:
    """Bytes need not be text in any encoding, so both sides are compared in escaped form."""
    escaped = re.sub(rb"[\0\x80-\xff\\]", _escape, term.text.encode()).decode()
    # The digits of an escape are no part of a number that follows it.
    before = r"^|[^0-9]|\\[0-7]{3}"
    return _occurs(f"encode({column}, 'escape')", Term(escaped, term.whole), before)


def _occurs(column: str, term: Term, before: str) -> Condition:
    # With this collation only ASCII letters have case, whatever the database's locale.
    column = f'{column} COLLATE "C"'
    folded = f"lower({column})" if _has_letters(term.text) else column
    found = Condition(f"strpos({folded}, ?) > 0", (term.text.encode().lower().decode(),))
    if not term.whole or len(term.text) > _LONGEST_PATTERN:
        return found
    # A pattern costs many times as much, so it is tried only where the text occurs.
    literal = re.sub(r"[ -/:-@\[-`{-~]", r"\\\g<0>", term.text)
    pattern = f"(?:{before}){literal}(?:[^0-9a-z]|$)"
    return _joined("AND", [found, Condition(f"{column} ~* ?", (pattern,))])


def _escape(byte: re.Match[bytes]) -> bytes:
    return b"\\\\" if byte[0] == b"\\" else b"\\%03o" % ord(byte[0])


def _has_letters(text: str) -> bool:
    return bool(re.search("[A-Za-z]", text))


def _joined(operator: str, conditions: Sequence[Condition]) -> Condition:
    sql = f" {operator} ".join(it.sql for it in conditions)
    return Condition(f"({sql})", tuple(value for it in conditions for value in it.values))
