"""Noticing that the code which a worker runs has been deleted, as a deploy tool may do."""

import inspect
import math
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from duly.client.core import Core
from duly.model.errors import Error
from duly.runtime import logs, timing
from duly.runtime.periodic import PeriodicTask


def folders_of(core: Core) -> list[str]:
    """Those that a new process would import the app from."""
    modules = {inspect.getmodule(job.function) for job in core.definitions.values()}
    files = [__file__, *(file for it in modules if (file := getattr(it, "__file__", None)))]
    folders = {Path(sys.prefix), *(Path(file).parent for file in files)}
    return sorted(str(folder) for folder in folders if folder.is_dir())


def watch(folders: Iterable[str], stop: Callable[[Error], None]) -> None:
    """Calls `stop` once the current folder, or one of these, is gone."""
    whole_at = time.monotonic()

    def check() -> float | None:
        nonlocal whole_at
        if not (gone := _deleted(folders)):
            whole_at = time.monotonic()
        # A package that is being upgraded in place is gone only for a moment.
        if not gone or time.monotonic() - whole_at < 3 * timing.HEARTBEAT:
            return None
        logs.error("stopping: its code has been deleted", deleted=gone)
        stop(
            Error(
                f"It stopped because {gone} has been deleted, so no process could load the app. "
                "Start it from the current release, and stop it before an old one is deleted."
            )
        )
        return math.inf

    PeriodicTask("release", check, timing.HEARTBEAT).start()


def _deleted(folders: Iterable[str]) -> str | None:
    try:
        Path.cwd()
    except FileNotFoundError:
        return "the folder that it was started in"
    return next((f"the folder {it}" for it in folders if not Path(it).exists()), None)
