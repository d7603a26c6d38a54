"""Work that Ctrl-C must not cut in two: importing the back end, LLVM or Numba, and every call into LLVM.

Python raises KeyboardInterrupt in the main thread alone. So this work gets a thread of its own, and the caller only
waits, which it can give up at any moment. Meanwhile it may write the next kernel.
"""

import _thread
import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Background(Generic[Result]):
    """Not threading's Thread or a Future: an interrupt can leave their locks half taken."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._function = function
        self._done = _thread.allocate_lock()
        self._outcome: tuple[Result] | BaseException | None = None
        self._done.acquire()
        if not _ending and threading.get_ident() == threading.main_thread().ident:
            with suppress(RuntimeError):  # there is no thread to be had
                _thread.start_new_thread(self._run, ())
                return
        self._run()

    def _run(self) -> None:
        try:
            with _TURN:
                self._outcome = (self._function(),)
        except BaseException as fault:
            self._outcome = fault
        self._done.release()

    def result(self) -> Result:
        while self._outcome is None:
            self._done.acquire(timeout=0.1)  # on Windows, an endless wait would not hear Ctrl-C
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome[0]


# Neither a child process nor the interpreter's end may meet LLVM half-way.
_TURN = threading.RLock()
_ending: list[bool] = []  # from then on the main thread keeps the turn
atexit.register(lambda: _ending.append(_TURN.acquire()))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_TURN.acquire, after_in_parent=_TURN.release, after_in_child=_TURN.release)
