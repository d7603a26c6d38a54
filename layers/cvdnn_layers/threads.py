"""How many threads a forward pass may use. It is apart from the pool, so that setting it imports no Numba."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}  # in cgroups v2, and v1


def _quotas() -> Iterator[int]:
    """The cores' worth of time that a container or a service manager allows: in our cgroup, and in those above it."""
    groups = {PurePosixPath("/")}
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if _QUOTA_FILES.keys() & controllers.split(","):
                groups |= {PurePosixPath(path), *PurePosixPath(path).parents}
    for group in groups:
        for controller, names in _QUOTA_FILES.items():
            with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                folder = CGROUPS.joinpath(controller, *group.parts[1:])
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def available() -> int:
    """The cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas()])


count = available()
