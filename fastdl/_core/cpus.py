"""How many CPUs this process may keep busy."""

import math
import os
from collections.abc import Iterator


def usable_cpus() -> int:
    """The CPUs in the affinity mask, or fewer where a control group sets a quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.floor(min([count or 1, *cgroup_quotas()])))


def cgroup_quotas(
    membership: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup"
) -> Iterator[float]:
    """The quota, in CPUs, of each control group above this process that has one."""
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, files = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = f"{mount}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A parent's quota binds too, and a container sees its own group at the root.
        steps = group.rstrip("/").split("/")
        for depth in range(1, len(steps) + 1):
            folder = root + "/".join(steps[:depth])
            fields = " ".join(_read(f"{folder}/{name}") for name in files).split()
            if len(fields) == 2 and fields[0].isdigit():  # Unlimited is "max" or -1.
                yield int(fields[0]) / int(fields[1])


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
