"""A workflow as it is built: its steps, the joins that they wait in, and its first records."""

from collections.abc import Collection, Sequence
from typing import Literal

from duly.features.workflows.records import Flow, saved, step_id
from duly.model.changes import Put
from duly.model.errors import InvalidArguments
from duly.model.finalizers import FIRST_FAILURE_JOIN, join_key
from duly.model.ids import new_id
from duly.model.jobs import Step

MOST_STEPS = 12_000  # They start in one write, which a busy server must finish within 5 s.
MOST_EDGES = 1_000_000
MOST_JOINS = 2000  # For any one parent.
# Ends the lane of a join's failure steps. With the join's own name, its count would release them.
FAILURE_LANE = "/failure"
_MOST_QUEUES = 100

Trigger = Literal["success", "always", "failure"]


class Graph:
    """A step can only name earlier ones as its parents, so there is never a cycle."""

    def __init__(self) -> None:
        self.id = new_id()
        self.steps: list[Step] = []
        self.lanes: list[str] = []
        self._on_failure: list[int] = []
        self._joins: dict[tuple[frozenset[int], Trigger, bool], int] = {}
        self._edges = 0

    def add(self, parents: Sequence[int], trigger: Trigger, limited: bool) -> str:
        join = frozenset(parents), trigger, limited
        is_new = bool(parents) and join not in self._joins
        steps = [self.steps[number] for number in join[0]] if is_new else []
        fullest = max((len(s.joins_on_done) + len(s.joins_on_end) for s in steps), default=0)
        for count, most, what in (
            (len(self.steps) + 1, MOST_STEPS, "steps"),
            (self._edges + len(parents), MOST_EDGES, "links between steps"),
            (fullest + 1, MOST_JOINS, "different after= lists that name the same step"),
        ):
            if count > most:
                raise InvalidArguments(
                    f"A workflow may have {most:,} {what}. Split it, or let a step do more."
                )
        if is_new and trigger == "failure":
            self._joins[join] = FIRST_FAILURE_JOIN + len(self._joins)
        elif is_new:
            self._joins[join] = ~len(self._joins) if limited else len(self._joins)
        always = trigger != "success"
        for parent in steps:
            (parent.joins_on_end if always else parent.joins_on_done).append(self._joins[join])
        self._edges += len(parents)
        self.lanes.append(join_key(self.id, self._joins[join]) if parents else "")
        if trigger == "failure":
            self.lanes[-1] += FAILURE_LANE
            for step in () if self._on_failure else self.steps:
                step.watched = True
            self._on_failure.append(len(self.steps))
        self.steps.append(Step(self.id, list(parents), always, watched=bool(self._on_failure)))
        return step_id(self.id, len(self.steps) - 1)

    def records(self, name: str, keep: float, queues: Collection[str]) -> list[Put]:
        counts = {join_key(self.id, n): len(parents) for (parents, *_), n in self._joins.items()}
        counts[join_key(self.id, "all")] = len(self.steps)
        flow = Flow(name, len(self.steps), keep)
        flow.queues = sorted(queues) if len(queues) <= _MOST_QUEUES else []
        if self._on_failure:
            branch = self._failure_branch()
            tidying = branch | {number for number, step in enumerate(self.steps) if step.always}
            flow.on_failure, flow.failure_branch = self._on_failure, sorted(branch)
            flow.retryable = sorted(tidying - self._guarded())
        return [saved(self.id, flow), *(Put(key, str(count)) for key, count in counts.items())]

    def _failure_branch(self) -> set[int]:
        branch = set(self._on_failure)
        for number, step in enumerate(self.steps):
            if not (step.always or branch.isdisjoint(step.parents)):
                branch.add(number)
        return branch

    def _guarded(self) -> set[int]:
        """The steps whose failure would set off a failure step."""
        guarded = {parent for number in self._on_failure for parent in self.steps[number].parents}
        for number in reversed(range(len(self.steps))):
            if number in guarded and not self.steps[number].always:
                guarded.update(self.steps[number].parents)
        return guarded
