"""Commands that play a log of jobs."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import asdict, replace

from duly.autoscale.policies.rules import MOST_WORKERS, default_most
from duly.autoscale.simulation.job_log import read_log
from duly.autoscale.simulation.scenario import Scenario, Score
from duly.cli.common import JsonFlag, TickFlag
from duly.cli.output import print_json, print_table, progress, say
from duly.cli.policy import CooldownFlag, PolicyFlag, PolicyName, ThresholdFlag, read_threshold
from duly.model.errors import Error, InvalidArguments
from duly.model.policies import Kind, Policy
from duly.model.queues import DEFAULT_CONCURRENCY, DEFAULT_MAX_WORKERS, MAX_CONCURRENCY
from duly.model.units import plural, positive_seconds, seconds, spell

if TYPE_CHECKING:
    from duly.autoscale.simulation.chart import Timeline

LOG_HELP = "CSV with enqueued_at, runtime and perhaps run_at and job."
LogArgument = Annotated[Path, typer.Argument(metavar="LOG", help=LOG_HELP)]
WithinFlag = Annotated[str, typer.Option(help="How soon each job must start, like 5s.")]
ConcurrencyFlag = Annotated[
    int, typer.Option(min=1, max=MAX_CONCURRENCY, help="Slots in a worker.")
]
MinFlag = Annotated[int, typer.Option("--min", min=0, max=MOST_WORKERS, help="The fewest workers.")]
MaxFlag = Annotated[
    int | None,
    typer.Option("--max", min=1, max=MOST_WORKERS, help="The most workers.  [default: 10]"),
]
StartFlag = Annotated[
    int | None,
    typer.Option(min=0, max=MOST_WORKERS, help="Workers ready at the start.  [default: --min]"),
]
BootFlag = Annotated[str, typer.Option(help="How long a new worker takes to be ready.")]


def simulate(
    log: LogArgument,
    within: WithinFlag,
    concurrency: ConcurrencyFlag = DEFAULT_CONCURRENCY,
    least: MinFlag = 0,
    most: MaxFlag = None,
    start: StartFlag = None,
    boot: BootFlag = "30s",
    tick: TickFlag = "5s",
    policy: PolicyFlag = None,
    threshold: ThresholdFlag = None,
    cooldown: CooldownFlag = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Score every policy, in one table.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw it, as PNG, SVG or PDF.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Score a scaling policy on a log, in simulated time."""
    from duly.autoscale.simulation import chart, planner, simulator

    chosen = _policy(policy, threshold, cooldown)
    scenario = _scenario(within, concurrency, least, most, start, boot, tick, chosen)
    if plot:
        chart.check(plot)
    jobs = read_log(log)
    results: dict[str, Score] = {}
    timelines: dict[str, Timeline] = {}
    kinds: list[Kind] = [name.value for name in PolicyName] if compare else [chosen.kind]
    with progress("Simulating policies") as show:
        for kind in kinds:
            show(len(results), len(kinds))
            tried = chosen if kind == chosen.kind else Policy(kind, chosen.cooldown)
            played = replace(scenario, policy=tried)
            if kind == "fixed":
                given = tried.threshold
                count = planner.smallest_fixed(jobs, played)[0] if given is None else int(given)
                # A comparison is with a fleet that was there all along.
                begins = scenario.start if tried is chosen else min(count, scenario.max_workers)
                played = replace(played, policy=Policy(kind, threshold=count), start=begins)
            timelines[kind] = chart.Timeline()
            results[kind] = simulator.simulate(jobs, played, timelines[kind].add if plot else None)
    if plot:
        chart.draw(plot, log.name, scenario.within, timelines)
    if compare:
        _report_all(results, chosen.kind, json)
    else:
        _report(results[chosen.kind], scenario, json)


def replay(
    log: LogArgument,
    within: WithinFlag,
    concurrency: ConcurrencyFlag = DEFAULT_CONCURRENCY,
    least: MinFlag = 0,
    most: MaxFlag = None,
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
    from duly.autoscale.simulation.replay import player
    from duly.runtime import logs, signals

    scenario = _scenario(within, concurrency, least, most, start, boot, tick, Policy("deadline"))
    jobs = read_log(log)
    logs.set_up(logging.WARNING)
    with progress("Starting") as bar:

        def show(done: int, workers: int) -> None:
            bar(done, len(jobs), plural(workers, "worker"))

        result = player.replay(jobs, scenario, url, speed, signals.stop_event(), show)
    _report(result, scenario, json)
    if result.lost:
        raise Error(f"{plural(result.lost, 'job')} never finished.")


def _policy(name: PolicyName | None, threshold: str | None, cooldown: str | None) -> Policy:
    kind: Kind = name.value if name else "deadline" if threshold is None else "depth"
    limit = None if threshold is None else read_threshold(kind, threshold)
    return Policy(kind, seconds(cooldown or Policy.cooldown, "cooldown"), limit)


def _scenario(
    within: str,
    concurrency: int,
    least: int,
    most: int | None,
    start: int | None,
    boot: str,
    tick: str,
    policy: Policy,
) -> Scenario:
    if most is None:
        most = default_most(DEFAULT_MAX_WORKERS, least, policy)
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
        policy=policy,
    )


def _report(result: Score, scenario: Scenario, json: bool) -> None:
    if json:
        print_json(result)
        return
    waits = ", ".join(f"{name} {spell(wait)}" for name, wait in result.wait.items())
    say(f"jobs          {result.jobs:,}, {result.lost:,} lost")
    say(f"on time       {result.on_time:.2%} started within {spell(scenario.within)}")
    say(f"wait          {waits}")
    say(f"worker-hours  {result.worker_hours:.2f}, of which {result.floor_hours:.2f} is the work")
    say(f"changes       {len(result.decisions):,}")


def _report_all(results: dict[str, Score], chosen: str, json: bool) -> None:
    if json:
        print_json(asdict(results[chosen]) | {"policies": results})
        return
    rows = [
        [kind, f"{r.on_time:.2%}", spell(r.wait["p99"]), f"{r.worker_hours:.2f}", len(r.decisions)]
        for kind, r in results.items()
    ]
    numeric = "on time", "p99 wait", "worker-hours", "changes"
    print_table(("policy", *numeric), rows, numeric)
    say(f"The work itself takes {results[chosen].floor_hours:.2f} worker-hours.")
