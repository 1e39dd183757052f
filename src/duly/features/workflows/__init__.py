"""Workflows. Steps that have the same parents wait in one lane, behind one count of those parents.

A parent counts down as part of its own outcome, which the store accepts once.
"""

from duly.features.workflows.ending import cancel, close_ended
from duly.features.workflows.graph import MOST_STEPS
from duly.features.workflows.records import Flow, FlowState, flow_of, listed, saved, step_id
from duly.features.workflows.status import WorkflowStatus, read, read_steps

__all__ = [
    "MOST_STEPS",
    "Flow",
    "FlowState",
    "WorkflowStatus",
    "cancel",
    "close_ended",
    "flow_of",
    "listed",
    "read",
    "read_steps",
    "saved",
    "step_id",
]
