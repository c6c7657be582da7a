"""How many cores this process may really use."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The least of the affinity mask and every cgroup quota: more threads than that only get throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in _quota_files():
        with suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _quota_files() -> list[list[Path]]:
    """Version 1 keeps the quota and its period in two files; version 2 in one, at each level."""
    groups = [Path()]
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            group = Path(line.partition(":/")[2])
            groups += [group, *group.parents]
    version_1 = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    return [
        files
        for group in dict.fromkeys(groups)
        for files in ([CGROUPS / group / "cpu.max"], [CGROUPS / "cpu" / group / name for name in version_1])
    ]
