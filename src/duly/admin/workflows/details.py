"""A workflow with all of its steps, and cancelling one."""

from msgspec.structs import asdict

from duly.admin.blocked.reasons import Explainer
from duly.admin.job_details import JobSummary, summary
from duly.admin.jobs import Cancelled
from duly.admin.workflows.reading import StepReader, WorkflowSummary, get_flow, summarize
from duly.client import notices
from duly.client.core import Core
from duly.features import workflows
from duly.features.workflows import step_id
from duly.model.errors import Error
from duly.model.jobs import meta_of


class StepSummary(JobSummary):
    after: list[str]
    on_failure: bool


class WorkflowDetails(WorkflowSummary):
    steps: list[StepSummary]
    deleted: list[str]  # The ids of the steps that are missing from those.


def details(core: Core, flow_id: str) -> WorkflowDetails:
    flow = get_flow(core.store, flow_id)
    reading = StepReader(core.store, is_bounded=False).read(flow_id, flow)
    steps, reason = [], Explainer(core, is_thorough=True).reason
    failure_steps = {step_id(flow_id, number) for number in flow.on_failure}
    for job in reading.status.jobs:
        step = meta_of(job).step
        after = [step_id(flow_id, number) for number in (step.parents if step else ())]
        fields = asdict(summary(job, reason(job)))
        steps.append(StepSummary(**fields, after=after, on_failure=job.id in failure_steps))
    deleted = {step_id(flow_id, number) for number in range(flow.steps)} - {it.id for it in steps}
    found = asdict(summarize(core.store, reading))
    return WorkflowDetails(**found, steps=steps, deleted=sorted(deleted))


def cancel(core: Core, flow_id: str, reason: str) -> Cancelled:
    get_flow(core.store, flow_id)
    if not workflows.cancel(core.store, flow_id, reason):
        raise Error(f"Workflow {flow_id} has already ended, so there is nothing to cancel.")
    notices.after_cancel(core, flow_id)
    return Cancelled(f"Cancelled workflow {flow_id}.", flow_id)
