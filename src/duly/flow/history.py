"""Each queue's record by the minute.

Workers append small entries, which never contend. Anyone may fold them into the minutes, and
the fold is conditional, so that an entry counts once however many try.
"""

import msgspec

from duly.model.ids import new_id
from duly.model.statistics import Minute, minute_of
from duly.stores.changes import Change, Drop, Put
from duly.stores.protocol import PAGE, Store

KEPT = 8 * 86400
_ENTRIES = "history-entry/"

_decode_entry = msgspec.json.Decoder(list[Minute]).decode
_decode_minute = msgspec.json.Decoder(Minute).decode


def entry(minutes: list[Minute]) -> Put:
    return Put(_ENTRIES + new_id(), msgspec.json.encode(minutes).decode(), KEPT)


def fold(store: Store) -> None:
    while entries := store.records(_ENTRIES):
        sums: dict[str, Minute] = {}
        for text in entries.values():
            for minute in _decode_entry(text):
                key = _key(minute.queue, minute.start)
                sums.setdefault(key, Minute(minute.queue, minute.start)).merge(minute)
        changes: list[Change] = [Drop(key, expect=text) for key, text in entries.items()]
        for key, minute in sums.items():
            if (stored := store.record(key)) is not None:
                minute.merge(_decode_minute(stored))
            changes.append(Put(key, msgspec.json.encode(minute).decode(), KEPT, expect=stored))
        if not store.apply(changes) or len(entries) < PAGE:
            return


def read(store: Store, queue: str, since: float) -> list[Minute]:
    """Oldest first, from the minute that holds `since`. Entries not yet folded are left out."""
    found = store.all_records(f"history/{queue}/", after=_key(queue, minute_of(since) - 1))
    return [_decode_minute(text) for text in found.values()]


def _key(queue: str, start: int) -> str:
    return f"history/{queue}/{max(start, 0):011}"
