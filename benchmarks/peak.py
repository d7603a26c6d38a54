"""One core's FMA peak, at the vector width that Numba compiles for."""

import time
from typing import Any

import numpy as np

from cvdnn_layers.kernels.ir import Pointer, Variable, loop
from cvdnn_layers.kernels.jit import compiled
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import load, store

CHAINS, REPEATS = 12, 2_000_000


def _fma_chains(memory: Any, repeats: Any, *_: Any) -> None:
    factor, *totals = (Variable(load(Pointer(memory) + i * LANES)) for i in range(CHAINS + 1))
    for _repeat in loop(repeats):
        for total in totals:
            total.set(total * factor + factor)
    store(Pointer(memory), sum(totals))


def peak_gflops() -> float:
    memory, kernel, times = np.zeros((CHAINS + 1) * LANES, np.float32), compiled(_fma_chains).ctypes, []
    for _ in range(30):
        start = time.perf_counter()
        kernel(memory.ctypes.data, REPEATS, 0, 0)
        times.append(time.perf_counter() - start)
    return 2 * LANES * CHAINS * REPEATS / min(times) / 1e9
