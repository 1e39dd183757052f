"""Keeping passwords and the like out of logs and pages."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

MASK = "***"
_SHORTEST = 4  # Blanking a shorter one wherever it occurs would shred the text.
_NAME = re.compile(
    r"passw|passphrase|secret|credential|(api|access|private|signing)_?key|card_?number"
    r"|token(_|$)|(^|_)(pass|pwd|auth|authorization|cookie|cvv|cvc|otp|pin|ssn)(_|$)"
)
_KEYS = re.compile(rb'"([^"]{1,200})"\s?:')
_IN_URL = re.compile(r"(://[^/\s:@]{0,200}:)([^/\s]{1,500})(?=@)")


def is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name[:200])
    return bool(_NAME.search(words.lower()))


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return _IN_URL.sub(rf"\1{MASK}", text)


def secrets_in(payload: bytes) -> list[str]:
    """The values of arguments that are named like secrets, at any depth, the longest first."""
    if not any(is_secret(name.decode(errors="replace")) for name in set(_KEYS.findall(payload))):
        return []
    try:
        found = set(_secrets(msgspec.json.decode(payload), False))
    except (ValueError, RecursionError):
        return []
    found |= {repr(secret)[1:-1] for secret in found}
    return sorted((secret for secret in found if len(secret) >= _SHORTEST), key=len, reverse=True)


def _secrets(value: Any, inside: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for name, member in value.items():
            yield from _secrets(member, inside or is_secret(name))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets(item, inside)
    elif inside and type(value) in (str, int):
        yield str(value)
