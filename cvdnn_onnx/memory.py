"""How much memory this process may use."""

import os
import sys

from cvdnn_layers import cgroups


def available_bytes() -> int:
    """The least of the machine's memory, its cgroups' limits and its own resource limits. Swap does not count."""
    groups = cgroups.limits("memory", ["memory.max"], ["memory.limit_in_bytes"])
    contained = [nbytes for numbers in groups for nbytes in numbers]
    return min([_physical_bytes(), *contained, *_resource_limits()])


if sys.platform == "win32":
    import ctypes

    def _physical_bytes() -> int:
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]

    def _resource_limits() -> list[int]:
        return []

else:
    import resource

    def _physical_bytes() -> int:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def _resource_limits() -> list[int]:
        soft = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        return [nbytes for nbytes in soft if nbytes != resource.RLIM_INFINITY]
