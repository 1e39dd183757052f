"""A search's terms: as much of them as a server is asked to test, and the full test on history."""

import re
from collections.abc import Iterator, Sequence

from duly.model.terms import Term

_MOST_TERMS = 8
_LONGEST_TERM = 200


def for_server(terms: Sequence[Term]) -> list[Term]:
    """Terms that fit in any server's patterns, and pass whatever these do."""
    found = []
    for term in _rarest_first(terms)[:_MOST_TERMS]:
        if text := term.text.partition("\0")[0][:_LONGEST_TERM]:
            found.append(Term(text, term.whole and text == term.text))
    return found


def matching_lines(text: bytes, terms: Sequence[Term]) -> list[bytes]:
    """Those that have every term. It spends no Python on the lines that lack the first."""
    for term in _rarest_first(terms):
        text = b"\n".join(_lines_with(text, term))
    return text.split(b"\n") if text else []


def _rarest_first(terms: Sequence[Term]) -> list[Term]:
    # A guess. A whole term is a value, and the others may be names that every job has.
    return sorted(terms, key=lambda term: (not term.whole, -len(term.text)))


def _lines_with(text: bytes, term: Term) -> Iterator[bytes]:
    # A pattern that starts with a literal, and heeds case, is searched ten times as fast.
    pattern = re.escape(term.text.encode().lower())
    if term.whole:
        pattern += rb"(?![0-9a-z])(?<![0-9]" + pattern + rb")"
    search, lowered, end = re.compile(pattern).search, text.lower() + b"\n", -1
    while end < len(text) and (match := search(lowered, end + 1)):
        start = lowered.rfind(b"\n", 0, match.start()) + 1
        end = lowered.find(b"\n", min(match.end(), len(text)))
        yield text[start:end]
