"""Commands that run the autoscaler."""

import logging
import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from duly.api.core import Core
from duly.cli.common import (
    AppFlag,
    GraceFlag,
    JsonFlag,
    Level,
    LevelFlag,
    TickFlag,
    app_path,
    open_app,
)
from duly.cli.output import decision_line, print_json, say
from duly.cli.web import HOST, PORT, HostFlag, PortFlag
from duly.model.errors import Error, InvalidArguments, InvalidJob
from duly.model.units import positive_seconds, seconds
from duly.stores.urls import redact
from duly.worker import logs, timing
from duly.worker.signals import stop_event

if TYPE_CHECKING:
    from duly.scaling.journal import Entry


class PlatformName(StrEnum):
    LOCAL = "local"


def run(
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file changes.")
    ] = False,
    host: HostFlag = HOST,
    port: PortFlag = PORT,
    grace: GraceFlag = None,
    tick: TickFlag = "5s",
    log_level: LevelFlag = Level.INFO,
    app: AppFlag = None,
) -> None:
    """Run everything on this machine: a scaled pool for each queue, the dashboard and alerts."""
    if not reload:
        _serve_if_possible(open_app(app), host, port, log_level)
        autoscale(grace=grace, tick=tick, log_level=log_level, app=app)
        return
    import watchfiles

    patience = _grace(grace)
    flags = ["--app", app_path(app), "--tick", str(positive_seconds(tick, "tick"))]
    flags += ["--host", host, "--port", str(port)]
    logs.set_up(log_level.number)
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    watchfiles.run_process(
        Path.cwd(),
        target=shlex.join(
            [sys.executable, "-P", "-m", "duly", "run", *flags, *_worker_flags(patience, log_level)]
        ),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(),
        sigint_timeout=round(patience + 3 * timing.STOP_WINDOW),
        callback=lambda changes: logs.log(logging.INFO, "reloading", files=[f for _, f in changes]),
    )


def autoscale(
    platform: Annotated[
        PlatformName, typer.Option(help="What runs the workers.")
    ] = PlatformName.LOCAL,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print each decision, and act on none.")
    ] = False,
    once: Annotated[bool, typer.Option("--once", help="Decide once, and exit.")] = False,
    grace: GraceFlag = None,
    tick: TickFlag = "5s",
    log_level: LevelFlag = Level.INFO,
    app: AppFlag = None,
    json: JsonFlag = False,
) -> None:
    """Keep each pool at the size that its policy asks for."""
    from duly.observe.monitor import Monitor
    from duly.platforms.local import Local
    from duly.scaling.loop import Autoscaler

    path, interval = app_path(app), positive_seconds(tick, "tick")
    flags = _worker_flags(_grace(grace), log_level)
    core = open_app(path)
    if not (pools := [pool.name for pool in core.catalog.pools()]):
        raise InvalidJob("The app has no jobs. Import the modules that define them in the app's.")
    logs.set_up(log_level.number)

    def report(entries: "list[Entry]") -> None:
        if json:
            print_json({"decisions": entries}, one_line=not once)
        elif dry_run or once:
            for entry in entries:
                say(decision_line(entry))

    workers = {PlatformName.LOCAL: Local}[platform](core, path, flags, detached=once)
    autoscaler = Autoscaler(core, workers, tick=interval, dry_run=dry_run, on_decisions=report)
    try:
        if once:
            autoscaler.step()
        else:
            stop = stop_event()
            logs.log(logging.INFO, "running", store=redact(core.url), pools=pools)
            if not dry_run:
                Monitor(core).start()
            autoscaler.run(stop)
    finally:
        workers.close()
        autoscaler.release()


def _serve_if_possible(core: Core, host: str, port: int, level: Level) -> None:
    """Jobs matter more than the dashboard, so a missing extra or a busy port only costs that."""
    from duly.web.server import serve

    logs.set_up(level.number)
    try:
        serve(core, host, port)
    except InvalidArguments:
        raise
    except Error as error:
        logs.log(logging.WARNING, "no dashboard", reason=str(error))


def _grace(flag: str | None) -> float:
    return timing.GRACE if flag is None else seconds(flag, "grace")


def _worker_flags(grace: float, level: Level) -> list[str]:
    return ["--grace", str(grace), "--log-level", level.value]
