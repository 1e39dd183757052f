"""A worker's settings from a sidekiq.yml."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct
from yaml.reader import Reader

from duly.interop.sidekiq.erb import Template
from duly.model.errors import InvalidArguments
from duly.model.queues import MAX_CONCURRENCY
from duly.worker.plan import read_queue

MAX_BYTES = 2**20
_FLAGS = {"queues": "-q default", "concurrency": "-c 5", "timeout": "-t 25"}
_Entry = tuple[str, yaml.Node, yaml.Node]  # A key's name, the key and its value.


class SidekiqConfig(Struct):
    queues: list[tuple[str, float | None]] = []
    concurrency: int | None = None
    timeout: float | None = None


def read_sidekiq_config(
    path: Path, environment: str | None = None, *, given: Collection[str] = ()
) -> SidekiqConfig:
    """As in Sidekiq, the environment's section replaces the keys at the top.

    The `given` keys are left out, since flags stand in for them.
    """
    variables = filter(None, map(os.environ.get, ("APP_ENV", "RAILS_ENV", "RACK_ENV")))
    environment = environment or next(variables, "development")
    try:
        settings = _settings(path, environment, [key for key in _FLAGS if key not in given])
    except InvalidArguments:  # It is a ValueError too, and already says what is wrong.
        raise
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InvalidArguments(
            f"{path} is not valid YAML: {' '.join(str(error).split())}"
        ) from None
    if settings.get("capsules"):
        raise InvalidArguments(f"{path} uses capsules. Start one worker for each, with -q and -c.")
    queues = settings.get("queues") or []
    if not isinstance(queues, list):
        raise InvalidArguments(f"{path} must list its queues one to a line, like `- [fast, 7]`.")
    concurrency = _whole_number(settings, "concurrency", range(1, MAX_CONCURRENCY + 1), path)
    timeout = _whole_number(settings, "timeout", range(86401), path)
    return SidekiqConfig([_queue(entry, path) for entry in queues], concurrency, timeout)


def _settings(path: Path, environment: str, keys: list[str]) -> dict[str, Any]:
    template = Template(_read(path))
    loader = yaml.SafeLoader(template.text)
    top = loader.get_single_node()
    entries = _entries(loader, top, path)
    # For each key: its value, and the line of any ERB that decides it.
    found: dict[str, tuple[yaml.Node | None, int | None]] = {}

    def take(section: list[_Entry], opening: int | None, condition: int | None) -> None:
        if opening:  # ERB writes lines here, which may be any keys.
            found.update(dict.fromkeys(keys, (None, opening)))
        for name, key, value in section:
            if name in (*keys, "capsules"):
                found[name] = value, opening or condition or template.line_in(key, value)

    take(entries, template.line_under(None), None)
    for name, key, value in entries:
        has_erb = template.line_in(key)
        if name == environment or (template.is_tag(name) and isinstance(value, yaml.MappingNode)):
            if isinstance(value, yaml.ScalarNode) and template.is_tag(value.value):
                take([], template.line_in(value), None)
            else:
                take(_entries(loader, value, path), template.line_under(key), has_erb)
    if lines := {key: line for key in keys if key in found and (line := found[key][1])}:
        places = ", and ".join(f"on line {line}, in {key}" for key, line in lines.items())
        raise InvalidArguments(
            f"{path} has ERB (<% ... %>) {places}, and Duly can't run Ruby. Write the value in its "
            f"place, or pass it as a flag, like {' '.join(map(_FLAGS.__getitem__, lines))}."
        )
    if top:
        loader.construct_document(top)  # To refuse tags that aren't plain YAML.
    return {name: node and loader.construct_document(node) for name, (node, _) in found.items()}


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidArguments(f"{path} can't be read: {error.strerror}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise InvalidArguments(
            f"{path} is over 1 MB, so it is hardly a sidekiq.yml. Check the path."
        )
    return data.decode(Reader(data).encoding).removeprefix("\ufeff")


def _entries(loader: yaml.SafeLoader, section: yaml.Node | None, path: Path) -> list[_Entry]:
    if section is None or section.tag == "tag:yaml.org,2002:null":
        return []
    if not isinstance(section, yaml.MappingNode):
        raise InvalidArguments(f"{path} must hold settings, like `:concurrency: 3` and `:queues:`.")
    loader.flatten_mapping(section)
    return [(str(key.value).removeprefix(":"), key, value) for key, value in section.value]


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
