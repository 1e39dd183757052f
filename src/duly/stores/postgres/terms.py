"""The terms of a search, as a condition in SQL."""

import re
from collections.abc import Sequence

from duly.model.terms import Term
from duly.stores.sql.transaction import like_pattern
from duly.stores.tables.terms import for_server

Condition = tuple[str, list[object]]

_BYTEA = "payload"


def containing(columns: Sequence[str], terms: Sequence[Term]) -> Condition:
    """Holds if each term is in one of the columns."""
    tests = [_joined("OR", [_has(it, term) for it in columns]) for term in for_server(terms)]
    sql, values = _joined("AND", tests or [("TRUE", [])])
    # As one expression its parts keep their order. The planner would put the dearest first.
    return f"{sql} IS TRUE", values


def _has(column: str, term: Term) -> Condition:
    text, as_text, before = term.text, column, "^|[^0-9]"
    if column == _BYTEA:
        # It need not be text in any encoding, so both sides are escaped. The digits of an escape
        # are no part of a number that follows it.
        text, as_text = _escaped(text), f"encode({column}, 'escape')"
        before += r"|\\[0-7]{3}"
    as_text += ' COLLATE "C"'  # So only ASCII letters have case, whatever the database's locale.

    occurs: Condition
    if re.search("[A-Za-z]", text):
        lowered = text.encode().lower().decode()
        occurs = f"lower({as_text}) LIKE ? ESCAPE '!'", [like_pattern(lowered)]
    elif column == _BYTEA:
        occurs = f"{column} LIKE CAST(? AS bytea) ESCAPE '!'", [like_pattern(term.text).encode()]
    else:
        occurs = f"{as_text} LIKE ? ESCAPE '!'", [like_pattern(text)]
    if not term.whole:
        return occurs
    # A regular expression costs many times as much, so it is tried only where the text occurs.
    literal = re.sub(r"[ -/:-@\[-`{-~]", r"\\\g<0>", text)
    return _joined("AND", [occurs, (f"{as_text} ~* ?", [f"(?:{before}){literal}(?:[^0-9a-z]|$)"])])


def _escaped(text: str) -> str:
    """As PostgreSQL's `encode(..., 'escape')` writes it."""
    doubled = text.replace("\\", "\\\\").encode()
    return "".join(chr(byte) if byte < 128 else f"\\{byte:o}" for byte in doubled)


def _joined(operator: str, conditions: Sequence[Condition]) -> Condition:
    sql = f" {operator} ".join(sql for sql, _ in conditions)
    return f"({sql})", [value for _, values in conditions for value in values]
