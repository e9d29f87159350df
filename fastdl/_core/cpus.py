"""How many CPUs this process may keep busy."""

import os
import re
from collections.abc import Iterator

from fastdl._core import runtime


def usable_cpus() -> int:
    """The CPUs that affinity allows, or fewer if a Linux control group (cgroup) sets a quota."""
    return max(1, min([runtime.count_allowed_cpus(), *cgroup_quotas()]))


def cgroup_quotas(
    membership: str = "/proc/self/cgroup", mount: str = "/sys/fs/cgroup"
) -> Iterator[int]:
    """The quota, in whole CPUs, of each cgroup that holds this process and has one.

    A file that is missing or makes no sense sets no quota, so other systems have none.
    """
    for line in _read(membership).split("\n"):
        _, _, controllers_and_group = line.partition(":")
        controllers, _, group = controllers_and_group.partition(":")
        if not group.startswith("/"):
            continue
        if not controllers:  # Version 2 of cgroups.
            root, files = mount, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root, files = f"{mount}/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # The quotas of enclosing groups apply too, and a container sees its own group at the root.
        names = group.rstrip("/").split("/")
        for depth in range(1, len(names) + 1):
            folder = root + "/".join(names[:depth])
            fields = " ".join(_read(f"{folder}/{file}") for file in files).split()
            if len(fields) == 2:
                quota, period = map(parse_count, fields)  # No quota is written as "max" or -1.
                if quota and period:
                    yield quota // period


def parse_count(text: str) -> int | None:
    """The positive integer of at most 20 digits that the text holds, or None for any other text."""
    match = re.fullmatch(r"\+?0*([1-9][0-9]{0,19})", text.strip())
    return int(match[1]) if match else None


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except (OSError, ValueError):  # A path with a NUL character raises ValueError.
        return ""
