"""All workflows, with the held first, then the running, then those that have ended."""

from collections import Counter, defaultdict

from msgspec import Struct

from duly.admin.pagination import BAD_CURSOR
from duly.admin.workflows.reading import Reading, StepReader, StepSearch, WorkflowSummary, summarize
from duly.client.core import Core
from duly.features import workflows
from duly.features.workflows import Flow, WorkflowStatus, held
from duly.model.errors import InvalidArguments
from duly.model.jobs import State, StoredJob
from duly.stores.protocol import Store

STATES = ("held", "running", "failed", "cancelled", "done")
MOST_STEPS = 15_000  # That a page reads to find flows' states. It may read as many for its rows.
_COST_OF_A_CALL = 30  # In steps.
_MOST_INDEXED, _MOST_HOLDERS = 1000, 10


class WorkflowPage(Struct):
    flows: list[WorkflowSummary]
    counts: dict[str, int]  # By state, of all that have the name.
    is_complete: bool  # If not, some that count as running may be held.
    next: str | None


def list_workflows(
    core: Core,
    count: int | None,
    state: str = "",
    name: str = "",
    after: str = "",
    is_thorough: bool = False,
    by_age: bool = False,
) -> WorkflowPage:
    """Unfinished ones come oldest first, and the others newest first. `name` may be a part.

    With `by_age`, all come oldest first, whatever their state, and there is only one page.
    """
    if state and state not in STATES:
        raise InvalidArguments(f"No workflow is {state:.60}. Choose from {', '.join(STATES)}.")
    store, text = core.store, name.strip().casefold()
    flows = {
        flow_id: flow
        for flow_id, flow in workflows.listed(store)
        if text in flow.name.casefold() or text == flow_id
    }
    reader = _Reader(store, flows, is_thorough)
    states = reader.states()
    ids = [it for each in ([state] if state else STATES) for it in _in_order(states, each, after)]
    rows = reader.summaries(page := (sorted(ids) if by_age else ids)[:count])
    more = f"{states[page[-1]]}/{page[-1]}" if len(ids) > len(page) else None
    counts = Counter(states.values())
    return WorkflowPage(rows, {it: counts[it] for it in STATES}, reader.is_complete, more)


def _in_order(states: dict[str, str], state: str, after: str) -> list[str]:
    last_state, _, last = (after or "held/").partition("/")
    if last_state not in STATES:
        raise InvalidArguments(BAD_CURSOR)
    if STATES.index(state) < STATES.index(last_state):
        return []
    is_over = state not in ("held", "running")
    ids = sorted((it for it, its in states.items() if its == state), reverse=is_over)
    return [it for it in ids if state != last_state or (it < last if is_over else it > last)]


class _Reader:
    def __init__(self, store: Store, flows: dict[str, Flow], is_thorough: bool) -> None:
        self.is_complete = True
        self._store = store
        self._flows = flows
        self._is_thorough = is_thorough
        self._readings: dict[str, Reading] = {}

    def states(self) -> dict[str, str]:
        flows = self._flows
        unended = [it for it, flow in flows.items() if not flow.ended]
        self._readings = {it: self._unread(it) for it in unended}
        self._read(sorted(unended, key=lambda it: flows[it].steps))
        if unread := {it: each for it, each in self._readings.items() if not each.is_whole}:
            self._find_holders(unread)
        return {it: flow.ended or self._readings[it].state for it, flow in flows.items()}

    def summaries(self, ids: list[str]) -> list[WorkflowSummary]:
        for flow_id in ids:
            self._readings.setdefault(flow_id, self._unread(flow_id))
        self._read([it for it in ids if self._flows[it].ended != "done"])
        return [summarize(self._store, self._readings[it]) for it in ids]

    def _unread(self, flow_id: str) -> Reading:
        return Reading(WorkflowStatus(flow_id, self._flows[flow_id], []))

    def _read(self, ids: list[str]) -> None:
        """Each that fits in what is left of the bound."""
        steps, left = StepReader(self._store, not self._is_thorough), MOST_STEPS
        for flow_id in ids:
            cost = self._flows[flow_id].steps + _COST_OF_A_CALL
            if not self._readings[flow_id].is_whole and (self._is_thorough or cost <= left):
                left -= cost
                if (reading := steps.read(flow_id, self._flows[flow_id])).is_whole:
                    self._readings[flow_id] = reading

    def _find_holders(self, unread: dict[str, Reading]) -> None:
        """The dead letters show most. The index of held flows has those whose step is gone."""
        search, dead = (
            StepSearch(self._store, [State.DEAD]),
            defaultdict[str, list[StoredJob]](list),
        )
        for flow_id, job in search:
            if flow_id in unread and len(dead[flow_id]) < _MOST_HOLDERS:
                dead[flow_id].append(job)
        self.is_complete = search.is_complete
        for queue, found in self._store.stats().queues.items():
            if found.count(State.BLOCKED):
                for _, holder in held.indexed(self._store, queue, _MOST_INDEXED):
                    if reading := unread.get(holder.id.rpartition("-")[0]):
                        reading.gone.append(holder.id)
        gone = [job_id for reading in unread.values() for job_id in reading.gone]
        for job in self._store.read(gone) if gone else ():
            dead[job.id.rpartition("-")[0]].append(job)
        for flow_id, jobs in dead.items():
            unread[flow_id].add(jobs)
