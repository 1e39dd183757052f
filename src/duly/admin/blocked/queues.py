"""Why a queue's jobs are blocked, at a cost that doesn't grow with their number.

Limits and groups may have a lane for each key, and waits have one for each job, so those jobs are
sampled. The few lanes whose jobs need a person are read by name, so that no backlog can hide them.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from msgspec import Struct

from duly.admin.blocked.reasons import Explainer, Kind, Reason, held_by
from duly.client.core import Core
from duly.features.workflows import held
from duly.model.jobs import State, StoredJob
from duly.model.keys import BREAKER_LANE, MOVING_LANE, PARKED_LANE
from duly.model.routes import split
from duly.model.units import plural

_SAMPLE, _SAMPLE_BYTES = 100, 2**18
_MOST_LANES = 20
_LABELS: dict[Kind, str] = {
    "parked": "Unknown job or arguments",
    "limit": "Blocked by a limit",
    "group": "Blocked by a group",
    "batch": "In a batch",
    "delayed": "Not yet due",
    "parents": "Blocked by a workflow",
    "held_flow": "A workflow is held",
    "signal": "Awaiting a signal",
    "children": "Awaiting children",
    "overdue_wait": "A wait is overdue",
    "retries_held": "Retries are held",
    "outbox": "In the outbox",
    "moving": "Moving to another store",
    "other": "Blocked",
}
_Explained = tuple[StoredJob, Reason]


class Blockage(Struct):
    """The jobs of one name that are blocked for one kind of reason."""

    reason: Kind
    job: str
    count: int
    exact: bool  # If not, there may be more.
    example: str  # The id of the job that the next two are about.
    waiting_for: str
    fix: str  # Empty unless it needs a person.
    varies: bool = False  # Some wait for another thing of that kind, like a step of another flow.

    def __str__(self) -> str:
        jobs = f"{'' if self.exact else 'at least '}{plural(self.count, 'job')} of {self.job}"
        state = " parked," if self.reason == "parked" else ""
        if self.varies:
            state = f"{state or ','} such as one"
        return f"{_LABELS[self.reason]}: {jobs}{state} waiting for {self.waiting_for}."


class Blockages:
    """For one request."""

    def __init__(self, core: Core, is_thorough: bool = False) -> None:
        self._core = core
        self._explainer = Explainer(core, is_thorough, names_keys=False)

    def of(self, queue: str, blocked: int) -> list[Blockage]:
        """Those that need a person come first, and then the largest."""
        if not (blocked and self._core.system.has_jobs):
            return []
        store, where = self._core.store, (queue, State.BLOCKED)
        jobs = store.scan(where, limit=_SAMPLE, load=_SAMPLE_BYTES)
        if len(jobs) == blocked:
            return _summed([*self._held(queue), *self._explained(jobs)], blocked)
        jobs += store.scan(where, limit=_SAMPLE, backwards=True, load=_SAMPLE_BYTES)
        return _summed([*self._by_name(queue, _SAMPLE), *self._explained(jobs)], blocked)

    def needing_a_person(self, queue: str, blocked: int) -> list[Blockage]:
        """Takes no sample, so it is cheap enough for every check of the alerts."""
        if not (blocked and self._core.system.has_jobs):
            return []
        return _summed(list(self._by_name(queue, 3)), blocked)

    def _by_name(self, queue: str, each: int) -> Iterator[_Explained]:
        store = self._core.store
        parked = store.lanes(f"{PARKED_LANE}{split(queue)[0]}/", limit=_MOST_LANES)
        jobs = [job for lane in parked for job in store.scan(lane, limit=each, load=_SAMPLE_BYTES)]
        yield from self._explained([job for job in jobs + self._shared if job.queue == queue])
        yield from self._held(queue)

    def _held(self, queue: str) -> Iterator[_Explained]:
        for job, holder in held.indexed(self._core.store, queue, _MOST_LANES):
            yield job, held_by(holder)

    @cached_property
    def _shared(self) -> list[StoredJob]:
        """The first job of each lane that is not named for a queue, and some that are overdue."""
        store = self._core.store
        lanes = [store.lanes(prefix, limit=_MOST_LANES) for prefix in (BREAKER_LANE, MOVING_LANE)]
        lanes.append(dict.fromkeys(islice(self._explainer.overdue, _MOST_LANES), 0))
        return [job for some in lanes for lane in some for job in store.scan(lane, limit=1)]

    def _explained(self, jobs: list[StoredJob]) -> Iterator[_Explained]:
        return ((job, reason) for job in jobs if (reason := self._explainer.reason(job)))


def _summed(explained: list[_Explained], blocked: int) -> list[Blockage]:
    exact = len({job.id for job, _ in explained}) >= blocked
    found: dict[tuple[Kind, str], Blockage] = {}
    counted = set()
    for job, (kind, waiting_for, fix) in explained:
        if job.id not in counted:
            counted.add(job.id)
            new = Blockage(kind, job.name[:200], 0, exact, job.id, waiting_for, fix)
            blockage = found.setdefault((kind, job.name), new)
            blockage.count += 1
            blockage.varies |= waiting_for != blockage.waiting_for
    return sorted(found.values(), key=lambda it: (not it.fix, -it.count))
