"""A store knows a key only by its digest. Its value is in the arguments of the jobs that use it."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from duly.admin.limits.usage import Declared
from duly.model.codec import SerializationError
from duly.model.definition import Definition
from duly.model.errors import Corrupt, InvalidJob
from duly.model.jobs import StoredJob, meta_of, storable
from duly.model.secrets import MASK, masked, secrets_in, showable
from duly.model.signature import digest

Values = dict[str, Any]
_LONGEST = 2000


def values_in(job: StoredJob, definition: Definition, names: Sequence[str]) -> Values:
    """These arguments of the job, safe to show."""
    return _shown(job.payload, meta_of(job).headers, definition, names)


def written(values: Values) -> str:
    return ", ".join(f"{name}={msgspec.json.encode(it).decode()}" for name, it in values.items())


def digest_in(payload: bytes, definition: Definition, names: Sequence[str]) -> str | None:
    """The payload need have only these arguments."""
    try:
        return digest(definition.signature.values(payload, may_lack=True), names)
    except (SerializationError, InvalidJob, Corrupt, KeyError):
        return None


def typed_keys(declared: Declared, text: str) -> dict[str, Values]:
    """By digest, the keys that a person may mean by `7`, `user=7` or `user=7, region=eu`.

    A secret is never among them, or a search could confirm a guess at it.
    """
    names, found = declared.limit.key, {}
    pieces = _split(text, names)
    for values in itertools.product(*map(_readings, pieces)) if pieces else ():
        payload = msgspec.json.encode(dict(zip(names, values, strict=True)))
        for job in declared.jobs:
            shown = _shown(payload, {}, job, names)
            if MASK not in written(shown) and (key := digest_in(payload, job, names)):
                found[key] = shown
    return found


def _shown(
    payload: bytes, headers: Mapping[str, str], definition: Definition, names: Sequence[str]
) -> Values:
    try:
        given = msgspec.json.decode(showable(payload), type=dict[str, Any])
    except (ValueError, RecursionError):
        return dict.fromkeys(names, "(unreadable)")
    values = {name: given[name] if name in given else _default(definition, name) for name in names}
    shown: Values = masked(values, secrets_in(payload, headers))
    for name, value in shown.items():
        if len(text := value if isinstance(value, str) else str(value)) > _LONGEST:
            shown[name] = storable(text, _LONGEST)
    return shown


def _default(definition: Definition, name: str) -> Any:
    parameter = definition.signature.parameters.get(name)
    is_set = parameter is not None and parameter.default is not parameter.empty
    return msgspec.to_builtins(parameter.default, enc_hook=str) if parameter and is_set else None


def _split(text: str, names: Sequence[str]) -> list[str]:
    """The text for each name, or nothing if some are missing."""
    before, *parts = re.split(rf"(?:^|[,\s]+)({'|'.join(map(re.escape, names))})\s*=\s*", text)
    if parts and not before:
        by_name = dict(zip(parts[::2], parts[1::2], strict=True))
        return [by_name[name] for name in names] if by_name.keys() == set(names) else []
    pieces = [piece.strip() for piece in text.split(",", len(names) - 1)]
    return pieces if len(pieces) == len(names) else []


def _readings(text: str) -> Iterator[Any]:
    yield text
    with suppress(ValueError, RecursionError):
        yield msgspec.json.decode(text)
