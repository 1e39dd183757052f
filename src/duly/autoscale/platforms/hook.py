"""Any other platform, through a class or a command of the user's."""

import inspect
import os
import pkgutil
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from duly.autoscale.platforms.protocol import Capped, Fleet, Platform, PlatformError, placeholders
from duly.autoscale.policies.rules import MOST_WORKERS
from duly.model.errors import InvalidArguments
from duly.model.jobs import storable
from duly.model.secrets import is_secret, scrub, secrets_in_environment
from duly.model.units import plural
from duly.runtime import timing
from duly.runtime.shared_memory import new_file

_NAME = re.compile(r"(?a)\w[\w.:-]{0,252}")  # What `duly worker --name` takes.


class Hook(Platform):
    def __init__(self, custom: Any) -> None:
        self._custom = custom
        self._grace = getattr(custom, "grace", None)
        self._first: dict[str, list[str]] = {}

    def look(self, pool: str) -> Fleet:
        found = self._call("workers", pool)
        if type(found) is int and 0 <= found <= MOST_WORKERS:
            return Fleet(placeholders(found), grace=self._grace)
        if _are_names(found):
            # Having been steered, it removes these first, in whatever order it lists them.
            first = self._first[pool] = [n for n in self._first.get(pool, ()) if n in found]
            return Fleet([*first, *(n for n in found if n not in first)], grace=self._grace)
        raise PlatformError(
            f"The platform's `workers` gave {_safe(repr(found))}. It must give a count or a list "
            f"of distinct names, for up to {MOST_WORKERS:,} workers."
        )

    def scale(self, pool: str, count: int) -> None:
        most = self._call("limit", pool) if hasattr(self._custom, "limit") else None
        if most is not None and (type(most) is not int or most < 0):
            raise PlatformError(
                f"The platform's `limit` gave {_safe(repr(most))}. It must give a count or None."
            )
        if most is not None and count > most and count > len(self.look(pool).names):
            raise _capped(most)
        self._call("scale", pool, count)

    def steer(self, pool: str, leaving: Sequence[str]) -> bool:
        named = [name for name in leaving if _NAME.fullmatch(name)]
        if not (named and hasattr(self._custom, "steer")):
            return False
        self._call("steer", pool, [*named])
        self._first[pool] = named
        return True

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._custom, method)(*arguments)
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
        pairs = [*pairwise(self._words), *(word.partition("=")[::2] for word in self._words)]
        self._secrets = [value for name, value in pairs if name[:1] == "-" and is_secret(name)]

    def workers(self, pool: str) -> list[str] | int:
        names = self._run("workers", pool).split()
        return int(names[0][:9]) if len(names) == 1 and names[0].isdecimal() else names

    def scale(self, pool: str, count: int) -> None:
        found = re.search(r"(?m)^limit (\d{1,9})$", self._run("scale", pool, str(count)))
        if found and int(found[1]) < count:
            raise _capped(int(found[1]))

    def _run(self, *arguments: str) -> str:
        what = f"`{Path(self._words[0]).name} {' '.join(arguments)}`"
        # A pipe would stay open for as long as any worker that the command left running.
        with os.fdopen(new_file(), "r+b") as out, os.fdopen(new_file(), "r+b") as err:
            process = subprocess.Popen(
                [*self._words, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
            try:
                process.wait(timing.PLATFORM_HUNG / 2)
            except subprocess.TimeoutExpired:  # Its message would quote the whole command.
                with suppress(OSError):  # Its children too, or one might scale long afterwards.
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                raise PlatformError(f"{what} took too long, and was stopped.") from None
            output = err if process.returncode else out
            output.seek(0)
            text = output.read().decode(errors="replace")
        if process.returncode:
            last = _redacted(text, self._secrets).strip().rpartition("\n")[2]
            raise PlatformError(f"{what} exited with {process.returncode}: {_safe(last)}")
        return text


def load_class(path: str) -> Any:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        custom = pkgutil.resolve_name(path)()
    except (Exception, SystemExit) as error:
        what = f"{type(error).__name__}: {_safe(str(error))}"
        raise InvalidArguments(f"The platform {path} could not be made. It raised {what}") from None
    if not all(callable(getattr(custom, method, None)) for method in ("workers", "scale")):
        raise InvalidArguments(f"{path} needs the methods workers(pool) and scale(pool, count).")
    for method in ("workers", "scale", "steer", "limit"):
        if inspect.iscoroutinefunction(getattr(custom, method, None)):
            raise InvalidArguments(f"{path}.{method} is async, so it would never run. Use `def`.")
    if not isinstance(getattr(custom, "grace", None), int | float | None):
        raise InvalidArguments(f"{path}.grace must be the seconds from TERM to KILL, as a number.")
    return custom


def _are_names(found: object) -> bool:
    return (
        isinstance(found, list | tuple)
        and len(found) <= MOST_WORKERS
        and all(isinstance(name, str) and _NAME.fullmatch(name) for name in found)
        and len(set(found)) == len(found)
    )


def _capped(most: int) -> Capped:
    return Capped(most, f"The platform allows this pool {plural(most, 'worker')}.")


def _safe(text: str) -> str:
    return storable(_redacted(text), 300)


def _redacted(text: str, others: Sequence[str] = ()) -> str:
    """Their errors may quote a token, which would have come from the environment or a flag."""
    return scrub(text, secrets_in_environment(others))
