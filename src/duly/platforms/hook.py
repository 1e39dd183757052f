"""Any other platform, through a class or a command of the user's."""

import importlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from duly.model.errors import InvalidArguments
from duly.model.jobs import storable
from duly.model.secrets import is_secret, scrub
from duly.scaling.platform import Fleet, Platform, PlatformError, unborn
from duly.scaling.rules import MOST_WORKERS
from duly.worker import timing


class Hook(Platform):
    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    def look(self, pool: str) -> Fleet:
        found = self._call("workers", pool)
        if type(found) is int and 0 <= found <= MOST_WORKERS:
            return Fleet(unborn(found))
        is_list = isinstance(found, list | tuple) and len(found) <= MOST_WORKERS
        if is_list and all(isinstance(n, str) for n in found) and len(set(found)) == len(found):
            return Fleet([*found])
        raise PlatformError(
            f"The platform's `workers` gave {_safe(repr(found))}. It must give a count or a list "
            f"of distinct names, for up to {MOST_WORKERS:,} workers."
        )

    def scale(self, pool: str, count: int) -> None:
        self._call("scale", pool, count)

    def steer(self, pool: str, leaving: Sequence[str]) -> bool:
        named = [name for name in leaving if name not in unborn(len(leaving))]
        if can := bool(named) and hasattr(self._theirs, "steer"):
            self._call("steer", pool, named)
        return can

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._theirs, method)(*arguments)
        except PlatformError:
            raise
        except (Exception, SystemExit) as error:
            what = f"{type(error).__name__}: {_safe(str(error))}"
            raise PlatformError(f"The platform's `{method}` raised {what}") from None


class Command:
    def __init__(self, line: str) -> None:
        try:
            self._words = shlex.split(line)
        except ValueError as error:
            raise InvalidArguments(f"--command can't be read: {error}.") from None
        if not (self._words and shutil.which(self._words[0])):
            raise InvalidArguments(
                "--command must begin with a program that can be run. No shell reads it, so put "
                "pipes and variables in a script."
            )

    def workers(self, pool: str) -> list[str] | int:
        names = self._run("workers", pool).split()
        return int(names[0][:9]) if len(names) == 1 and names[0].isdecimal() else names

    def scale(self, pool: str, count: int) -> None:
        self._run("scale", pool, str(count))

    def _run(self, *arguments: str) -> str:
        what = f"`{Path(self._words[0]).name} {' '.join(arguments)}`"
        try:
            done = subprocess.run(
                [*self._words, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timing.PLATFORM_HUNG / 2,
                check=False,
            )
        except subprocess.TimeoutExpired:  # Its message would quote the whole command.
            raise PlatformError(f"{what} took too long, and was stopped.") from None
        if done.returncode:
            last = done.stderr.strip().rpartition("\n")[2]
            raise PlatformError(f"{what} exited with {done.returncode}: {_safe(last)}")
        return done.stdout


def load_class(path: str) -> Any:
    module, _, name = path.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        theirs = getattr(importlib.import_module(module), name)()
    except Exception as error:
        what = f"{type(error).__name__}: {_safe(str(error))}"
        raise InvalidArguments(f"The platform {path} could not be made. It raised {what}") from None
    if not all(callable(getattr(theirs, method, None)) for method in ("workers", "scale")):
        raise InvalidArguments(f"{path} needs the methods workers(pool) and scale(pool, count).")
    return theirs


def _safe(text: str) -> str:
    """Their errors may quote a token, which would have come from the environment."""
    secrets = [value for name, value in os.environ.items() if is_secret(name) and len(value) > 3]
    return storable(scrub(text, sorted(secrets, key=len, reverse=True)), 300)
