"""A machine of 64 cores and 100 GB, as Linux shows it to a process in various containers."""

import os
import types

import psutil
import pytest

from upswing.core import machine

GB = 10**9
V1_MOUNTS = "1 0 0:1 {root} {at}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n2 0 0:2 {root} {at}/mem rw - cgroup c rw,memory"
V2_MOUNT = "1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:2 {root} {at} rw shared:9 - cgroup2 cgroup2 rw"


def v1(folder, quota, limit, used=0):
    return {
        f"cpu/{folder}/cpu.cfs_quota_us": quota,
        f"cpu/{folder}/cpu.cfs_period_us": 100_000,
        f"mem/{folder}/memory.limit_in_bytes": limit,
        f"mem/{folder}/memory.usage_in_bytes": used,
        f"mem/{folder}/memory.stat": f"inactive_file 7\ntotal_inactive_file {used // 2}\ntotal_active_file 0",
    }


def v2(folder, quota, limit, used=0):
    return {
        f"{folder}/cpu.max": f"{quota} 100000",
        f"{folder}/memory.max": limit,
        f"{folder}/memory.current": used,
        f"{folder}/memory.stat": f"anon 7\ninactive_file {used // 4}\nactive_file {used // 4}",
    }


CASES = {
    "no limit": ("0::/a", V2_MOUNT, "/", v2("a", "max", "max"), 64, 100),
    "a pod": ("0::/", V2_MOUNT, "/", v2(".", 200_000, 4 * GB, 2 * GB), 2, 3),
    "half a core": ("0::/", V2_MOUNT, "/", v2(".", 50_000, 500 * GB), 1, 100),
    "nested": ("0::/a/b/c", V2_MOUNT, "/", v2("a", 300_000, 9 * GB, 8 * GB) | v2("a/b", 800_000, 6 * GB), 3, 5),
    "v1, no limit": ("2:memory:/\n1:cpu,cpuacct:/", V1_MOUNTS, "/", v1(".", -1, 2**63 - 4096), 64, 100),
    "v1, Docker": ("2:memory:/d/x\n1:cpu,cpuacct:/d/x", V1_MOUNTS, "/d/x", v1(".", 150_000, 4 * GB, 2 * GB), 2, 3),
    "v1, nested": (
        "2:memory:/a/b\n1:cpu,cpuacct:/a",
        V1_MOUNTS,
        "/",
        v1("a", 400_000, GB) | v1("a/b", 1, 2 * GB),
        4,
        1,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_around_the_process_counts(case, tmp_path, monkeypatch):
    memberships, mounts, root, files, cores, gigabytes = CASES[case]
    for name, text in (files | {"cgroup": memberships, "mountinfo": mounts.format(root=root, at=tmp_path)}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=100 * GB))
    assert (machine.available_cores(), machine.available_memory()) == (cores, gigabytes * GB)
