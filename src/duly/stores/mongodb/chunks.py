"""Spreading a call's groups over several transactions, when they are too much for one.

A transaction must fit in a few percent of the server's cache. A worker with many large results
would otherwise be refused on every try. The call's receipt says how far it has got.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from duly.model.changes import Change, Group, Move
from duly.model.errors import Unavailable
from duly.stores.mongodb.errors import TOO_LARGE
from duly.stores.protocol import fitting

T = TypeVar("T")

_CHUNK_BYTES = 2**22


def in_chunks(step: Callable[[int], T | None], most: int) -> T:
    """Repeats the step until it returns an answer, with fewer groups if they prove too large."""
    uncertain = False
    while True:
        try:
            if (answer := step(most)) is not None:
                return answer
            uncertain = True
        except Unavailable as error:
            uncertain = error.uncertain = uncertain or error.uncertain
            if most <= 1 or TOO_LARGE not in str(error):
                raise
            most = max(most // 4, 1)


def next_chunk(groups: Sequence[Group], done: int, most: int) -> Sequence[Group]:
    some = groups[done : done + most]
    return some[: fitting((sum(map(_size, group)) for group in some), _CHUNK_BYTES)]


def _size(change: Change) -> int:
    if type(change) is Move and change.contents:
        return len(change.contents.payload) + len(change.meta or "")
    fields = "payload", "meta", "value", "entry"
    return sum(len(getattr(change, field, None) or "") for field in fields)
