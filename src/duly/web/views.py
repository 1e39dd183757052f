"""Each route's query or action in `duly.admin`, and how its parameters are read."""

import re
from collections.abc import Callable, Mapping

from msgspec import Struct

from duly.admin import cron, jobs, pools, queues, statistics, workflows
from duly.admin.dead_letters.actions import Action, Filter, change_by_id
from duly.admin.dead_letters.confirmations import change_confirmed, confirm, list_groups
from duly.admin.job_details import JobDetails, details
from duly.admin.limits import list_limits
from duly.admin.overview import QueueReport, list_reports, queue_details
from duly.admin.pagination import ScanLimit
from duly.admin.results import Result
from duly.admin.search import search
from duly.admin.workers import list_workers
from duly.autoscale.policies.rules import MOST_WORKERS
from duly.client.core import Core
from duly.client.extensions import Alert
from duly.model.errors import InvalidArguments
from duly.model.units import positive_seconds
from duly.observe.alerts.incidents import open_alerts

Params = Mapping[str, str]  # One that was not given reads as "".
View = Callable[[Core, Params], Struct]
Change = Callable[[Core, Params], Result]
_REASON = "cancelled from the dashboard"


class Overview(Struct):
    now: float
    queues: list[QueueReport]
    alerts: list[Alert]


class JobView(Struct):
    now: float
    job: JobDetails


def _overview(core: Core, params: Params) -> Overview:
    stats = core.metrics.stats()
    return Overview(stats.now, list_reports(core, stats), open_alerts(core.store))


def _job(core: Core, params: Params) -> JobView:
    job = details(core, jobs.get_job(core, params["id"]), limit=20_000)
    job.history.reverse()  # The page leads with the latest failure.
    return JobView(core.store.now(), job)


def _set_bounds(core: Core, params: Params) -> Result:
    """A bound that is left out stays as it is, and an empty one goes back to the code's."""
    queues.check_queue(core, params["queue"])
    pool = core.catalog.pool_of(params["queue"])
    override = pools.policy_of(core, pool).overridden
    for bound in {"min", "max"} & set(params):
        text = params[bound].strip()
        if text and not (text.isascii() and text.isdecimal() and int(text) <= MOST_WORKERS):
            raise InvalidArguments(f"{bound} must be a whole number from 0 to {MOST_WORKERS:,}.")
        setattr(override, bound, int(text) if text else None)
    return pools.set_override(core, pool, override)


def _change_dead(action: Action) -> Change:
    return lambda core, p: change_confirmed(core, action, _dead_filter(p), p["fingerprint"])


def _dead_filter(params: Params) -> Filter:
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]+)?", until := params["until"]):
        raise InvalidArguments(
            "Give until= from the list of dead letters, so that those you have not seen are spared."
        )
    return Filter(params["queue"] or None, group=params["group"] or None, until=float(until))


def _span(params: Params) -> float:
    return positive_seconds(params["since"] or "1h", "since")


# By path, the page's template and its data.
VIEWS: dict[str, tuple[str, View]] = {
    "/overview": ("overview", _overview),
    "/queues/{queue}": ("queue", lambda core, p: queue_details(core, p["queue"], _span(p))),
    "/stats": ("stats", lambda core, p: statistics.report(core, _span(p), only=p["queue"] or None)),
    "/jobs": ("jobs", lambda core, p: search(core, p["q"], p["state"], p["queue"], p["after"])),
    "/jobs/{id}": ("job", _job),
    "/dead": ("dead", lambda core, p: list_groups(core, p["queue"] or None)),
    "/dead/confirm": ("confirm", lambda core, p: confirm(core, _dead_filter(p))),
    "/workers": ("workers", lambda core, _: list_workers(core)),
    "/cron": ("cron", lambda core, p: cron.list_schedules(core, p["after"], limit=50)),
    "/limits": ("limits", lambda core, _: list_limits(core)),
    "/flows": (
        "flows",
        lambda core, p: workflows.list_workflows(core, 30, p["after"], ScanLimit()),
    ),
    "/flows/{id}": ("flow", lambda core, p: workflows.graph(core, p["id"])),
}
# Those that need only a system's metrics. Sidekiq's and Celery's queue names may have slashes.
METRICS_VIEWS = {
    "/overview": VIEWS["/overview"],
    "/queues/{queue:path}": VIEWS["/queues/{queue}"],
    "/workers": VIEWS["/workers"],
}
ACTIONS: dict[str, Change] = {
    "/queues/{queue}/pause": lambda core, p: queues.set_paused(core, p["queue"], True),
    "/queues/{queue}/resume": lambda core, p: queues.set_paused(core, p["queue"], False),
    "/queues/{queue}/bounds": _set_bounds,
    "/jobs/{id}/cancel": lambda core, p: jobs.cancel_job(core, p["id"], p["reason"] or _REASON),
    "/jobs/{id}/run": lambda core, p: jobs.run_now(core, p["id"]),
    "/jobs/{id}/retry": lambda core, p: change_by_id(core, "retry", [p["id"]]),
    "/jobs/{id}/delete": lambda core, p: change_by_id(core, "delete", [p["id"]]),
    "/dead/retry": _change_dead("retry"),
    "/dead/delete": _change_dead("delete"),
    "/cron/run": lambda core, p: cron.run_now(core, p["name"]),
    "/cron/enable": lambda core, p: cron.set_enabled(core, p["name"], True),
    "/cron/disable": lambda core, p: cron.set_enabled(core, p["name"], False),
    "/flows/{id}/cancel": lambda core, p: workflows.cancel(core, p["id"], _REASON),
}
