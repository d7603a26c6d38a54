"""One core's FMA peak, at the vector width that Numba compiles for."""

import time

import numpy as np

from cvdnn_layers.jit.ir import Pointer, Value, Variable, loop
from cvdnn_layers.jit.loader import entry_point
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import load, store

CHAINS, REPEATS = 12, 2_000_000


def _fma_chains(memory: Pointer, repeats: Value) -> None:
    factor, *totals = (Variable(load(memory + i * LANES)) for i in range(CHAINS + 1))
    for _repeat in loop(repeats):
        for total in totals:
            total.set(total * factor + factor)
    store(memory, sum(totals))


def peak_gflops() -> float:
    memory, kernel, times = np.zeros((CHAINS + 1) * LANES, np.float32), entry_point(_fma_chains), []
    for _ in range(30):
        start = time.perf_counter()
        kernel(memory.ctypes.data, REPEATS, 0, 0)
        times.append(time.perf_counter() - start)
    return 2 * LANES * CHAINS * REPEATS / min(times) / 1e9
