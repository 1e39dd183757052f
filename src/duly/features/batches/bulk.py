"""A bulk enqueue forms its own full batches, which spares the store a write for each item."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from duly.features.batches.lanes import lane_of, new_batch
from duly.features.entries import Entry
from duly.features.unique import has_keys
from duly.model.batches import batches
from duly.model.definition import Definition
from duly.model.keys import FILLING_LANE


def with_full_batches(entries: Sequence[Entry], jobs: Mapping[str, Definition]) -> Sequence[Entry]:
    """What to store instead of these entries. Items that are left over wait for the batcher."""
    places: dict[str, list[int]] = defaultdict(list)
    for place, entry in enumerate(entries):
        new = entry.insert
        if new.lane and new.lane.startswith(FILLING_LANE) and not (new.delay or new.at):
            places[new.lane].append(place)
    if not places or has_keys(entries):  # Those with keys are not stored in one write.
        return entries
    stored = [*entries]
    for same in places.values():
        first = entries[same[0]].insert
        if not (job := jobs.get(first.name)) or job.batch < 2:
            continue
        for full in batches(same[: len(same) // job.batch * job.batch], job.batch):
            batch = new_batch(job, len(full), first.priority, first.enqueued)
            stored.append(Entry(batch.id, batch))
            for place in full:
                item = replace(entries[place].insert, lane=lane_of(batch.id))
                stored[place] = Entry(item.id, item)
    return stored
