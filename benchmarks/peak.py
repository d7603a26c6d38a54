"""One core's multiply-add peak for each type, at the vector width that Numba compiles for. 8-bit files use int16's."""

import time

import numpy as np

from cvdnn_layers.jit.dots import add_dots
from cvdnn_layers.jit.ir import INDICES, VECTOR, Pointer, Value, Variable, loop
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


def _dot_chains(memory: Pointer, repeats: Value) -> None:
    """Each product reads another chain's sum, so that none can leave the loop, and none waits for its own."""
    factor, *totals = (Variable(load(memory + i * LANES).cast("bitcast", INDICES)) for i in range(CHAINS + 1))
    for _repeat in loop(repeats):
        for total, other in zip(totals, totals[1:] + totals[:1]):
            total.set(add_dots(total, other, factor))
    store(memory, sum(totals).cast("bitcast", VECTOR))


TYPES = {"float32": (_fma_chains, 1), "int16": (_dot_chains, 2)}  # with the multiply-adds in a lane


def peak_gflops(dtype: str = "float32") -> float:
    chains, products = TYPES[dtype]
    memory, kernel, times = np.zeros((CHAINS + 1) * LANES, np.float32), entry_point(chains), []
    for _ in range(30):
        start = time.perf_counter()
        kernel(memory.ctypes.data, REPEATS, 0, 0)
        times.append(time.perf_counter() - start)
    return 2 * products * LANES * CHAINS * REPEATS / min(times) / 1e9


if __name__ == "__main__":
    for name in TYPES:
        print(f"{name}: {peak_gflops(name):.0f} G operations a second, with {LANES} lanes")
