"""Listing, showing and cancelling workflows.

A page reads a large workflow only in part, and draws its similar steps as one node.
"""

from collections import Counter
from itertools import islice

from msgspec import Struct
from msgspec.structs import asdict

from duly.admin.blocked.reasons import Explainer
from duly.admin.job_details import JobPreview, JobSummary, preview, summary
from duly.admin.jobs import Cancelled
from duly.admin.pagination import ScanLimit
from duly.admin.results import NotFound
from duly.client.core import Core
from duly.features import workflows
from duly.features.workflows import Flow, WorkflowStatus, step_id
from duly.model.errors import Error
from duly.model.finalizers import join_key
from duly.model.jobs import State, StoredJob, meta_of, storable
from duly.stores.protocol import Store

_SMALL = 40  # Steps. Up to this many are drawn one by one, and are read for a page's list.
_MOST_NODES = 150
_WORST_FIRST = ("dead", "running", "ready", "scheduled", "blocked", "cancelled", "done")


class WorkflowSummary(Struct):
    id: str
    name: str
    state: str  # A `FlowState`, or "unfinished" if the steps that were read don't tell.
    done: int | None  # None if some steps were not read.
    ended: int  # Done, dead or cancelled. The store counts these, so it is always known.
    total: int
    held_by: list[str]


class WorkflowPage(Struct):
    flows: list[WorkflowSummary]
    next: str | None


class StepSummary(JobSummary):
    after: list[str]


class WorkflowDetails(WorkflowSummary):
    steps: list[StepSummary]


class Node(Struct):
    """A step, or several similar ones, with the id and state of the one that is worst off."""

    number: int
    job: str
    after: list[int]
    always: bool
    id: str
    state: State
    states: Counter[str]


class WorkflowGraph(Struct):
    now: float
    flow: WorkflowSummary
    looked: int  # How many steps were read.
    held_by: list[JobPreview]
    nodes: list[Node]
    node_count: int


def list_workflows(
    core: Core, count: int | None, after: str = "", limit: ScanLimit | None = None
) -> WorkflowPage:
    store, rows = core.store, []
    found = list(islice(workflows.listed(store, after), count and count + 1))
    for flow_id, flow in found[:count]:
        is_skipped = flow.ended == "done" or (limit and flow.steps > _SMALL)
        unread = WorkflowStatus(flow_id, flow, []), 0
        status, looked = unread if is_skipped else _read_steps(store, flow_id, flow, limit)
        rows.append(_summary(store, status, looked))
    return WorkflowPage(rows, rows[-1].id if len(found) > len(rows) else None)


def details(core: Core, flow_id: str) -> WorkflowDetails:
    status, looked = _read_steps(core.store, flow_id, _get(core, flow_id), None)
    steps, reason = [], Explainer(core, is_thorough=True).reason
    for job in status.jobs:
        step = meta_of(job).step
        after = [step_id(flow_id, number) for number in (step.parents if step else ())]
        steps.append(StepSummary(**asdict(summary(job, reason(job))), after=after))
    return WorkflowDetails(**asdict(_summary(core.store, status, looked)), steps=steps)


def graph(core: Core, flow_id: str) -> WorkflowGraph:
    status, looked = _read_steps(core.store, flow_id, _get(core, flow_id), ScanLimit())
    found, nodes = _summary(core.store, status, looked), _nodes(status.jobs)
    ids = set(found.held_by)
    blockers = list(islice((preview(job) for job in status.jobs if job.id in ids), 10))
    return WorkflowGraph(core.store.now(), found, looked, blockers, nodes[:_MOST_NODES], len(nodes))


def cancel(core: Core, flow_id: str, reason: str) -> Cancelled:
    _get(core, flow_id)
    if not workflows.cancel(core.store, flow_id, reason):
        raise Error(f"Workflow {flow_id} has already ended, so there is nothing to cancel.")
    return Cancelled(f"Cancelled workflow {flow_id}.", flow_id)


def _get(core: Core, flow_id: str) -> Flow:
    if flow := workflows.flow_of(core.store, storable(flow_id, 100)):
        return flow
    raise NotFound(f"There is no record of workflow {flow_id!r:.60}. `duly flows list` shows them.")


def _read_steps(
    store: Store, flow_id: str, flow: Flow, limit: ScanLimit | None
) -> tuple[WorkflowStatus, int]:
    """Also says how many steps it asked for, since some may have been purged.

    It reads from both ends inwards, since a wide workflow's fan-out and join are at its ends.
    """
    order = (n for low in range(flow.steps) for n in (low, flow.steps - 1 - low))
    jobs: list[StoredJob] = []
    looked, size = 0, 2
    while looked < flow.steps and not (limit and limit.reached):
        numbers = list(islice(order, min(size, flow.steps - looked)))
        batch = store.read([step_id(flow_id, number) for number in numbers])
        jobs, looked = jobs + batch, looked + len(numbers)
        if limit:
            limit.count(batch)
        is_large = limit and sum(len(job.payload) + len(job.meta) for job in batch) >= 2**16
        size = 2 if is_large else min(8 * size, 100)
    return WorkflowStatus(flow_id, flow, sorted(jobs, key=lambda job: job.id)), looked


def _summary(store: Store, status: WorkflowStatus, looked: int) -> WorkflowSummary:
    flow = status.flow
    done: int | None
    if looked == flow.steps:
        state, done, held_by = str(status.state), status.counts[State.DONE], status.holders
    else:
        held_by = [job.id for job in status.jobs if job.state is State.DEAD]
        state = "held" if held_by else "unfinished"
        done = flow.steps if flow.ended == "done" else None
    ended = flow.steps - (0 if flow.ended else int(store.record(join_key(status.id, "all")) or 0))
    state = flow.ended or state
    return WorkflowSummary(status.id, flow.name, state, done, ended, flow.steps, held_by)


def _nodes(jobs: list[StoredJob]) -> list[Node]:
    nodes: dict[object, Node] = {}
    node_of: dict[int, int] = {}  # By step number.
    for job in jobs:
        step = meta_of(job).step
        after = sorted({node_of[n] for n in (step.parents if step else ()) if n in node_of})
        always = bool(step and step.always)
        key = job.id if len(jobs) <= _SMALL else (job.name, always, *after)
        new = Node(len(nodes), job.name, after, always, job.id, job.state, Counter())
        node = nodes.setdefault(key, new)
        node.states[job.state.value] += 1
        if _WORST_FIRST.index(job.state) < _WORST_FIRST.index(node.state):
            node.id, node.state = job.id, job.state
        node_of[int(job.id.rpartition("-")[2])] = node.number
    return list(nodes.values())
