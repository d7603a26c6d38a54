"""A lock that a forked child does not inherit from another thread."""

import os
import threading
from weakref import WeakSet


class ProcessLock:
    """Use `with x.lock:`. Only the thread that forks lives on in the child, so there the lock is a new one.

    A fork could wait for it instead, as for a plan. But users' code runs under these, for as long as it likes.
    """

    def __init__(self) -> None:
        self.renew()
        _ALL.add(self)

    def renew(self) -> None:
        self.lock = threading.RLock()


def _renew_all() -> None:
    for each in _ALL:
        each.renew()


_ALL = WeakSet[ProcessLock]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
