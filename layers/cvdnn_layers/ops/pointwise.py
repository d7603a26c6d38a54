"""Elementwise layers that no formula expresses: each is a NumPy call, and none fuses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from cvdnn_layers.base import Array, TensorSpec, error, register
from cvdnn_layers.ops.elementwise import Broadcasting, TakesAxis, check_divisor, define
from cvdnn_layers.ops.operands import FLAG, Checked

BOOL = np.dtype(bool)


class Function(Broadcasting):
    function: ClassVar[Callable[..., Array]]

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(type(self).function(*self.operands(inputs)), inputs[0].dtype)


class Predicate(TakesAxis):
    function: ClassVar[np.ufunc]

    def output_type(self, inputs: Sequence[TensorSpec]) -> np.dtype:
        super().output_type(inputs)
        return BOOL

    def reference(self, *inputs: Array) -> Array:
        return self.function(*(inputs if self.axis is None else self.operands(inputs)))


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{op: getattr(np, op.lower()) for op in "Cos Cosh Expm1 Log Log1p Sin Sinh Tan".split()},
    **{op: getattr(np, op.lower()) for op in "Acos Acosh Asin Asinh Atan Atanh".split()},
    **{f"Bitwise{op}": getattr(np, f"bitwise_{op.lower()}") for op in "And Not Or Xor".split()},
    "Softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
}
_PREDICATES = {
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}
for _base, _table in (Function, _FUNCTIONS), (Predicate, _PREDICATES):
    for _name, _function in _table.items():
        define(_name, (_base,), {}, function=_function)


@register("IsInf")
class IsInf(Predicate):
    detect_negative: int = 1
    detect_positive: int = 1

    def reference(self, *inputs: Array) -> Array:
        [x] = inputs
        return np.isinf(x) & np.where(x < 0, bool(self.detect_negative), bool(self.detect_positive))


@register("Pow")
class Pow(TakesAxis):
    """The result has the base's type, whatever the exponent's."""

    def output_type(self, inputs: Sequence[TensorSpec]) -> np.dtype:
        return inputs[0].dtype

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
class Mod(Checked, Broadcasting):
    """The result has the divisor's sign or, with `fmod`, the dividend's."""

    fmod: int = 0
    allowed = {"fmod": FLAG}

    def reference(self, a: Array, b: Array) -> Array:
        check_divisor(b)
        return (np.fmod if self.fmod else np.mod)(a, b)


@register("Where")
class Where(Broadcasting):
    def output_type(self, inputs: Sequence[TensorSpec]) -> np.dtype:
        if inputs[0].dtype != BOOL:
            raise error(f"the condition is {inputs[0].dtype}, but must be bool")
        return super().output_type(inputs[1:])

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)
