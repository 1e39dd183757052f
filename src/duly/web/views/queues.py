"""The overview, a queue, and the workers."""

from msgspec import Struct
from msgspec.structs import asdict

from duly.admin import pools, queues
from duly.admin.dead_letters import browsing
from duly.admin.overview import QueueReport, list_reports, queue_details
from duly.admin.results import InvalidField, Result
from duly.admin.workers import list_workers
from duly.autoscale.policies.rules import MOST_WORKERS
from duly.client.core import Core
from duly.client.extensions import Alert
from duly.model.queues import Pool
from duly.observe.alerts.current import current_alerts
from duly.web.views.common import Actions, Params, Views, span


class Overview(Struct):
    now: float
    queues: list[QueueReport]
    alerts: list[Alert]
    unwatched_alerts: list[Alert]
    watched: bool


def _overview(core: Core, params: Params) -> Overview:
    stats = core.metrics.stats()
    if core.system.has_jobs:
        browsing.read_ahead(core, stats)
    return Overview(stats.now, list_reports(core, stats), **asdict(current_alerts(core, stats)))


def _pool(core: Core, params: Params) -> Pool:
    queues.check_queue(core, params["queue"])
    return core.catalog.pool_of(params["queue"])


def _set_bounds(core: Core, params: Params) -> Result:
    """A bound that is left out stays as it is, and an empty one goes back to the code's.

    A form sends both, each beside the value that it showed. One that still has it was left alone.
    """
    pool, wanted = _pool(core, params), dict[str, int | None]()
    for bound in ("min", "max"):
        if bound in params and (text := params[bound].strip()) != params.get(f"shown_{bound}"):
            if text and not (text.isascii() and text.isdecimal() and int(text) <= MOST_WORKERS):
                rule = f"must be a whole number from 0 to {MOST_WORKERS:,}"
                raise InvalidField(bound, f"{bound} {rule}.")
            wanted[bound] = int(text) if text else None
    return pools.set_bounds(core, pool, wanted)


VIEWS: Views = {
    "/overview": ("overview", _overview),
    "/queues/{queue}": ("queue", lambda core, p: queue_details(core, p["queue"], span(p))),
    "/workers": ("workers", lambda core, _: list_workers(core)),
}
ACTIONS: Actions = {
    "/queues/{queue}/pause": lambda core, p: queues.set_paused(core, p["queue"], True),
    "/queues/{queue}/resume": lambda core, p: queues.set_paused(core, p["queue"], False),
    "/queues/{queue}/bounds": _set_bounds,
    "/queues/{queue}/reset-bounds": lambda core, p: pools.reset_bounds(core, _pool(core, p)),
}
