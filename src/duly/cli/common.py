"""What the commands share: finding the app, and their common flags."""

import contextlib
import logging
import os
import sys
import tomllib
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from duly.client.core import Core
from duly.client.loading import load_app
from duly.model.errors import InvalidArguments
from duly.model.units import seconds
from duly.runtime import timing


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def level_number(level: Level | None) -> int:
    return logging.getLevelNamesMapping()[level.name] if level else logging.NOTSET


AppFlag = Annotated[
    str | None,
    typer.Option(
        "--app",
        metavar="MODULE:ATTR",
        help="The app. Otherwise $DULY_APP, or app under [tool.duly] in pyproject.toml.",
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, with durations in seconds.")]
LevelFlag = Annotated[
    Level | None,
    typer.Option(
        "--log-level",
        case_sensitive=False,
        help="The least to log. Otherwise the duly logger's level, or info.",
    ),
]
QueueFlag = Annotated[str | None, typer.Option("--queue", "-q", help="Only this queue.")]
JobFlag = Annotated[str | None, typer.Option("--job", help="Only jobs of this name.")]
YesFlag = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")]
LimitFlag = Annotated[int | None, typer.Option("--limit", min=1, help="The most to list.")]
IdArgument = Annotated[str, typer.Argument(metavar="ID")]
QueueArgument = Annotated[str, typer.Argument(metavar="QUEUE")]
GraceFlag = Annotated[
    str | None,
    typer.Option("--grace", "-t", help="How long jobs may finish after TERM.  [default: 25s]"),
]
ProbeFlag = Annotated[
    str | None, typer.Option(metavar="[HOST:]PORT", help="Serve /healthz and /readyz here.")
]
PrefixFlag = Annotated[
    str | None,
    typer.Option(help="How names on the platform begin.  [default: the app's namespace, or duly]"),
]
TickFlag = Annotated[str, typer.Option(help="How often the autoscaler decides.")]


def read_grace(flag: str | None) -> float:
    return timing.GRACE if flag is None else seconds(flag, "grace")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"duly {version('duly')}")
        raise typer.Exit


def root_options(
    app: AppFlag = None,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    if app:  # So that the flag works before the command as well as after it.
        os.environ["DULY_APP"] = app


def app_path(flag: str | None) -> str:
    if path := flag or os.environ.get("DULY_APP") or _configured_app():
        return path
    raise InvalidArguments(
        "No app was named: pass --app module:attribute, set DULY_APP, "
        'or put app = "module:attribute" under [tool.duly] in pyproject.toml.'
    )


def _configured_app() -> str | None:
    try:
        with Path("pyproject.toml").open("rb") as file:
            path = tomllib.load(file).get("tool", {}).get("duly", {}).get("app")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, AttributeError) as error:
        raise InvalidArguments(
            f"pyproject.toml can't be read ({error}): fix it, or pass --app."
        ) from None
    return None if path is None else str(path)


def open_app(flag: str | None, *, lasting: bool = False) -> Core:
    # Whatever the app prints as it is imported must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        return load_app(app_path(flag), lasting=lasting)
