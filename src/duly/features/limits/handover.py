"""A worker's part in limits and groups: it passes permits on in the write that frees them.

It passes on their lag too. A job that started late would have freed its permit that much sooner
had there been a worker for it, so the next job is due that much earlier.
"""

from collections.abc import Callable, Collection, Iterable

from duly.features.limits import permits
from duly.features.limits.lanes import DeclaredLimits
from duly.features.limits.permits import Spent
from duly.model.changes import Admit, Drop, Group, Put
from duly.model.jobs import Metadata, StoredJob, meta_of
from duly.model.keys import GROUP_HOLDER
from duly.model.wake_ups import lanes_entered, wake_ups

# Of a target. Unused permits can't be made up, so without a bound one outage would make all the
# rest of a backlog late. Above it, the lag is written off while the limit is used in full.
_LASTING_LAG = 0.4  # Below what any alert looks for.
_PICK_UP = 1.0  # An idle worker takes no longer than this to hear of a job.
_SPARE = 0.1  # A worker that has had a slot free for this long is not what holds a rate back.
_SLACK = 0.02  # Of a run. A permit that waits no longer than this for a worker is in full use.
_SHORT_PERIOD = 0.5  # It may be over before the limiter has set its timer.


class Handover:
    def __init__(self, declared: DeclaredLimits) -> None:
        self._declared = declared
        self._ticket = permits.new_ticket()
        self._now = 0.0
        self._admits: list[Admit] = []  # These two are for the next exchange.
        self._lags: dict[str, float | None] = {}
        self._sent: dict[int, Admit | None] = {}  # By the write's number. None is for wake-ups.

    @property
    def is_pending(self) -> bool:
        return bool(self._lags or self._admits)

    def started(self, job: StoredJob, meta: Metadata, idle: float, now: float) -> list[Put]:
        """Starts the period of each of its rates. A slot had been free for `idle` seconds."""
        spent = []
        for key, per in meta.permits.items():
            if per:  # The limiter sets a timer, if any job is waiting.
                behind, unused = _delays(job, meta, idle)
                lag = self._lag(job, behind, per, idle >= _SPARE and not unused)
                spent.append(Spent(now + per, job.queue, lag).write(key, per, meta.permit_token))
                self._wake(meta.lane, lag if per < _SHORT_PERIOD else 0)
        self._now = now
        return spent

    def give_back(self, job: StoredJob) -> list[Drop]:
        """For a job that will not start after all."""
        meta = meta_of(job)
        if any(meta.permits.values()):
            self._wake(meta.lane, job.wait)
        return permits.unused(meta)

    def stopped(
        self, job: StoredJob, meta: Metadata, has_ended: bool, idle: float, now: float
    ) -> None:
        """Takes the metadata that it was claimed with. A group waits through its retries."""
        self._now = now
        (behind, unused), held = _delays(job, meta, idle), now - job.at
        lag = self._lag(job, behind, held, unused <= _SLACK * held)
        if not all(meta.permits.values()):  # A rate's is not freed by the end of a run.
            self._pass_on(meta.lane, meta.permits, lag)
        if meta.group and has_ended:
            self._pass_on(meta.group, [GROUP_HOLDER + meta.group], lag)

    def write(self, outcomes: Iterable[Group], add: Callable[[Group], int]) -> None:
        """Adds what must follow these in their exchange."""
        lags = self._lags | lanes_entered(outcomes)
        for admit in self._admits:
            self._sent[add([admit])] = admit
        if lags:
            self._sent[add(wake_ups(lags, self._now))] = None
        if lags or self._admits:
            self._lags, self._admits, self._ticket = {}, [], permits.new_ticket()

    def answered(self, applied: Iterable[int], refused: Iterable[int], now: float) -> bool:
        """Says whether wake-ups were stored."""
        self._now = now
        if not self._sent:
            return False
        for admit in filter(None, [self._sent.pop(number, None) for number in refused]):
            self._wake(admit.lane, admit.lag)
        return None in [self._sent.pop(number) for number in self._sent.keys() & applied]

    def forget(self) -> None:
        self._lags, self._admits, self._sent = {}, [], {}

    def _lag(self, job: StoredJob, lag: float, held: float, is_in_full_use: bool) -> float:
        """For the next job to get a permit that this one held for so long."""
        lasting = _LASTING_LAG * self._declared.target(job.queue)
        return max(lag - held, min(lag, lasting)) if is_in_full_use else lag

    def _pass_on(self, lane: str, keys: Collection[str], lag: float) -> None:
        """If other lanes or queues may want these permits, the limiter decides."""
        needs = self._declared.needs(lane) if lane else None
        if needs and needs.is_simple and permits.are_within(keys, needs):
            self._admits.append(permits.admit_unread(needs, keys, self._ticket, lag, self._now))
        else:
            self._wake(lane, lag)

    def _wake(self, lane: str, lag: float) -> None:
        if lane:
            self._lags[lane] = max(round(lag, 3), self._lags.get(lane) or 0)


def _delays(job: StoredJob, meta: Metadata, idle: float) -> tuple[float, float]:
    """How late it started for want of workers, and how much of that it spent holding its permit."""
    in_queue = max(job.at - (meta.admitted or job.due), 0)
    pick_up = min(in_queue, idle) if in_queue <= _PICK_UP else 0
    return max(job.wait - pick_up, 0), in_queue - pick_up
