"""How far back history reaches."""

from msgspec import Struct

from duly.model.units import spell
from duly.runtime.operations import Operation
from duly.stores.history import Extent
from duly.stores.requests import ReadExtent, ReadTime, store_operation

_NEARLY = 0.8  # Entries go in batches, so a history that is full is seldom at its very limit.
_LITTLE_ROOM = 2**18  # Below this, dropping one batch may leave it far from full.


class Reach(Struct):
    since: float | None  # Each job that ended from then on has a record. None if there is none yet.
    kept: float | None  # What the app asks for. None if it keeps no history.
    is_full: bool  # Its size, and not its age, is what limits it.
    message: str  # One sentence, for a person.


@store_operation
def reach_of(kept: float | None) -> Operation[Reach]:
    if kept is None:
        return Reach(None, None, False, "History is off, since the app says history=None.")
    extent: Extent = yield ReadExtent()
    if extent.since is None:
        return Reach(None, kept, False, f"History is empty so far, and keeps {spell(kept)}.")
    age = max((yield ReadTime()) - extent.since, 0)
    cause = _shortage(extent) if age < kept else None
    why = f", not {spell(kept)}, since {cause}" if cause else ""
    return Reach(extent.since, kept, bool(cause), f"History reaches back {spell(age)}{why}.")


def _shortage(extent: Extent) -> str | None:
    """How its size limits it, if it does."""
    if extent.limit < _LITTLE_ROOM:
        return "the store has almost no room for it"
    if extent.size < _NEARLY * extent.limit:
        return None
    size = f"{extent.limit / 2**20:,.3g}" if extent.limit < 2**29 else f"{extent.limit >> 20:,}"
    return f"it is limited to {size} MB"
