"""Printing a job's steps and signals, and the command that sends it one."""

from collections.abc import Iterator
from typing import Annotated

import typer

from duly.admin.job_details import JobDetails
from duly.admin.steps.sending import send_signal
from duly.admin.steps.showing import StepView
from duly.cli.common import AppFlag, IdArgument, JsonFlag, open_app
from duly.cli.output import local_time, print_result, say
from duly.model.units import plural

_MOST_PRINTED = 100


def send(
    job_id: IdArgument,
    name: Annotated[str, typer.Argument(metavar="NAME", help="As the job's receive() has it.")],
    value: Annotated[
        str | None,
        typer.Argument(metavar="[VALUE]", help="JSON, or else plain text. Without it, null."),
    ] = None,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Send a job a signal. Exits 1 if the job has ended."""
    print_result(send_signal(open_app(app), job_id, name, value), json)


def print_steps(job: JobDetails) -> None:
    if wait := job.awaits:
        until = f", until {local_time(wait.until)}" if wait.until else ""
        say(f"{'awaits':11} {wait}, since {local_time(wait.since)}{until}")
    if steps := job.steps[-_MOST_PRINTED:]:
        _print_heading("Steps", "last", len(steps), len(job.steps), job.step_count)
    for step in steps:
        in_loop = ", in a loop" if step.in_loop else ""
        say(f"{local_time(step.at)}  {step.kind} {step.name!r}{in_loop}: {step.status}")
        for line in _about(step):
            say(f"  {line}")
    if signals := job.signals[:_MOST_PRINTED]:
        _print_heading("Unread signals", "first", len(signals), job.signal_count, job.signal_count)
    for it in signals:
        misfit = " (it does not fit the awaited type)" if it.misfit else ""
        say(f"{local_time(it.sent)}  {it.name!r}: {it.value}{misfit}")


def _print_heading(what: str, end: str, printed: int, known: int, total: int) -> None:
    some = f", the {end} {printed} of {total:,}" if printed < total else ""
    say("")
    say(f"{what}{some}{' (--json has all)' if printed < known else ''}:")


def _about(step: StepView) -> Iterator[str]:
    if step.saved is not None:
        yield f"{'received' if step.kind == 'receive' else 'saved'} {step.saved}"
    if step.error:
        yield f"the job caught {step.error}"
    if step.until and step.saved is None:
        yield f"until {local_time(step.until)}"
    if step.count is not None:
        yield f"{plural(step.count, 'item')} done" + (
            f", up to {step.cursor}" if step.cursor else ""
        )
    if children := step.children:
        counts = ", ".join(f"{count:,} {state}" for state, count in children.counts.items())
        yield f"children: {counts or 'none'}"
        yield from (f"{it.id}  {it.state}  {it.job}" for it in children.first if it.job)
