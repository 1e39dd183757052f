"""Commands for the dead letters."""

import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from duly.api.core import Core
from duly.cli import jobs, records
from duly.cli.common import (
    AppFlag,
    JobFlag,
    JsonFlag,
    LimitFlag,
    QueueFlag,
    YesFlag,
    find_jobs,
    known_job,
    open_app,
)
from duly.cli.output import counted, first_line, print_json, print_table, progress, say
from duly.flow import control
from duly.model.errors import Error, InvalidArguments
from duly.model.jobs import State, StoredJob
from duly.model.units import plural

group = typer.Typer(help="Jobs that failed for good.", no_args_is_help=True)
IdsArgument = Annotated[list[str] | None, typer.Argument(metavar="[ID]...")]
AllFlag = Annotated[bool, typer.Option("--all", help="Every dead letter.")]


@group.command("list")
def list_dead(
    queue: QueueFlag = None,
    job: JobFlag = None,
    limit: LimitFlag = None,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """List dead letters by queue, oldest first."""
    core = open_app(app)
    rows = records.listed(find_jobs(core, [State.DEAD], queue, job), limit, json)
    if json:
        print_json(rows)
    elif not rows:
        say("No dead letters.")
    else:
        columns = ("id", "job", "queue", "attempts", "crashes")
        table = [[*(row[column] for column in columns), first_line(row["error"])] for row in rows]
        print_table((*columns, "error"), table, numeric=("attempts", "crashes"))


group.command(help="Show a dead letter's arguments, errors and tracebacks.")(jobs.show)


@group.command()
def retry(
    ids: IdsArgument = None,
    queue: QueueFlag = None,
    job: JobFlag = None,
    every: AllFlag = False,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Run dead letters again, with a fresh set of attempts."""
    core = open_app(app)
    chosen = _chosen(core, ids, queue, job, every)
    with progress("Retrying") as show:
        count = control.retry_dead(core.store, counted(chosen, show))
    if json:
        print_json({"retried": count})
    else:
        say(f"Retried {plural(count, 'job')}.")


@group.command()
def purge(
    ids: IdsArgument = None,
    queue: QueueFlag = None,
    job: JobFlag = None,
    every: AllFlag = False,
    yes: YesFlag = False,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Delete dead letters for good."""
    core = open_app(app)
    chosen = _chosen(core, ids, queue, job, every)
    if not ids and not yes and sys.stdin.isatty():
        chosen = list(chosen)  # Jobs that die while the question stands are spared.
        typer.confirm(f"Delete {plural(len(chosen), 'dead letter')}?", abort=True, err=True)
    with progress("Purging") as show:
        count = control.purge_dead(core.store, counted(chosen, show))
    if json:
        print_json({"purged": count})
    else:
        say(f"Purged {plural(count, 'job')}.")


def _chosen(
    core: Core, ids: list[str] | None, queue: str | None, name: str | None, every: bool
) -> Iterable[StoredJob]:
    if bool(ids) == bool(queue or name or every):
        raise InvalidArguments(
            "Say which dead letters: give their ids, or else --queue, --job or --all."
        )
    if not ids:
        return find_jobs(core, [State.DEAD], queue, name)
    found = [known_job(core, job_id) for job_id in ids]
    for job in found:
        if job.state is not State.DEAD:
            raise Error(f"Job {job.id} is {job.state}, not dead, so nothing was changed.")
    return found
