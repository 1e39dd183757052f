"""The command that recommends each pool's size."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from duly.autoscale.policies.observation import DEFAULT_BOOT, NO_TARGET
from duly.autoscale.simulation.job_log import LoggedJob, read_log
from duly.autoscale.simulation.scenario import Scenario
from duly.cli.common import AppFlag, JsonFlag, TickFlag, open_app
from duly.cli.output import print_json, print_table, progress, say, warn
from duly.cli.simulate import LOG_HELP
from duly.client.core import Core
from duly.features import statistics
from duly.model.errors import Error, InvalidArguments
from duly.model.policies import Deadline
from duly.model.queues import DEFAULT_CONCURRENCY, MAX_CONCURRENCY
from duly.model.units import plural, positive_seconds, seconds, spell

if TYPE_CHECKING:
    from duly.autoscale.simulation.planner import Recommendation

_WEEK = 7 * 86400


class _Traffic(NamedTuple):
    pool: str
    jobs: list[LoggedJob]
    within: float
    span: float  # From its first job until now, or to the end of the log.
    concurrency: int = DEFAULT_CONCURRENCY
    boot: float = DEFAULT_BOOT
    memory: int = 0


def plan(
    log: Annotated[Path | None, typer.Argument(metavar="[LOG]", help=LOG_HELP)] = None,
    within: Annotated[str | None, typer.Option(help="The target. A log needs it.")] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_CONCURRENCY, help="The most slots that a worker can take."),
    ] = None,
    boot: Annotated[
        str | None, typer.Option(help="How long a boot takes.  [default: as measured]")
    ] = None,
    tick: TickFlag = "5s",
    price: Annotated[float | None, typer.Option(min=0, help="The cost of one worker-hour.")] = None,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Recommend each pool's size, from the app's last week or from a log."""
    from duly.autoscale.simulation.planner import SHARED_CONNECTIONS, recommend, too_little_history

    target = None if within is None else positive_seconds(within, "within")
    booting = None if boot is None else seconds(boot, "boot")
    interval, budget = positive_seconds(tick, "tick"), None
    if log is None:
        core = open_app(app)
        traffic, budget = _from_history(core), core.max_connections
    elif target is None:
        raise InvalidArguments("A log doesn't say how soon its jobs must start: add --within.")
    else:
        jobs = read_log(log)
        traffic = iter([_Traffic(log.stem, jobs, target, jobs[-1].enqueued)])

    pools = []
    with progress("Planning pools") as show:
        for done, each in enumerate(traffic):
            show(done, None, f"Planning {each.pool}")
            slots, wait = concurrency or each.concurrency, each.boot if booting is None else booting
            scenario = Scenario(target or each.within, slots, 0, 1, 0, wait, interval, Deadline())
            pools.append(pool := recommend(each.pool, each.jobs, scenario, each.memory, price))
            pool.warning = too_little_history(len(each.jobs), each.span)
    if not pools:
        raise Error(
            "No job has finished in the last week: run some first, or give a log and --within."
        )
    total = sum(pool.connections for pool in pools) + SHARED_CONNECTIONS
    of_jobs = sum(pool.max * pool.concurrency for pool in pools)
    if json:
        parts = {"job_connections": of_jobs, "own_connections": total - of_jobs}
        print_json({"pools": pools, "connections": total, **parts, "max_connections": budget})
    else:
        _print(pools)
        # The budget caps slots, so Duly's own connections are outside it.
        over = f", which is over max_connections={budget}" if budget and of_jobs > budget else ""
        say(
            f"\nAt the peak, allow for {plural(total, 'database connection')}: {total - of_jobs:,} "
            f"for Duly's workers, autoscaler and dashboard, and {of_jobs:,} for jobs{over}."
        )
    for pool in pools:
        if pool.warning:
            warn(
                f"{pool.pool} has too little history to advise on. {pool.warning} "
                "Take its figures as a guess, and plan again when there is more."
            )


def _from_history(core: Core) -> Iterator[_Traffic]:
    from duly.autoscale.controller.journal import read_checkpoint
    from duly.autoscale.simulation.planner import jobs_from_history

    statistics.fold(core.store)
    now = core.metrics.now()
    since = now - _WEEK
    for pool in core.catalog.pools():
        minutes = [m for queue in pool.queues for m in statistics.read(core.store, queue, since)]
        within = core.catalog.tightest(pool).within or NO_TARGET
        if jobs := jobs_from_history(minutes, within):
            boot = read_checkpoint(core.store, pool.name).boots.estimate
            memory = max(minute.memory for minute in minutes)
            span = now - min(minute.start for minute in minutes if minute.total().waits.count)
            yield _Traffic(pool.name, jobs, within, span, pool.concurrency, boot, memory)
        else:
            warn(f"{pool.name} has finished no job in the last week, so it is left out.")


def _print(pools: "list[Recommendation]") -> None:
    def bill(hours: float, cost: float | None) -> str:
        return f"{hours:,.1f} h" + ("" if cost is None else f", costing {cost:,.2f}")

    rows = [
        [
            *(pool.pool, pool.min, pool.max, pool.concurrency),
            f"{pool.memory // 2**20:,} MB" if pool.memory else "-",
            f"{pool.on_time:.1%}",
            pool.connections,
        ]
        for pool in pools
    ]
    numeric = "min", "max", "concurrency", "memory", "on time", "connections"
    print_table(("pool", *numeric), rows, numeric)
    say("")
    for pool in pools:
        fixed = f"a fixed fleet of {pool.fixed_workers} takes"
        fixed += " " + bill(pool.fixed.worker_hours, pool.fixed.cost)
        say(
            f"{pool.pool}: over {spell(pool.hours * 3600)} of traffic, scaling takes "
            f"{bill(pool.worker_hours, pool.cost)}, and {fixed}."
        )
