"""Broadcasting layers whose reference is a library function: transcendentals, comparisons, logic, bits and Where.

Where one has a formula, that serves only the kernels. In elementwise.py the formula is the reference too.
"""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, TensorSpec, error, register
from cvdnn_layers.expression import Primitives, Values
from cvdnn_layers.ops.elementwise import Broadcasting, Elementwise, TakesAxis, check_divisor, define
from cvdnn_layers.ops.operands import Flag

BOOL = np.dtype(bool)
_LOG2 = math.log(2)
Formula = Callable[..., Values]


class Function(Broadcasting):
    function: ClassVar[Callable[..., Array]]

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(type(self).function(*self.operands(inputs)), inputs[0].dtype)


class Predicate(TakesAxis, Elementwise):
    function: ClassVar[np.ufunc]
    rounds = False

    def output_type(self, inputs: Sequence[TensorSpec]) -> np.dtype:
        super().output_type(inputs)
        return BOOL

    def reference(self, *inputs: Array) -> Array:
        return self.function(*(inputs if self.axis is None else self.operands(inputs)))


def _log1p(m: Primitives, x: Values) -> Values:
    """The quotient undoes the rounding of the sum."""
    u = 1 + x
    return m.where(m.equal(u, 1), x, m.log(u) * m.where(x > 2**24, 1, x / (u - 1)))


def _expm1(m: Primitives, x: Values) -> Values:
    t = m.tanh(x * 0.5)
    return m.where(m.abs(x) < 1, 2 * t / (1 - t), m.exp(x) - 1)


def _cosh(m: Primitives, x: Values) -> Values:
    root = m.exp(m.abs(x) * 0.5)  # so that nothing overflows before the result does
    return root * (root * 0.5) + 0.5 / (root * root)


def _odd(m: Primitives, x: Values, of_size: Values) -> Values:
    return m.where(x < 0, -of_size, of_size)


def _asinh(m: Primitives, x: Values) -> Values:
    a = m.abs(x)
    return _odd(m, x, m.where(a > 2**12, m.log(a) + _LOG2, _log1p(m, a + a * a / (1 + m.sqrt(1 + a * a)))))


_FORMULAS: dict[str, Formula] = {
    "Acos": lambda p, m, x: 2 * m.atan(m.sqrt((1 - x) / (1 + x))),
    "Acosh": lambda p, m, x: m.where(x > 2**12, m.log(x) + _LOG2, _log1p(m, x - 1 + m.sqrt(x - 1) * m.sqrt(x + 1))),
    "Asin": lambda p, m, x: m.atan(x / m.sqrt((1 - x) * (1 + x))),
    "Asinh": lambda p, m, x: _asinh(m, x),
    "Atan": lambda p, m, x: m.atan(x),
    "Atanh": lambda p, m, x: _odd(m, x, 0.5 * _log1p(m, 2 * m.abs(x) / (1 - m.abs(x)))),
    "Cos": lambda p, m, x: m.cos(x),
    "Cosh": lambda p, m, x: _cosh(m, x),
    "Expm1": lambda p, m, x: _expm1(m, x),
    "Log": lambda p, m, x: m.log(x),
    "Log1p": lambda p, m, x: _log1p(m, x),
    "Sign": lambda p, m, x: m.where(x > 0, 1, m.where(x < 0, -1, x)),
    "Sin": lambda p, m, x: m.sin(x),
    "Sinh": lambda p, m, x: m.tanh(x) * _cosh(m, x),
    "Tan": lambda p, m, x: m.sin(x) / m.cos(x),
}
for _name, _formula in _FORMULAS.items():
    define(_name, (Function, Elementwise), {}, function=getattr(np, _name.lower()), formula=_formula)
for _name in "And", "Not", "Or", "Xor":
    define(f"Bitwise{_name}", (Function,), {}, function=getattr(np, f"bitwise_{_name.lower()}"))


@register("Softplus")
class Softplus(Function, Elementwise):
    @staticmethod
    def function(x: Array) -> Array:
        return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))

    def formula(self, m: Primitives, x: Values) -> Values:
        return m.maximum(x, 0) + _log1p(m, m.exp(-m.abs(x)))


# erfc(x) * exp(x * x) / t as a polynomial in t - 1/2, where t = 1 / (1 + x / 2): a least-squares fit for x from 0 to
# 10.2, beyond which float32 underflows. The highest power comes first.
_ERFC_TERMS = (
    0.0105920544, -0.0677511352, 0.0471741886, 0.0973741704, -0.103067163,
    -0.172024192, 0.145749282, 0.558943196, 0.687160838, 0.510791356,
)  # fmt: skip


