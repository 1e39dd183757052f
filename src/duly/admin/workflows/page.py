"""One workflow for a page: what holds it, its folded graph, and a page of its steps."""

import re
from collections import Counter
from typing import Any

from msgspec import Struct

from duly.admin.pagination import offset_in
from duly.admin.redaction import Redactor
from duly.admin.workflows.folding import Node, fold
from duly.admin.workflows.reading import (
    SKIPPED,
    Holder,
    StepReader,
    StepSearch,
    WorkflowSummary,
    get_flow,
    holder,
    holders_of,
    summarize,
)
from duly.admin.workflows.steps import WORST_FIRST, PlacedStep, placed_steps
from duly.client.core import Core
from duly.features.workflows import step_id
from duly.model.errors import InvalidArguments
from duly.model.jobs import State, meta_of

_ROWS, _MOST_HOLDERS = 25, 10


class StepFilter(Struct):
    """An empty field matches all."""

    state: str = ""
    job: str = ""
    depth: str = ""  # A range, such as 3-7.
    step: str = ""


class StepRow(Holder):
    number: int
    arguments: Any = None
    since: float | None = None
    queue: str | None = None
    attempts: int | None = None


class WorkflowGraph(Struct):
    now: float
    flow: WorkflowSummary
    looked: int  # How many steps were read.
    held_by: list[StepRow]  # The first few.
    nodes: list[Node]
    node_count: int
    states: dict[str, int]  # Of the steps that match the rest of the filter.
    matching: int
    steps: list[StepRow]
    next: str | None


def graph(core: Core, flow_id: str, chosen: StepFilter, after: str = "") -> WorkflowGraph:
    store, start = core.store, offset_in(after)
    reading = StepReader(store, is_bounded=True).read(flow_id, get_flow(store, flow_id))
    if not reading.is_whole:
        search = StepSearch(store, [State.DEAD, State.RUNNING, State.CANCELLED], flow_id)
        reading.add([job for its_flow, job in search if its_flow == flow_id])
    steps = placed_steps(reading)
    nodes, within = fold(flow_id, steps), _matching(steps, chosen)
    counts = Counter(step.state for step in within)
    states = {state: counts[state] for state in WORST_FIRST if state in counts}
    listed = [
        it for state in states if chosen.state in ("", state) for it in within if it.state == state
    ]
    holders = [steps[int(it.id.rpartition("-")[2])] for it in holders_of(reading, _MOST_HOLDERS)]
    return WorkflowGraph(
        now=store.now(),
        flow=summarize(store, reading),
        looked=reading.looked,
        held_by=[_row(flow_id, step) for step in holders],
        nodes=nodes,
        node_count=len(nodes),
        states=states,
        matching=len(listed),
        steps=[_row(flow_id, step) for step in listed[start : start + _ROWS]],
        next=str(start + _ROWS) if len(listed) > start + _ROWS else None,
    )


def _matching(steps: list[PlacedStep], chosen: StepFilter) -> list[PlacedStep]:
    """By all but the state."""
    if chosen.state and chosen.state not in WORST_FIRST:
        raise InvalidArguments(f"No step is {chosen.state:.60}. Try {', '.join(WORST_FIRST)}.")
    if not (span := re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", chosen.depth or f"0-{len(steps)}")):
        raise InvalidArguments("depth= must be a range, such as 3-7.")
    depths = range(int(span[1]), int(span[2]) + 1)
    return [
        it
        for it in steps
        if it.depth in depths
        and chosen.job in ("", it.name)
        and chosen.step in ("", str(it.number))
    ]


def _row(flow_id: str, step: PlacedStep) -> StepRow:
    if not (job := step.job):
        return StepRow(step_id(flow_id, step.number), None, step.state, None, step.number)
    shown = holder(job)
    return StepRow(
        id=job.id,
        job=shown.job,
        state=step.state,
        error=None if step.state == SKIPPED else shown.error,
        number=step.number,
        arguments=Redactor(job).json(job.payload, 120),
        since=job.at,
        queue=job.queue,
        attempts=meta_of(job).attempts,
    )
