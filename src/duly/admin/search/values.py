"""A value as a person types it: the stored values that it stands for, and the text they share."""

import math
import re
from typing import Any

import msgspec

from duly.model.terms import Term

_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_UUID = re.compile("-?".join(f"([0-9a-fA-F]{{{length}}})" for length in (8, 4, 4, 4, 12)))
_DATE = re.compile(r"(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d[\d:.]*)(Z|[-+]\d\d:\d\d)?)?", re.ASCII)
_UNESCAPED = re.compile(r'[^"\\\x00-\x1f\x7f]{1,100}')
# Stores fold only ASCII letters, so the exact test may fold no others.
_ANY_CASE = re.IGNORECASE | re.ASCII
# JSON writes these control characters with digits, which a store would take for the number's own.
_BEFORE_NUMBER = r"(?<![0-9a-z.\x00-\x08\x0b\x0e-\x1f])"
_AFTER_NUMBER = r"(?![0-9a-z]|\.[0-9])"


class Value:
    """Whatever it `equals` or is `mentioned_in` has all of its `terms`, once written as JSON."""

    def __init__(self, text: str, is_quoted: bool = False, any_case: bool = False) -> None:
        """Quoted text stands for that string alone."""
        self.text = text
        self.terms = terms_in(text)
        self._scalar: str | None = None  # The number, boolean or null, as `_spelling` gives it.
        self._strings = self._mention = re.escape(text)
        if not is_quoted:
            self._widen()
        self._is_equal = re.compile(self._strings, _ANY_CASE if any_case else re.ASCII).fullmatch
        self.mentioned_in = re.compile(self._mention, _ANY_CASE).search

    @property
    def is_scalar(self) -> bool:
        """Whether it reads as a number, a boolean or null."""
        return self._scalar is not None

    @property
    def is_common(self) -> bool:
        """Whether many jobs are likely to have it somewhere."""
        return self._scalar in _WORDS or len(self.text) < 2

    @property
    def start(self) -> Term | None:
        """The one of its terms that every value which it `equals` begins with."""
        text = self.text.lower() if self.is_scalar else self.text
        return next((term for term in self.terms if text.startswith(term.text)), None)

    def equals(self, stored: Any) -> bool:
        if isinstance(stored, str):
            return bool(self._is_equal(stored))
        return self._scalar is not None and self._scalar == _spelling(stored)

    def _widen(self) -> None:
        text = self.text
        if word := _WORDS.get(text.lower()):
            self._scalar, self._strings = word, f"(?i:{text})"  # Log context has "True".
            self.terms = [Term(word)] if word == text.lower() else []
        elif number := _NUMBER.fullmatch(text):
            self._widen_number(has_fraction=bool(number[1]), has_exponent=bool(number[2]))
        elif uuid := _UUID.fullmatch(text):
            self._strings = f"(?i:{'-?'.join(uuid.groups())})"
            self.terms = [Term(uuid[5]), Term(uuid[1])]
        elif date := _DATE.fullmatch(text):
            day, clock, zone = date.groups("")
            offset = r"(?:Z|\+00:00)" if zone in ("Z", "+00:00") else re.escape(zone)
            time = rf"[T ]{re.escape(clock)}[\d:.]*{offset}.*"
            self._strings = day + (time if clock else rf"(?:{time})?")
            self.terms = terms_in(day) + terms_in(clock)

    def _widen_number(self, has_fraction: bool, has_exponent: bool) -> None:
        self._mention = _BEFORE_NUMBER + self._mention + _AFTER_NUMBER
        if has_fraction or has_exponent:
            if not math.isfinite(number := float(self.text)):
                return  # A short hash, like 12e4567.
            if has_exponent or "e" in repr(number):  # It has too many spellings to share a term.
                self._scalar, self.terms = _spelling(number), []
                return
        self._scalar = short = self.text.rstrip("0").rstrip(".") if has_fraction else self.text
        is_integer = "." not in short
        # A Decimal is stored as a string, with whatever zeros it had.
        self._strings = re.escape(short) + (r"(?:\.0+)?" if is_integer else "0*")
        self.terms = [Term(short, whole=is_integer)]


def terms_in(text: str) -> list[Term]:
    """Its two longest pieces that JSON writes as they are."""
    pieces = sorted(_UNESCAPED.findall(text), key=len, reverse=True)
    return [Term(piece) for piece in pieces[:2]]


def _spelling(scalar: object) -> str:
    return msgspec.json.encode(scalar).decode().removesuffix(".0")
