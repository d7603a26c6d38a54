"""Vectors of bytes, and the words that dots.py multiplies."""

from collections.abc import Sequence

from llvmlite import ir

from cvdnn_layers.jit.ir import INDICES, INT32, Address, Pointer, Value, emit
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import broadcast

BYTES = ir.VectorType(ir.IntType(8), LANES)
SHORTS = ir.VectorType(ir.IntType(16), LANES)


def zero_point(address: Address, is_signed: bool = False) -> Value:
    """The byte at this address, in every int32 lane."""
    return broadcast(Pointer(address, BYTES.element)[0].cast("sext" if is_signed else "zext", INT32))


def _shuffled(first: ir.Value, second: ir.Value, order: Sequence[int]) -> ir.Value:
    return emit().shuffle_vector(first, second, ir.VectorType(INT32, len(order))(list(order)))


def joined(parts: Sequence[Value]) -> Value:
    """Words, from lane i of each of four vectors of bytes, or of two of int16. The first part is the lowest."""
    vectors = [part.raw for part in parts]
    if len(vectors) == 4:
        vectors = [_shuffled(vectors[i], vectors[i + 1], range(2 * LANES)) for i in (0, 2)]
    order = [part * LANES + lane for lane in range(LANES) for part in range(len(parts))]
    return Value(_shuffled(vectors[0], vectors[1], order)).cast("bitcast", INDICES)
