"""How far back history reaches."""

from msgspec import Struct

from duly.model.units import spell
from duly.runtime.operations import Operation
from duly.stores.history import Extent
from duly.stores.requests import ReadExtent, ReadTime, store_operation

_NEARLY = 0.8  # Entries go in batches, so a history that is full is seldom at its very limit.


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
    is_full = age < kept and extent.size >= _NEARLY * extent.limit
    size = f"{extent.limit / 2**20:,.3g}" if extent.limit < 2**29 else f"{extent.limit >> 20:,}"
    why = f", not {spell(kept)}, since it is limited to {size} MB" if is_full else ""
    return Reach(extent.since, kept, is_full, f"History reaches back {spell(age)}{why}.")
