"""Keeping passwords and the like out of logs and pages.

A secret is known by its name or by the text around it. One that is found in a job's arguments is
then masked wherever else that job's text quotes it. Mask first, and only then cut to length.
"""

import json
import os
import re
from binascii import a2b_base64
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import msgspec

from duly.model.codec.tags import readable
from duly.model.secrets.names import hides, is_label, is_pair, is_secret, is_secret_flag, is_value

__all__ = [
    "MASK",
    "find",
    "hides",
    "is_secret",
    "masked",
    "members",
    "scrub",
    "secrets_in",
    "secrets_in_environment",
    "showable",
    "text_in",
]

MASK = "***"
_SHORTEST = 4  # Blanking a shorter one wherever it occurs would make the text unreadable.
_PIECE = 16
_FEW = 64
_DEEPEST = 100
_ESCAPES = 3
_PLAIN = re.compile(r"[A-Za-z0-9_.-]*")
_SCHEME = re.compile(r"(?i)(bearer|basic|token|bot) +(\S+)")
_COOKIE = re.compile(r"(?:^|; ?)[\w.-]++=([^;]{8,})")
_BASE_64 = re.compile(r"[A-Za-z0-9+/]{8,}+={0,2}")
_URL_MARKS = "/?#@:,;&=[] "
# No digit or decimal point joins it to more, though an escape such as %20 may come before.
_WHOLE_NUMBER = re.compile(r"(?:(?<!\d)(?<!\d\.)|(?<=%\w\w))\d{1,15}+(?!\.?\d)")
_QUOTED = re.compile(r"""(?<![\w\\])b?\\*+["']([^"'\\]++)\\*+["'](?!:)""")


def find(text: str) -> Iterator[tuple[int, int]]:
    """Where the secrets are that the text itself gives away."""
    return _finder()(text)


@cache
def _finder() -> Callable[[str], Iterator[tuple[int, int]]]:
    from duly.model.secrets import text  # Its patterns would slow every `import duly`.

    return text.find


def scrub(text: str, secrets: Iterable[str] = ()) -> str:
    """Masks these secrets, and any others that the text itself gives away."""
    secrets = tuple(secrets)
    if (decoded := text_in(text)) and scrub(decoded, secrets) != decoded:
        return MASK
    spans = [*find(text), *_quotations(text, secrets)]
    parts: list[str] = []
    shown_from = 0
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if start > shown_from or not parts:
            parts += [text[shown_from:start], MASK]
        shown_from = max(shown_from, end)
    return "".join([*parts, text[shown_from:]])


def secrets_in_environment(others: Iterable[str] = ()) -> list[str]:
    """These and the values of variables with secret names, in each way that an error quotes one."""
    secrets = [*others, *(value for name, value in os.environ.items() if is_secret(name))]
    long_enough = [value for value in secrets if len(value) >= _SHORTEST]
    spellings = {it for value in long_enough for it in (value, repr(value)[1:-1])}
    return sorted(spellings, key=len, reverse=True)


def masked(value: Any, secrets: Sequence[str] = (), depth: int = 0) -> Any:
    """A copy of some plain data that is safe to show."""
    if isinstance(value, str):
        return scrub(value, secrets)
    if not isinstance(value, Mapping | list | tuple):
        return MASK if type(value) is int and str(value) in secrets else value
    if depth > _DEEPEST:
        return MASK
    shown = [
        (masked(name, secrets, depth + 1), MASK if hide else masked(member, secrets, depth + 1))
        for name, member, hide in members(value)
    ]
    return dict(shown) if isinstance(value, Mapping) else [member for _, member in shown]


def members(value: Mapping[Any, Any] | Sequence[Any]) -> Iterator[tuple[Any, Any, bool]]:
    """Each one's name, which in a list is None, its value, and whether all of that is secret."""
    if isinstance(value, Mapping):
        labels = (it for name, it in value.items() if isinstance(it, str) and is_label(str(name)))
        is_labelled = any(is_pair(label, None) for label in labels)
        for name, member in value.items():
            yield name, member, hides(str(name), member) or (is_labelled and is_value(str(name)))
        return
    before = None
    for member in value:
        name = before.decode("latin-1") if isinstance(before, bytes) else before
        hide = isinstance(name, str) and _names_next(name, member, len(value))
        yield None, member, hide
        before = None if hide else member


def _names_next(name: str, member: object, length: int) -> bool:
    if "=" in name or ":" in name:
        return False
    if name.startswith("-"):  # A command's arguments.
        return is_secret_flag(name) and not (isinstance(member, str) and member.startswith("--"))
    return length == 2 and is_pair(name, member)


def showable(data: bytes) -> bytes:
    """A payload or a result as plain JSON, with only what is secret by its type masked."""
    return readable(data, lambda _: MASK)


def secrets_in(payload: bytes, headers: Mapping[str, str] | None = None) -> Sequence[str]:
    """The secrets in a job's arguments and headers, in each way that an error might spell them."""
    return _secrets_in(payload, tuple(headers.items()) if headers else ())


@lru_cache(16)  # A job may log many lines.
def _secrets_in(payload: bytes, headers: tuple[tuple[str, str], ...]) -> Sequence[str]:
    typed: list[Any] = []  # Such as pydantic's SecretStr.
    text = readable(payload, typed.append).decode(errors="replace")
    values = set(_secrets([text, dict(headers), {"secret": typed}], len(payload)))
    parts = {part for value in values for part in _parts(value) if len(part) >= _SHORTEST}
    found = {text for part in parts for text in _spellings(part) if len(text) >= _SHORTEST}
    return tuple(sorted(found, key=len, reverse=True))


