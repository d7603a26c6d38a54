"""Running tiles, here or on an executor."""

from __future__ import annotations

import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import cached_property, lru_cache, partial
from typing import TypeVar

from cvdnn_layers.base import Array, blame
from cvdnn_onnx.tiling.graphs import Runnable

TILES_PER_WORKER = 2  # in flight: one runs while the other travels
Feeds = Mapping[str, Array]
Outcome = TypeVar("Outcome")


class _Parcel:
    """A Net that is pickled once, and that a worker process unpickles and plans once, however often it arrives."""

    def __init__(self, net: Runnable) -> None:
        self.net = net

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps(self.net)

    def __reduce__(self) -> tuple[Callable[[bytes], _Parcel], tuple[bytes]]:
        return _unpack, (self._pickled,)


@lru_cache(1)
def _unpack(pickled: bytes) -> _Parcel:
    return _Parcel(pickle.loads(pickled))


def _forward_tile(parcel: _Parcel, feeds: Feeds) -> Sequence[Array]:
    return parcel.net.forward(feeds, [])


def run_tiles(
    net: Runnable, tiles: Iterable[tuple[str, Feeds]], executor: Executor | None
) -> Generator[Sequence[Array], None, None]:
    """Each tile's outputs, in order. A tile comes with its name, for a failure."""
    parcel = _Parcel(net)
    if executor is None:
        yield from (_blaming(name, partial(_forward_tile, parcel, feeds)) for name, feeds in tiles)
        return
    workers = getattr(executor, "_max_workers", os.cpu_count() or 1)
    dask = sys.modules.get("distributed.cfexecutor")
    if dask and isinstance(executor, dask.ClientExecutor):  # its tasks can name data that the workers hold
        parcel = executor._client.scatter(parcel, broadcast=True, hash=False)
        workers = max(sum(executor._client.nthreads().values()), 1)
    flying: deque[tuple[str, Future[Sequence[Array]]]] = deque()

    def land() -> Sequence[Array]:
        name, future = flying.popleft()
        return _blaming(name, future.result)

    try:
        for name, feeds in tiles:
            flying.append((name, _blaming(name, partial(executor.submit, _forward_tile, parcel, feeds))))
            if len(flying) >= TILES_PER_WORKER * workers:
                yield land()
        while flying:
            yield land()
    finally:
        for _, future in flying:
            future.cancel()


def _blaming(name: str, work: Callable[[], Outcome]) -> Outcome:
    try:
        return work()
    except Exception as fault:
        raise blame(f"{name} failed", fault) from fault
