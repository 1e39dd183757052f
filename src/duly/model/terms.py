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
    choices = [b"|".join(map(_pattern, term.one_of)) for term in terms if term.one_of]
    patterns = [re.compile(it, re.IGNORECASE) for it in (*map(_pattern, terms), *choices)]
    return lambda stored: all(pattern.search(stored) for pattern in patterns)


def _pattern(term: Term) -> bytes:
    text = re.escape(term.text.encode())
    return rb"(?<![0-9])" + text + rb"(?![0-9a-z])" if term.whole else text
