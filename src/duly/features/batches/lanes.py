"""Where items wait, and the job that stands for a batch of them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from duly.model.changes import Change, Insert, Transfer
from duly.model.definition import Definition
from duly.model.ids import new_id
from duly.model.jobs import Metadata, StoredJob, meta_of
from duly.model.keys import BATCH_LANE, FILLING_LANE
from duly.model.queues import Catalog

MOST_ITEMS = 10_000
MOST_BYTES = 8 * 2**20  # Of one call's items, with their metadata.
# The rest of the target is for finding a slot.
_SHARE_OF_TARGET = 0.5
_SHORT_FILL = 1.0
# No parameter has this name, so code that knows no batches parks one, and never runs it.
_PAYLOAD = b'{"(batch)":%d}'
_PAYLOAD_START = _PAYLOAD.partition(b"%")[0]
_FILLING = re.compile(rf"{FILLING_LANE}(new|again) (-?\d+) (.+)")


class Filling(NamedTuple):
    """The lane in which items wait for a batch."""

    job: str
    priority: int
    has_run: bool = False  # These have a lane of their own, so a bad one spoils no new batch.

    @property
    def name(self) -> str:
        return f"{FILLING_LANE}{'again' if self.has_run else 'new'} {self.priority} {self.job}"

    @classmethod
    def parse(cls, lane: str) -> "Filling | None":
        match = _FILLING.fullmatch(lane)
        return cls(match[3], int(match[2]), match[1] == "again") if match else None

    def time(self, catalog: Catalog, job: Definition) -> float:
        """How long its oldest item waits for others."""
        target = catalog.queues[job.queue].within
        longest = target * _SHARE_OF_TARGET if target else _SHORT_FILL
        return min(longest, _SHORT_FILL) if self.has_run else longest


def retry_lane(job: Definition, item: StoredJob, meta: Metadata) -> str:
    """Where an item that has run alone waits to run again. Empty for any other job."""
    is_item = job.batch and not (is_batch(item) or meta.permits or meta.group)
    return Filling(job.name, item.priority, has_run=True).name if is_item else ""


def refill_lane(item: StoredJob) -> str:
    """Where an item waits for another batch, if its own will not run."""
    return Filling(item.name, item.priority, has_run=meta_of(item).attempts > 0).name


def batch_of(job: StoredJob) -> str:
    """The id of the batch that it is in, if any."""
    return job.lane.removeprefix(BATCH_LANE) if job.lane.startswith(BATCH_LANE) else ""


def is_batch(job: StoredJob) -> bool:
    return job.payload.startswith(_PAYLOAD_START)


def size_of(batch: StoredJob) -> int:
    """The most items that it can have. Some may have been cancelled since it was formed."""
    digits = batch.payload[len(_PAYLOAD_START) : -1]
    return int(digits) if digits.isdigit() else MOST_ITEMS


def lane_of(batch_id: str) -> str:
    return BATCH_LANE + batch_id


def new_batch(job: Definition, size: int, priority: int, due: float | None) -> Insert:
    """It is due when its oldest item was."""
    batch = Insert(new_id(), job.queue, job.name, _PAYLOAD % size, priority=priority, enqueued=due)
    batch.awaited = False  # If its write is lost, its items are back where they were.
    return batch


def form(lane: str, size: int, job: Definition, priority: int, due: float) -> Sequence[Change]:
    """Makes a batch of the first items in a lane."""
    batch = new_batch(job, size, priority, due)
    return batch, Transfer(lane, lane_of(batch.id), size)
