"""A result that is still being computed, with the methods of `cv2.AsyncArray`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from numbers import Real
from typing import Any

from cvdnn_layers.base import Array, error


class AsyncArray:
    """What `Net.forwardAsync` gives. As in OpenCV, the result can be fetched once."""

    def __init__(self, compute: Callable[[], Array]) -> None:
        future = Future[Array]()
        self._future: Future[Array] | None = future
        threading.Thread(target=_fulfil, args=(future, compute), name="cvdnn-forward").start()

    def valid(self) -> bool:
        """Whether the result is yet to be fetched."""
        return self._future is not None

    def wait_for(self, timeoutNs: float) -> bool:
        """Whether the result is ready within so many nanoseconds. A negative number waits without end."""
        if not isinstance(timeoutNs, Real):
            raise error(f"timeoutNs is {timeoutNs!r}, but must be a number")
        seconds = None if timeoutNs < 0 else min(timeoutNs / 1e9, threading.TIMEOUT_MAX)
        return bool(wait([self._pending()], seconds).done)

    def get(self, timeoutNs: object = None, dst: object = None) -> Any:
        """`get()` waits for the result, or raises what the pass raised. `get(timeoutNs)` gives `(ready, result)`."""
        if isinstance(timeoutNs, int | float | Real):
            return (True, self.get()) if self.wait_for(float(timeoutNs)) else (False, None)
        future = self._pending()
        wait([future])
        self.release()
        return future.result()

    def release(self) -> None:
        """Drop the result. A pass that is under way still finishes."""
        self._future = None

    def _pending(self) -> Future[Array]:
        if self._future is None:
            raise error("the result has been fetched or released, and can be fetched only once")
        return self._future


def _fulfil(future: Future[Array], compute: Callable[[], Array]) -> None:
    try:
        future.set_result(compute())
    except BaseException as fault:
        future.set_exception(fault)
