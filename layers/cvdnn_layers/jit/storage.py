"""How a tensor's elements lie in memory. Kernels compute in float32: a load widens, and a store narrows."""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from cvdnn_layers.jit.ir import FLOAT, INDICES, VECTOR, Address, Pointer, Value, select
from cvdnn_layers.jit.target import LANES, TARGET


class Storage(NamedTuple):
    element: ir.Type
    widen: Callable[[Value], Value] = lambda x: x
    narrow: Callable[[Value], Value] = lambda x: x


_INTS = {bits: ir.VectorType(ir.IntType(bits), LANES) for bits in (8, 16, 32, 64)}


def _integer(bits: int, signed: bool) -> Storage:
    """What is stored must be whole, and in range."""

    def narrow(x: Value) -> Value:
        return x.cast("fptosi", _INTS[max(bits, 32)]).cast("trunc", _INTS[bits])

    return Storage(ir.IntType(bits), lambda x: x.cast("sitofp" if signed else "uitofp", VECTOR), narrow)


def _to_bfloat16(x: Value) -> Value:
    """The upper half of the bits, rounded to even."""
    bits = x.cast("bitcast", INDICES)
    return select(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).cast("trunc", _INTS[16])


_BYTE = ir.IntType(8)
_SHORT = ir.IntType(16)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
STORAGES = {
    "float32": Storage(FLOAT),
    "bfloat16": Storage(_SHORT, lambda x: (x.cast("zext", INDICES) << 16).cast("bitcast", VECTOR), _to_bfloat16),
    "bool": Storage(_BYTE, lambda x: (x != 0).cast("uitofp", VECTOR), lambda x: (x != 0).cast("zext", _INTS[8])),
    **{f"int{bits}": _integer(bits, True) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": _integer(bits, False) for bits in (8, 16)},
    **{f"void{bits}": Storage(ir.IntType(bits)) for bits in (8, 16, 64)},  # any type, for a kernel that only moves it
}
if TARGET.has("f16c") or not TARGET.is_x86:
    STORAGES["float16"] = Storage(
        _SHORT,
        lambda x: x.cast("bitcast", _HALVES).cast("fpext", VECTOR),
        lambda x: x.cast("fptrunc", _HALVES).cast("bitcast", _INTS[16]),
    )


def tensor(address: Address, dtype: str) -> Pointer:
    return Pointer(address, STORAGES[dtype].element, dtype)
