"""One job."""

from msgspec import Struct

from duly.admin import jobs
from duly.admin.job_details import JobDetails, details
from duly.client.core import Core
from duly.web.views.common import CANCEL_REASON, Actions, Params, Views


class JobView(Struct):
    now: float
    job: JobDetails


def _job(core: Core, params: Params) -> JobView:
    job = details(core, jobs.get_job_or_record(core, params["id"]), limit=20_000)
    job.history.reverse()  # This API leads with the latest failure.
    return JobView(core.store.now(), job)


VIEWS: Views = {"/jobs/{id}": ("job", _job)}
ACTIONS: Actions = {
    "/jobs/{id}/cancel": lambda core, p: jobs.cancel_job(
        core, p["id"], p["reason"] or CANCEL_REASON
    ),
    "/jobs/{id}/run": lambda core, p: jobs.run_now(core, p["id"]),
}
