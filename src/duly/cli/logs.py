"""Commands that play a log of jobs."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from duly.cli.common import JsonFlag
from duly.cli.output import print_json, say
from duly.model.errors import Error, InvalidArguments
from duly.model.policies import Deadline
from duly.model.queues import DEFAULT_CONCURRENCY, DEFAULT_MAX_WORKERS, MAX_CONCURRENCY
from duly.model.units import plural, positive_seconds, seconds, spell
from duly.scaling.joblog import read_log
from duly.scaling.scenario import Scenario, Score

LogArgument = Annotated[
    Path, typer.Argument(metavar="LOG", help="CSV with enqueued_at, runtime and perhaps run_at.")
]
WithinFlag = Annotated[str, typer.Option(help="How soon each job must start, like 5s.")]
ConcurrencyFlag = Annotated[
    int, typer.Option(min=1, max=MAX_CONCURRENCY, help="Slots in a worker.")
]
MinFlag = Annotated[int, typer.Option("--min", min=0, max=10_000, help="The fewest workers.")]
MaxFlag = Annotated[int, typer.Option("--max", min=1, max=10_000, help="The most workers.")]
StartFlag = Annotated[
    int | None,
    typer.Option(min=0, max=10_000, help="Workers ready at the start.  [default: --min]"),
]
BootFlag = Annotated[str, typer.Option(help="How long a new worker takes to be ready.")]
TickFlag = Annotated[str, typer.Option(help="How often the autoscaler decides.")]


def replay(
    log: LogArgument,
    within: WithinFlag,
    concurrency: ConcurrencyFlag = DEFAULT_CONCURRENCY,
    least: MinFlag = 0,
    most: MaxFlag = DEFAULT_MAX_WORKERS,
    start: StartFlag = None,
    boot: BootFlag = "30s",
    tick: TickFlag = "5s",
    speed: Annotated[
        float, typer.Option(min=0.01, max=10_000, help="Divide every duration by this.")
    ] = 1,
    url: Annotated[
        str | None,
        typer.Option(envvar="DULY_URL", help="The store. By default, a temporary SQLite file."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Run a log as real jobs that sleep, through a real store, workers and autoscaler."""
    from rich import progress
    from rich.console import Console

    from duly.platforms.replay import player
    from duly.worker import logs, signals

    scenario = _scenario(within, concurrency, least, most, start, boot, tick)
    jobs = read_log(log)
    logs.set_up(logging.WARNING)
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
    )
    with progress.Progress(
        *columns, progress.TimeElapsedColumn(), console=Console(stderr=True), refresh_per_second=2
    ) as bar:
        task = bar.add_task("starting", total=len(jobs))

        def show(done: int, workers: int) -> None:
            bar.update(task, completed=done, description=plural(workers, "worker"))

        result = player.replay(jobs, scenario, url, speed, signals.stop_event(), show)
    _report(result, scenario, json)
    if result.lost:
        raise Error(f"{plural(result.lost, 'job')} never finished.")


def _scenario(
    within: str, concurrency: int, least: int, most: int, start: int | None, boot: str, tick: str
) -> Scenario:
    if least > most:
        raise InvalidArguments(
            f"--min {least} is above --max {most}: lower the one or raise the other."
        )
    return Scenario(
        within=positive_seconds(within, "within"),
        concurrency=concurrency,
        min_workers=least,
        max_workers=most,
        start=least if start is None else start,
        boot=seconds(boot, "boot"),
        tick=positive_seconds(tick, "tick"),
        policy=Deadline(),
    )


def _report(result: Score, scenario: Scenario, json: bool) -> None:
    if json:
        print_json(result)
        return
    say(f"jobs          {result.jobs:,}, {result.lost:,} lost")
    say(f"on time       {result.on_time:.2%} started within {spell(scenario.within)}")
    say(f"wait          {', '.join(f'{name} {spell(wait)}' for name, wait in result.wait.items())}")
    say(f"worker-hours  {result.worker_hours:.2f}, of which {result.floor_hours:.2f} is the work")
    say(f"changes       {len(result.decisions):,}")
