"""One job."""

from msgspec import Struct

from duly.admin import jobs
from duly.admin.job_details import JobDetails, details
from duly.admin.steps.sending import send_signal
from duly.client.core import Core
from duly.model.errors import InvalidArguments
from duly.web.views.common import CANCEL_REASON, Actions, Params, Views


class JobView(Struct):
    now: float
    job: JobDetails


def _job(core: Core, params: Params) -> JobView:
    before = params["before"] or "0"
    if not (before.isdecimal() and len(before) < 10):
        raise InvalidArguments(f"before must be a step's number, not {before!r:.60}.")
    stored = jobs.get_job_or_record(core, params["id"])
    job = details(core, stored, limit=20_000, before=int(before))
    job.history.reverse()  # This API leads with the latest failure.
    return JobView(core.store.now(), job)


VIEWS: Views = {"/jobs/{id}": ("job", _job)}
ACTIONS: Actions = {
    "/jobs/{id}/cancel": lambda core, p: jobs.cancel_job(
        core, p["id"], p["reason"] or CANCEL_REASON
    ),
    "/jobs/{id}/run": lambda core, p: jobs.run_now(core, p["id"]),
    "/jobs/{id}/send": lambda core, p: send_signal(core, p["id"], p["name"], p["value"] or None),
}
