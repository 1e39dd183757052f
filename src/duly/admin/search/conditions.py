"""One condition of a search: `name=value`, or bare text."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec

from duly.admin.search.values import Value, terms_in
from duly.model.codec import tags
from duly.model.errors import InvalidArguments
from duly.model.ids import ID_LENGTH, made_at
from duly.model.jobs import Metadata, StoredJob, meta_of
from duly.model.secrets import MASK, hides, masked, members, scrub, secrets_in, showable
from duly.model.terms import Term
from duly.runtime.log_context import log_fields

_QUOTED = r""""(?:[^"\\]|\\.)*+"|'[^']*+'|“[^”]*+”"""
_NAME = rf"(?:[\w$][\w$.-]*+|{_QUOTED})"
_NAMED = re.compile(rf"(?s)({_NAME})\s*==?\s*(?!=)(.*)")
_BASE_64 = re.compile(r"(?:[A-Za-z0-9]{4}){4,}[A-Za-z0-9]{2}(?:[A-Za-z0-9]=|==)")
# Spaces end a condition only after its closing quote, or before the next one's name.
_IN_A_LINE = re.compile(
    rf"(?s)[\s,]*+((?:{_NAME}\s*==?\s*)?(?:(?:{_QUOTED})(?=,?\s|$)|.*?(?=,?\s+{_NAME}\s*=|$)))"
)
_START_OF_ID = re.compile(rf"[0-9a-z]{{9,{ID_LENGTH - 1}}}")
_OLDEST_ID = 400 * 86400
_DEEPEST = 100
_Path = tuple[str, ...]


class Subject:
    """A job that is being tested. Each part is read only if a condition asks for it."""

    def __init__(self, job: StoredJob) -> None:
        self.job = job

    @cached_property
    def meta(self) -> Metadata:
        return meta_of(self.job)

    @cached_property
    def arguments(self) -> Any:
        try:
            return msgspec.json.decode(showable(self.job.payload))
        except (ValueError, RecursionError):
            return {}  # It can still be found by its id, name, context and errors.

    @cached_property
    def secrets(self) -> Sequence[str]:
        return secrets_in(self.job.payload, self.meta.headers)

    @property
    def errors(self) -> list[str]:
        cancel = self.meta.cancel
        return [it.error for it in self.meta.failures] + ([cancel.reason] if cancel else [])


class Condition:
    """Nothing that is masked can meet it, or a search could confirm a guess at a secret."""

    def __init__(self, name: str, typed: str) -> None:
        text, is_quoted = _unquoted(typed)
        if any(hides(part, text) for part in name.split(".")):
            raise InvalidArguments(f"{name!r:.60} is named like a secret, so it can't be searched.")
        self.name = name
        self.value = Value(text, is_quoted, any_case=not name)
        self.job_id = text if name in ("", "id") else ""  # The job that it may name.
        self.is_start_of_id = bool(_START_OF_ID.fullmatch(self.job_id)) and _is_recent(text)

    def __str__(self) -> str:
        text = f"“{self.value.text}”"
        return f"{self.name} = {text}" if self.name else text

    @property
    def name_terms(self) -> list[Term]:
        """They come after the value's, since every job of one kind has the same names."""
        if self.name in ("", "id", "error"):
            return []
        *parents, key = self.name.split(".")
        terms = [term for parent in parents for term in terms_in(parent)]
        if not (key.isidentifier() and (start := self.value.start)):
            return terms_in(key) + terms
        # Many jobs may have the value somewhere, so the key must lead to it or to a container.
        quotes = ("", '"') if self.value.is_scalar else ('"',)
        direct = [Term(f'{key}":{quote}{start.text}', start.whole) for quote in quotes]
        others = f'{key}":[', f'{key}s":', f'{key}":{{"$', f'{key}": ', f"{key}=", f'"{tags.PAIRS}"'
        return [Term(key, one_of=(*direct, *map(Term, others))), *terms]

    def holds(self, subject: Subject) -> bool:
        return (
            self._is_in(subject.arguments, subject)
            or self._is_in(log_fields(subject.meta.headers), subject)
            or self._is_id(subject.job.id)
            or (not self.name and bool(self.value.mentioned_in(subject.job.name)))
            or self._is_in_an_error(subject)
        )

    def _is_id(self, job_id: str) -> bool:
        is_flow = len(self.job_id) == ID_LENGTH  # A workflow's id begins those of its steps.
        is_start = self.is_start_of_id or is_flow
        return job_id.startswith(self.job_id) if is_start else job_id == self.job_id

    @cached_property
    def _mentioned_in(self) -> Callable[[str], object]:
        """An error may have `name=value` in its text, and is often pasted whole."""
        if self.name in ("", "error"):
            return self.value.mentioned_in
        name, value = re.escape(self.name), re.escape(self.value.text)
        return re.compile(rf"""(?<!\w){name}=["']?{value}(?!\w|\.\d)""").search

    def _is_in_an_error(self, subject: Subject) -> bool:
        mentions = self._mentioned_in
        return any(mentions(it) and mentions(scrub(it, subject.secrets)) for it in subject.errors)

    def _is_in(self, data: Any, subject: Subject) -> bool:
        return any(
            self._is_at(path, is_listed)
            and value != MASK
            and all(masked(it, subject.secrets) == it for it in (value, *path))
            for path, is_listed, value in self._equal_values(data)
        )

    def _equal_values(
        self, data: Any, path: _Path = (), is_listed: bool = False, depth: int = 0
    ) -> Iterator[tuple[_Path, bool, Any]]:
        """Each with the keys that lead to it, and whether it is in a list under the last."""
        if not isinstance(data, dict | list):
            if self.value.equals(data):
                yield path, is_listed, data
        elif depth <= _DEEPEST:
            for key, member, is_secret in members(data):
                if not is_secret:
                    below = path if key is None else (*path, key)
                    yield from self._equal_values(member, below, key is None, depth + 1)

    def _is_at(self, path: _Path, is_listed: bool) -> bool:
        dotted, wanted = ".".join(("", *path)), f".{self.name}"
        is_in_plural = is_listed and dotted.endswith(f"{wanted}s")
        return not self.name or dotted.endswith(wanted) or is_in_plural


def split(line: str) -> list[str]:
    """The conditions that were typed in one box."""
    return [text for text in _IN_A_LINE.findall(line.strip()) if text]


def read(text: str) -> list[Condition]:
    """`ids=[1, 2]` gives a condition for each member."""
    named = not _BASE_64.fullmatch(text) and _NAMED.fullmatch(text)
    name, typed = (_unquoted(named[1])[0], named[2]) if named else ("", text)
    with suppress(ValueError):
        listed = msgspec.json.decode(typed, type=list[str | float | int | bool | None])
        if name and listed:
            return [Condition(name, msgspec.json.encode(it).decode()) for it in listed]
    return [Condition(name, typed)]


def _unquoted(text: str) -> tuple[str, bool]:
    if not re.fullmatch(_QUOTED, text, re.DOTALL):
        return text, False
    with suppress(ValueError):  # Otherwise its backslashes are its own, as in a Windows path.
        return msgspec.json.decode(text, type=str), True
    return text[1:-1], True


def _is_recent(job_id: str) -> bool:
    return abs(time.time() - made_at(job_id)) < _OLDEST_ID
