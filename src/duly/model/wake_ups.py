"""Records that tell the limiter which lanes need a look, so that it never has to list them all."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Struct

from duly.model.batches import batches
from duly.model.changes import Group, Insert, Move, Put
from duly.model.ids import new_id
from duly.model.keys import GROUP_LANE, LIMIT_LANE, TIMER, WAKE_UP

_WATCHED = LIMIT_LANE, GROUP_LANE
_LANES_IN_ONE = 100

# For each lane, how far its limit's schedule has slipped for want of workers. None means that
# the lane has a new job, whose wait for the limiter counts in full.
Lags = Mapping[str, float | None]


class WakeUp(Struct):
    at: float
    lags: dict[str, float | None]


def subject_of(lane: str) -> str:
    """Its job's name, or its group's queue. A flood under one subject holds up no other."""
    if lane.startswith(GROUP_LANE):
        return lane.rpartition("/")[0]
    return LIMIT_LANE + lane.split(" ", 3)[-1]


def wake_ups(lags: Lags, now: float) -> list[Put]:
    by_subject: dict[str, list[str]] = defaultdict(list)
    for lane in lags:
        by_subject[subject_of(lane)].append(lane)
    return [
        Put(f"{WAKE_UP}{subject}\t{new_id()}", _dump(now, {lane: lags[lane] for lane in some}))
        for subject, lanes in by_subject.items()
        for some in batches(lanes, _LANES_IN_ONE)
    ]


def timer(name: str, at: float, lags: Lags) -> Put:
    """A wake-up for later. Two with the same name and time are one."""
    return Put(f"{TIMER}{round(at * 1000):013}/{name}", _dump(at, dict(lags)))


def time_of(timer_key: str) -> float:
    """Of a limit's timer, or of the end of a step's wait."""
    return int(timer_key.partition("/")[2][:13]) / 1000


def lanes_entered(groups: Iterable[Group]) -> dict[str, float | None]:
    return {
        change.lane: None
        for group in groups
        for change in group
        if (type(change) is Insert or type(change) is Move) and change.lane.startswith(_WATCHED)
    }


def wake_ups_for(groups: Iterable[Group], now: float) -> list[Put]:
    """What must be written along with these changes."""
    return wake_ups(lanes, now) if (lanes := lanes_entered(groups)) else []


def _dump(at: float, lags: dict[str, float | None]) -> str:
    return msgspec.json.encode(WakeUp(round(at, 3), lags)).decode()
