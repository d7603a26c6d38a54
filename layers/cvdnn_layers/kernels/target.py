"""The CPU that Numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES may override.

Asking loads LLVM, so the answer is kept in the cache, under all that it depends on.
"""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import takewhile

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found, unused-ignore]

from cvdnn_layers.kernels import store

_IDENTITY = "vendor_id", "cpu family", "model", "stepping", "flags"
_SETTINGS = "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX"


def _entry_name() -> str | None:
    """None where only Numba can tell: anywhere but on x86 Linux, and beside a settings file of its own."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        host = [line for line in takewhile(str.strip, lines) if line.startswith(_IDENTITY)]
        if any(line.startswith("flags") for line in host) and not os.path.exists(".numba_config.yaml"):
            # NumPy asks the CPU itself, which in an emulator is not the one that the system describes.
            return store.entry_name("cpu", host, __cpu_features__, *map(os.getenv, _SETTINGS))
    return None


def _cpu() -> tuple[str, str, str]:
    if (entry := _entry_name()) and (known := store.read(entry)):
        return known

    from cvdnn_layers.kernels import compiler

    if entry and compiler.obeys(*map(os.getenv, _SETTINGS)):  # or other processes would inherit this program's choice
        store.write(entry, compiler.cpu())
    return compiler.cpu()


CPU = TRIPLE, NAME, FEATURES = _cpu()
X86 = TRIPLE.startswith("x86")
LANES = 16 if "+avx512f" in FEATURES.split(",") else 8 if "+avx2" in FEATURES.split(",") else 4
REGISTERS = 16 if X86 and LANES < 16 else 32