def _secrets(values: list[Any], size: int) -> Iterator[str]:
    from duly.model.secrets.text import userinfo

    left = [(value, False) for value in values]
    # Each level of JSON inside a string is read again. Past this much, the rest counts as secret.
    budget = 20 * size + 100_000
    names = set()  # Rows repeat theirs.
    while left:
        value, inside = left.pop()
        if isinstance(value, dict | list):
            for name, member, hide in members(value):
                left.append((member, inside or hide))
                if name and name not in names:
                    names.add(name)
                    left.append((name, False))
            if isinstance(value, list) and any(it[:1] == "-" for it in value if type(it) is str):
                command = " ".join(it for it in value if type(it) is str)
                yield from (command[start:end] for start, end in find(command))
        elif isinstance(value, str) and len(value) >= _SHORTEST:
            budget -= len(value)
            if inside or budget < 0:
                yield value
            if budget >= 0 and (decoded := text_in(value)):
                left.append((decoded, inside))
            if budget >= 0 and (nested := _json_in(value)) is not None:
                left.append((nested, inside))
            else:
                yield from (value[start:end] for start, end in find(value))
                for start, end in userinfo(value):
                    yield from _as_parsers_split(value[start:end])
        elif inside and type(value) is int:
            yield str(value)


def _json_in(text: str) -> Any:
    if text.lstrip()[:1] in ("{", "[", '"'):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(text)
    return None


def text_in(text: str) -> str | None:
    """An argument of bytes is stored in base 64."""
    if len(text) % 4 == 0 and _BASE_64.fullmatch(text):
        with suppress(ValueError):
            return a2b_base64(text).decode()
    return None


def _as_parsers_split(password: str) -> Iterator[str]:
    """If a URL's password is not escaped, an error may quote a piece as the port, host or path."""
    if marks := [mark for mark in _URL_MARKS if mark in password]:
        pieces = re.split(f"[{re.escape(_URL_MARKS)}]", password)
        yield from (*pieces, *map(str.lower, pieces))  # A host is put in lower case.
        for mark in marks:
            yield from (*password.split(mark, 1), *password.rsplit(mark, 1))


def _parts(value: str) -> Iterator[str]:
    """Itself, and what a program would take out of it."""
    from urllib.parse import unquote, unquote_plus

    from duly.model.secrets.text import basic_password

    yield value
    if "%" in value or "+" in value:
        yield from (unquote(value), unquote_plus(value))
    if "\\" in value:
        yield re.sub(r"\\(.)", r"\1", value)
    if value[:1] == "{" and value[-1] == "}":  # As ODBC quotes.
        yield value[1:-1].replace("}}", "}")
    if value[:1] in "([{" and value[-1:] not in ")]}":  # It only began like a bracket.
        yield re.split(r"[\s;&]", value, maxsplit=1)[0]
    if "'" in value or '"' in value:
        yield value.replace("''", "'").replace('""', '"')
        yield from _QUOTED.findall(value) if value[-1] in ")]}" else ()
    if "=" in value:
        yield from _COOKIE.findall(value)
    if scheme := _SCHEME.fullmatch(value):
        yield (value := scheme[2])
    if len(value) < 1000 and (password := basic_password(value)):
        yield password


def _spellings(value: str) -> Iterator[str]:
    from urllib.parse import quote, quote_plus

    yield value
    if not _PLAIN.fullmatch(value):
        data = value.encode(errors="replace")
        yield from (repr(data)[2:-1], quote(data), quote(data, safe=""), quote_plus(data))
        escaped = {value}
        for _ in range(_ESCAPES if len(value) < 200 else 1):  # As in the repr of some JSON.
            escaped = {each for text in escaped for each in _escaped(text)}
            yield from escaped
    with suppress(ValueError):  # Bytes travel in base 64.
        yield repr(a2b_base64(value, strict_mode=True))[2:-1]


def _escaped(text: str) -> Iterator[str]:
    yield from (repr(text)[1:-1], repr(text + '"')[1:-2])
    yield from (json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1])


def _quotations(text: str, secrets: tuple[str, ...]) -> Iterator[tuple[int, int]]:
    if not secrets:
        return
    pieces, lengths = _pieces(secrets)
    if len(pieces) <= _FEW:
        for piece in pieces:
            start = text.find(piece)
            while start >= 0:
                if _is_whole(text, start, piece):
                    yield start, start + len(piece)
                start = text.find(piece, start + (1 if len(piece) == _PIECE else len(piece)))
        return
    # One pass, since a search for each of many would take the product of the two sizes.
    for start in range(len(text)):
        for length in lengths.get(text[start : start + _SHORTEST], ()):
            if (piece := text[start : start + length]) in pieces and _is_whole(text, start, piece):
                yield start, start + len(piece)
                break


def _is_whole(text: str, start: int, piece: str) -> bool:
    """The PIN 1500 is not quoted in "order 15001"."""
    if len(piece) == _PIECE or not piece.isdecimal():
        return True
    number = _WHOLE_NUMBER.match(text, start)
    return bool(number and number[0] == piece)


@lru_cache(16)
def _pieces(secrets: tuple[str, ...]) -> tuple[set[str], dict[str, list[int]]]:
    """A long secret is sought in overlapping pieces, which also finds one that was cut short.

    Returns the pieces, and their lengths, the longest first, by how they begin.
    """
    pieces = {
        piece
        for secret in filter(None, secrets)
        for start in range(0, len(secret), _PIECE // 2)
        for piece in [secret[start : start + _PIECE]]
        if len(piece) == _PIECE or not start
    } | {secret[-_PIECE:] for secret in secrets if secret}
    lengths: dict[str, set[int]] = {}
    for piece in pieces:
        lengths.setdefault(piece[:_SHORTEST], set()).add(len(piece))
    return pieces, {head: sorted(each, reverse=True) for head, each in lengths.items()}
