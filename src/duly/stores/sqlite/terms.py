"""A search's terms as a condition that SQLite tests, with its quickest parts first."""

import re
from collections.abc import Iterable, Sequence

from duly.model.terms import Term
from duly.stores.sql.transaction import like_pattern
from duly.stores.tables.terms import for_server

Test = tuple[str, list[object]]  # SQL, and its values.


def containing(columns: Sequence[str], terms: Sequence[Term]) -> Test:
    def anywhere(term: Term) -> Test:
        return _any(_has(column, term) for column in columns)

    def chosen(term: Term) -> Test:
        # Most choices contain the term, so they need only be tried on the column that has it.
        longer = [it for it in term.one_of if term.text in it.text]
        guarded = (
            _all([_has(column, Term(term.text)), _any(_has(column, it) for it in longer)])
            for column in columns
        )
        return _any([*guarded, *(anywhere(it) for it in term.one_of if it not in longer)])

    terms = for_server(terms)
    test = _all(
        [
            *(anywhere(Term(term.text)) for term in terms if not term.one_of),
            *(chosen(term) for term in terms if term.one_of),
            *(anywhere(term) for term in terms if term.whole or term.one_of),
        ]
    )
    # LIKE stops at a NUL, which only a payload can hold.
    return _any([test, ("instr(payload, x'00')", [])]) if "payload" in columns else test


def _has(column: str, term: Term) -> Test:
    like: Test = f"CAST({column} AS TEXT) LIKE ? ESCAPE '!'", [like_pattern(term.text)]
    if not term.whole:
        return like
    text = re.sub(r"[*?[a-zA-Z]", lambda it: f"[{it[0].lower()}{it[0].upper()}]", term.text)
    # The last test would be enough, but each is several times quicker than the next.
    ends: Test = f"{column} || ' ' GLOB ?", [f"*{text}[^0-9a-zA-Z]*"]
    both: Test = f"' ' || {column} || ' ' GLOB ?", [f"*[^0-9]{text}[^0-9a-zA-Z]*"]
    return _all([like, ends, both])


def _all(tests: Iterable[Test]) -> Test:
    return _joined(" AND ", list(tests) or [("TRUE", [])])


def _any(tests: Iterable[Test]) -> Test:
    return _joined(" OR ", list(tests) or [("FALSE", [])])


def _joined(operator: str, tests: Sequence[Test]) -> Test:
    return f"({operator.join(sql for sql, _ in tests)})", [v for _, own in tests for v in own]
