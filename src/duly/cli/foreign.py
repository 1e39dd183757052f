"""What a command works on: an app, or the queues of Sidekiq or Celery."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from duly.autoscale.policies.rules import MOST_WORKERS
from duly.cli.common import open_app
from duly.client.core import Core
from duly.model.errors import InvalidArguments, InvalidJob, needs_extra
from duly.model.queues import Pool
from duly.model.units import positive_seconds

if TYPE_CHECKING:
    from duly.autoscale.controller.drainer import WorkerDrainer
    from duly.interop.foreign.system import System

SidekiqFlag = Annotated[
    str | None, typer.Option(metavar="REDIS_URL", help="Watch Sidekiq's queues, with no app.")
]
CeleryFlag = Annotated[
    str | None, typer.Option(metavar="BROKER_URL", help="Watch Celery's queues, with no app.")
]
WithinFlag = Annotated[
    list[str] | None,
    typer.Option(
        metavar="QUEUE=DURATION", help="The target of one of those, if its name has none."
    ),
]
PoolFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--pool", metavar="NAME=QUEUE,...", help="Those that one group of workers serves."
    ),
]
MinFlag = Annotated[
    list[str] | None, typer.Option("--min", metavar="[POOL=]N", help="Their fewest workers.")
]
MaxFlag = Annotated[
    list[str] | None, typer.Option("--max", metavar="[POOL=]N", help="Their most workers.")
]


class Subject(NamedTuple):
    core: Core
    pools: Callable[[], list[Pool]]
    drainer: "WorkerDrainer | None" = None

    def select(self, only: list[str]) -> "Subject":
        """With just the pools that --only names, if it names any."""
        if not self.core.system.has_jobs:
            if only:
                raise InvalidArguments("--only is for an app's pools. Name these with --pool.")
            return self
        if only and self.core.max_connections:
            raise InvalidArguments(
                "max_connections is shared by all pools, so one autoscaler must see them all. "
                "Leave out --only."
            )
        chosen = {self.core.catalog.pool(name).name for name in only}
        if not self.pools():
            raise InvalidJob(
                "The app has no jobs. Import the modules that define them in the app's."
            )
        if not only:
            return self
        return self._replace(pools=lambda: [it for it in self.pools() if it.name in chosen])


def open_subject(
    app: str | None,
    sidekiq: str | None,
    celery: str | None,
    within: list[str] | None,
    pools: list[str] | None,
    least: list[str] | None,
    most: list[str] | None,
    *,
    lasting: bool = True,
    once: bool = False,
) -> Subject:
    if sum(flag is not None for flag in (app, sidekiq, celery)) > 1:
        raise InvalidArguments("Give only one of --app, --sidekiq and --celery.")
    if sidekiq is None and celery is None:
        if within or pools or least or most:
            raise InvalidArguments(
                "--within, --pool, --min and --max go with --sidekiq or --celery. "
                "An app sets them in its code."
            )
        core = open_app(app, lasting=lasting and not once)
        return Subject(core, core.catalog.pools)
    from duly.interop.foreign.layout import Layout
    from duly.interop.foreign.opening import open_foreign

    layout = Layout(
        {q: positive_seconds(text, "within") for q, text in _pairs(within, "--within mail=5m")},
        _pools(pools),
        _counts(least, "--min"),
        _counts(most, "--max"),
    )
    system = _system(sidekiq, celery)
    core = open_foreign(system, sidekiq or celery or "", layout, lasting=lasting)
    drainer = system.drainer(core.store)
    drainer.why_kept = layout.why_kept
    return Subject(core, layout.scaled, drainer)


def _system(sidekiq: str | None, celery: str | None) -> "System":
    if celery is not None:
        with needs_extra("celery", "Watching Celery"):
            from duly.interop.celery.system import Celery
        return Celery(celery.strip())
    with needs_extra("redis", "Watching Sidekiq"):
        from duly.interop.sidekiq.system import Sidekiq
    return Sidekiq(str(sidekiq).strip())


def _pairs(flags: list[str] | None, example: str) -> Iterator[tuple[str, str]]:
    for flag in flags or ():
        name, _, value = (part.strip() for part in flag.partition("="))
        if not (name and value):
            raise InvalidArguments(f"{flag!r:.60} must be written like {example}.")
        yield name, value


def _pools(flags: list[str] | None) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for pool, text in _pairs(flags, "--pool worker=mail,default"):
        names = [name.strip() for name in text.split(",") if name.strip()]
        if not names or any(name.isdecimal() for name in names):
            raise InvalidArguments(
                f"--pool {pool} takes queues' names, in order and with no weights."
            )
        found.setdefault(pool, []).extend(names)
    return found


def _counts(flags: list[str] | None, what: str) -> dict[str, int]:
    found = {}
    for flag in flags or ():
        pool, _, count = (part.strip() for part in flag.rpartition("="))
        if not (count.isdecimal() and len(count) < 20 and int(count) <= MOST_WORKERS):
            raise InvalidArguments(
                f"{what} {flag!r:.60} must be like 3 or mail=3, and at most {MOST_WORKERS:,}."
            )
        found[pool] = int(count)
    return found
