"""The helper threads. Each spins for a moment after a table, in native code, and then sleeps on a lock."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
from array import array
from collections.abc import Callable
from functools import partial

from cvdnn_layers.cpu.executor.loop import Mailbox, worker_loop
from cvdnn_layers.jit.loader import Word, quick_entry_point, word
from cvdnn_layers.jit.target import RUNS_HERE

if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield

# Spins, of some 30 ns. A sleeping core is slow to return, so within a pass a helper outlasts a step in NumPy or a
# plan. After the pass it waits only for a call that follows at once.
WITHIN_A_PASS, BETWEEN_PASSES = 120_000, 4_000
_PATIENCE = int(Mailbox.PATIENCE)


class ThreadPool:
    def __init__(self) -> None:
        self.reset()
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._mailbox = array("q", [0] * Mailbox.WORDS)
        self._mailbox[Mailbox.YIELD] = ctypes.cast(_YIELD, ctypes.c_void_p).value or 0
        self._address = word(self._mailbox.buffer_info()[0])
        self._spawning = threading.Lock()
        self._stopped = False
        self.helpers: list[tuple[threading.Thread, threading.Lock]] = []

    def wake(self, count: int) -> Word | None:
        """Have this many helpers watch the mailbox, and give its address."""
        if self._stopped:
            return None
        if len(self.helpers) < count:
            self._spawn(count)
        self._mailbox[_PATIENCE] = WITHIN_A_PASS
        self._release(count)
        return self._address

    def rest(self) -> None:
        self._mailbox[_PATIENCE] = BETWEEN_PASSES

    def _release(self, count: int) -> None:
        for _, asleep in self.helpers[:count]:
            if asleep.locked():
                with contextlib.suppress(RuntimeError):  # another caller woke it first
                    asleep.release()

    def _spawn(self, count: int) -> None:
        if not RUNS_HERE:
            return
        help_out = quick_entry_point(worker_loop)
        with self._spawning, contextlib.suppress(RuntimeError):  # with no thread to be had, the caller works alone
            while len(self.helpers) < count:
                asleep = threading.Lock()
                number = len(self.helpers) + 1
                work = partial(self._help, asleep, partial(help_out, self._address, word(number)))
                thread = threading.Thread(target=work, name=f"cvdnn-{number}", daemon=True)
                thread.start()
                self.helpers.append((thread, asleep))

    def _help(self, asleep: threading.Lock, help_out: Callable[[], None]) -> None:
        while asleep.acquire() and not self._stopped:
            help_out()

    def stop(self) -> None:
        """No helper may still be in compiled code when the interpreter frees it."""
        self._stopped = True
        self._mailbox[_PATIENCE] = 0
        self._release(len(self.helpers))
        for thread, _ in self.helpers:
            thread.join()


POOL = ThreadPool()
