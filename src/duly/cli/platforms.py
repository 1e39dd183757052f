"""Checks the autoscaler's platform flags, and opens the platform that they name."""

import re
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from duly.autoscale.platforms import naming
from duly.autoscale.platforms.unmanaged import Unmanaged
from duly.cli.common import app_path
from duly.cli.foreign import Subject
from duly.client.core import Core
from duly.model.errors import InvalidArguments, needs_extra
from duly.runtime import logs
from duly.stores.urls import redact

if TYPE_CHECKING:
    from duly.autoscale.platforms.protocol import Platform

_HOSTED = ("kubernetes", "ecs", "heroku", "scalingo")
NAMES = ("local", *_HOSTED, "command")
_OWNERS = {
    "namespace": ["kubernetes"],
    "cluster": ["ecs"],
    "prefix": ["kubernetes", "ecs"],
    "command": ["command"],
    "grace": ["local"],
}


def check_namespace(name: str | None) -> None:
    if name is not None and not re.fullmatch(r"(?!-)[a-z0-9-]{1,63}(?<!-)", name):
        raise InvalidArguments(
            f"{name!r:.80} is not a Kubernetes namespace. "
            "Those have lower-case letters, digits and hyphens."
        )


def check_cluster(name: str | None) -> None:
    if name is not None and not re.fullmatch(r"(?a)[\w-]{1,255}", name):
        raise InvalidArguments(
            f"{name!r:.80} is not the name of an ECS cluster. "
            "Those have letters, digits, hyphens and underscores. Of an ARN, give the last part."
        )


@dataclass
class PlatformFlags:
    name: str
    namespace: str | None
    cluster: str | None
    prefix: str | None
    command: str | None
    grace: str | None

    def __post_init__(self) -> None:
        self.name = self.name if ":" in self.name else self.name.lower()
        if self.name not in NAMES and ":" not in self.name:
            raise InvalidArguments(
                f"There is no platform {self.name!r:.60}. Give {', '.join(NAMES)} or MODULE:CLASS."
            )
        for flag, owners in _OWNERS.items():
            if getattr(self, flag) is not None and self.name not in owners:
                raise InvalidArguments(
                    f"--{flag} goes with --platform {' or '.join(owners)}. Leave it out."
                )
        check_namespace(self.namespace)
        check_cluster(self.cluster)

    def open_remote(self, subject: Subject) -> "Platform | None":
        """None for the local platform."""
        if self.name == "local":
            return None
        core, pools = subject.core, [pool.name for pool in subject.pools()]
        is_app = core.system.has_jobs  # Another system's workers don't use Duly's store.
        if is_app and self.name in _HOSTED and not core.store.spans_machines:
            advice = "Workers on other machines can't see this store. Set DULY_URL to a server."
            logs.warning(advice, store=redact(core.url))
        if self.name == "kubernetes":
            with needs_extra("kubernetes", "Scaling on Kubernetes"):
                from duly.autoscale.platforms.kubernetes.platform import Kubernetes
            return Kubernetes(self.namespace, self._prefix(core, pools))
        if self.name == "ecs":
            with needs_extra("ecs", "Scaling on ECS"):
                from duly.autoscale.platforms.ecs.platform import Ecs
            prefix = self._prefix(core, pools)
            return Ecs(self.cluster or naming.cluster_name(prefix), prefix)
        if self.name in ("heroku", "scalingo"):
            with needs_extra(self.name, f"Scaling on {self.name.title()}"):
                from duly.autoscale.platforms.heroku import Heroku
                from duly.autoscale.platforms.scalingo import Scalingo
            naming.check_distinct(pools, naming.process_type)
            return Heroku() if self.name == "heroku" else Scalingo()
        from duly.autoscale.platforms.hook import Command, Hook, load_class

        custom = Command(self.command or "") if self.name == "command" else load_class(self.name)
        return Hook(custom)

    def _prefix(self, core: Core, pools: list[str]) -> str:
        usual = naming.default_prefix(core.namespace) if core.system.has_jobs else ""
        prefix = usual if self.prefix is None else self.prefix
        naming.check_distinct(pools, partial(naming.workers_name, prefix))
        return prefix


def open_local(
    core: Core, app: str | None, flags: list[str], *, dry_run: bool, once: bool
) -> "Platform":
    from duly.autoscale.platforms.local import Local

    if dry_run:
        return Unmanaged(core, like=Local) if core.system.has_jobs else Unmanaged(core)
    if not core.system.has_jobs:
        raise InvalidArguments(
            f"Duly can't start {core.system.name}'s workers. Give a --platform, or --dry-run."
        )
    return Local(core, app_path(app), flags, detached=once)
