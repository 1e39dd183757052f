"""Commands that run one worker, and the demo."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from duly.cli.common import AppFlag, GraceFlag, LevelFlag, ProbeFlag, app_path, level_number
from duly.model.errors import InvalidArguments
from duly.model.queues import MAX_CONCURRENCY, check_name
from duly.model.routes import read_tag
from duly.model.units import seconds, size_in_bytes
from duly.runtime import logs, monkey_patches, timing
from duly.runtime.signals import terminate_when_stdin_closes
from duly.worker.plan import Request, read_queue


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
    name_from_ecs: Annotated[
        bool, typer.Option("--name-from-ecs", help="Take the ECS task's id as the name.")
    ] = False,
    tags: Annotated[
        list[str] | None,
        typer.Option(
            "--tag", metavar="NAME", envvar="DULY_TAGS", help="Also run jobs sent to='tag:NAME'."
        ),
    ] = None,
    probe: ProbeFlag = None,
    exit_with_stdin: Annotated[bool, typer.Option("--exit-with-stdin", hidden=True)] = False,
    log_level: LevelFlag = None,
    app: AppFlag = None,
) -> None:
    """Run one worker: on all queues, most urgent first, if none is named."""
    from duly.autoscale.platforms.formation import fitted_grace
    from duly.worker.supervisor.supervisor import Supervisor

    monkey_patches.refuse_if_applied()  # Such as one in manage.py. Each child checks the app's own.
    if pool and queues:
        raise InvalidArguments("Both --pool and -q choose the queues: give only one.")
    if name and name_from_ecs:
        raise InvalidArguments("Both --name and --name-from-ecs name the worker: give only one.")
    wanted = [read_queue(text) for text in queues or ()]
    timeout = None if grace is None else seconds(grace, "grace")
    if config:
        from duly.interop.sidekiq.config import read_sidekiq_config

        flags = {"queues": pool or queues, "concurrency": concurrency, "timeout": grace}
        given = [key for key, flag in flags.items() if flag]
        file = read_sidekiq_config(config, environment, given=given)
        wanted, concurrency = wanted or file.queues, concurrency or file.concurrency
        timeout = file.timeout if timeout is None else timeout
    memory = None if max_memory is None else size_in_bytes(max_memory, "max-memory")
    logs.set_up(level_number(log_level))
    if exit_with_stdin:
        terminate_when_stdin_closes()
    if name_from_ecs:
        from duly.autoscale.platforms.ecs.metadata import own_task_id

        name = own_task_id()
    supervisor = Supervisor(
        app_path(app),
        Request(() if pool else wanted, pool, concurrency, memory),
        name=name and check_name(name, "worker", longest=253),
        processes=processes,
        grace=fitted_grace(timing.GRACE if timeout is None else timeout),
        log_level=level_number(log_level),
        tags=sorted({read_tag(tag) for text in tags or () for tag in text.split(",") if tag}),
        watcher="duly.observe.watcher:watch_from_worker",
    )
    if probe:
        from duly.runtime.probes import serve_probes

        serve_probes(probe, supervisor.is_alive, supervisor.is_ready)
    supervisor.run()


def demo() -> None:
    """Watch an example shop survive a flood of bulk work and a killed worker."""
    os.execv(sys.executable, [sys.executable, "-P", "-m", "duly_shop.demo"])
