"""The part of a job's arguments that history keeps: masked, and then cut to about 1 kB."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from duly.model.secrets import masked, scrub, secrets_in, showable
from duly.model.secrets.screening import may_hold_secret

ROOM = 1000  # In bytes of JSON.
MORE = "…"
_READ = 8 * ROOM  # How much of a larger payload is masked, to leave a margin beyond the cut.
_MOST_MEMBERS, _SHORT_LIST, _DEEPEST = 500, 20, 20

_dump = msgspec.json.Encoder().encode


def is_whole(payload: bytes) -> bool:
    """Whether arguments that are valid JSON can be kept as they are."""
    return len(payload) <= ROOM and not may_hold_secret(payload)


class Excerpt(NamedTuple):
    arguments: bytes  # One line of JSON. Those that are corrupt become a string.
    is_cut: bool
    secrets: Sequence[str] | None  # None if neither they nor the headers can hold any.


def excerpt(payload: bytes, headers: Mapping[str, str], *, has_run: bool) -> Excerpt:
    """The arguments of a job that has run are known to be valid JSON."""
    in_headers = bool(headers) and may_hold_secret(_dump(headers))
    if has_run and not in_headers and is_whole(payload):
        return Excerpt(payload, False, None)
    try:
        value = msgspec.json.decode(data := showable(payload))
    except (ValueError, RecursionError):
        text, found = payload.decode(errors="backslashreplace"), secrets_in(payload, headers)
        return Excerpt(_dump(_start_of(scrub(text, found), ROOM)), len(text) > ROOM, found)
    shown, is_cut, secrets = value, len(data) > _READ, None
    if is_cut:  # Secrets are sought in all of it, but masked only in the part that may be kept.
        shown = _shortened(value, _READ, more="")
    if in_headers or may_hold_secret(payload):
        shown = masked(shown, secrets := secrets_in(payload, headers))
    if is_cut or shown != value or b"\n" in data or b"\r" in data:
        data = _dump(shown)  # Otherwise it stays as it was stored, and no number is rounded.
    if len(data) > ROOM:
        return Excerpt(_dump(_shortened(shown, ROOM)), True, secrets)
    return Excerpt(data, is_cut, secrets)


def _shortened(value: Any, room: int, more: str = MORE, depth: int = 0) -> Any:
    """Small members are kept first, so that a large one can't crowd out an id beside it."""
    if isinstance(value, str):
        return _start_of(value, room, more)
    if not isinstance(value, dict | list):
        return value
    if depth > _DEEPEST:
        return MORE
    is_list = isinstance(value, list)
    pairs = enumerate(value) if isinstance(value, list) else value.items()
    members = [
        (name, it, 1 if is_list else len(str(name).encode()) + 4, _size(it))
        for name, it in islice(pairs, _MOST_MEMBERS)
    ]
    in_order = is_list and len(value) > _SHORT_LIST  # A long list keeps its start.
    turns = members if in_order else sorted(members, key=lambda it: it[2] + it[3])
    kept, least = {}, room // 20
    for place, (name, member, overhead, size) in enumerate(turns):
        share = room if in_order else max(room // (len(turns) - place), min(room, least))
        if room < overhead + min(size, 8):
            break
        share = max(share - overhead, 8)
        kept[name] = member if size <= share else _shortened(member, share, more, depth + 1)
        room -= overhead + (size if size <= share else _size(kept[name]))
    shown = {name: kept[name] for name, *_ in members if name in kept}
    if len(shown) < len(value):
        shown[MORE] = MORE
    return list(shown.values()) if is_list else shown


def _start_of(text: str, room: int, more: str = MORE) -> str:
    start = text[:room]
    while len(start) > 1 and (size := len(_dump(start)) - 2) > room:  # A letter may take 6 bytes.
        start = start[: len(start) * room // size]
    # In fours, since bytes travel in base 64, and can be masked only while that still decodes.
    return text if len(start) == len(text) else start[: len(start) // 4 * 4] + more


def _size(value: Any) -> int:
    try:
        return len(_dump(value))
    except RecursionError:
        return 2 * _READ
