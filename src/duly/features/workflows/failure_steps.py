"""Releases or skips failure steps, cancels what a failure rules out, and closes such workflows.

A step's finalizers leave a mark on its workflow, which stays until a process has done all that
follows. Every write names the version that it saw, so any process may repeat another's work.
"""

from collections.abc import Sequence

from msgspec import Struct

from duly.features.workflows import ending
from duly.features.workflows.records import Flow, flow_of, number_of
from duly.features.workflows.status import WorkflowStatus
from duly.model.batches import batches
from duly.model.changes import Drop, Put
from duly.model.finalizers import wait_again
from duly.model.ids import new_id
from duly.model.jobs import ENDED, StoredJob, meta_of
from duly.model.keys import MOVING_LANE, WORKFLOW, WORKFLOW_CHECK, WORKFLOW_CHECKER
from duly.stores.protocol import PAGE, JobStore, Store
from duly.stores.records import dump, parse

_POLL = 1.0
_MOST_AWAITED, _LONGEST_WAIT = 10, 30
_STEPS_READ_A_SECOND = 5000  # Of one large workflow, by all processes together.


class _Mark(Struct, omit_defaults=True):
    """The workflow needs no look until then, unless one of these steps ends."""

    until: float = 0
    awaited: list[str] = []
    token: str = ""  # Of a look that has begun.


class FailureSteps:
    def __init__(self, store: Store, is_paced: bool = True) -> None:
        self.released = False  # Whether the last step made a job ready.
        self._store = store
        self._is_paced = is_paced
        self._after = ""

    def step(self) -> float:
        """Returns how long to wait before the next."""
        self.released, work = False, 0
        marks = self._store.records(WORKFLOW_CHECK, self._after)
        for key in self._due(marks):
            work += self._look(key.removeprefix(WORKFLOW_CHECK), marks[key])
            if work >= ending.STEPS_IN_A_PASS:
                self._after = key
                return 0
        self._after = next(reversed(marks)) if len(marks) == PAGE else ""
        return 0 if self._after else _POLL

    def _due(self, texts: dict[str, str]) -> list[str]:
        if not texts:
            return []
        now = self._store.now()
        marks = {key: parse(key, text or None, _Mark) or _Mark() for key, text in texts.items()}
        ids = [job_id for mark in marks.values() for job_id in mark.awaited]
        live = {job.id for job in self._store.read(ids) if job.state not in ENDED} if ids else set()
        return [key for key, it in marks.items() if now >= it.until or not live >= {*it.awaited}]

    def _look(self, flow_id: str, seen: str) -> int:
        """Returns how many steps it read."""
        store, key, lease = self._store, WORKFLOW_CHECK + flow_id, WORKFLOW_CHECKER + flow_id
        ours = dump(_Mark(token=new_id()))
        taken = Put(lease, ours, ending.CLOSING_LEASE, expect=None), Put(key, ours, expect=seen)
        if not store.apply(taken):
            return 0
        status = ending.read_and_record_failure(store, flow_id)
        awaited = self._advance(status) if status else None
        # A step that has ended meanwhile has blanked the mark, which then stays.
        mark: Put | Drop = Drop(key, ours, optional=True)
        if awaited is not None:
            until = store.now() + _LONGEST_WAIT if awaited else 0
            mark = Put(key, dump(_Mark(until, awaited[:_MOST_AWAITED])), None, ours, optional=True)
        freed: Put | Drop = Drop(lease, ours, optional=True)
        steps = status.flow.steps if status else 0
        if status and self._is_paced and steps > ending.STEPS_IN_A_PASS and not status.is_over:
            freed = Put(lease, ours, steps / _STEPS_READ_A_SECOND, ours, optional=True)
        store.apply([mark, freed])
        return steps

    def _advance(self, status: WorkflowStatus) -> list[str] | None:
        """Returns the steps to wait for before the next look, or None if it needs no other."""
        store, branching = self._store, status.branching
        # A move marks the workflow again once all of it has arrived.
        if status.flow.ended or any(job.lane.startswith(MOVING_LANE) for job in status.jobs):
            return None
        if status.is_over:
            return None if ending.close(store, status) else []
        # The success branch goes first, so that it is gone before a failure step can start.
        for some in batches(branching.to_cancel, ending.STEPS_IN_A_WRITE):
            if not all(ending.cancel_idle(store, some)):
                return []
        for jobs in batches(branching.to_release, ending.STEPS_IN_A_WRITE):
            now, self.released = store.now(), True
            moves = [wait_again(it, meta_of(it), now, None if it.due > now else 0) for it in jobs]
            if not all(store.apply_each(moves)):
                return []
        self.released |= bool(branching.to_cancel)  # An `always` step may have waited for those.
        return branching.awaited or None


def past_retrying(store: JobStore, dead: Sequence[StoredJob]) -> dict[str, str]:
    """Those of these dead jobs whose workflows have failed, each with that workflow's id.

    A step's death fails its workflow in the same write, so no retry can slip in before that.
    """
    flows = {job.id: step.flow for job in dead if (step := meta_of(job).step)}
    keys = [WORKFLOW + flow_id for flow_id in set(flows.values())]
    retryable: dict[str, set[int]] = {}
    for key, text in store.read_records(keys).items() if keys else ():
        flow_id, flow = key.removeprefix(WORKFLOW), parse(key, text, Flow)
        if flow and flow.on_failure and not flow.failed:
            ending.read_and_record_failure(store, flow_id)
            # Again, since another process may have recorded it while the steps were being read.
            flow = flow_of(store, flow_id)
        if flow and flow.failed:
            retryable[flow_id] = set(flow.retryable)
    return {
        job_id: flow_id
        for job_id, flow_id in flows.items()
        if flow_id in retryable and number_of(job_id) not in retryable[flow_id]
    }
