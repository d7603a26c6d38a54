"""Expressions (see expression.py) as vector code, with the functions that they need."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from cvdnn_layers.expression import Expression
from cvdnn_layers.jit.ir import INDICES, VECTOR, Value, intrinsic, max_, min_, select
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import splat


def builtin(name: str, x: Value, *others: Value) -> Value:
    return intrinsic(f"llvm.{name}.v{LANES}{x.kind.element.intrinsic_name}", x.kind, *[y.raw for y in (x, *others)])


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Highest power first."""
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients[1:], splat(coefficients[0]))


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


def exp(x: Value) -> Value:
    x = min_(max_(x, -110.0), 100.0)
    shifted = x * math.log2(math.e) + _ROUNDER
    n, power = shifted - _ROUNDER, shifted.cast("bitcast", INDICES) - splat(_ROUNDER).cast("bitcast", INDICES)
    result = _polynomial(x - n * _LOG2_HIGH - n * (math.log(2) - _LOG2_HIGH), _EXP)
    for part in (power >> 1, power - (power >> 1)):  # in two factors, overflow and underflow come about by themselves
        result = result * ((part + 127) << 23).cast("bitcast", VECTOR)
    return result


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def _saturating(above: Sequence[float], below: Sequence[float], limit: float, x: Value) -> Value:
    """An odd function that has reached 1 at `limit`: x times a rational function of its square."""
    size, square = builtin("fabs", x), x * x
    ratio = min_(size * _polynomial(square, above) / _polynomial(square, below), 1.0)
    return builtin("copysign", select(size > limit, 1.0, ratio), x)


def maximum(a: Value, b: Value) -> Value:
    return select(b != b, b, max_(a, b))


def minimum(a: Value, b: Value) -> Value:
    return select(b != b, b, min_(a, b))


_PRIMITIVES: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg", "lt")},
    **{name: partial(builtin, name) for name in ("sqrt", "floor", "ceil")},
    **{function.__name__: function for function in (exp, sigmoid, maximum, minimum)},
    "abs": partial(builtin, "fabs"),
    "tanh": partial(_saturating, *_TANH, 9.0),
    "erf": partial(_saturating, *_ERF, 4.0),
    "where": select,
}


def evaluate(expression: Expression, inputs: Sequence[Value]) -> Value:
    values: list[Value] = []
    for primitive, *operands in expression:
        if primitive == "input":
            values.append(inputs[operands[0]])
        elif primitive == "constant":
            values.append(splat(float(operands[0])))
        else:
            values.append(_PRIMITIVES[primitive](*[values[i] for i in operands]))
    return values[-1]
