"""Statistics, cron, limits and workflows."""

from duly.admin import cron, statistics, workflows
from duly.admin.limits import list_limits
from duly.admin.pagination import ScanLimit
from duly.web.views.common import CANCEL_REASON, Actions, Views, span

VIEWS: Views = {
    "/stats": ("stats", lambda core, p: statistics.report(core, span(p), only=p["queue"] or None)),
    "/cron": ("cron", lambda core, p: cron.list_schedules(core, p["after"], limit=50)),
    "/limits": ("limits", lambda core, _: list_limits(core)),
    "/flows": (
        "flows",
        lambda core, p: workflows.list_workflows(core, 30, p["after"], ScanLimit()),
    ),
    "/flows/{id}": ("flow", lambda core, p: workflows.graph(core, p["id"])),
}
ACTIONS: Actions = {
    "/cron/run": lambda core, p: cron.run_now(core, p["name"]),
    "/cron/enable": lambda core, p: cron.set_enabled(core, p["name"], True),
    "/cron/disable": lambda core, p: cron.set_enabled(core, p["name"], False),
    "/flows/{id}/cancel": lambda core, p: workflows.cancel(core, p["id"], CANCEL_REASON),
}
