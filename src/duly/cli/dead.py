"""Commands for the dead letters."""

import sys
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Annotated

import typer
from msgspec import Struct
from msgspec.structs import asdict

from duly.admin.dead_letters.actions import Action, Changed, change, change_by_id, unchanged
from duly.admin.dead_letters.groups import Groups, GroupSummary, checked, is_message
from duly.admin.dead_letters.letters import Letter, error_of
from duly.admin.job_details import JobSummary, summary
from duly.admin.jobs import list_jobs
from duly.cli import jobs, output
from duly.cli.common import AppFlag, JobFlag, JsonFlag, LimitFlag, QueueFlag, YesFlag, open_app
from duly.cli.output import counted, first_line, progress, report, warn
from duly.client.core import Core
from duly.model.errors import InvalidArguments
from duly.model.jobs import State, StoredJob
from duly.model.units import plural
from duly.runtime.log_formats import printable

group = typer.Typer(help="Jobs that failed for good.", no_args_is_help=True)
IdsArgument = Annotated[list[str] | None, typer.Argument(metavar="[ID]...")]
AllFlag = Annotated[bool, typer.Option("--all", help="Every dead letter.")]
ErrorFlag = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Only jobs whose last error contains this.")
]
GroupFlag = Annotated[
    str | None,
    typer.Option("--group", metavar="KEY", help="Only this group or message of `dead groups`."),
]
_CONFIRMED_GROUPS, _MESSAGES, _FEWEST_MESSAGES = 50, 50, 5


class Filter(Struct):
    queue: str | None
    job: str | None
    error: str | None
    key: str | None

    def groups(self, core: Core) -> Groups:
        key = None if self.key is None else checked(self.key)
        with progress("Counting") as show:
            return Groups(counted(self._find(core), show)).selected(key)

    def jobs(self, core: Core) -> Iterator[StoredJob]:
        if self.key is None:
            return self._find(core)
        return chain.from_iterable(unchanged(core.store, _in_order(self.groups(core))))

    def _find(self, core: Core) -> Iterator[StoredJob]:
        if self.error == "":  # As from a shell variable that is not set.
            raise InvalidArguments("An empty --error would match every job. Give some text.")
        found = list_jobs(core, [State.DEAD], self.queue, self.job)
        return (it for it in found if not self.error or self.error in error_of(it))


@group.command("groups", epilog="duly dead groups --job tasks.welcome")
def list_groups(
    queue: QueueFlag = None,
    job: JobFlag = None,
    error: ErrorFlag = None,
    key: GroupFlag = None,
    limit: LimitFlag = None,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Count dead letters by job, exception and place, and by message within those."""
    groups = Filter(queue, job, error, key).groups(open_app(app)).largest_first()
    shown = output.first(iter(groups), output.row_limit(limit, json))
    rows = [
        each.summary(each.size if json or key else _most_messages(len(shown)), 0, is_message(key))
        for each in shown
    ]
    lines = (line for row in rows for line in (*_lines(row, with_keys=True), ""))
    report(rows, "" if json else "\n".join(lines).rstrip() or "No dead letters.", json)


@group.command("list", epilog="duly dead list --queue within_5_minutes")
def list_dead(
    queue: QueueFlag = None,
    job: JobFlag = None,
    error: ErrorFlag = None,
    key: GroupFlag = None,
    limit: LimitFlag = None,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """List dead letters by queue, oldest first."""
    found = Filter(queue, job, error, key).jobs(open_app(app))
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
        key: GroupFlag = None,
        every: AllFlag = False,
        yes: YesFlag = False,
        app: AppFlag = None,
        json: JsonFlag = False,
    ) -> None:
        core = open_app(app)
        if bool(ids) == bool(queue or job or error or key or every):
            raise InvalidArguments(
                "Say which dead letters: give their ids, or else "
                "--queue, --job, --error, --group or --all."
            )
        if ids:
            result = change_by_id(core, action, ids)
        else:
            result = _change_matching(core, action, Filter(queue, job, error, key), doing, yes)
        figures = asdict(result)
        message, count = figures.pop("message"), figures.pop("count")
        if (others := {name: figure for name, figure in figures.items() if figure}) and json:
            warn(message)
        report({done: count, **others}, message.replace("Deleted", "Purged"), json)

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
    groups = only.groups(core)
    if groups and not yes:
        typer.echo(printable("\n".join(_overview(groups))), err=True)
        if sys.stdin.isatty():
            count = plural(len(groups), "dead letter")
            typer.confirm(f"{action.title()} {count}?", abort=True, err=True)
    with progress(doing) as show:
        return change(core, action, _in_order(groups), show=show)


def _in_order(groups: Groups) -> list[Letter]:
    return sorted(groups, key=lambda letter: (letter.queue, letter.at, letter.id))


def _overview(groups: Groups) -> Iterator[str]:
    ranked = groups.largest_first()
    for each in ranked[:_CONFIRMED_GROUPS]:
        yield from _lines(each.summary(_most_messages(len(ranked))))
    if smaller := ranked[_CONFIRMED_GROUPS:]:
        yield _line(sum(it.size for it in smaller), f"in {plural(len(smaller), 'smaller group')}")


def _most_messages(groups: int) -> int:
    return max(_FEWEST_MESSAGES, _MESSAGES // groups)


def _lines(row: GroupSummary, with_keys: bool = False) -> Iterator[str]:
    place = f", at {row.place}" if row.place else ""
    yield _line(row.count, f"{row.error_type or 'No exception'} in {row.job}{place}")
    if with_keys:
        yield f"{'':11}--group {row.group}"
    for message in row.messages:
        yield f"    {_line(message.count, message.error or 'No error was recorded')}"
        if with_keys and (row.message_count > 1 or message.folded):
            yield f"{'':15}--group {message.group}"
    if others := row.message_count - len(row.messages):
        rest = row.count - sum(message.count for message in row.messages)
        yield "    " + _line(rest, f"with {plural(others, 'other message')}")


def _line(count: int, text: str) -> str:
    return f"{count:>9,}  {' '.join(text.split())}"
