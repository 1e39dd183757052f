"""Commands for cron schedules."""

from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo

import typer

from duly.admin import cron as schedules
from duly.cli.common import AppFlag, JsonFlag, open_app
from duly.cli.output import first_line, print_list, print_result, report, warn
from duly.model.errors import InvalidArguments

group = typer.Typer()
NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's, or its job's.")]


@group.callback(invoke_without_command=True)
def cron(context: typer.Context, app: AppFlag = None, json: JsonFlag = False) -> None:
    """List schedules, or run or disable one."""
    if context.invoked_subcommand is None:
        list_schedules(app, json)
    elif app or json:
        raise InvalidArguments(f"Put --app and --json after `{context.invoked_subcommand}`.")


@group.command("list", epilog="duly cron list --json")
def list_schedules(app: AppFlag = None, json: JsonFlag = False) -> None:
    """List schedules with their last and next runs."""
    print_list(schedules.list_schedules(open_app(app)).schedules, json, "No schedules.", _cells)


def _cells(it: schedules.ScheduleStatus) -> dict[str, object]:
    def in_its_zone(at: float) -> str:
        return f"{datetime.fromtimestamp(at, ZoneInfo(it.tz)):%Y-%m-%d %H:%M:%S %Z}"

    outcome = " ".join(filter(None, [it.last_state, it.last_id, first_line(it.last_error, 60)]))
    return {
        "name": it.name,
        "cron": it.cron,
        "tz": it.tz,
        "next": in_its_zone(it.next) if it.next else "disabled",
        "last": in_its_zone(it.last) if it.last else "never",
        "outcome": outcome,
    }


@group.command(epilog="duly cron run tasks.nightly_report")
def run(name: NameArgument, app: AppFlag = None, json: JsonFlag = False) -> None:
    """Enqueue a schedule's job now, and print its id."""
    result = schedules.run_now(open_app(app), name)
    if not result.enqueued:
        warn(result.message)
    report({"id": result.id, "enqueued": result.enqueued}, result.id, json)


@group.command(epilog="duly cron disable tasks.nightly_report")
def disable(name: NameArgument, app: AppFlag = None, json: JsonFlag = False) -> None:
    """Skip a schedule's ticks until it is enabled."""
    print_result(schedules.set_enabled(open_app(app), name, False), json)


@group.command(epilog="duly cron enable tasks.nightly_report")
def enable(name: NameArgument, app: AppFlag = None, json: JsonFlag = False) -> None:
    """Let a disabled schedule fire again, from its next tick."""
    print_result(schedules.set_enabled(open_app(app), name, True), json)
