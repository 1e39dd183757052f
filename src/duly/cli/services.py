"""Commands that run the autoscaler, the dashboard, or both."""

import logging
import os
import shlex
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from duly.cli import common, foreign
from duly.cli.common import Level, app_path, level_number, open_app, read_grace
from duly.cli.output import decision_line, print_json, say
from duly.cli.platforms import NAMES, PlatformFlags, open_local
from duly.client.core import Core
from duly.model.errors import Error, InvalidArguments
from duly.model.units import positive_seconds
from duly.runtime import log_buffer, logs, timing
from duly.runtime.signals import stop_event
from duly.stores.urls import redact
from duly.web import PASSWORD, new_token

if TYPE_CHECKING:
    from duly.autoscale.controller.journal import Entry

# Carries the dashboard's token over each reload, so that an open page stays signed in.
_RELOAD_TOKEN = "DULY_RELOAD_TOKEN"
HOST, PORT = "127.0.0.1", 8765
HostFlag = Annotated[
    str, typer.Option(help="The dashboard's address. Beyond loopback it needs $DULY_WEB_PASSWORD.")
]
PortFlag = Annotated[
    int,
    typer.Option(min=0, max=65535, envvar="DULY_WEB_PORT", help="Its port, or 0 for any free one."),
]


def run(
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file changes.")
    ] = False,
    host: HostFlag = HOST,
    port: PortFlag = PORT,
    grace: common.GraceFlag = None,
    tick: common.TickFlag = "5s",
    log_level: common.LevelFlag = None,
    app: common.AppFlag = None,
) -> None:
    """Run everything on this machine: a scaled pool for each queue, the dashboard and alerts."""
    log_buffer.install()
    if not reload:
        token = os.environ.pop(_RELOAD_TOKEN, None)  # Workers and jobs are not to inherit it.
        _serve_if_possible(open_app(app, lasting=True), host, port, log_level, token)
        autoscale(grace=grace, tick=tick, log_level=log_level, app=app)
        return
    import watchfiles

    grace_seconds = read_grace(grace)
    command = [sys.executable, "-P", "-m", "duly", "run", "--app", app_path(app)]
    command += ["--tick", str(positive_seconds(tick, "tick")), "--host", host, "--port", str(port)]
    logs.set_up(level_number(log_level))
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    os.environ[_RELOAD_TOKEN] = new_token()
    watchfiles.run_process(
        Path.cwd(),
        target=shlex.join(command + _worker_flags(grace_seconds, log_level)),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(),
        sigint_timeout=round(grace_seconds + 3 * timing.STOP_WINDOW),
        callback=lambda changes: logs.info("reloading", files=[f for _, f in changes]),
    )


