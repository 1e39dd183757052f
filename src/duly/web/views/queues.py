"""The overview, a queue, and the workers."""

from msgspec import Struct

from duly.admin import pools, queues
from duly.admin.overview import QueueReport, list_reports, queue_details
from duly.admin.results import Result
from duly.admin.workers import list_workers
from duly.autoscale.policies.rules import MOST_WORKERS
from duly.client.core import Core
from duly.client.extensions import Alert
from duly.model.errors import InvalidArguments
from duly.observe.alerts.incidents import open_alerts
from duly.web.views.common import Actions, Params, Views, span


class Overview(Struct):
    now: float
    queues: list[QueueReport]
    alerts: list[Alert]


def _overview(core: Core, params: Params) -> Overview:
    stats = core.metrics.stats()
    return Overview(stats.now, list_reports(core, stats), open_alerts(core.store))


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


VIEWS: Views = {
    "/overview": ("overview", _overview),
    "/queues/{queue}": ("queue", lambda core, p: queue_details(core, p["queue"], span(p))),
    "/workers": ("workers", lambda core, _: list_workers(core)),
}
ACTIONS: Actions = {
    "/queues/{queue}/pause": lambda core, p: queues.set_paused(core, p["queue"], True),
    "/queues/{queue}/resume": lambda core, p: queues.set_paused(core, p["queue"], False),
    "/queues/{queue}/bounds": _set_bounds,
}
