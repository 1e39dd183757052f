"""Commands that say how jobs have done, and what could go wrong."""

import shlex
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from duly.cli.common import AppFlag, JobFlag, JsonFlag, QueueArgument, QueueFlag, YesFlag, open_app
from duly.cli.output import local_time, print_json, print_table, progress, say, warn
from duly.features import statistics
from duly.model.errors import InvalidArguments
from duly.model.units import percent, plural, positive_seconds, spell
from duly.runtime.signals import stop_event

if TYPE_CHECKING:
    from duly.admin.statistics import Figures
    from duly.observe.drill import DrillResult


class By(StrEnum):
    MINUTE = "minute"
    HOUR = "hour"
    DAY = "day"


def stats(
    since: Annotated[str, typer.Option(help="How far back, up to 90d.")] = "1h",
    by: Annotated[By | None, typer.Option(help="A row for each.", case_sensitive=False)] = None,
    queue: QueueFlag = None,
    job: JobFlag = None,
    sort: Annotated[str, typer.Option(help="Like run.p99, or -failed for the most first.")] = "",
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Show each job's starts, outcomes, and wait and run times."""
    from duly.admin.statistics import in_order, report

    span, core = positive_seconds(since, "since"), open_app(app)
    statistics.fold(core.store)  # There may be no worker left to do this.
    found = in_order(report(core, span, by.value if by else None, queue), sort)
    if job is not None:
        found.queues, found.jobs = [], [row for row in found.jobs if row.job == job]
        if not found.jobs:
            core.definition(job)
    if json:
        print_json(found)
    elif not found.jobs:
        say(f"No jobs have started in the last {spell(span)}.")
    else:
        times = [f"{what} {figure}" for what in ("wait", "run") for figure in ("p50", "p95", "max")]
        numeric = "started", "overdue", "on time", "done", "failed", "retried", "dead", *times
        rows = [[*([local_time(row.start)] if by else []), *_cells(row)] for row in found.jobs]
        if any(row.limit_wait for row in found.jobs):
            numeric += ("limit wait p95",)
            for cells, row in zip(rows, found.jobs, strict=True):
                cells.append(spell(row.limit_wait.p95) if row.limit_wait else "-")
        print_table((*(["from"] if by else []), "job", "queue", *numeric), rows, numeric)


def _cells(row: "Figures") -> list[object]:
    times = [
        spell(getattr(each, figure)) if each else "-"
        for each in (row.wait, row.run)
        for figure in ("p50", "p95", "max")
    ]
    outcomes = row.done, row.failed, row.retried, row.dead
    return [row.job, row.queue, row.started, row.overdue, percent(row.on_time), *outcomes, *times]


def doctor(app: AppFlag = None, json: JsonFlag = False) -> None:
    """Name each problem with the app or its store, and its fix. Exits 1 if there is any."""
    from duly.observe.doctor import examine

    findings = examine(open_app(app, lasting=True))  # To refuse what a worker would.
    if json:
        print_json({"problems": findings})
    else:
        for finding in findings:
            say(f"{finding.problem}\n  Fix: {finding.fix}\n")
        say(f"Found {plural(len(findings), 'problem')}." if findings else "Found no problems.")
    raise typer.Exit(bool(findings))


def check(app: AppFlag = None, json: JsonFlag = False) -> None:
    """Compare this code with the stored jobs. Exits 1 if it could not run them all."""
    from duly.observe.compatibility import compare

    core = open_app(app, lasting=True)  # As a worker does, to refuse what it would.
    (durability := core.backends.durability()).require()
    for unknown in durability.unknown:
        warn(unknown)
    with progress("Checking jobs") as show:
        result = compare(core, show)
    if json:
        print_json(result)
        raise typer.Exit(bool(result.problems))
    for it in result.problems:
        counts = ", ".join(
            plural(count, "schedule") if state == "schedules" else f"{count:,} {state}"
            for state, count in it.counts.items()
        )
        stored = counts and f": {counts}, such as {it.example}"
        say(f"{it.job}{it.queue and ' on '}{it.queue}{stored}")
        say(f"  {it.problem}\n  Fix: {it.fix}")
        if it.counts.keys() == {"dead"}:
            say(f"  Or, if they are never to run: duly dead purge --job {shlex.quote(it.job)}")
        say("")
    if result.unchecked:
        say(f"Not checked: jobs that are on the brokers of {', '.join(result.unchecked)}.")
    if result.set_aside:
        say(
            f"Set aside: {plural(result.set_aside, 'message')} from Sidekiq or Celery. "
            "`duly jobs list --state blocked` and `duly dead list` show them."
        )
    found = plural(len(result.problems), "problem") if result.problems else "no problems"
    say(f"Checked {plural(result.checked, 'job')} in {result.store}, and found {found}.")
    if not result.checked:
        say("If you expected jobs there, check DULY_URL.")
    raise typer.Exit(bool(result.problems))


def drill(
    queue: QueueArgument,
    hold: Annotated[str, typer.Option(help="The longest to hold the queue.")] = "2m",
    yes: YesFlag = False,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Make a queue late, and see whether the alert is delivered. Exits 1 if it is not."""
    from duly.observe import drill
    from duly.observe.alerts.identity import Identity

    longest, core = positive_seconds(hold, "hold"), open_app(app)
    drill.check(core, queue)
    if not yes:
        target = f"{queue} of {Identity(core).name}"
        question = f"Hold {target} for up to {spell(longest)}, and page whoever is on call? [y/N] "
        print(question, end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InvalidArguments("The drill did not start. Answer y, or pass --yes.")
    outcome = drill.drill(core, queue, longest, stop_event().is_set)
    if json:
        print_json(outcome)
    else:
        _print_drill(outcome)
    raise typer.Exit(not outcome.passed)


def _print_drill(outcome: "DrillResult") -> None:
    say(f"Drilled {outcome.app}.")
    if outcome.fired is None:
        say("No alert fired. Check that a dashboard, an autoscaler or a worker is running.")
    else:
        say(f"The alert fired after {spell(outcome.fired)}.")
    for hook, after in outcome.delivered.items():
        say(f"{hook}: {'NOT delivered' if after is None else f'delivered after {spell(after)}'}.")
    if not outcome.delivered:
        say("The app has no alert hook, so Duly told nobody. Add one with app.on('alert').")
    ran = f"{outcome.canaries_ran} of {outcome.canaries_sent} canary jobs then ran"
    say(f"{outcome.queue} was held for {spell(outcome.held)} and is restored. {ran}.")
