"""A debounced job's arrival. Its key must go to the latest job, in whatever order they come."""

from collections.abc import Sequence

from duly.admin.moving.changes import MoveLane, unblock
from duly.features.debounce.replaced import give_way, is_replaceable
from duly.model.changes import Group, Put
from duly.model.jobs import ENDED, StoredJob, meta_of
from duly.stores.protocol import RecordStore


def is_debounced(copy: StoredJob) -> bool:
    """A dead letter is not, until it is retried."""
    return meta_of(copy).calls > 0 and MoveLane.parse(copy.lane).state not in ENDED


def arrivals(store: RecordStore, copies: Sequence[StoredJob]) -> list[Group]:
    """Takes the latest first. Ids sort by the time they were made."""
    holders = store.read_records([key for copy in copies for key in meta_of(copy).keys])
    groups: list[Group] = []
    now = store.now()
    for copy in copies:
        meta, (move, _) = meta_of(copy), unblock(copy)
        later = max([holders.get(key, "") for key in meta.keys], default="")
        if later <= copy.id:
            groups.append([move, *(Put(it, copy.id, expect=holders.get(it)) for it in meta.keys)])
            holders |= dict.fromkeys(meta.keys, copy.id)
        else:
            groups.append(give_way(copy, later, now) if is_replaceable(meta) else [move])
    return groups
