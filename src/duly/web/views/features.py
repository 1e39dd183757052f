"""Statistics, cron, limits and workflows."""

from duly.admin import cron, statistics
from duly.admin.limits.listing import list_limits
from duly.admin.limits.waiting import waiting_jobs
from duly.admin.workflows.details import cancel
from duly.admin.workflows.listing import list_workflows
from duly.admin.workflows.page import StepFilter, WorkflowGraph, graph
from duly.client.core import Core
from duly.web.views.common import CANCEL_REASON, Actions, Params, Views, span


def _statistics(core: Core, params: Params) -> statistics.Report:
    found = statistics.report(core, span(params), only=params["queue"] or None)
    return statistics.in_order(found, params["sort"])


def _workflow(core: Core, params: Params) -> WorkflowGraph:
    chosen = StepFilter(*(params[name] for name in StepFilter.__struct_fields__))
    return graph(core, params["id"], chosen, params["after"])


VIEWS: Views = {
    "/stats": ("stats", _statistics),
    "/cron": ("cron", lambda core, p: cron.list_schedules(core, p["after"], limit=50)),
    "/limits": ("limits", lambda core, p: list_limits(core, p["limit"], p["q"], p["after"])),
    "/limits/waiting": (
        "limit",
        lambda core, p: waiting_jobs(core, p["limit"], p["key"], p["after"]),
    ),
    "/flows": (
        "flows",
        lambda core, p: list_workflows(core, 30, p["state"], p["name"], p["after"]),
    ),
    "/flows/{id}": ("flow", _workflow),
}
ACTIONS: Actions = {
    "/cron/run": lambda core, p: cron.run_now(core, p["name"]),
    "/cron/enable": lambda core, p: cron.set_enabled(core, p["name"], True),
    "/cron/disable": lambda core, p: cron.set_enabled(core, p["name"], False),
    "/flows/{id}/cancel": lambda core, p: cancel(core, p["id"], CANCEL_REASON),
}
