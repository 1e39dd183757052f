"""The command that shows one job."""

from typing import Annotated

import msgspec
import typer

from duly.admin import jobs
from duly.admin.job_details import JobDetails, details
from duly.admin.timeline import Event
from duly.cli.common import AppFlag, IdArgument, JsonFlag, open_app
from duly.cli.output import local_time, print_json, say
from duly.cli.steps import print_steps
from duly.model.jobs import ENDED
from duly.model.units import spell

# The timeline has these, or else they are only for programs.
_NOT_LISTED = {"traceback", "history", "payload_base64", "timeline", "reach", "origin", "context"}
_NOT_LISTED |= {"is_stored", "arguments_cut", "awaits", "signals", "signal_count"}
_NOT_LISTED |= {"steps", "step_count", "steps_complete", "earlier_steps"}
_TIMES = {"enqueued", "due", "since"}


def show(
    job_id: IdArgument,
    show_secrets: Annotated[bool, typer.Option("--show-secrets", help="Mask nothing.")] = False,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Show a job's state, arguments, steps and timeline, even after it has ended."""
    core = open_app(app)
    job = details(core, jobs.get_job_or_record(core, job_id), show_secrets=show_secrets)
    if json:
        print_json(job)
        return
    for key, value in msgspec.structs.asdict(job).items():
        is_past = (key == "due" and job.state in ENDED) or (key == "error" and job.state == "done")
        if value not in (None, msgspec.UNSET, {}) and key not in _NOT_LISTED and not is_past:
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            say(f"{key:11} {local_time(value) if key in _TIMES else text}")
    print_steps(job)
    say("")
    for event in job.timeline:
        _print_event(job, event)
    say("")
    if not job.is_stored:
        cut = " and cut to about 1 kB" if job.arguments_cut else ""
        say(f"This is its record in history, whose arguments were masked{cut} as it was stored.")
    say(job.reach.message)


def _print_event(job: JobDetails, event: Event) -> None:
    say(f"{local_time(event.at)}  {_headline(job, event)}")
    if failure := (event.traceback or "").rstrip() or event.error:
        say(failure)
    if event.logs:
        say("Its last log lines:")
    for line in event.logs:
        say(f"  {local_time(line.at)}  {line.level} {line.logger}: {line.message}")


def _headline(job: JobDetails, event: Event) -> str:
    if event.event == "enqueued":
        source = f" ({job.origin['id']})" if job.origin and job.origin["id"] else ""
        return f"enqueued by {event.detail}{source}"
    if event.event != "attempt":
        return f"{event.event}: {event.detail}" if event.detail else event.event
    text = f"attempt {event.attempt}" if event.attempt else "attempt"
    text += f" on {event.worker}: {event.outcome}" if event.worker else f": {event.outcome}"
    if event.wait is None:
        return text
    ran = "" if event.runtime is None else f", ran {spell(event.runtime)}"
    return f"{text} (waited {spell(event.wait)}{ran})"
