"""The messages in a worker's hands. None stays long: it is finished, or the store adopts it."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from duly.flow.adoption import RUNNING_VERSION, Orphan, adopt
from duly.flow.brokers import Brokers, route_key
from duly.model.errors import Error, Unavailable
from duly.model.jobs import State, StoredJob
from duly.model.routes import split
from duly.stores.protocol import Store
from duly.transports.protocol import Delivery
from duly.worker import timing
from duly.worker.bulletin import Bulletin
from duly.worker.inlet import Held, Inlet

_UNASKED = 60.0  # A route that nobody has asked about for this long was a child's, now gone.
_LONGEST_RECEIVE = 4.5


class Intake:
    """Callers hold `news`, except where a method says otherwise."""

    def __init__(self, home: Store, brokers: Brokers, concurrency: int, quiet_key: str) -> None:
        self._lock = threading.Lock()
        self.news = threading.Condition(self._lock)
        self.bulletin = Bulletin(home, quiet_key, self._announce)
        self.running: dict[str, Held] = {}
        self._home = home
        self._brokers = brokers
        self._queues = set(brokers.queues)
        self._concurrency = concurrency
        self._inlets: dict[str, Inlet] = {}
        self._adopting = threading.Lock()
        self._stopped_at: float | None = None
        self.bulletin.start()

    def inlet(self, name: str) -> Inlet | None:
        if name in self._inlets or self._stopped_at:
            return self._inlets.get(name)
        queue, address = split(name)
        if queue not in self._queues or (address and route_key(name) not in self.bulletin.routes):
            return None
        for old in [it for it in self._inlets.values() if "@" in it.name and not it.hand]:
            if time.monotonic() - old.asked_at > _UNASKED:
                deadline = time.monotonic() + _LONGEST_RECEIVE
                closing = self._inlets.pop(old.name).close
                threading.Thread(target=closing, args=(deadline,), daemon=True).start()
        transport = self._brokers.of(queue)
        receiver, shared = transport.receiver(timing.LEASE, address), (self.news, self._lock)
        inlet = Inlet(name, receiver, self._concurrency, *shared, self._take_in, self._tend)
        inlet.open(transport.ack_batch)
        self._inlets[name] = inlet
        return inlet

    def is_open(self, name: str) -> bool:
        return not self.bulletin.is_quiet and split(name)[0] not in self.bulletin.paused

    def start(self, inlet: Inlet, count: int, owner: str, now: float) -> Iterator[StoredJob]:
        for held in inlet.take(count, owner):
            self.running[held.delivery.message.id] = held
            yield as_job(held, now)

    def finish(self, job_id: str) -> bool:
        """Says whether that was all, and the store need never hear of the job."""
        if (held := self.running.get(job_id)) is None or held.is_promised:
            return False
        del self.running[job_id]
        held.inlet.ack(held)
        return True

    def counts(self, owner: str) -> dict[str, int]:
        return Counter(held.inlet.name for held in self.running.values() if held.owner == owner)

    def heads(self) -> dict[str, float]:
        since = time.monotonic() - 2 * timing.HEARTBEAT
        return {name: it.head[0] for name, it in self._inlets.items() if it.head[1] > since}

    def hand_over(self, choose: Callable[[], Collection[Held]]) -> None:
        """Without `news`. Once it returns, the store has those that were chosen."""
        with self.news:
            if not choose():
                return
        if not self.bulletin.is_store_up:
            raise Unavailable("The store is down.")
        try:
            with self._adopting:
                # The time is read before any is promised, so if the store has just failed, they
                # can still be run.
                self._adopt(choose, self._home.now())
        except Error:
            self.bulletin.store_failed()
            raise

    def _adopt(self, choose: Callable[[], Collection[Held]], now: float) -> None:
        with self.news:
            chosen = choose()
            for held in chosen:
                held.is_promised = True
            for inlet in {held.inlet for held in chosen}:
                inlet.waiting = deque(held for held in inlet.waiting if not held.is_promised)
        orphans = [Orphan(held.delivery, held.inlet.name, held.owner) for held in chosen]
        adopt(self._home, orphans, now)
        with self.news:
            for held in chosen:
                self.running.pop(held.delivery.message.id, None)
                held.inlet.ack(held)

    def stop(self) -> None:
        """Without `news`."""
        self._stopped_at = self._stopped_at or time.monotonic()
        for inlet in self._inlets.copy().values():
            inlet.stop()

    def close(self) -> None:
        """Without `news`. A long poll is waited out, or a message could go to a dead connection."""
        self.stop()
        for inlet in self._inlets.copy().values():
            inlet.close((self._stopped_at or 0) + _LONGEST_RECEIVE)

    def _announce(self) -> None:
        with self.news:
            cancelled = self.bulletin.tombstones.ids
            for inlet in self._inlets.values():
                for job_id in cancelled.intersection(inlet.hand) if cancelled else ():
                    held = inlet.hand[job_id]
                    held.is_promised = True
                    if held in inlet.waiting:
                        inlet.waiting.remove(held)
                    inlet.nudge()
            self.news.notify_all()

    def _take_in(self, inlet: Inlet, deliveries: list[Delivery]) -> None:
        now, cancelled = time.monotonic(), self.bulletin.tombstones.ids
        for delivery in deliveries:
            message = delivery.message
            if held := inlet.hand.get(message.id):
                held.twins.append(held.delivery)
                held.delivery, delivery.repeated = delivery, held.delivery.repeated
                continue
            inlet.hand[message.id] = held = Held(inlet, delivery, now, now)
            # Blame, a group's order and a cancel's reason are all the store's to keep.
            if delivery.repeated or message.group or message.id in cancelled:
                held.is_promised = True
                inlet.nudge()
            else:
                inlet.waiting.append(held)
        self.news.notify_all()

    def _tend(self, inlet: Inlet) -> None:
        def overdue() -> list[Held]:
            now = time.monotonic()
            return [
                held
                for held in inlet.hand.values()
                if held.is_promised
                or inlet.is_closing
                or now - held.since > (2 if held.owner else 1) * timing.HEARTBEAT
            ]

        with suppress(Error):  # Until the store is back, they are kept from other workers.
            self.hand_over(overdue)


def as_job(held: Held, now: float) -> StoredJob:
    it = held.delivery.message
    sent = min(it.enqueued, now)
    return StoredJob(
        it.id,
        RUNNING_VERSION,
        State.RUNNING,
        held.inlet.name,
        it.job,
        bytes(it.arguments),
        sent,
        sent,
        now,
        it.priority,
        it.tenant,
        "",
        held.owner,
        it.trail,
    )
