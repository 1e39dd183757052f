"""Saying why an argument was refused, with its whole value and none of its secrets."""

import json
from contextlib import suppress
from typing import Any

from duly.model.codec import SerializationError
from duly.model.codec.errors import Mismatch
from duly.model.codec.plain import is_secret_class
from duly.model.secrets import MASK, hides, masked, scrub, secrets_in

_LONGEST = 20_000


def explain(name: str, value: object, error: SerializationError) -> tuple[str, str]:
    """The error's text, and a sentence that shows the value."""
    secrets = [*_secrets(name, value), *_secrets("secret", error.secrets)]
    sent = _shown(name, value, secrets, error.secrets)
    back = [_shown(name, it, secrets, error.secrets) for it in error.arrival]
    change = f", which would arrive as {back[0]}" if back and back != [sent] else ""
    return scrub(str(error), secrets), f"It was given {sent}{change}."


def is_mismatch(annotation: Any, value: object, error: SerializationError) -> bool:
    """A value that has no JSON form is refused before it is compared with its annotation."""
    if annotation in (Any, object):
        return False
    is_other_class = type(annotation) is type and not isinstance(value, annotation)
    return is_other_class or isinstance(error, Mismatch)


def _secrets(name: str, value: object) -> list[str]:
    with suppress(Exception):  # It may be circular, or fail to print. Then it is not shown either.
        return [*secrets_in(json.dumps({name: value}, default=_as_json, skipkeys=True).encode())]
    return []


def _as_json(value: Any) -> object:
    return {"secret": value.get_secret_value()} if is_secret_class(type(value)) else str(value)


def _shown(name: str, value: Any, secrets: list[str], typed: Any) -> str:
    try:
        if hides(name, value) or (type(value) is str and value in typed):
            return MASK
        if len(text := repr(value)) > _LONGEST:
            return f"a {type(value).__name__} that takes {len(text):,} characters to show"
        # The masked copy has lists for tuples, so it is shown only if it hides something.
        hidden = repr(masked(value, secrets))
    except Exception as error:  # A user's own __repr__ runs here.
        return f"a {type(value).__name__} whose repr raises {type(error).__name__}"
    return scrub(hidden if hidden.count(MASK) > text.count(MASK) else text, secrets)
