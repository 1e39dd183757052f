"""Commands for workflows."""

from typing import Annotated

import typer

from duly.admin.workflows import details
from duly.admin.workflows.listing import list_workflows
from duly.admin.workflows.reading import DELETED, WorkflowSummary
from duly.cli import output
from duly.cli.common import AppFlag, IdArgument, JsonFlag, LimitFlag, open_app
from duly.cli.output import first_line, print_json, print_result, print_table, say

group = typer.Typer(help="Look workflows up, and cancel them.", no_args_is_help=True)


@group.command("list", epilog="duly flows list --state held")
def list_flows(
    state: Annotated[str, typer.Option(help="held, running, failed, cancelled or done.")] = "",
    name: Annotated[str, typer.Option(help="Only those whose names contain this.")] = "",
    limit: LimitFlag = None,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """List workflows: the held first, or with --json the oldest."""
    count = output.row_limit(limit, json)
    page = list_workflows(open_app(app), count, state, name, is_thorough=True, by_age=json)
    if page.next:
        output.warn_truncated(len(page.flows))
    output.print_list(page.flows, json, "No workflows.", _cells)


def _cells(flow: WorkflowSummary) -> dict[str, object]:
    cells = {column: getattr(flow, column) for column in ("id", "name", "state", "done", "total")}
    step = flow.holder or flow.failed_by
    why = f"{step.state} {first_line(step.error, 60)}" if step else ""
    return cells | {"held by": " ".join(flow.held_by[:3]), "why": why}


@group.command(epilog="duly flows show 01k2f3g4h5j6k7m8n9p0qr")
def show(flow_id: IdArgument, app: AppFlag = None, json: JsonFlag = False) -> None:
    """Show a workflow's steps, and which of them hold it."""
    flow = details.details(open_app(app), flow_id)
    if json:
        print_json(flow)
        return
    state = "has failed" if flow.state == "failed" else f"is {flow.state}"
    skipped = f", and {flow.skipped:,} skipped" if flow.skipped else ""
    say(f"{flow.name} {state}: {flow.done:,} of {flow.total:,} steps are done{skipped}.")
    if cause := flow.failed_by:
        why = f": {first_line(cause.error).rstrip('.')}" if cause.error else ""
        say(f"It failed at {cause.id}, which is {cause.state}{why}.")
        say("To try again, start a new workflow, with a new key if it had one.")
    if flow.held_by:
        say(f"Held by {', '.join(flow.held_by[:10])}. Retry what is dead, or cancel it.")
    table = [
        [it.id, it.job + " (on failure)" * it.on_failure, it.state, first_line(it.error)]
        for it in flow.steps
    ]
    table += [[step_id, "", DELETED, ""] for step_id in flow.deleted]
    print_table(("id", "job", "state", "last error"), sorted(table))


@group.command(epilog="duly flows cancel 01k2f3g4h5j6k7m8n9p0qr")
def cancel(
    flow_id: IdArgument,
    reason: Annotated[str, typer.Option(help="Kept with each step.")] = "cancelled by hand",
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Cancel every step of a workflow that is not done."""
    print_result(details.cancel(open_app(app), flow_id, reason), json)
