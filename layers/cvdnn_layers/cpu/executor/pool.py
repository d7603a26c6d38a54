"""The helper threads. Each spins for a moment after a table, in native code, and then sleeps on a lock."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
from array import array

from cvdnn_layers.cpu.executor.loop import Mailbox, worker_loop
from cvdnn_layers.jit.loader import entry_point

if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield

# Spins, of some 30 ns. A sleeping core is slow to return, so within a pass a helper outlasts a step in NumPy or a
# plan. After the pass it waits only for a call that follows at once.
WITHIN_A_PASS, BETWEEN_PASSES = 120_000, 4_000
_PATIENCE = int(Mailbox.PATIENCE)
_worker_loop = entry_point(worker_loop)


class ThreadPool:
    def __init__(self) -> None:
        self.reset()
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._mailbox = array("q", [0] * Mailbox.WORDS)
        self._mailbox[Mailbox.YIELD] = ctypes.cast(_YIELD, ctypes.c_void_p).value or 0
        self._address, self._spawning = self._mailbox.buffer_info()[0], threading.Lock()
        self._stopped, self.helpers = False, list[tuple[threading.Thread, threading.Lock]]()

    def wake(self, count: int) -> int:
        """Have this many helpers watch the mailbox, and give its address."""
        if self._stopped:
            return 0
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
        with self._spawning, contextlib.suppress(RuntimeError):  # with no thread to be had, the caller works alone
            while len(self.helpers) < count:
                asleep, number = threading.Lock(), len(self.helpers) + 1
                thread = threading.Thread(target=self._help, args=(asleep, number), name=f"cvdnn-{number}", daemon=True)
                thread.start()
                self.helpers.append((thread, asleep))

    def _help(self, asleep: threading.Lock, number: int) -> None:
        while asleep.acquire() and not self._stopped:
            _worker_loop(self._address, number, 0, 0)

    def stop(self) -> None:
        """No helper may still be in compiled code when the interpreter frees it."""
        self._stopped, self._mailbox[_PATIENCE] = True, 0
        self._release(len(self.helpers))
        for thread, _ in self.helpers:
            thread.join()


POOL = ThreadPool()
