"""How many threads to use by default."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def allowed_cores() -> set[int]:
    """The numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def available_cores(cgroup: Path = _CGROUP) -> int:
    """How many cores are allowed, or fewer if the process's container has a quota."""
    cores = len(allowed_cores())
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            if quota > 0:
                cores = min(cores, max(quota // period, 1))
    return cores
