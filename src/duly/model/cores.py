"""How many cores this process may use, which can be fewer than the machine has."""

import math
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path


def usable_cores() -> int:
    """The cores that it may run on, or its CPU quota rounded up if that is fewer."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


@cache
def cpu_quota(root: str = "/") -> float:
    """The tightest quota of this process's cgroups and their ancestors, in cores. Read once."""
    return min(map(_quota, _cgroup_folders(Path(root))), default=math.inf)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container's mount may show only its own part of the hierarchy, from `top` down.
        for top, mount_point in _mounts(root, is_v2=not controllers):
            if Path(own).is_relative_to(top) and ".." not in Path(own).parts:
                below = Path(own).relative_to(top)
                for cgroup in (below, *below.parents):
                    yield root / mount_point.lstrip("/") / cgroup


def _mounts(root: Path, *, is_v2: bool) -> set[tuple[str, str]]:
    # The usual place counts too, since a sandbox may not list it as a mount.
    mounts = {("/", "/sys/fs/cgroup" if is_v2 else "/sys/fs/cgroup/cpu")}
    for line in _read(root / "proc/self/mountinfo").splitlines():
        paths, _, system = (part.split(" ") for part in line.partition(" - "))
        has_cpu = system[0] == "cgroup" and "cpu" in system[-1].split(",")
        if (system[0] == "cgroup2") if is_v2 else has_cpu:
            mounts.add((_unescaped(paths[3]), _unescaped(paths[4])))
    return mounts


def _quota(cgroup: Path) -> float:
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # Version 2's, then version 1's.
    match " ".join(_read(cgroup / name) for name in files).split():
        case [quota, period] if quota.isdigit() and int(quota) and int(period):
            return int(quota) / int(period)
    return math.inf  # "max" and -1 mean that there is none.


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:  # There are no cgroups here, or none that this process may see.
        return ""


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