def autoscale(
    platform: Annotated[
        str, typer.Option(help=f"What runs the workers: {', '.join(NAMES)}, or MODULE:CLASS.")
    ] = "local",
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="The Kubernetes namespace.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(help="The ECS cluster.  [default: the prefix]")
    ] = None,
    prefix: common.PrefixFlag = None,
    command: Annotated[
        str | None, typer.Option(help="The program that --platform command runs, with no shell.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="POOL", help="Scale this pool, and no others.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print each decision, and act on none.")
    ] = False,
    once: Annotated[bool, typer.Option("--once", help="Decide once, and exit.")] = False,
    grace: common.GraceFlag = None,
    tick: common.TickFlag = "5s",
    probe: common.ProbeFlag = None,
    log_level: common.LevelFlag = None,
    app: common.AppFlag = None,
    sidekiq: foreign.SidekiqFlag = None,
    celery: foreign.CeleryFlag = None,
    within: foreign.WithinFlag = None,
    pools: foreign.PoolFlag = None,
    least: foreign.MinFlag = None,
    most: foreign.MaxFlag = None,
    json: common.JsonFlag = False,
) -> None:
    """Keep each pool at the size that its policy asks for."""
    from duly.autoscale.controller.autoscaler import Autoscaler
    from duly.observe.watcher import Watcher
    from duly.runtime.probes import serve_probes
    from duly.worker import release

    if not once:  # Then the app may apply a monkey-patch, which would hang the buffer's thread.
        log_buffer.install()  # It does nothing if `run` has called it.
    interval, flags = positive_seconds(tick, "tick"), _worker_flags(read_grace(grace), log_level)
    chosen = PlatformFlags(platform, namespace, cluster, prefix, command, grace)
    subject = foreign.open_subject(app, sidekiq, celery, within, pools, least, most, once=once)
    subject = subject.select(only or [])
    core = subject.core
    if json:  # The app's handlers may write to standard output too.
        logs.logger.propagate = False
    logs.set_up(level_number(log_level))
    stop = threading.Event() if once else stop_event()
    failures: list[Exception] = []

    def fail(error: Exception) -> None:
        failures.append(error)
        stop.set()

    def report(entries: "list[Entry]") -> None:
        try:
            if json:
                print_json({"decisions": entries}, one_line=not once)
            elif dry_run or once:
                for entry in entries:
                    say(decision_line(entry))
        except BrokenPipeError as error:  # The reader has gone, so a retry would never succeed.
            fail(error)
        if once and any(entry.trouble for entry in entries):
            raise typer.Exit(1)

    remote = chosen.open_remote(subject)
    autoscaler = Autoscaler(
        core,
        remote or open_local(core, app, flags, dry_run=dry_run, once=once),
        tick=interval,
        dry_run=dry_run,
        drainer=subject.drainer,
        pools=subject.pools,
        on_decisions=report,
    )
    if probe:  # Its periodic tasks decide whether it is alive.
        serve_probes(probe, lambda: True, lambda: autoscaler.is_ready)
    try:
        if once:
            autoscaler.step()
        else:
            names = [pool.name for pool in subject.pools()]
            logs.info("running", store=redact(core.url), pools=names)
            if not dry_run:
                Watcher(core, has_scheduler=True).start()
            if not remote:  # Its workers are started from this folder.
                release.watch(release.folders_of(core), fail)
            autoscaler.run(stop)
        if failures:
            raise failures[0]
    finally:
        autoscaler.release()


def web(
    host: HostFlag = HOST,
    port: PortFlag = PORT,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow no changes.")] = False,
    require_password: Annotated[
        bool,
        typer.Option("--require-password", help="Refuse to start without $DULY_WEB_PASSWORD."),
    ] = False,
    log_level: common.LevelFlag = None,
    app: common.AppFlag = None,
    sidekiq: foreign.SidekiqFlag = None,
    celery: foreign.CeleryFlag = None,
    within: foreign.WithinFlag = None,
    pools: foreign.PoolFlag = None,
    least: foreign.MinFlag = None,
    most: foreign.MaxFlag = None,
) -> None:
    """Serve the dashboard, its API and /metrics, send alerts and do the upkeep."""
    from duly.observe.watcher import Watcher
    from duly.web.server import serve

    log_buffer.install()
    if require_password and not os.environ.get(PASSWORD):
        raise InvalidArguments(
            f"The dashboard was not started, since it must have a password. Set {PASSWORD}."
        )
    core = foreign.open_subject(app, sidekiq, celery, within, pools, least, most).core
    stop = stop_event()
    logs.set_up(level_number(log_level))
    watcher = Watcher(core, read_only=read_only)
    serve(core, host, port, read_only, on_scale=watcher.take_charge)
    watcher.start()
    stop.wait()
    watcher.stop()


def _serve_if_possible(
    core: Core, host: str, port: int, level: Level | None, token: str | None
) -> None:
    """Jobs matter more than the dashboard, so a missing extra or a busy port only costs that."""
    from duly.web.server import serve

    logs.set_up(level_number(level))
    try:
        serve(core, host, port, token=token)
    except InvalidArguments:
        raise
    except Error as error:
        logs.warning("no dashboard", reason=str(error))


def _worker_flags(grace: float, level: Level | None) -> list[str]:
    return ["--grace", str(grace), *(["--log-level", level.value] if level else [])]
