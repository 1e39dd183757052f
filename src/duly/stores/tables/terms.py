"""A search's terms: as much of them as a server is asked to test, and the full test on history."""

import re
from collections.abc import Sequence

from duly.model.terms import Term, pattern_of

_MOST_TERMS = 8
_LONGEST_TERM = 200


def for_server(terms: Sequence[Term]) -> list[Term]:
    """Terms that fit in any server's patterns, and pass whatever these do."""
    return [it for it in map(_shortened, _rarest_first(terms)[:_MOST_TERMS]) if it.text]


def matching_lines(text: bytes, terms: Sequence[Term]) -> list[bytes]:
    """Those that have every term. It spends no Python on the lines that fail the first test."""
    choices = [_choice_patterns(term) for term in terms if term.one_of]
    for patterns in (*choices, *([pattern_of(term)] for term in _rarest_first(terms))):
        text = b"\n".join(_lines_with_any(text, patterns))
    return text.split(b"\n") if text else []


def _shortened(term: Term) -> Term:
    text = term.text.partition("\0")[0][:_LONGEST_TERM]
    one_of = tuple(map(_shortened, term.one_of)) if len(term.one_of) <= _MOST_TERMS else ()
    return Term(text, term.whole and text == term.text, one_of)


def _rarest_first(terms: Sequence[Term]) -> list[Term]:
    # A guess. A whole term is a value, and the others may be names that every job has.
    return sorted(terms, key=lambda term: (not term.whole, -len(term.text)))


def _choice_patterns(term: Term) -> list[bytes]:
    """Those that start with the term's own text are joined, since that leaves a literal start."""
    alike = [it for it in term.one_of if it.text.startswith(term.text)]
    others = [pattern_of(it) for it in term.one_of if it not in alike]
    return [b"|".join(map(pattern_of, alike)), *others] if alike else others


def _lines_with_any(text: bytes, patterns: Sequence[bytes]) -> list[bytes]:
    lowered, ends = text.lower() + b"\n", {}
    for pattern in patterns:
        search, end = re.compile(pattern).search, -1
        while end < len(text) and (match := search(lowered, end + 1)):
            start = lowered.rfind(b"\n", 0, match.start()) + 1
            ends[start] = end = lowered.find(b"\n", min(match.end(), len(text)))
    return [text[start : ends[start]] for start in sorted(ends)]
