"""Every step of a workflow in its place, even one that was deleted or not read."""

from collections import defaultdict

from msgspec import Struct

from duly.admin.workflows.reading import DELETED, SKIPPED, Reading
from duly.features.workflows.branching import was_skipped
from duly.model.jobs import Step, StoredJob, meta_of

UNREAD = "unread"
TROUBLE = ("dead", DELETED, "cancelled", "running")
WORST_FIRST = (*TROUBLE, "ready", "scheduled", "blocked", "done", SKIPPED, UNREAD)
Parents = tuple[int, ...]


class PlacedStep(Struct, gc=False):
    number: int
    name: str  # Empty if there is no job.
    state: str
    parents: Parents
    always: bool
    on_failure: bool
    depth: int  # One more than that of its deepest parent.
    job: StoredJob | None


def placed_steps(reading: Reading) -> list[PlacedStep]:
    jobs = {int(job.id.rpartition("-")[2]): job for job in reading.status.jobs}
    known = {number: step for number, job in jobs.items() if (step := meta_of(job).step)}
    total, depths = reading.status.flow.steps, dict[Parents, int]()
    guessed = _guess_parents(known, total) if len(known) < total else {}
    placed: list[PlacedStep] = []
    failure_steps = set(reading.status.flow.on_failure)
    for number in range(total):
        job, step = jobs.get(number), known.get(number)
        parents = tuple(step.parents) if step else guessed[number]
        if parents not in depths:
            depths[parents] = max((placed[it].depth + 1 for it in parents), default=0)
        state = job.state.value if job else DELETED if number < reading.looked else UNREAD
        state = SKIPPED if job and was_skipped(job) else state
        name, on_failure = job.name[:200] if job else "", number in failure_steps
        always, depth = bool(step and step.always) and not on_failure, depths[parents]
        placed.append(PlacedStep(number, name, state, parents, always, on_failure, depth, job))
    return placed


def _guess_parents(known: dict[int, Step], total: int) -> dict[int, Parents]:
    """A step's list of parents goes with it. But each parent still names the join that it fed."""
    joins: dict[int, list[int]] = defaultdict(list)
    for number, step in known.items():
        for join in (*step.joins_on_done, *step.joins_on_end):
            joins[join].append(number)
    lists = {tuple(step.parents) for step in known.values()}
    in_use = {frozenset(parents).intersection(known) for parents in lists}
    unused = sorted((it for it in joins.values() if frozenset(it) not in in_use), key=max)
    siblings: dict[int, int | None] = {}  # For a missing step with a child, another of its parents.
    for parents in lists:
        other = next((it for it in parents if it in known), None)
        siblings |= {it: other for it in parents if it not in known and siblings.get(it) is None}
    guessed: dict[int, Parents] = {}
    for number in (it for it in range(total) if it not in known):
        before, sibling = number - 1, siblings.get(number)
        if unused and max(unused[0]) < number:
            found = unused.pop(0)
        elif sibling is not None:  # It was one of a fan.
            found = known[sibling].parents
        elif before in guessed:  # Several are missing from a chain, or from a fan with no join.
            found = [before] if before not in siblings else [*guessed[before]]
        else:
            found = known[before].parents if number else []
        guessed[number] = tuple(it for it in found if it < number)
    return guessed
