"""Elementwise formulas in their operands' own types, where float32 would not do: integers, and float64."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cvdnn_layers.cpu.launch import Scratch
from cvdnn_layers.cpu.status import Rule, emit_refusal
from cvdnn_layers.jit.ir import VECTOR, Value, raw, select, when
from cvdnn_layers.jit.typed import FLOAT_OPERATIONS, INTEGERS, KINDS, OPERATIONS, Typed, any_lane, converted
from cvdnn_layers.jit.vectors import Mask

_DIVIDING = "Div", "modulo", "remainder"
_SLOW = *_DIVIDING, "Exp", "Sigmoid", "Tanh"


class Operation(NamedTuple):
    name: str  # "input", "constant", or a key of OPERATIONS
    dtype: str  # of its result
    operands: tuple[int, ...]  # earlier operations; or the input's index, or the constant's bits


class ExactFormula(NamedTuple):
    operations: tuple[Operation, ...]  # the result last

    @property
    def cycles(self) -> int:
        """For a vector, which is two registers if its elements have 64 bits."""
        return sum([24 if operation.name in _SLOW else 2 for operation in self.operations])


def _checked_divisor(divisor: Typed, mask: Mask, scratch: Scratch) -> Typed:
    is_zero = divisor.value == 0
    with when(any_lane(is_zero if mask is None else is_zero & mask), likely=False):
        emit_refusal(scratch, Rule.DIVISOR, 0, 0)
    return divisor._replace(value=select(is_zero, 1, divisor.value))


def from_bits(bits: Value, dtype: np.dtype) -> Value:
    return bits != 0 if dtype.kind == "b" else bits.cast("bitcast", KINDS[dtype.name])


def to_bits(x: Typed) -> Value:
    """As `element_of` has them."""
    if x.dtype.kind == "b":
        return x.value.cast("zext", INTEGERS[8])
    return x.value.cast("bitcast", VECTOR if x.bits == 32 else INTEGERS[x.bits])


def evaluate_exactly(formula: ExactFormula, scratch: Scratch, inputs: Sequence[Value], mask: Mask) -> Value:
    """From the inputs' bits to the result's."""
    results: list[Typed] = []
    for name, type_name, indices in formula.operations:
        dtype = np.dtype(type_name)
        if name == "input":
            value = from_bits(inputs[indices[0]], dtype)
        elif name == "constant":
            value = from_bits(Value(raw(indices[0], INTEGERS[8 * dtype.itemsize])), dtype)
        elif name == "Cast":
            value = converted(results[indices[0]], dtype)
        else:
            operands = [results[i] for i in indices]
            if name in _DIVIDING and dtype.kind != "f":
                operands[1] = _checked_divisor(operands[1], mask, scratch)
            value = (OPERATIONS | FLOAT_OPERATIONS)[name](*operands)
        results.append(Typed(value, dtype))
    return to_bits(results[-1])
