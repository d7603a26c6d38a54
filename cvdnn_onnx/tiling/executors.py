"""Running tiles, here or on an executor."""

from __future__ import annotations

import os
import pickle
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, TypeVar, cast

from cvdnn_layers.base import Array, blame
from cvdnn_onnx.runtime.session import Session

if TYPE_CHECKING:
    from distributed import Client

TILES_PER_THREAD = 2  # in flight: one runs while the other travels
Feeds = Mapping[str, Array]
Returned = TypeVar("Returned")


class _Parcel:
    """A Session that is pickled once, and that a worker unpickles and plans once, however often it arrives."""

    def __init__(self, session: Session) -> None:
        self.session = session

    @cached_property
    def pickled(self) -> bytes:
        return pickle.dumps(self.session)

    def __reduce__(self) -> tuple[Callable[[bytes], _Parcel], tuple[bytes]]:
        return _unpack, (self.pickled,)


@lru_cache(1)
def _unpack(pickled: bytes) -> _Parcel:
    return _Parcel(pickle.loads(pickled))


def _run_tile(parcel: _Parcel, feeds: Feeds) -> Sequence[Array]:
    return parcel.session.run(feeds)


def run_tiles(
    session: Session, tiles: Iterable[tuple[str, Feeds]], executor: Executor | None
) -> Generator[Sequence[Array], None, None]:
    """Each tile's outputs, in order. A tile comes with its name, for a failure."""
    if executor is None:
        for name, feeds in tiles:
            yield _blaming(name, partial(session.run, feeds))
        return
    client = _blaming("reaching the cluster", partial(_dask_client, executor))
    parcel = _kept_by_cluster(client, _Parcel(session)) if client else _Parcel(session)
    in_flight: deque[tuple[str, Future[Sequence[Array]]]] = deque()

    def oldest_result() -> Sequence[Array]:
        name, future = in_flight.popleft()
        return _blaming(name, future.result)

    try:
        for name, feeds in tiles:
            future = _blaming(name, partial(executor.submit, _run_tile, parcel, feeds))
            in_flight.append((name, future))
            if len(in_flight) >= TILES_PER_THREAD * _threads(client):
                yield oldest_result()
        while in_flight:
            yield oldest_result()
    finally:
        for _, future in in_flight:
            future.cancel()


def _threads(client: Client | None) -> int:
    """It is asked anew for each tile, since a cluster may grow. No other executor tells its size."""
    threads = sum(client.nthreads().values()) if client else os.cpu_count()
    return threads or 1


def _dask_client(executor: Executor) -> Client | None:
    """The client behind one of Dask's executors, which does not tell it: the current one, if they share their workers.

    The task that finds that out also has an adaptive cluster start its first worker.
    """
    if "distributed" not in sys.modules:
        return None
    from distributed import Client
    from distributed.cfexecutor import ClientExecutor

    if not isinstance(executor, ClientExecutor):
        return None
    try:
        client = Client.current()
    except ValueError:  # there is no default client
        client = None
    if client and executor.submit(_worker_address, pure=False).result() in client.nthreads():
        return client
    warnings.warn(
        "the executor is not that of Dask's current client, so every tile carries the weights: "
        "call forwardTiled within `with client.as_current()`",
        stacklevel=1,
    )
    return None


def _worker_address() -> str:
    from distributed import get_worker

    return get_worker().address


def _kept_by_cluster(client: Client, parcel: _Parcel) -> _Parcel:
    """A future that stands for the parcel in a task. Scattered data would be lost with its workers; a task is rerun."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")  # it advises scattering
        return cast(_Parcel, client.submit(_unpack, parcel.pickled, pure=False))


def _blaming(name: str, work: Callable[[], Returned]) -> Returned:
    try:
        return work()
    except Exception as fault:
        raise blame(f"{name} failed", fault) from fault
