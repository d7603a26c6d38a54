"""How many threads a forward pass may use. It is apart from the pool, so that setting it imports no Numba."""

import math
import os

from cvdnn_layers import cgroups


def available() -> int:
    """The cores that this process may use, or has time for under its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = cgroups.limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


count = available()
