"""Workers, schedules and limits."""

from typing import Any

import msgspec

from duly.api.core import Core
from duly.flow import schedules
from duly.flow.fleet import QUIET, live_workers, worker_of
from duly.flow.lanes import LIMITED, PERMIT
from duly.flow.ticking import describe
from duly.model.jobs import State
from duly.web.views import Params
from duly.web.views.showing import row
from duly.web.views.walking import Budget, walk

_RUNNING_SHOWN = 10
_SCHEDULES_SHOWN = 50
_PERMITS_COUNTED = 1000


def workers(core: Core, params: Params) -> dict[str, Any]:
    stats, quiet, budget = core.store.stats(), core.store.all_records(QUIET), Budget()
    running: dict[str, list[dict[str, Any]]] = {}
    for owner in stats.owners:
        if owner.alive and owner.held and not budget.spent:
            jobs = sorted(core.store.held_by(owner.id), key=lambda job: job.at)
            budget.spend(jobs)
            running.setdefault(worker_of(owner).name, []).extend(map(row, jobs[:_RUNNING_SHOWN]))
    rows = [
        msgspec.structs.asdict(worker)
        | {"quiet": QUIET + name in quiet, "jobs": running.get(name, [])}
        for name, worker in sorted(live_workers(stats).items())
    ]
    stranded = sum(owner.held for owner in stats.owners if not owner.alive)
    return {"now": stats.now, "workers": rows, "stranded": stranded}


def cron(core: Core, params: Params) -> dict[str, Any]:
    now, after = core.store.now(), params.get("after", "")
    found = [
        it for name, it in schedules.load(core.store, core.definitions).items() if name > after
    ]
    shown = found[:_SCHEDULES_SHOWN]
    return {
        "now": now,
        "schedules": [describe(core.store, schedule, now) for schedule in shown],
        "next": shown[-1].name if len(found) > len(shown) else None,
    }


def limits(core: Core, params: Params) -> dict[str, Any]:
    now = core.store.now()
    heads: dict[str, list[float]] = {}
    queues = {job.queue for job in core.definitions.values() if job.limits}
    for queue in queues:  # From the oldest jobs, since there may be a million lanes.
        for waiting in walk(core.store, queue, State.BLOCKED, None, Budget(0.2 / len(queues))):
            if waiting.lane.startswith(LIMITED):
                heads.setdefault(waiting.name, []).append(waiting.at)
    rows: dict[str, dict[str, Any]] = {}
    for job in {job.name: job for job in core.definitions.values()}.values():
        for limit in job.limits:
            identity = limit.identity(job.name)
            if identity not in rows:
                taken = core.store.records(f"{PERMIT}{identity} ", limit=_PERMITS_COUNTED)
                terms = {"name": limit.name, "count": limit.count, "per": limit.per or None}
                state = {"in_use": len(taken), "capped": len(taken) == _PERMITS_COUNTED}
                rows[identity] = {**terms, "key": limit.key, **state, "jobs": [], "waited": None}
            waits = [now - at for name in job.names for at in heads.get(name, ()) if at <= now]
            rows[identity]["jobs"].append(job.name)
            rows[identity]["waited"] = max([rows[identity]["waited"] or 0, *waits]) or None
    return {"now": now, "limits": list(rows.values())}
