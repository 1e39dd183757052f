"""Commands for the dead letters."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from duly.admin.dead_letters.actions import Action, Changed, Filter, Selection, change, change_by_id
from duly.admin.dead_letters.groups import Cause, Group, grouped
from duly.admin.job_details import JobSummary, summary
from duly.cli import jobs, output
from duly.cli.common import AppFlag, JobFlag, JsonFlag, LimitFlag, QueueFlag, YesFlag, open_app
from duly.cli.output import counted, first_line, progress, report, warn
from duly.client.core import Core
from duly.model.errors import InvalidArguments
from duly.model.units import plural
from duly.runtime.log_formats import printable

group = typer.Typer(help="Jobs that failed for good.", no_args_is_help=True)
IdsArgument = Annotated[list[str] | None, typer.Argument(metavar="[ID]...")]
AllFlag = Annotated[bool, typer.Option("--all", help="Every dead letter.")]
ErrorFlag = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Only jobs whose last error contains this.")
]
_MOST_GROUPS, _MOST_MESSAGES, _FEWEST_MESSAGES = 500, 20, 3


@group.command("list", epilog="duly dead list --queue within_5_minutes")
def list_dead(
    queue: QueueFlag = None,
    job: JobFlag = None,
    error: ErrorFlag = None,
    limit: LimitFlag = None,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """List dead letters by queue, oldest first."""
    found = Filter(queue, job, error).find(open_app(app))
    rows = output.first(map(summary, found), output.row_limit(limit, json))
    output.print_list(rows, json, "No dead letters.", _cells)


def _cells(job: JobSummary) -> dict[str, object]:
    cells = {name: getattr(job, name) for name in ("id", "job", "queue", "attempts", "crashes")}
    return cells | {"error": first_line(job.error)}


def _command(action: Action, doing: str, done: str) -> Callable[..., None]:
    """`retry` and `purge` take the same flags."""

    def command(
        ids: IdsArgument = None,
        queue: QueueFlag = None,
        job: JobFlag = None,
        error: ErrorFlag = None,
        every: AllFlag = False,
        yes: YesFlag = False,
        app: AppFlag = None,
        json: JsonFlag = False,
    ) -> None:
        core = open_app(app)
        if bool(ids) == bool(queue or job or error or every):
            raise InvalidArguments(
                "Say which dead letters: give their ids, or else --queue, --job, --error or --all."
            )
        if ids:
            result = change_by_id(core, action, ids)
        else:
            result = _change_matching(core, action, Filter(queue, job, error), doing, yes)
        if result.skipped:
            warn(f"left alone: {result.skipped:,} that had changed since they were chosen.")
        report({done: result.count}, f"{done.title()} {plural(result.count, 'job')}.", json)

    return command


group.command(
    help="Show a dead letter's arguments, errors and tracebacks.",
    epilog="duly dead show 01k2f3g4h5j6k7m8n9p0qr",
)(jobs.show)
group.command(
    "retry",
    help="Run dead letters again, with a fresh set of attempts.",
    epilog="duly dead retry --job tasks.welcome --error 'HTTP 503'",
)(_command("retry", "Retrying", "retried"))
group.command("purge", help="Delete dead letters for good.", epilog="duly dead purge --all --yes")(
    _command("delete", "Purging", "purged")
)


def _change_matching(core: Core, action: Action, only: Filter, doing: str, yes: bool) -> Changed:
    causes = None if yes else Counter[Cause]()
    with progress("Counting") as show:
        selection = Selection(counted(only.find(core), show), causes)
    if causes:
        typer.echo(printable("\n".join(_summary(grouped(causes)))), err=True)
        if sys.stdin.isatty():
            count = plural(len(selection), "dead letter")
            typer.confirm(f"{action.title()} {count}?", abort=True, err=True)
    with progress(doing) as show:
        unchanged = counted(selection.unchanged(core.store, only.queue), show)
        return change(core.store, action, unchanged, len(selection))


def _summary(groups: list[Group]) -> Iterator[str]:
    def line(count: int, text: str) -> str:
        return f"{count:>9,}  {' '.join(text.split())}"

    for each in groups[:_MOST_GROUPS]:
        label = each.label or "No error was recorded"
        yield line(each.size, f"{label} ({each.job} on {each.queue})")
        if len(each.causes) > 1:
            most = max(_FEWEST_MESSAGES, _MOST_MESSAGES // len(groups))
            yield from (f"    {line(count, cause.error)}" for cause, count in each.causes[:most])
            if rest := each.causes[most:]:
                others = f"with {plural(len(rest), 'other message')} of this form"
                yield f"    {line(sum(count for _, count in rest), others)}"
    if smaller := groups[_MOST_GROUPS:]:
        yield line(sum(it.size for it in smaller), f"in {plural(len(smaller), 'smaller group')}")
