"""Pools are sized by the cores that a process may use, not by the machine's."""

import math
import os
import subprocess
import sys

import pytest

from duly.model import cores

V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "37 36 0:33 {} {} rw - cgroup cgroup rw,cpu,cpuacct"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("own", "mounts", "files", "quota"),
    [
        ("0::/", V2, {"sys/fs/cgroup/cpu.max": "150000 100000"}, 1.5),
        ("0::/", V2, {"sys/fs/cgroup/cpu.max": "max 100000"}, math.inf),
        ("0::/", "", {"sys/fs/cgroup/cpu.max": "25000 50000"}, 0.5),
        (
            "0::/pods/pod/app",
            V2,
            {
                "sys/fs/cgroup/pods/cpu.max": "800000 100000",
                "sys/fs/cgroup/pods/pod/cpu.max": "200000 100000",
                "sys/fs/cgroup/pods/pod/app/cpu.max": "max 100000",
                "sys/fs/cgroup/pods/other/cpu.max": "100000 100000",
            },
            2,
        ),
        ("0::/../outside", V2, {"sys/fs/cgroup/cpu.max": "100000 100000"}, math.inf),
        ("1:cpu:/", "", v1("sys/fs/cgroup/cpu", -1), math.inf),
        (
            "3:cpuset:/other\n2:cpu,cpuacct:/a/b\n0::/",
            V1.format("/", r"/my\040cgroups"),
            v1("my cgroups/a", 300000) | v1("my cgroups/a/b", -1) | v1("my cgroups/other", 1000),
            3,
        ),
        (
            "2:cpu,cpuacct:/docker/f00/inner",
            V1.format("/docker/f00", "/sys/fs/cgroup/cpu,cpuacct"),
            v1("sys/fs/cgroup/cpu,cpuacct", 400000) | v1("sys/fs/cgroup/cpu,cpuacct/inner", 250000),
            2.5,
        ),
    ],
)
def test_the_quota_is_the_tightest_of_a_cgroup_and_its_ancestors(
    tmp_path, own, mounts, files, quota
):
    for name, text in (files | {"proc/self/cgroup": own, "proc/self/mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cores.cpu_quota(str(tmp_path)) == quota


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cores.cpu_quota(str(tmp_path)) == math.inf


@pytest.mark.parametrize(("quota", "usable"), [(0.25, 1), (2.5, 3), (64, 8), (math.inf, 8)])
def test_a_quota_is_rounded_up_and_adds_no_cores(monkeypatch, quota, usable):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    assert cores.usable_cores() == usable


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can pin a process to a core.")
def test_local_workers_are_limited_by_the_cores_that_the_process_is_pinned_to():
    program = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from duly.autoscale.platforms.local import Local
print(Local.default_max_workers)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2\n"
