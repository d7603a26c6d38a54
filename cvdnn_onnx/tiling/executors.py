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

from cvdnn_layers.base import Array, blame, error
from cvdnn_onnx.runtime.session import Session

if TYPE_CHECKING:
    from distributed import Client
    from distributed.cfexecutor import ClientExecutor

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
    on_dask = _is_dasks(executor)
    client = _blaming("reaching the cluster", partial(_dask_client, executor)) if on_dask else None
    parcel = _kept_by_cluster(client, _Parcel(session)) if client else _Parcel(session)
    in_flight: deque[tuple[str, Feeds, Future[Sequence[Array]]]] = deque()

    def submit(feeds: Feeds) -> Future[Sequence[Array]]:
        return executor.submit(_run_tile, parcel, feeds)

    def oldest_result() -> Sequence[Array]:
        name, feeds, future = in_flight.popleft()
        # Dask's executor garbles a result whose worker is lost just as it arrives, and reports that as a failure.
        if on_dask and not isinstance(_blaming(name, future.exception), error | None):
            future = _blaming(name, partial(submit, feeds))
        return _blaming(name, future.result)

    try:
        for name, feeds in tiles:
            in_flight.append((name, feeds, _blaming(name, partial(submit, feeds))))
            if len(in_flight) >= TILES_PER_THREAD * _threads(client):
                yield oldest_result()
        while in_flight:
            yield oldest_result()
    finally:
        for _, _, future in in_flight:
            future.cancel()


def _is_dasks(executor: Executor) -> bool:
    module = sys.modules.get("distributed.cfexecutor")
    return module is not None and isinstance(executor, module.ClientExecutor)


def _threads(client: Client | None) -> int:
    """It is asked anew for each tile, since a cluster may grow. No other executor tells its size."""
    threads = sum(client.nthreads().values()) if client else os.cpu_count()
    return threads or 1


def _dask_client(executor: Executor) -> Client | None:
    """The client behind one of Dask's executors, which does not tell it: the current one, if they share their workers.

    The task that finds that out also has an adaptive cluster start its first worker.
    """
    from distributed import Client

    try:
        client = Client.current()
    except ValueError:  # there is no default client
        client = None
    if client and cast("ClientExecutor", executor).submit(_worker_address, pure=False).result() in client.nthreads():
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
