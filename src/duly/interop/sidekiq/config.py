"""A worker's settings from a sidekiq.yml."""

import os
import re
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from duly.model.errors import InvalidArguments
from duly.model.queues import MAX_CONCURRENCY
from duly.worker.plan import read_queue

MAX_BYTES = 2**20


class SidekiqConfig(Struct):
    queues: list[tuple[str, float | None]] = []
    concurrency: int | None = None
    timeout: float | None = None


def read_sidekiq_config(path: Path, environment: str | None = None) -> SidekiqConfig:
    """As in Sidekiq, the environment's section replaces the keys at the top."""
    variables = filter(None, map(os.environ.get, ("APP_ENV", "RAILS_ENV", "RACK_ENV")))
    environment = environment or next(variables, "development")
    settings = _plain_keys(_load(path), path)
    settings |= _plain_keys(settings.get(environment), path)
    if settings.get("capsules"):
        raise InvalidArguments(f"{path} uses capsules. Start one worker for each, with -q and -c.")
    queues = settings.get("queues") or []
    if not isinstance(queues, list):
        raise InvalidArguments(f"{path} must list its queues one to a line, like `- [fast, 7]`.")
    concurrency = _whole_number(settings, "concurrency", range(1, MAX_CONCURRENCY + 1), path)
    timeout = _whole_number(settings, "timeout", range(86401), path)
    return SidekiqConfig([_queue(entry, path) for entry in queues], concurrency, timeout)


def _load(path: Path) -> object:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidArguments(f"{path} can't be read: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise InvalidArguments(
            f"{path} is over 1 MB, so it is hardly a sidekiq.yml. Check the path."
        )
    for number, line in enumerate(data.splitlines(), 1):
        if re.match(rb"[^#]*<%", line):
            raise InvalidArguments(
                f"{path} has ERB (<% ... %>) on line {number}, and Duly can't run Ruby. "
                "Write the value in its place, or pass it as a flag, like -c 5."
            )
    try:
        return yaml.safe_load(data)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InvalidArguments(
            f"{path} is not valid YAML: {' '.join(str(error).split())}"
        ) from None


def _plain_keys(section: object, path: Path) -> dict[str, Any]:
    if section is None:
        return {}
    if not isinstance(section, dict):
        raise InvalidArguments(f"{path} must hold settings, like `:concurrency: 3` and `:queues:`.")
    return {str(key).removeprefix(":"): value for key, value in section.items()}


def _whole_number(settings: dict[str, Any], key: str, allowed: range, path: Path) -> int | None:
    if (value := settings.get(key)) is None:
        return None
    if not isinstance(value, int | str) or not str(value).isdecimal() or int(value) not in allowed:
        raise InvalidArguments(
            f"{path} must give {key} as a whole number from {allowed[0]} to {allowed[-1]:,}."
        )
    return int(value)


def _queue(entry: object, path: Path) -> tuple[str, float | None]:
    parts = entry if isinstance(entry, list) else [entry]
    if not 1 <= len(parts) <= 2 or not all(isinstance(part, str | int | float) for part in parts):
        raise InvalidArguments(f"{path} must give each queue as `- name` or `- [name, weight]`.")
    return read_queue(",".join(map(str, parts)).removeprefix(":"))
