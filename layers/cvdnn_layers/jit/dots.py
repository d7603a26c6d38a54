"""Pairs of int16 or quads of bytes in a 32-bit lane, and their dot products: 2 or 4 multiply-adds for float32's one.

Loads, stores and shuffles treat a vector of them as floats, and leave its bits alone.
"""

from collections.abc import Sequence

from llvmlite import ir

from cvdnn_layers.jit.ir import INDICES, INT32, VECTOR, Value, emit, intrinsic
from cvdnn_layers.jit.target import LANES, TARGET

INT16S = ir.VectorType(ir.IntType(16), 2 * LANES)
FIRST_IS_SIGNED = not TARGET.is_x86  # of two quads. The second always is.
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_PMADDWD = {4: ("sse2", "sse2.pmadd.wd"), 8: ("avx2", "avx2.pmadd.wd"), 16: ("avx512bw", "avx512.pmaddw.d.512")}


def paired(first: Value, second: Value) -> Value:
    """Floats, rounded to int16."""
    low, high = ((x + _ROUNDER).cast("bitcast", INDICES) for x in (first, second))
    return ((low & 0xFFFF) | (high << 16)).cast("bitcast", VECTOR)


def shortened(vectors: Sequence[Value]) -> Value:
    """Two vectors of floats, rounded to int16 and laid end to end."""
    first, second = ((x + _ROUNDER).cast("bitcast", INT16S).raw for x in vectors)
    low_halves = ir.VectorType(INT32, 2 * LANES)(list(range(0, 4 * LANES, 2)))
    return Value(emit().shuffle_vector(first, second, low_halves)).cast("bitcast", VECTOR)


def _half(pairs: Value, which: int) -> Value:
    order = INDICES([INT32(2 * lane + which) for lane in range(LANES)])
    return Value(emit().shuffle_vector(pairs.raw, pairs.raw, order)).cast("sext", INDICES)


def add_dots(total: Value, a: Value, b: Value) -> Value:
    """total + a[0] * b[0] + a[1] * b[1], in each int32 lane. It wraps, and never saturates."""
    a, b = a.cast("bitcast", INT16S), b.cast("bitcast", INT16S)
    feature, name = _PMADDWD[LANES]
    if TARGET.is_x86 and (LANES == 4 or TARGET.has(feature)):  # with VNNI, LLVM makes one vpdpwssd of the two
        return total + intrinsic(f"llvm.x86.{name}", INDICES, a.raw, b.raw)
    return total + _half(a, 0) * _half(b, 0) + _half(a, 1) * _half(b, 1)  # NEON's smlal


def add_quads(total: Value, a: Value, b: Value) -> Value:
    """The same for four bytes, where the target has `quads_per_cycle`: VNNI's vpdpbusd, or Arm's sdot."""
    if TARGET.is_x86:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        kind = INDICES
    else:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        kind = ir.VectorType(ir.IntType(8), 4 * LANES)
    return intrinsic(name, INDICES, total.raw, a.cast("bitcast", kind).raw, b.cast("bitcast", kind).raw)
