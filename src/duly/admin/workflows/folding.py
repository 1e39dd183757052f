"""Folding a workflow's steps into a few nodes, in stages from first to last.

Steps at the same depth are a stage, where those of one name fold into a node. Stages that follow
each other fold too, if their steps are in the same states. So a dead step breaks a chain in three.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from itertools import groupby

from msgspec import Struct

from duly.admin.workflows.steps import TROUBLE, WORST_FIRST, PlacedStep
from duly.features.workflows import step_id

_FEW = 12  # Up to this many steps are not folded, nor this many stages with different names.
_MOST_STAGES, _MOST_ABREAST, _MOST_NAMES, _MOST_NOTABLE = 40, 8, 3, 5

Stage = list[PlacedStep]


class NotableStep(Struct):
    number: int
    id: str
    state: str


class Node(Struct):
    """One step or several, with the id, name and state of the one that is worst off."""

    number: int
    stage: int
    job: str
    jobs: list[str]  # The first few names.
    name_count: int
    id: str
    state: str
    states: dict[str, int]
    first: int  # These two are steps' numbers.
    last: int
    length: int  # How many of its steps come one after another.
    always: bool
    on_failure: bool
    notable: list[NotableStep]  # The first few in each state that needs a look.
    filter: dict[str, str]  # The parameters that list its steps.
    after: list[int] = []


def fold(flow_id: str, steps: list[PlacedStep]) -> list[Node]:
    nodes: list[Node] = []
    node_of: dict[int, int] = {}
    is_small = len(steps) <= _FEW
    for place, stage in enumerate(_stages(steps, is_small)):
        depths = f"{stage[0].depth}-{stage[-1].depth}"
        for chosen, members in _groups(stage, is_small):
            node = _node(flow_id, len(nodes), place, members, {"depth": depths, **chosen})
            node_of |= dict.fromkeys([step.number for step in members], node.number)
            nodes.append(node)
    for number, parents in {(node_of[step.number], step.parents) for step in steps}:
        node = nodes[number]
        earlier = {it for it in map(node_of.__getitem__, parents) if nodes[it].stage < node.stage}
        node.after = sorted({*node.after, *earlier})
    return nodes


def _stages(steps: list[PlacedStep], is_small: bool) -> list[Stage]:
    by_depth = sorted(steps, key=lambda step: step.depth)
    stages = [[*stage] for _, stage in groupby(by_depth, lambda step: step.depth)]
    if not is_small:
        stages = _merged(stages, lambda step: (step.name, step.state))
    if len(stages) > _FEW:
        stages = _merged(stages, lambda step: step.state)
    if len(stages) > _MOST_STAGES:
        stages[_MOST_STAGES:] = [[step for stage in stages[_MOST_STAGES:] for step in stage]]
    return stages


def _merged(stages: list[Stage], trait: Callable[[PlacedStep], Hashable]) -> list[Stage]:
    alike = groupby(stages, lambda stage: set(map(trait, stage)))
    return [[step for stage in some for step in stage] for _, some in alike]


def _groups(stage: Stage, is_small: bool) -> list[tuple[dict[str, str], Stage]]:
    """Those that go side by side, each with the parameters that choose it within its stage."""
    if is_small:
        return [({"step": str(step.number)}, [step]) for step in stage]
    names: dict[str, Stage] = defaultdict(list)
    for step in stage:
        names[step.name].append(step)
    length = stage[-1].depth - stage[0].depth + 1
    # Names that take turns in a chain would seem to run at the same time.
    are_abreast = all(len({it.depth for it in some}) == length for some in names.values())
    if are_abreast and len(names) <= _MOST_ABREAST:
        return [
            ({"job": it} if it else {"state": some[0].state}, some) for it, some in names.items()
        ]
    by_state = {state: [it for it in stage if it.state == state] for state in WORST_FIRST}
    return [({"state": state}, some) for state, some in by_state.items() if some]


def _node(flow_id: str, number: int, stage: int, steps: Stage, chosen: dict[str, str]) -> Node:
    counts, names = Counter(it.state for it in steps), [*dict.fromkeys(it.name for it in steps)]
    states = {state: counts[state] for state in WORST_FIRST if state in counts}
    worst = next(it for it in steps if it.state == next(iter(states)))
    notable = [
        NotableStep(step.number, step_id(flow_id, step.number), state)
        for state in TROUBLE
        if state in states
        for step in [it for it in steps if it.state == state][:_MOST_NOTABLE]
    ]
    return Node(
        number=number,
        stage=stage,
        job=worst.name,
        jobs=names[:_MOST_NAMES],
        name_count=len(names),
        id=step_id(flow_id, worst.number),
        state=worst.state,
        states=states,
        first=min(it.number for it in steps),
        last=max(it.number for it in steps),
        length=len({it.depth for it in steps}),
        always=all(it.always for it in steps),
        on_failure=all(it.on_failure for it in steps),
        notable=notable,
        filter=chosen,
    )
