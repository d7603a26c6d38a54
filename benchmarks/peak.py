"""One core's multiply-add peak for each type, at the vector width that kernels are compiled for."""

import time

from cvdnn_layers.cpu.launch import aligned
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.dots import add_dots, add_quads
from cvdnn_layers.jit.ir import INDICES, VECTOR, Pointer, Value, Variable, loop
from cvdnn_layers.jit.loader import entry_point
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import load, store

CHAINS, REPEATS = 12, 2_000_000


def _fma_chains(memory: Pointer, repeats: Value) -> None:
    factor, *totals = (Variable(load(memory + i * LANES)) for i in range(CHAINS + 1))
    for _repeat in loop(repeats):
        for total in totals:
            total.set(total * factor + factor)
    store(memory, sum(totals))


def _chains(add, memory: Pointer, repeats: Value) -> None:
    """Each product reads another chain's sum, so that none can leave the loop, and none waits for its own."""
    factor, *totals = (Variable(load(memory + i * LANES).cast("bitcast", INDICES)) for i in range(CHAINS + 1))
    for _repeat in loop(repeats):
        for total, other in zip(totals, totals[1:] + totals[:1]):
            total.set(add(total, other, factor))
    store(memory, sum(totals).cast("bitcast", VECTOR))


def _dot_chains(memory: Pointer, repeats: Value) -> None:
    _chains(add_dots, memory, repeats)


def _quad_chains(memory: Pointer, repeats: Value) -> None:
    _chains(add_quads, memory, repeats)


TYPES = {"float32": (_fma_chains, 1), "int16": (_dot_chains, 2)}  # with the multiply-adds in a lane
if TARGET.costs.quads_per_cycle:
    TYPES["int8"] = _quad_chains, 4


def _amx_chains(of_bytes: bool, memory: Pointer, repeats: Value) -> None:
    """Four products in each turn, with their loads."""
    with amx.configured():
        amx.product(((memory, memory) for _ in loop(repeats)), LANES, 2, 2, memory + 1024, 2 * LANES, of_bytes)


def _split_chains(memory: Pointer, repeats: Value) -> None:
    _amx_chains(False, memory, repeats // 16)


def _byte_chains(memory: Pointer, repeats: Value) -> None:
    _amx_chains(True, memory, repeats // 16)


if amx.available():  # 4 x 256 vectors in a 16th of the turns. A split float is one multiply-add, in two bfloat16.
    TYPES |= {"split floats on AMX": (_split_chains, 64 / CHAINS), "int8 on AMX": (_byte_chains, 4 * 64 / CHAINS)}


def peak_gflops(dtype: str = "float32") -> float:
    chains, products = TYPES[dtype]
    memory = aligned(8192)
    kernel = entry_point(chains)
    times = []
    memory[:] = 0
    for _ in range(30):
        start = time.perf_counter()
        kernel(memory.ctypes.data, REPEATS, 0, 0)
        times.append(time.perf_counter() - start)
    return 2 * products * LANES * CHAINS * REPEATS / min(times) / 1e9


if __name__ == "__main__":
    for name in TYPES:
        print(f"{name}: {peak_gflops(name):.0f} G operations a second, with {LANES} lanes")
