"""Finding the jobs that should have been woken, by a time-out or a signal, and were not."""

from duly.features.steps.inbox import WakeUp
from duly.model.keys import WAIT_ENDS
from duly.model.wake_ups import time_of
from duly.stores.protocol import RecordStore
from duly.stores.records import parse

_GRACE = 10.0  # A scheduler takes under a second.
_MOST = 500


def overdue_waits(store: RecordStore, now: float) -> dict[str, WakeUp]:
    """The earliest, by their jobs' lanes. It reads one record unless that is overdue."""
    for limit in (1, _MOST):
        page = store.records(WAIT_ENDS, limit=limit)
        if not (late := {key: text for key, text in page.items() if time_of(key) < now - _GRACE}):
            break
    return {it.lane: it for key, text in late.items() if (it := parse(key, text, WakeUp))}
