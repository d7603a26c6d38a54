"""Operations on vectors of any integer or floating type, named as their layers are. Integers wrap, as NumPy's do."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
from llvmlite import ir as llvm

from cvdnn_layers.jit import doubles, ir
from cvdnn_layers.jit.ir import DOUBLES, MASK, VECTOR, Value, Variable, either, emit, raw, select
from cvdnn_layers.jit.math import builtin, maximum, minimum
from cvdnn_layers.jit.target import LANES

INTEGERS = {bits: llvm.VectorType(llvm.IntType(bits), LANES) for bits in (8, 16, 32, 64)}
KINDS = {
    "bool": MASK,
    "float32": VECTOR,
    "float64": DOUBLES,
    **{f"{sign}int{bits}": kind for sign in ("", "u") for bits, kind in INTEGERS.items()},
}


class Typed(NamedTuple):
    """A vector, and what LLVM's types leave open: whether it is signed."""

    value: Value
    dtype: np.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    def constant(self, number: float) -> Value:
        return Value(raw(number, self.value.kind))


def any_lane(mask: Value) -> Value:
    return mask.cast("bitcast", ir.LANE_BITS) != 0


def _less(a: Typed, b: Typed) -> Value:
    return a.value < b.value if a.is_float or a.is_signed else a.value.within(b.value)


def _larger(a: Typed, b: Typed) -> Value:
    return maximum(a.value, b.value) if a.is_float else select(_less(a, b), b.value, a.value)


def _smaller(a: Typed, b: Typed) -> Value:
    return minimum(a.value, b.value) if a.is_float else select(_less(b, a), b.value, a.value)


def _negative(x: Typed) -> Value:
    return _less(x, x._replace(value=x.constant(0)))


def _negated(x: Typed) -> Value:
    return -x.value if x.is_float else 0 - x.value


def _absolute(x: Typed) -> Value:
    return builtin("fabs", x.value) if x.is_float else select(_negative(x), _negated(x), x.value)


def _sign(x: Typed) -> Value:
    is_positive = _less(x._replace(value=x.constant(0)), x)
    return select(is_positive, 1, select(_negative(x), -1, x.value))


def converted(x: Typed, dtype: np.dtype) -> Value:
    kind = KINDS[dtype.name]
    if dtype.kind == "b":
        return x.value != 0
    if dtype.kind == "f":
        widening = "fpext" if dtype.itemsize > x.dtype.itemsize else "fptrunc"
        return x.value.cast(widening if x.is_float else "sitofp" if x.is_signed else "uitofp", kind)
    if x.is_float:
        whole = INTEGERS[32 if dtype.itemsize < 4 or dtype == np.int32 else 64]
        signed = x.value.cast("fptosi", whole).cast("trunc", kind)
        return select(x.value < 0, signed, x.value.cast("fptoui", kind)) if dtype == np.uint64 else signed
    if dtype.itemsize < x.dtype.itemsize:
        return x.value.cast("trunc", kind)
    return x.value.cast("sext" if x.is_signed else "zext", kind)


def _quotient(a: Typed, b: Typed) -> Value:
    """Towards zero. No CPU divides vectors of integers, but below 2**53 the quotient of doubles is as good."""
    if a.is_float:
        return a.value / b.value
    wide = [converted(x, np.dtype(np.float64)) for x in (a, b)]
    rough = (wide[0] / wide[1]).cast("fptosi", INTEGERS[64]).cast("trunc", a.value.kind)
    if a.bits < 64:
        return rough
    quotient = Variable(a.value)
    for is_large in either(any_lane(builtin("fabs", wide[0]) >= 2.0**53), likely=False):
        if not is_large:
            quotient.set(rough)
        elif a.is_signed:  # the lowest integer over -1 would trap
            plain = Value(emit().sdiv(a.value.raw, select(b.value == -1, 1, b.value).raw))
            quotient.set(select(b.value == -1, _negated(a), plain))
        else:
            quotient.set(a.value // b.value)
    return quotient.get()


def _remainder(a: Typed, b: Typed) -> Value:
    """It has the dividend's sign."""
    return a.value - _quotient(a, b) * b.value


def _modulo(a: Typed, b: Typed) -> Value:
    """It has the divisor's sign."""
    rest = a._replace(value=_remainder(a, b))
    return select((rest.value != 0) & (_negative(rest) ^ _negative(b)), rest.value + b.value, rest.value)


def _shifted_left(x: Typed, counts: Typed) -> Value:
    return select(counts.value.within(x.bits), x.value << counts.value, 0)


def _shifted_right(x: Typed, counts: Typed) -> Value:
    in_range = counts.value.within(x.bits)
    if x.is_signed:
        return x.value >> select(in_range, counts.value, x.bits - 1)
    return select(in_range, Value(emit().lshr(x.value.raw, counts.value.raw)), 0)


def _plainly(function: Callable[..., Value]) -> Callable[..., Value]:
    """For an operation that is the same for every type."""
    return lambda *operands: function(*[x.value for x in operands])


def _chained(function: Callable[[Typed, Typed], Value]) -> Callable[..., Value]:
    return lambda *operands: reduce(lambda a, b: Typed(function(a, b), a.dtype), operands).value


_SAME_AS_BITWISE: dict[str, Callable[..., Value]] = {
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": lambda x: x ^ -1,
}
# By layer type, where a layer is one operation.
OPERATIONS: dict[str, Callable[..., Value]] = {
    **{prefix + name: _plainly(function) for name, function in _SAME_AS_BITWISE.items() for prefix in ("", "Bitwise")},
    "Abs": _absolute,
    "Add": _plainly(operator.add),
    "Div": _quotient,
    "Equal": _plainly(operator.eq),
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _less(b, a) | (a.value == b.value),
    "Less": _less,
    "LessOrEqual": lambda a, b: _less(a, b) | (a.value == b.value),
    "Max": _chained(_larger),
    "Min": _chained(_smaller),
    "Mul": _chained(_plainly(operator.mul)),
    "Neg": _negated,
    "Relu": lambda x: _larger(x, x._replace(value=x.constant(0))),
    "Sign": _sign,
    "Sub": _plainly(operator.sub),
    "Sum": _chained(_plainly(operator.add)),
    "Where": _plainly(select),
    "modulo": _modulo,
    "remainder": _remainder,
    "LEFT": _shifted_left,
    "RIGHT": _shifted_right,
}


def _in_float64(function: Callable[[Value], Value]) -> Callable[[Typed], Value]:
    return lambda x: function(converted(x, np.dtype(np.float64))).cast("fptrunc", x.value.kind)


FLOAT_OPERATIONS: dict[str, Callable[..., Value]] = {
    "Ceil": lambda x: builtin("ceil", x.value),
    "Exp": _in_float64(doubles.exp),
    "Floor": lambda x: builtin("floor", x.value),
    "IsNaN": lambda x: x.value != x.value,
    "Reciprocal": lambda x: 1 / x.value,
    "Round": lambda x: builtin("rint", x.value),
    "Sigmoid": _in_float64(doubles.sigmoid),
    "Sqrt": lambda x: builtin("sqrt", x.value),
    "Tanh": _in_float64(doubles.tanh),
}
