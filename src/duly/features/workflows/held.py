"""Finding the workflow steps that wait behind a dead or cancelled one.

No write marks a flow as held, so a tour of the waiting flows keeps an index of them. Each entry
names one step and its holder, and is checked as it is read.
"""

from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

from duly.features.workflows.records import flow_of, listed, step_id
from duly.features.workflows.status import WorkflowStatus, read
from duly.model.changes import Drop, Put
from duly.model.finalizers import flow_changed
from duly.model.jobs import CHILDREN, State, StoredJob, meta_of
from duly.model.keys import HELD_FLOW, JOIN
from duly.stores.protocol import PAGE, Store

_STEPS_IN_A_TURN = 1000
_HOLDING = (State.DEAD, State.CANCELLED, State.UNKNOWN)


class Holder(NamedTuple):
    id: str
    state: State


def held_steps(status: WorkflowStatus) -> dict[str, Holder]:
    """Each step that can't start until a person acts, with the step that is the cause."""
    if (branching := status.branching).has_failed:
        return {}
    states = {job.id: job.state for job in status.jobs}
    held: dict[str, Holder] = {}
    by_lane: dict[str, Holder | None] = {}

    def holder_of(job: StoredJob) -> Holder | None:
        step = meta_of(job).step
        parents = [it for it in (step.parents if step else ()) if it not in branching.skipped]
        for parent in [step_id(status.id, number) for number in parents]:
            if parent in held:
                return held[parent]
            state = states.get(parent, State.UNKNOWN)
            if state in _HOLDING and not (step and step.always):
                return Holder(parent, state)
        return None

    for job in status.jobs:  # Parents come first.
        if job.lane.startswith(JOIN):
            if job.lane not in by_lane:
                by_lane[job.lane] = holder_of(job)
            if holder := by_lane[job.lane]:
                held[job.id] = holder
    return held


def indexed(store: Store, queue: str, limit: int) -> list[tuple[StoredJob, Holder]]:
    """A step from each of the first held flows of this queue."""
    return [*_still_held(store, store.records(f"{HELD_FLOW}{queue}/", limit=limit)).values()]


class Tour:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._after_flow = self._after_entry = ""

    def step(self) -> int:
        """Returns how many steps it read."""
        self._drop_stale_entries()
        (flow_ids, last), steps = self._next_flows(), 0
        for flow_id in flow_ids:
            if status := read(self._store, flow_id):
                self._index(status)
                self._mark_if_missed(status)
                steps += status.flow.steps
            self._after_flow = flow_id
            if steps >= _STEPS_IN_A_TURN:
                return steps
        self._after_flow = last
        return steps

    def _next_flows(self) -> tuple[list[str], str]:
        """Those that may have waiting steps, and the id to go on after, which is "" at the end."""
        after = self._after_flow
        lanes = self._store.lanes(JOIN, f"{JOIN}{after}/~" if after else "", PAGE)
        ids = [*dict.fromkeys(lane.split("/")[1] for lane in lanes)]
        waiting = [it for it in ids if not it.endswith(CHILDREN)]
        if len(lanes) < PAGE:
            return waiting, ""
        if len(waiting) == len(ids):
            return waiting, ids[-1]
        # Each job that waits for its children has a lane here, and there may be millions.
        # The workflows' own records then lead past those sooner.
        flows = dict(islice(listed(self._store, after), PAGE))
        if len(flows) == PAGE and max(flows) <= ids[-1]:
            return waiting, ids[-1]
        unended = [flow_id for flow_id, flow in flows.items() if not flow.ended]
        return unended, max(flows) if len(flows) == PAGE else ""

    def _mark_if_missed(self, status: WorkflowStatus) -> None:
        """The last release's workers may rewrite a step's finalizers, and leave its mark out."""
        if (branching := status.branching).to_cancel or branching.to_release:
            self._store.apply([flow_changed(status.id, has_failure_steps=True)])

    def _index(self, status: WorkflowStatus) -> None:
        held = held_steps(status)
        entries = {
            f"{HELD_FLOW}{job.queue}/{status.id}": f"{job.id} {held[job.id].id}"
            for job in reversed(status.jobs)
            if job.id in held
        }
        if entries and entries != self._store.read_records([*entries]):
            self._store.apply([Put(key, value) for key, value in entries.items()])

    def _drop_stale_entries(self) -> None:
        entries = self._store.records(HELD_FLOW, self._after_entry)
        if stale := entries.keys() - _still_held(self._store, entries).keys():
            self._store.apply([Drop(key) for key in stale])
        self._after_entry = next(reversed(entries)) if len(entries) == PAGE else ""


def _still_held(store: Store, entries: Mapping[str, str]) -> dict[str, tuple[StoredJob, Holder]]:
    pairs = {key: value.partition(" ")[::2] for key, value in entries.items()}
    ids = list({job_id for pair in pairs.values() for job_id in pair})
    jobs = {job.id: job for job in store.read(ids)} if ids else {}
    found = {}
    for key, (waiting, holder) in pairs.items():
        state = jobs[holder].state if holder in jobs else State.UNKNOWN
        if (job := jobs.get(waiting)) and job.lane.startswith(JOIN) and state in _HOLDING:
            # A flow that was held may since have failed elsewhere.
            flow = (step := meta_of(job).step) and step.watched and flow_of(store, step.flow)
            if not (flow and flow.failed):
                found[key] = job, Holder(holder, state)
    return found
