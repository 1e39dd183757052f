"""Keeping passwords and the like out of logs and pages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec

MASK = "***"
_MOST = 1000
_SHORTEST = 4  # Blanking a shorter one wherever it occurs would shred the text.
_NAME = re.compile(
    r"passw|passphrase|secret|credential|(api|access|private|signing)_?key|card_?number|token(_|$)"
    r"|(^|_)(pass|pwd|auth|authorization|cookies?|cvv|cvc|otp|pin|ssn)(_|$)"
    r"|(^|access_|api_|refresh_|device_)tokens$"  # Other tokens are a language model's.
)
_HINT = re.compile(r"pass|pwd|secret|credential|key|card|token|auth|cookie|cv[vc]|otp|pin|ssn")
_KEYS = re.compile(rb'"([^"]{1,200})"\s?:')
_IN_URL = re.compile(r"(://[^/\s:@]{0,200}:)([^/\s]{1,500})(?=@)")


def is_secret(name: str) -> bool:
    if not _HINT.search(name.lower()):  # Much quicker, and most names stop here.
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name[:200])
    return bool(_NAME.search(words.lower()))


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return _IN_URL.sub(rf"\1{MASK}", text)


@lru_cache(4)  # A job may log many lines.
def secrets_in(payload: bytes) -> Sequence[str]:
    """The values of arguments that are named like secrets, at any depth, the longest first."""
    if not _HINT.search(b" ".join(_KEYS.findall(payload)).decode(errors="replace").lower()):
        return ()
    try:
        values = set(islice(_secrets(msgspec.json.decode(payload), False), _MOST))
    except (ValueError, RecursionError):
        return ()
    found = {text for value in values for text in _spellings(value) if len(text) >= _SHORTEST}
    return sorted(found, key=len, reverse=True)


def _spellings(value: str) -> Iterator[str]:
    """As an error might quote it."""
    import base64
    import json
    from urllib.parse import quote, quote_plus

    yield from (value, repr(value)[1:-1], json.dumps(value)[1:-1])
    yield from (quote(value), quote(value, safe=""), quote_plus(value))
    with suppress(ValueError):  # Bytes travel in base 64.
        yield repr(base64.b64decode(value, validate=True))[2:-1]


def _secrets(value: Any, inside: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _secrets(member, inside or is_secret(name))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, inside)
    elif inside and type(value) in (str, int) and len(str(value)) >= _SHORTEST:
        yield str(value)
