"""The CPU that Numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES may override.

Asking loads LLVM, so the answer is kept in the cache, under all that it depends on.
"""

from __future__ import annotations

import os
from contextlib import suppress
from importlib.util import find_spec, source_hash
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found, unused-ignore]

from cvdnn_layers import __version__, cache

_IDENTITY = "vendor_id", "cpu family", "model", "stepping", "flags", "CPU ", "Features"  # x86's, then Arm's
_SETTINGS = "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"


class Costs(NamedTuple):
    """What the cost model knows of a core. Times are cycles."""

    fmas_per_cycle: float = 2
    dots_per_cycle: float = 1  # vectors of pairs of int16, multiplied and added: see _dots_per_cycle
    quads_per_cycle: float = 0  # the same for quads of bytes; 0 without an instruction for them
    amx_product: float = 21  # of two registers, with their loads; 16 at best
    rounding: float = 5  # a vector of floats or bytes, to int16
    rescaling: float = 1.5  # a vector of sums in 16 bits, back to floats after each tap
    fma_latency: float = 4
    scalar_load: float = 0.5  # with its broadcast
    vector_load: float = 1.7  # most vectors come from the L2 cache, and have a prefetch
    near_store: float = 4  # a cache line of a block that fits in the L2 cache
    far_store: float = 9  # and of one that does not
    far_bytes_per_cycle: int = 8  # from the last cache or from memory


# A Neoverse N1's or Cortex-A76's, by estimate. One load brings four scalars, and a dot is two smlal on a single pipe.
_NEON = Costs(dots_per_cycle=0.5, scalar_load=0.25, vector_load=1.3)


def _dots_per_cycle(model: str, has: list[str], lanes: int) -> float:
    """VNNI's dot product is as fast as an FMA. Without it the addition takes a turn on a unit, which some can spare."""
    if ("+avx512vnni" if lanes == 16 else "+avxvnni") in has:
        return 2
    can_spare = lanes == 8 and model not in ("haswell", "broadwell", "znver1", "znver2")
    return (1.6 if "znver" in model else 1.4) if can_spare else 1


class Target(NamedTuple):
    triple: str
    model: str
    features: str
    lanes: int  # floats in a vector
    registers: int  # vector registers
    l2_bytes: int = 512 << 10  # what a task may keep there
    costs: Costs = Costs()

    @classmethod
    def of(cls, triple: str, model: str, features: str) -> Target:
        has = features.split(",")
        lanes = 16 if "+avx512f" in has else 8 if "+avx2" in has else 4
        registers = 16 if triple.startswith("x86") and lanes < 16 else 32
        costs = Costs(dots_per_cycle=_dots_per_cycle(model, has, lanes)) if triple.startswith("x86") else _NEON
        if costs.dots_per_cycle == 2 or "+dotprod" in has:
            costs = costs._replace(quads_per_cycle=2)
        return cls(triple, model, features, lanes, registers, costs=costs)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def masks_runs(self, element_bytes: int) -> bool:
        """Whether one instruction loads or stores only some lanes of a vector."""
        return self.has("avx2" if element_bytes >= 4 else "avx512bw")

    def masks_gathers(self, element_bytes: int) -> bool:
        """The same, for gathers and scatters. LLVM uses AVX2's gather only on some CPUs."""
        return element_bytes >= 4 and self.has("avx512f")


def _sources() -> bytes:
    """All that decides a kernel's code, but for its variant and the target. An op reaches a kernel only as a variant.

    The compiler's version is read without importing it. Where only bytecode is shipped, our version must do.
    """
    root = Path(__file__).parents[1]
    files = sorted(file for file in root.rglob("*.py") if file.parent != root / "ops")
    packages = [Path(spec.origin).parent for spec in map(find_spec, ("numba", "llvmlite")) if spec and spec.origin]
    files += [file for package in packages for file in package.glob("_version.py")]
    return source_hash(b"".join([__version__.encode(), *map(Path.read_bytes, files)]))


SOURCES = _sources()


def _entry_name() -> str | None:
    """None where only Numba can tell: anywhere but on x86 or Arm Linux, and beside a settings file of its own."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        host = [line for line in takewhile(str.strip, lines) if line.startswith(_IDENTITY)]
        if any(line.startswith(("flags", "Features")) for line in host) and not os.path.exists(".numba_config.yaml"):
            # NumPy asks the CPU itself, which in an emulator is not the one that the system describes.
            return cache.entry_name("cpu", SOURCES, host, __cpu_features__, *map(os.getenv, _SETTINGS))
    return None


def _cpu() -> tuple[str, str, str]:
    if (entry := _entry_name()) and (known := cache.read(entry)):
        return known

    from cvdnn_layers.jit import compiler

    if entry and compiler.obeys(*map(os.getenv, _SETTINGS)):  # or other processes would inherit this program's choice
        cache.write(entry, compiler.cpu())
    return compiler.cpu()


TARGET = Target.of(*_cpu())
LANES = TARGET.lanes
