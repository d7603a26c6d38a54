"""Expressions (see expression.py) as vector code, with the functions that they need."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from cvdnn_layers.kernels.ir import INDICES, VECTOR, Pointer, Value, dot, intrinsic, ints, least, most, select
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import gather, lanes, load, prefetch, splat


def builtin(name: str, x: Any) -> Any:
    return intrinsic(f"llvm.{name}.v{LANES}f32", VECTOR, x.raw)


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """Highest power first."""
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients)


# Minimax fits for relative error, highest power first. In float32 each stays within 4e-7 of its function.
_EXP = (0.0013814559, 0.008368736, 0.04166839, 0.16666521, 0.49999994, 1.0, 1.0)  # for |x| <= ln(2) / 2
_TANH = (
    (1.3354735e-08, 2.0609143e-05, 0.003495592, 0.1338103, 1.0),
    (7.77659e-07, 0.0003285641, 0.025876997, 0.46714345, 1.0),
)
_ERF = (
    (1.9867848e-06, 0.00028456608, 0.0038833437, 0.053101745, 0.19354503, 1.1283791),
    (3.742021e-05, 0.0011855714, 0.01520725, 0.11534999, 0.50485736, 1.0),
)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_LOG2_HIGH = 0.693359375  # so few bits that its multiples are exact


def exp(x: Any) -> Any:
    x = least(most(x, -110.0), 100.0)
    shifted = x * math.log2(math.e) + _ROUNDER
    n, power = shifted - _ROUNDER, shifted.bits_as(INDICES) - splat(_ROUNDER).bits_as(INDICES)
    result = _polynomial(x - n * _LOG2_HIGH - n * (math.log(2) - _LOG2_HIGH), _EXP)
    for part in (power >> 1, power - (power >> 1)):  # in two factors, overflow and underflow come about by themselves
        result = result * ((part + 127) << 23).bits_as(VECTOR)
    return result


def sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + exp(-x))


def _saturating(above: Sequence[float], below: Sequence[float], limit: float, x: Any) -> Any:
    """An odd function that has reached 1 at `limit`: x times a rational function of its square."""
    size, square = builtin("fabs", x), x * x
    ratio = least(size * _polynomial(square, above) / _polynomial(square, below), 1.0)
    return intrinsic(f"llvm.copysign.v{LANES}f32", VECTOR, select(size > limit, 1.0, ratio).raw, x.raw)


def maximum(a: Any, b: Any) -> Any:
    return select(b != b, b, most(a, b))


def minimum(a: Any, b: Any) -> Any:
    return select(b != b, b, least(a, b))


_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", "lt")},
    **{name: partial(builtin, name) for name in ("sqrt", "floor", "ceil")},
    **{function.__name__: function for function in (exp, sigmoid, maximum, minimum)},
    "abs": partial(builtin, "fabs"),
    "tanh": partial(_saturating, *_TANH, 9.0),
    "erf": partial(_saturating, *_ERF, 4.0),
    "where": select,
}


def evaluate(expression: Sequence[tuple[Any, ...]], inputs: Sequence[Any]) -> Any:
    values: list[Any] = []
    for primitive, *operands in expression:
        if primitive == "input":
            values.append(inputs[operands[0]])
        elif primitive == "constant":
            values.append(splat(float(operands[0])))
        else:
            values.append(_PRIMITIVES[primitive](*[values[i] for i in operands]))
    return values[-1]


RANK = 6  # of every strided view that a kernel is given: three axes pick a plane, and three a place in it
FIXED, BROADCAST, DENSE, STRIDED = range(4)  # an operand is one value per plane, one per row, or runs along the row
PLANES_AHEAD = 2  # a box touches too little of each channel for the hardware to see the next one coming

Row = Callable[[Any, Any], list[Any]]  # from an offset and a mask to one vector per operand


class Operands:
    """An expression's strided operands. `strides` is the address of RANK element strides for each."""

    def __init__(self, pointers: Pointer, strides: Value, kinds: Sequence[int]) -> None:
        self.kinds, self.bases = kinds, [Pointer(pointers[i]) for i in range(len(kinds))]
        self.strides = [[ints(strides)[i * RANK + axis] for axis in range(RANK)] for i in range(len(kinds))]

    def plane(self, *outer: Any, prefetching: bool = False) -> Callable[..., Row]:
        """What takes the other three coordinates, and gives a reader of the row that starts there."""
        corners = [base + dot(outer, strides) for base, strides in zip(self.bases, self.strides)]
        fixed = {i: splat(corners[i][0]) for i, kind in enumerate(self.kinds) if kind == FIXED}

        def row(*inner: Any) -> Row:
            starts = [corner + dot(inner, strides[3:]) for corner, strides in zip(corners, self.strides)]
            same = fixed | {i: splat(starts[i][0]) for i, kind in enumerate(self.kinds) if kind == BROADCAST}

            def vector(i: int, x: Any, mask: Any) -> Any:
                if self.kinds[i] == STRIDED:
                    return gather(starts[i] + x * self.strides[i][-1], lanes() * splat(self.strides[i][-1]), mask)
                if prefetching:
                    prefetch(starts[i] + (x + PLANES_AHEAD * self.strides[i][2]))
                return load(starts[i] + x, mask)

            return lambda x, mask: [same[i] if i in same else vector(i, x, mask) for i in range(len(starts))]

        return row
