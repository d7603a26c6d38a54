"""The helper threads. Each spins for a moment after a job, in native code, and then sleeps on a lock."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys
import threading

import numpy as np

from cvdnn_layers.cpu.launch import address
from cvdnn_layers.kernels import team
from cvdnn_layers.kernels.jit import compiled

if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield

lead, _serve = compiled(team.lead).ctypes, compiled(team.serve).ctypes


class _Team:
    def __init__(self) -> None:
        self.reset()
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._board = np.zeros(team.BOARD_WORDS, np.int64)
        self._board[team.YIELD] = ctypes.cast(_YIELD, ctypes.c_void_p).value or 0
        self._address, self._hiring = address(self._board), threading.Lock()
        self._helpers: list[tuple[threading.Thread, threading.Lock]] = []

    def wake(self, count: int) -> int:
        """Have this many helpers watch the board, and give its address."""
        if len(self._helpers) < count:
            self._hire(count)
        for _, bell in self._helpers[:count]:
            if bell.locked():
                with contextlib.suppress(RuntimeError):  # another leader rang first
                    bell.release()
        return self._address

    def _hire(self, count: int) -> None:
        with self._hiring, contextlib.suppress(RuntimeError):  # with no thread to be had, the leader works alone
            while len(self._helpers) < count:
                bell, number = threading.Lock(), len(self._helpers) + 1
                thread = threading.Thread(target=self._help, args=(bell, number), name=f"cvdnn-{number}", daemon=True)
                thread.start()
                self._helpers.append((thread, bell))

    def _help(self, bell: threading.Lock, number: int) -> None:
        while bell.acquire() and not self._board[team.STOP]:
            _serve(self._address, number, 0, 0)

    def stop(self) -> None:
        """No helper may still be in compiled code when the interpreter frees it."""
        self._board[team.STOP] = 1
        self.wake(len(self._helpers))
        for thread, _ in self._helpers:
            thread.join()


TEAM = _Team()
