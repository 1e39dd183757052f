"""Making a queue late on purpose, to see whether anyone is told."""

import time
from collections.abc import Callable

from msgspec import Struct

from duly.admin.queues import DRILL
from duly.client.core import Core
from duly.client.extensions import Alert
from duly.features.cancel import cancel
from duly.model.changes import Drop, Insert, Put
from duly.model.errors import Error, InvalidArguments
from duly.model.ids import new_id
from duly.model.jobs import CANARY, State
from duly.model.keys import PAUSED
from duly.observe.alerts.hooks import alert_hooks
from duly.observe.alerts.identity import Identity
from duly.observe.alerts.incidents import open_alerts, sent_key
from duly.runtime import timing
from duly.stores.protocol import Store

_CANARIES = 3
_POLL = 0.2


class DrillResult(Struct):
    """Times are seconds from when the queue became late, or None for what did not happen."""

    queue: str
    fired: float | None
    delivered: dict[str, float | None]
    held: float
    canaries_sent: int
    canaries_ran: int
    app: str

    @property
    def passed(self) -> bool:
        return bool(self.delivered) and None not in self.delivered.values()


def check(core: Core, queue: str) -> float:
    if (within := core.catalog.queue(queue).within) is None:
        raise InvalidArguments(f"{queue} has no target, so it is never late. Drill one that has.")
    if _alert(core.store, queue):
        raise Error(f"{queue} has an open alert for being late. Drill once that is resolved.")
    return within


def drill(core: Core, queue: str, longest: float, stopped: Callable[[], bool]) -> DrillResult:
    store, within, key, ours = core.store, check(core, queue), PAUSED + queue, DRILL + new_id()
    began, ids = store.now(), [new_id() for _ in range(_CANARIES)]
    # Dated a whole target ago, so that the queue is paused only for as long as the alert takes.
    canaries = [Insert(i, queue, CANARY, b"{}", enqueued=began - within) for i in ids]
    if not store.apply([Put(key, ours, timing.LEASE, expect=None), *canaries]):
        raise Error(f"{queue} is paused, or another drill holds it. Resume it, or wait.")
    delivered = dict.fromkeys(alert_hooks(core))
    result = DrillResult(queue, None, delivered, 0, len(ids), 0, Identity(core).name)
    try:
        # The pause expires unless it is renewed, so killing the drill ends it too.
        while store.apply([Put(key, ours, timing.LEASE, expect=ours)]):
            if alert := _alert(store, queue):
                result.fired = round(alert.since - began, 3)
                prefix = sent_key(alert)
                for name, at in store.all_records(prefix).items():
                    result.delivered[name.removeprefix(prefix)] = round(float(at) - began, 3)
            if result.passed or stopped() or store.now() - began >= longest:
                break
            time.sleep(_POLL)
    finally:
        store.apply([Drop(key, ours)])
    result.held = round(store.now() - began, 3)
    result.canaries_ran = _wait_for_canaries(store, ids, stopped)
    return result


def _wait_for_canaries(store: Store, ids: list[str], stopped: Callable[[], bool]) -> int:
    until = time.monotonic() + timing.LEASE
    while (ran := sum(job.state is State.DONE for job in store.read(ids))) < len(ids):
        if stopped() or time.monotonic() > until:
            break
        time.sleep(_POLL)
    for job_id in ids:  # Left waiting, they would keep the queue late.
        cancel(store, job_id, "its drill ended", force=False)
    return ran


def _alert(store: Store, queue: str) -> Alert | None:
    return next((a for a in open_alerts(store) if (a.kind, a.queue) == ("late", queue)), None)
