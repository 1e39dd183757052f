"""The children of one gather: how many are in each state, and a few to look at."""

from collections import Counter
from itertools import islice

from msgspec import Struct

from duly.admin.workflows.reading import StepSearch
from duly.features.workflows import step_id
from duly.model.jobs import State, StoredJob
from duly.model.steps import Saved
from duly.stores.protocol import Store

_LISTED = 10
_WORST_FIRST = tuple(
    map(State, ("dead", "cancelled", "unknown", "running", "ready", "scheduled", "blocked", "done"))
)


class Child(Struct):
    id: str
    job: str | None  # None once the parent has its result.
    state: State


class Children(Struct):
    total: int
    counts: dict[str, int]  # By state, the worst first. A deleted child is "unknown".
    first: list[Child]  # Any that are dead or cancelled come first.


def collected(result: Saved) -> Children:
    """For a gather that has its results. Its children may be left only in history."""
    ids = _first_ids(result.flow, result.count)
    counts = {"done": result.count} if result.count else {}
    return Children(result.count, counts, [Child(it, None, State.DONE) for it in ids])


def attached(store: Store, state: Saved) -> Children:
    jobs = store.read(ids) if (ids := _first_ids(state.flow, state.started)) else []
    counts = Counter(job.state for job in jobs)
    if state.started > _LISTED:
        counts = store.count_numbered(f"{state.flow}-", state.started, [*store.stats().queues])
        jobs = [*{job.id: job for job in _failed(store, state.flow, counts) + jobs}.values()]
    counts[State.UNKNOWN] = max(state.started - counts.total(), 0)
    jobs.sort(key=lambda job: _WORST_FIRST.index(job.state))
    return Children(
        state.count,
        {it.value: counts[it] for it in _WORST_FIRST if counts[it]},
        [Child(job.id, job.name[:200], job.state) for job in jobs[:_LISTED]],
    )


def _first_ids(flow: str, count: int) -> list[str]:
    return [step_id(flow, number) for number in range(min(count, _LISTED))]


def _failed(store: Store, flow: str, counts: Counter[State]) -> list[StoredJob]:
    states = [it for it in (State.DEAD, State.CANCELLED) if counts[it]]
    most = min(sum(counts[it] for it in states), _LISTED)
    found = (job for its_flow, job in StepSearch(store, states, flow) if its_flow == flow)
    return [*islice(found, most)]
