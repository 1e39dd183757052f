"""The processes that run an app, whatever the format."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import yaml

from duly.autoscale.platforms import naming
from duly.client.core import Core
from duly.model.queues import Pool
from duly.runtime import timing

WEB_PORT, PROBE_PORT = 8765, 8766
EVERY_ADDRESS = "[::]"  # Heroku's Fir generation, and some clusters, connect only over IPv6.
MARK = "# Made by `duly deploy"
_MEGABYTE = 2**20
_SUPERVISOR = 64  # In megabytes, with room to spare.


class LocalService(NamedTuple):
    """An autoscaler whose workers are its own child processes."""

    name: str
    description: str
    command: list[str]
    cpu: float | None
    memory: int | None  # In megabytes.


@dataclass(frozen=True)
class AppSpec:
    core: Core
    path: str  # What --app takes.
    prefix: str
    grace: float

    def groups(self) -> dict[str, Pool]:
        """By the name of the pool's Deployment, service or unit."""
        pools = self.core.catalog.pools()
        name_of = partial(naming.workers_name, self.prefix)
        naming.check_distinct((pool.name for pool in pools), name_of)
        return {name_of(pool.name): pool for pool in pools}

    def name(self, part: str) -> str:
        return naming.object_name(self.prefix, part)

    def command(self, name: str, *flags: object) -> list[str]:
        return ["duly", name, "--app", self.path, *map(str, flags)]

    def dashboard(self, *flags: object) -> list[str]:
        """It needs a password: a token would change at each restart, and show in the log."""
        return self.command("web", "--require-password", *flags)

    def worker(self, pool: Pool, grace: float) -> list[str]:
        return self.command("worker", "--pool", pool.name, "--grace", f"{grace:.10g}s")

    def local_services(self) -> Iterator[LocalService]:
        """One for each pool, unless they share a budget, which one autoscaler must keep."""
        command = self.command("autoscale", "--grace", f"{self.grace:.10g}s")
        if self.core.max_connections:
            yield LocalService(self.name("autoscaler"), "every pool", command, None, None)
            return
        for name, pool in self.groups().items():
            peak, most = peak_memory(pool), pool.sizing.max_workers
            memory = peak and most and peak * (most + 1)  # The autoscaler imports the app too.
            only = [*command, "--only", pool.name]
            yield LocalService(name, f"the pool {pool.name}", only, pool.sizing.cpu, memory)

    @property
    def local_stop(self) -> int:
        return stop_time(self.grace + 2 * timing.STOP_WINDOW)


def stop_time(grace: float) -> int:
    """What the platform must allow between its TERM and its KILL."""
    return math.ceil(grace + timing.EXIT)


def usual_memory(pool: Pool) -> int | None:
    """One worker's, in megabytes."""
    cap = pool.sizing.max_memory
    return cap and math.ceil(cap / _MEGABYTE) + _SUPERVISOR


def peak_memory(pool: Pool) -> int | None:
    """A child that has passed `max_memory` finishes its jobs beside its replacement."""
    usual = usual_memory(pool)
    return usual and 2 * usual - _SUPERVISOR


def heading(form: str, *notes: str) -> str:
    return "".join([f"{MARK} {form}`.\n", *(f"# {note}\n" for note in notes)])


class _Plain(yaml.SafeDumper):
    """With no anchors, and each list of words on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_words(self, items: list[Any]) -> yaml.Node:
        are_words = all(isinstance(item, str) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=are_words)

    def represent_text(self, text: str) -> yaml.Node:
        """Go reads more words as numbers and as booleans than Python does."""
        style = "'" if re.match(r"[-+.]?\d|[yYnN]$", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Plain.add_representer(str, _Plain.represent_text)
_Plain.add_representer(list, _Plain.represent_words)


def as_yaml(*documents: dict[str, Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Plain, sort_keys=False, width=200)
