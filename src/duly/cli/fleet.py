"""Commands that run workers."""

import logging
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from duly.cli.common import AppFlag, Level, LevelFlag, app_path, open_app
from duly.model.errors import Error, InvalidArguments, InvalidJob
from duly.model.queues import MAX_CONCURRENCY, check_name
from duly.model.units import positive_seconds, seconds, size_in_bytes
from duly.stores.urls import redact
from duly.worker import logs, timing
from duly.worker.plan import Request, read_queue
from duly.worker.signals import stop_event, terminate_when_stdin_closes

GraceFlag = Annotated[
    str | None,
    typer.Option("--grace", "-t", help="How long jobs may finish after TERM.  [default: 25s]"),
]
TickFlag = Annotated[str, typer.Option(help="How often to decide.")]


def worker(
    queues: Annotated[
        list[str] | None,
        typer.Option(
            "--queue",
            "-q",
            metavar="NAME[,WEIGHT]",
            help="Repeat for strict order, or give weights.",
        ),
    ] = None,
    pool: Annotated[str | None, typer.Option(help="Serve this pool's queues.")] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            "--concurrency", "-c", min=1, max=MAX_CONCURRENCY, help="Jobs at once, in each process."
        ),
    ] = None,
    processes: Annotated[int, typer.Option(min=1, max=256, help="Child processes.")] = 1,
    grace: GraceFlag = None,
    max_memory: Annotated[
        str | None, typer.Option(help="Replace a child past this, like 1GB.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", "-C", help="A sidekiq.yml. Flags win.")
    ] = None,
    environment: Annotated[
        str | None, typer.Option("--environment", "-e", help="Which section of the sidekiq.yml.")
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="How the store and the logs know this worker.")
    ] = None,
    exit_with_stdin: Annotated[bool, typer.Option("--exit-with-stdin", hidden=True)] = False,
    log_level: LevelFlag = Level.INFO,
    app: AppFlag = None,
) -> None:
    """Run one worker: on all queues, most urgent first, if none is named."""
    from duly.worker.supervisor import Supervisor

    if pool and queues:
        raise InvalidArguments("Both --pool and -q choose the queues: give only one.")
    asked = [read_queue(text) for text in queues or ()]
    patience = None if grace is None else seconds(grace, "grace")
    if config:
        from duly.interop.sidekiq_config import read_sidekiq_config

        file = read_sidekiq_config(config, environment)
        asked, concurrency = asked or file.queues, concurrency or file.concurrency
        patience = file.timeout if patience is None else patience
    memory = None if max_memory is None else size_in_bytes(max_memory, "max-memory")
    logs.set_up(log_level.number)
    if exit_with_stdin:
        terminate_when_stdin_closes()
    Supervisor(
        app_path(app),
        Request(() if pool else asked, pool, concurrency, memory),
        name=name and check_name(name, "worker", longest=253),
        processes=processes,
        grace=timing.GRACE if patience is None else patience,
        log_level=log_level.number,
    ).run()


def run(
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file changes.")
    ] = False,
    grace: GraceFlag = None,
    tick: TickFlag = "5s",
    log_level: LevelFlag = Level.INFO,
    app: AppFlag = None,
) -> None:
    """Run everything on this machine: a pool for each queue, scaled as its work needs."""
    from duly.platforms.local import Local
    from duly.scaling.loop import Autoscaler

    path, interval = app_path(app), positive_seconds(tick, "tick")
    patience = timing.GRACE if grace is None else seconds(grace, "grace")
    flags = ["--grace", str(patience), "--log-level", log_level.value]
    if reload:
        _run_reloading(["run", "--app", path, "--tick", tick, *flags], patience, log_level)
        return
    core = open_app(path)
    if not (pools := [pool.name for pool in core.catalog.pools()]):
        raise InvalidJob("The app has no jobs. Import the modules that define them in the app's.")
    logs.set_up(log_level.number)
    stop, platform = stop_event(), Local(path, flags)
    autoscaler = Autoscaler(core, platform, tick=interval)
    logs.log(logging.INFO, "running", store=redact(core.url), pools=pools)
    try:
        autoscaler.run(stop)
    finally:
        platform.close()
        with suppress(Error):
            autoscaler.release()


def _run_reloading(arguments: list[str], grace: float, level: Level) -> None:
    import watchfiles

    logs.set_up(level.number)
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    watchfiles.run_process(
        Path.cwd(),
        target=shlex.join([sys.executable, "-P", "-m", "duly", *arguments]),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(),
        sigint_timeout=round(grace + 3 * timing.STOP_WINDOW),
        callback=lambda changes: logs.log(logging.INFO, "reloading", files=[f for _, f in changes]),
    )


def demo() -> None:
    """Watch an example shop survive a flood of bulk work and a killed worker."""
    os.execv(sys.executable, [sys.executable, "-P", "-m", "duly_shop.demo"])
