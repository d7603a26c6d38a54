"""The CPU that Numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES may override."""

from numba.core.registry import cpu_target

TRIPLE, NAME, FEATURES = cpu_target.target_context.codegen().magic_tuple()
X86 = TRIPLE.startswith("x86")
LANES = 16 if "+avx512f" in FEATURES.split(",") else 8 if "+avx2" in FEATURES.split(",") else 4
REGISTERS = 16 if X86 and LANES < 16 else 32
