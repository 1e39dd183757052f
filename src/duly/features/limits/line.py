"""One limit, for one value of its key, during an admission. It says what must be recorded after."""

from collections.abc import Collection, Iterator

from duly.features.limits import waiters
from duly.features.limits.lanes import DeclaredLimits
from duly.features.limits.order import Waiting
from duly.features.limits.permits import Permits, Spent
from duly.features.limits.waiters import Turns, Waiters
from duly.model.changes import Drop, Put
from duly.model.controls import Limit
from duly.model.wake_ups import timer
from duly.stores.records import dump

MOST_AT_ONCE = 200
_SOONEST = 0.003
_SMALL_LAG, _SMALL_SHARE = 1.0, 0.2  # In seconds, and of a target.


class Line:
    def __init__(
        self, prefix: str, limit: Limit, is_shared: bool, permits: Permits, waiters: Waiters
    ) -> None:
        self.prefix = prefix
        self.limit = limit
        self.is_shared = is_shared  # By several queues.
        self.permits = permits
        self.waiters = waiters
        self.turns = waiters.turns() if waiters.stored_turns else None
        self.lags: dict[str, float] = {}  # By queue.
        self.lanes: list[Waiting] = []  # Those that had a job due.
        self.blocked: list[Waiting] = []  # Those of them that are left waiting for this limit.
        self.room = MOST_AT_ONCE  # How many more permits this admission may give out.
        self.gave_permit = False
        self.resumes_at: float | None = None  # If pacing held a job back.

    @property
    def has_room(self) -> bool:
        return self.room > 0 and self.permits.count_free(1) > 0

    @property
    def is_full(self) -> bool:
        return bool(self.resumes_at) or not self.permits.count_free(1)

    def is_only_for(self, lane: Waiting) -> bool:
        """If so the lane needs no record: whichever job frees a permit passes it on to the next."""
        name = lane.needs.lane
        is_alone = (
            len(self.lanes) == 1 and not self.turns and {*self.waiters.lanes.values()} <= {name}
        )
        return is_alone and lane.needs.is_simple and self.permits.are_held_by(name)

    def take(self) -> str:
        self.room, self.gave_permit = self.room - 1, True
        return self.permits.take()

    def recall_lags(self, declared: DeclaredLimits) -> None:
        """A new job's wake-up, or the sweep, may find a permit before the one with its lag does."""
        for queue, lag in self.turns.lags.items() if self.turns else ():
            if _is_small(self.lags.get(queue, 0), declared.target(queue)):
                self.lags[queue] = lag

    def remember_lags(self, declared: DeclaredLimits) -> None:
        lags = {it.needs.queue: self.lags.get(it.needs.queue, 0) for it in self.blocked}
        if len(self.blocked) == 1 and self.blocked[0].needs.is_simple:
            lags = {}  # A record would stop its jobs from passing their permits on themselves.
        elif lags and self.limit.per and (first := self.permits.first_to_lapse()):
            lags |= {first.queue: first.lag} if first.queue in lags else {}
        lags = {at: lag for at, lag in lags.items() if not _is_small(lag, declared.target(at))}
        if lags or self.turns:
            self.turns = self.turns or Turns()
            self.turns.lags = lags

    def wanted_waiters(self, now: float) -> dict[str, str]:
        """The records that its blocked lanes should have."""
        # The time in a key matters only when there are too many to read them all.
        kept = {lane: key for key, lane in self.waiters.lanes.items() if self.waiters.is_whole}
        wanted = {}
        for lane in self.blocked:
            name, due = lane.needs.lane, lane.due[0][0] if lane.due else now
            wanted[kept.get(name) or waiters.key_of(self.prefix, lane.needs, due)] = name
        return wanted

    def date_permits(self, now: float) -> Iterator[Put]:
        """A rate's permit doesn't say when it lapses, if its job ended with no start recorded."""
        for key in [key for key, value in self.permits.taken.items() if not value]:
            put = Spent(now + self.limit.per).write(key, self.limit.per, "")
            self.permits.taken[key] = put.value
            yield put

    def rate_timer(self, now: float) -> Put | None:
        """A permit whose job has yet to start needs none, since that start brings a wake-up."""
        first = self.permits.first_to_lapse() or Spent(0)
        if not (at := self.resumes_at or first.lapses_at):
            return None
        own = [lane for lane in self.blocked if lane.needs.queue == first.queue]
        lags = {(own or self.blocked)[0].needs.lane: first.lag if own else 0}
        return timer(self.prefix, max(at, now + _SOONEST), lags)

    def save_turns(self, owed: Collection[str], now: float) -> Put | Drop | None:
        """Keeps only what still matters. `owed` are queues that are about to wait again."""
        turns, key, stored = self.turns or Turns(), self.waiters.key, self.waiters.stored_turns
        if self.waiters.is_whole:
            queues = {*owed, *(lane.needs.queue for lane in self.blocked)}
            turns.since = {queue: at for queue, at in turns.since.items() if queue in queues}
            if len({lane.needs.tenant for lane in self.blocked}) < 2:
                turns.tenant = None
        if turns.paced_at + self.limit.per < now:
            turns.paced_at = 0
        turns.is_over_limit = bool(self.permits.surplus and self.blocked)
        if turns == Turns():
            return Drop(key, stored, optional=True) if stored else None
        ttl = self.limit.per if turns == Turns(paced_at=turns.paced_at) else None
        return Put(key, value, ttl) if (value := dump(turns)) != stored else None


def _is_small(lag: float, target: float) -> bool:
    """Whether it may be only the limiter's own delay."""
    return lag < min(_SMALL_LAG, _SMALL_SHARE * target)
