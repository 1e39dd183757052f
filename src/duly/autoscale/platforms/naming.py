"""What a pool is called on each platform. `duly deploy` and the autoscaler must agree."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable

from duly.model.errors import InvalidArguments

_LONGEST_TYPE = 24  # Scalingo's limit.
_LONGEST_OBJECT = 52  # KEDA adds to a name, and a pod's is its Deployment's and 11 more.
_TAKEN_TYPES = {"web", "tcp", "release", "postdeploy", "run", "console", "scheduler", "autoscaler"}
_TAKEN_OBJECTS = {"autoscaler", "dashboard", "migrate"}


def process_type(pool: str) -> str:
    name = re.sub(r"[^a-z0-9]", "", pool.lower())
    return _fitted(name + "pool" * (not name or name in _TAKEN_TYPES), _LONGEST_TYPE)


def instance_name(host: str) -> str:
    """The platform's name for a host. On Scalingo, the host `shop-worker-1` is `worker-1`."""
    app = os.environ.get("SCALINGO_APP", "").strip()
    if not app and ("SCALINGO_APPLICATION_ID" in os.environ or "SCALINGO_API_TOKEN" in os.environ):
        app = os.environ.get("APP", "")
    found = app and re.fullmatch(rf"{re.escape(app)}-([A-Za-z0-9]+-\d+)", host)
    return found[1] if found else host


def object_name(prefix: str, part: str) -> str:
    """For Kubernetes, ECS, Compose and systemd."""
    return _fitted("-".join(re.findall(r"[a-z0-9]+", f"{prefix} {part}".lower())), _LONGEST_OBJECT)


def workers_name(prefix: str, pool: str) -> str:
    is_taken = object_name("", pool) in {"", *_TAKEN_OBJECTS}
    return object_name(prefix, pool + " pool" * is_taken)


def cluster_name(prefix: str) -> str:
    """On ECS, where the user names none."""
    return object_name(prefix, "") or "default"


def default_prefix(namespace: str) -> str:
    return "duly" if namespace == "default" else namespace


def check_distinct(pools: Iterable[str], name_of: Callable[[str], str]) -> None:
    seen: dict[str, str] = {}
    for pool in pools:
        if (other := seen.setdefault(name := name_of(pool), pool)) != pool:
            raise InvalidArguments(
                f"The pools {other} and {pool} would both be called {name}. Rename one of them."
            )


def _fitted(name: str, longest: int) -> str:
    if len(name) <= longest:
        return name
    return name[: longest - 6] + hashlib.sha256(name.encode()).hexdigest()[:6]