@register("Erfc")
class Erfc(Function, Elementwise):
    """1 - erf(x), without the cancellation that would make it 0 from x = 4 on."""

    @staticmethod
    def function(x: Array) -> Array:
        return np.vectorize(math.erfc, otypes=[x.dtype])(x)

    def formula(self, m: Primitives, x: Values) -> Values:
        t = 1 / (1 + 0.5 * m.abs(x))
        polynomial = (t - 0.5) * _ERFC_TERMS[0] + _ERFC_TERMS[1]
        for term in _ERFC_TERMS[2:]:
            polynomial = polynomial * (t - 0.5) + term
        tail = m.exp(-(x * x)) * t * polynomial
        return m.where(x < 0, 2 - tail, tail)


# In a formula, true is 1 and false is 0.
_PREDICATES: dict[str, tuple[np.ufunc, Formula]] = {
    "And": (np.logical_and, lambda p, m, a, b: a * b),
    "Equal": (np.equal, lambda p, m, a, b: m.where(m.equal(a, b), 1, 0)),
    "Greater": (np.greater, lambda p, m, a, b: m.where(a > b, 1, 0)),
    "GreaterOrEqual": (np.greater_equal, lambda p, m, a, b: m.where(a > b, 1, m.where(m.equal(a, b), 1, 0))),
    "IsNaN": (np.isnan, lambda p, m, x: m.where(m.equal(x, x), 0, 1)),
    "Less": (np.less, lambda p, m, a, b: m.where(a < b, 1, 0)),
    "LessOrEqual": (np.less_equal, lambda p, m, a, b: m.where(a < b, 1, m.where(m.equal(a, b), 1, 0))),
    "Not": (np.logical_not, lambda p, m, x: 1 - x),
    "Or": (np.logical_or, lambda p, m, a, b: m.maximum(a, b)),
    "Xor": (np.logical_xor, lambda p, m, a, b: m.abs(a - b)),
}
for _name, (_function, _formula) in _PREDICATES.items():
    define(_name, (Predicate,), {}, function=_function, formula=_formula)


@register("IsInf")
class IsInf(Predicate):
    detect_negative: int = 1
    detect_positive: int = 1

    def reference(self, *inputs: Array) -> Array:
        [x] = inputs
        return np.isinf(x) & np.where(x < 0, bool(self.detect_negative), bool(self.detect_positive))

    def formula(self, m: Primitives, x: Values) -> Values:
        wanted = m.where(x < 0, bool(self.detect_negative), bool(self.detect_positive))
        return m.where(m.equal(m.abs(x), math.inf), wanted, 0)


@register("Pow")
class Pow(TakesAxis, Elementwise):
    """The result has the base's type, whatever the exponent's."""

    def output_type(self, inputs: Sequence[TensorSpec]) -> np.dtype:
        return inputs[0].dtype

    def untraceable(self, dtypes: Sequence[np.dtype], result: np.dtype) -> np.dtype | None:
        return None if dtypes[0] == FLOAT32 and dtypes[1].kind in "iu" else super().untraceable(dtypes, result)

    def formula(self, m: Primitives, base: Values, exponent: Values) -> Values:
        return m.power(base, exponent)

    def reference(self, base: Array, exponent: Array) -> Array:
        x, y = self.operands((base, exponent))
        if y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3):  # by far the commonest, and pow() is slow
            result = x * x if y.item() == 2 else x * x * x
        elif x.dtype.kind in "iu" and y.dtype.kind in "iu":  # exact, for any mix of signs; fractions truncate to 0
            result = x.astype(np.uint64) ** np.abs(y).astype(np.uint64) * ((y >= 0) | (np.abs(x) == 1))
        else:
            result = np.power(x, y)
        return np.asarray(result).astype(base.dtype, copy=False)


@register("Mod")
class Mod(Broadcasting):
    """The result has the divisor's sign or, with `fmod`, the dividend's."""

    fmod: Flag = 0

    def reference(self, a: Array, b: Array) -> Array:
        check_divisor(b)
        return (np.fmod if self.fmod else np.mod)(a, b)


@register("BitShift")
class BitShift(Broadcasting):
    """A count that is negative, or the type's width or more, shifts every bit out."""

    direction: Literal["LEFT", "RIGHT"]

    def reference(self, x: Array, counts: Array) -> Array:
        return x << counts if self.direction == "LEFT" else x >> counts


@register("Where")
class Where(Elementwise):
    rounds = False

    def output_type(self, inputs: Sequence[TensorSpec]) -> np.dtype:
        if inputs[0].dtype != BOOL:
            raise error(f"the condition is {inputs[0].dtype}, but must be bool")
        return super().output_type(inputs[1:])

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def formula(self, m: Primitives, condition: Values, a: Values, b: Values) -> Values:
        return m.where(condition > 0, a, b)
