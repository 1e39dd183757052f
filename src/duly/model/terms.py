"""The coarse test that a store makes for a search, on a job or a history entry as it is stored."""

import re
from collections.abc import Callable, Sequence

from msgspec import Struct


class Term(Struct, frozen=True, array_like=True):
    """Text that must occur, in either case of its ASCII letters.

    It is there to spare the network, so a store may pass what lacks it, and the caller makes the
    exact test. It never fails what has it.
    """

    text: str
    whole: bool = False  # No digit comes just before it, and no ASCII letter or digit just after.
    # One of these must occur too. They cost more to test, so a store tests them last, or never.
    one_of: "tuple[Term, ...]" = ()


def matcher(terms: Sequence[Term]) -> Callable[[bytes], bool]:
    """Whether stored text has all of the terms."""
    choices = [b"|".join(map(pattern_of, term.one_of)) for term in terms if term.one_of]
    searches = [re.compile(it).search for it in (*map(pattern_of, terms), *choices)]

    def has_terms(stored: bytes) -> bool:
        lowered = stored.lower()
        return all(search(lowered) for search in searches)

    return has_terms


def pattern_of(term: Term) -> bytes:
    """For text in lower case. A pattern that starts with a literal is ten times as fast."""
    text = re.escape(term.text.encode().lower())
    return text + rb"(?![0-9a-z])(?<![0-9]" + text + rb")" if term.whole else text
