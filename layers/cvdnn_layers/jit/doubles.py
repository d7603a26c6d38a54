"""Exponentials of vectors of float64, each within a few units in the last place."""

import math

from llvmlite import ir as llvm

from cvdnn_layers.jit.ir import DOUBLES, INT, Value, max_, min_, raw, select
from cvdnn_layers.jit.math import builtin
from cvdnn_layers.jit.target import LANES

_BITS = llvm.VectorType(INT, LANES)
_ROUNDER = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_LOG2_HIGH = float.fromhex("0x1.62e42feep-1")  # so few bits that its multiples are exact
_LOG2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_DEGREE = 13  # of Taylor's series, for |x| <= ln(2) / 2


def _constant(number: float) -> Value:
    return Value(raw(number, DOUBLES))


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """e**x is (1 + excess) * 2**power. Returns those two."""
    shifted = x * math.log2(math.e) + _ROUNDER
    n = shifted - _ROUNDER
    rest = x - n * _LOG2_HIGH - n * _LOG2_LOW
    series = _constant(1 / math.factorial(_DEGREE))
    for degree in range(_DEGREE - 1, 0, -1):
        series = builtin("fmuladd", series, rest, _constant(1 / math.factorial(degree)))
    return series * rest, shifted.cast("bitcast", _BITS) - _constant(_ROUNDER).cast("bitcast", _BITS)


def _two_to_the(power: Value) -> Value:
    return ((power + 1023) << 52).cast("bitcast", DOUBLES)


def exp(x: Value) -> Value:
    """With the power in two factors, overflow and underflow come about by themselves."""
    excess, power = _exp_parts(min_(max_(x, -750.0), 710.0))
    return (excess + 1) * _two_to_the(power >> 1) * _two_to_the(power - (power >> 1))


def sigmoid(x: Value) -> Value:
    small = exp(-builtin("fabs", x))
    return select(x < 0, small, 1.0) / (small + 1)


def tanh(x: Value) -> Value:
    """From e**2x - 1, which is formed without the 1, so that a small x keeps its digits."""
    excess, power = _exp_parts(min_(builtin("fabs", x), 20.0) * 2)
    scale = _two_to_the(power)
    grown = builtin("fmuladd", excess, scale, scale - 1)
    return builtin("copysign", grown / (grown + 2), x)
