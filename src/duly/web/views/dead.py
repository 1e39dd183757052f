"""Dead letters, grouped by what went wrong."""

import re
from collections.abc import Iterator
from typing import Any

from duly.api.core import Core
from duly.model.errors import InvalidArguments
from duly.model.jobs import State, StoredJob, trail_of
from duly.model.signature import digest
from duly.stores.protocol import Stats
from duly.web.views import Params
from duly.web.views.showing import row
from duly.web.views.walking import Budget, walk

_MOST_GROUPS, _EXAMPLES = 50, 5
_PARTICULARS = re.compile(r"'[^']*'|\"[^\"]*\"|\b[\w-]*\d[\w-]*")


def group_of(job: StoredJob) -> str:
    """Errors that differ only in their numbers and quoted values are the same error."""
    kind, _, message = (trail_of(job).error or "")[:200].partition("\n")[0].partition(":")
    shape = f"{job.queue} {job.name} {kind} {_PARTICULARS.sub('_', message)}"
    return digest({"": shape}, None)


def groups(core: Core, params: Params) -> dict[str, Any]:
    stats, looked = core.store.stats(), 0
    counts = _counts(stats, params)
    found: dict[str, list[StoredJob]] = {}
    for queue in counts:
        for job in walk(core.store, queue, State.DEAD, (stats.now, ""), Budget(1 / len(counts))):
            found.setdefault(group_of(job), []).append(job)
            looked += 1
    largest = sorted(found.items(), key=lambda group: -len(group[1]))[:_MOST_GROUPS]
    rows = [
        {"group": key, "count": len(jobs), "latest": [row(job) for job in jobs[:_EXAMPLES]]}
        for key, jobs in largest
    ]
    totals = {"total": sum(counts.values()), "looked": looked, "group_count": len(found)}
    return {"now": stats.now, "until": stats.now, "groups": rows, **totals}


def confirm(core: Core, params: Params) -> dict[str, Any]:
    """How many jobs an action with these parameters would change."""
    until, counts = _until(params), _counts(core.store.stats(), params)
    count, exact, example = 0, True, None
    for queue, total in counts.items():
        budget = Budget(1 / len(counts))
        if params.get("group"):
            jobs = walk(core.store, queue, State.DEAD, (until, ""), budget)
            members = [job for job in jobs if group_of(job) == params["group"]]
            count, example = count + len(members), row(members[0]) if members else example
            exact &= not budget.spent or budget.looked == total
        else:
            newest = walk(core.store, queue, State.DEAD, None, budget)
            older = next((job for job in newest if job.at < until), None)
            count += total - budget.looked + bool(older)
            exact &= bool(older) or budget.looked == total
    return {"count": count, "exact": exact, "until": until, "example": example}


def chosen(core: Core, params: Params) -> Iterator[StoredJob]:
    until, group = _until(params), params.get("group")
    for queue in _counts(core.store.stats(), params):
        jobs = walk(core.store, queue, State.DEAD, (until, ""), None)
        yield from (job for job in jobs if not group or group_of(job) == group)


def _counts(stats: Stats, params: Params) -> dict[str, int]:
    return {
        name: queue.count(State.DEAD)
        for name, queue in sorted(stats.queues.items())
        if queue.count(State.DEAD) and params.get("queue", "") in ("", name)
    }


def _until(params: Params) -> float:
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]+)?", until := params.get("until", "")):
        raise InvalidArguments(
            "Give until= from the list of dead letters, so that those you have not seen are spared."
        )
    return float(until)
