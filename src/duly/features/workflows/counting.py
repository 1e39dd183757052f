"""A workflow's counts and state, for those who poll them. The store counts, and sends no steps."""

from collections import Counter

from duly.features.workflows.branching import was_skipped
from duly.features.workflows.records import Flow, FlowState
from duly.features.workflows.status import read_steps, with_steps
from duly.model.jobs import ENDED, State
from duly.model.keys import JOIN
from duly.runtime.operations import Operation
from duly.stores.requests import CountNumbered

_FEW = 5  # So few steps are read instead, which concurrent callers can do in one round trip.


def count_steps(flow_id: str, flow: Flow) -> Operation[Counter[State]]:
    counts: Counter[State]
    if flow.queues and flow.steps > _FEW:
        counts = yield CountNumbered(f"{flow_id}-", flow.steps, tuple(flow.queues))
    else:
        counts = (yield from with_steps(flow_id, flow)).counts
    return counts + Counter({State.UNKNOWN: flow.steps - counts.total()})


def state_of(flow_id: str, flow: Flow) -> Operation[FlowState]:
    if flow.failed or flow.ended:
        return flow.ended or "failed"
    if flow.queues and (state := (yield from _from_counts(flow_id, flow))):
        return state
    return (yield from with_steps(flow_id, flow)).state


def _from_counts(flow_id: str, flow: Flow) -> Operation[FlowState | None]:
    """None if it depends on which steps have no result, and on what needs them."""
    counts = yield from count_steps(flow_id, flow)
    if counts[State.DEAD]:
        return None if flow.on_failure else "held"
    branch = yield from read_steps(flow_id, flow.failure_branch)
    skipped = sum(map(was_skipped, branch))
    unused = skipped + sum(job.lane.startswith(JOIN) for job in branch)
    if counts[State.UNKNOWN] or unused < len(flow.failure_branch):
        return None
    if counts[State.DONE] + unused == flow.steps:
        return "done"
    return "running" if counts[State.CANCELLED] == skipped and counts.keys() - ENDED else None
