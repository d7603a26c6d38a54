"""How many threads a forward pass may use. It is apart from the pool, so that setting it imports no Numba."""

import os


def available() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


count = available()
