"""Layers that work on each element alone, with broadcasting."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.expression import NUMPY, TRACER, Primitives, Values
from cvdnn_layers.ops.operands import check_same_type, finite_range, widened


def broadcast(shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result and shape:
            rank = max(len(shape), len(result))
            pairs = list(zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape))
            if any(a != b and a != 1 and b != 1 for a, b in pairs):
                raise error(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
            result = tuple([b if a == 1 else a for a, b in pairs])
    return result


class Broadcasting(Layer):
    """A layer whose result has its operands' common shape."""

    def aligned(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        """The shapes to view the given operands in, so that NumPy's broadcasting applies."""
        if (axis := self.params.get("axis")) is None or math.prod(shapes[1]) == 1:
            return shapes
        # Before opset 7, `axis` said where in the first operand's shape the second one's starts.
        a, b = shapes
        if not -len(a) <= axis <= len(a) - len(b) or -len(b) < axis < 0:
            raise error(f"axis is {axis}, but the shape {b} does not fit into {a} there")
        return [a, b + (1,) * (len(a) - len(b) - axis % len(a))]

    def output_type(self, inputs: Sequence[TensorSpec]) -> np.dtype:
        check_same_type(*inputs)
        return inputs[0].dtype

    def infer(self, *inputs: Any, **_: Any) -> list[TensorSpec]:
        given = [spec for spec in inputs if spec]
        return [TensorSpec(broadcast(self.aligned([spec.shape for spec in given])), self.output_type(given))]

    def operands(self, inputs: Sequence[Any]) -> list[Any]:
        shapes = iter(self.aligned([x.shape for x in inputs if x is not None]))
        return [x if x is None else widened(x.reshape(next(shapes))) for x in inputs]


class TakesAxis(Broadcasting):
    axis: int | None = None


class Elementwise(Broadcasting):
    """A layer whose float32 result is `formula`, in the primitives of expression.py. These fuse, and run natively."""

    formula: ClassVar[Callable[..., Any]]  # (layer, m, *operands)
    has_formula = True  # with these parameters
    rounds: ClassVar[bool] = True  # if not, the formula is right for every type whose values float32 holds

    @property
    def mixes_types(self) -> bool:
        return not self.rounds

    def untraceable(self, dtypes: Sequence[np.dtype], result: np.dtype) -> np.dtype | None:
        """Of the operands' types and the result's, one for which the formula in float32 would be wrong."""
        wrong = [dtype for dtype in (*dtypes, result) if dtype != FLOAT32 and (self.rounds or dtype.itemsize > 2)]
        return wrong[0] if wrong else None

    def trace(self, result: np.dtype, *operands: Values | None) -> Values:
        return self.formula(TRACER, *operands)

    def reference(self, *inputs: Any, **_: Any) -> Array:
        dtype = np.result_type(*inputs) if self.symbolic else inputs[0].dtype  # objects, if any operand is
        return np.asarray(self.formula(NUMPY, *self.operands(inputs)), dtype)


def is_fusable(layer: Layer) -> bool:
    return isinstance(layer, Elementwise) and layer.has_formula


def define(name: str, bases: tuple[type, ...], parameters: dict[str, float], **members: object) -> None:
    """Register one row of a table as a layer class."""
    annotations = {key: type(default) for key, default in parameters.items()}
    namespace = {"__module__": __name__, "__annotations__": annotations, **parameters, **members}
    register(name)(type(name, bases, namespace))


@register("Scale")
class Scale(Elementwise):
    """`x * scale + shift`, with one scale and one shift per channel: BatchNormalization with stored statistics."""

    def aligned(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        x = shapes[0]
        channels = x[1:2] or (1,)
        if any(shape != channels for shape in shapes[1:]):
            raise error(f"the input {x} has {channels[0]} channels, but the scale and shift have shape {shapes[1]}")
        per_channel = channels + (1,) * (len(x) - 2)
        return [x, per_channel, per_channel]

    def formula(self, m: Primitives, x: Values, scale: Values, shift: Values) -> Values:
        return x * scale + shift


@register("Div")
class Div(TakesAxis, Elementwise):
    def formula(self, m: Primitives, a: Values, b: Values) -> Values:
        return a / b

    def reference(self, a: Array, b: Array) -> Array:
        if a.dtype.kind not in "iu":
            return super().reference(a, b)
        a, b = self.operands((a, b))
        check_divisor(b)
        return (a - np.fmod(a, b)) // b  # towards zero, as in C


def check_divisor(divisor: Array) -> None:
    if divisor.dtype.kind in "iu" and not divisor.all():
        raise error("the divisor holds a 0, but integers cannot be divided by zero")


@register("Clip")
class Clip(Elementwise):
    """Each bound is an optional operand or, as before opset 11, a parameter. It defaults to the type's finite limit."""

    min: float | None = None
    max: float | None = None

    def aligned(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        for shape in shapes[1:]:
            if math.prod(shape) != 1:
                raise error(f"a bound has shape {shape}, but must be a single value")
        return [shapes[0], *[()] * (len(shapes) - 1)]

    def formula(self, m: Primitives, x: Values, low: Values | None = None, high: Values | None = None) -> Values:
        floor, ceiling = self.defaults(FLOAT32)
        return m.minimum(m.maximum(x, floor if low is None else low), ceiling if high is None else high)

    def defaults(self, dtype: np.dtype) -> tuple[float, float]:
        lowest, highest = finite_range(dtype)
        return lowest if self.min is None else self.min, highest if self.max is None else self.max

    def reference(self, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
        wide, *given = self.operands((x, low, high))
        floor, ceiling = [default if bound is None else bound for bound, default in zip(given, self.defaults(x.dtype))]
        return np.asarray(np.minimum(np.maximum(wide, floor), ceiling), x.dtype)


def _pairwise(function: Callable[..., Values], xs: Sequence[Values]) -> Values:
    """Many operands go by halves, so that a sum does not drift and its expression stays shallow."""
    if len(xs) <= 8:
        return reduce(function, xs)
    return function(_pairwise(function, xs[: len(xs) // 2]), _pairwise(function, xs[len(xs) // 2 :]))


_ARITHMETIC: dict[str, Callable[..., Values]] = {
    "Add": lambda p, m, a, b: a + b,
    "Sub": lambda p, m, a, b: a - b,
    "Mul": lambda p, m, a, b: a * b,
}
for _name, _formula in _ARITHMETIC.items():
    define(_name, (TakesAxis, Elementwise), {}, formula=_formula, symbolic=True)

_UNARY: dict[str, Callable[..., Values]] = {
    "Abs": lambda p, m, x: m.abs(x),
    "Ceil": lambda p, m, x: m.ceil(x),
    "Erf": lambda p, m, x: m.erf(x),
    "Exp": lambda p, m, x: m.exp(x),
    "Floor": lambda p, m, x: m.floor(x),
    "Neg": lambda p, m, x: -x,
    "Reciprocal": lambda p, m, x: 1 / x,
    "Round": lambda p, m, x: m.rint(x),  # halves go to the even integer
    "Sqrt": lambda p, m, x: m.sqrt(x),
}
_VARIADIC: dict[str, Callable[..., Values]] = {
    "Max": lambda p, m, *xs: _pairwise(m.maximum, xs),
    "Mean": lambda p, m, *xs: _pairwise(operator.add, xs) / len(xs),
    "Min": lambda p, m, *xs: _pairwise(m.minimum, xs),
    "Sum": lambda p, m, *xs: _pairwise(operator.add, xs),
}
for _name, _formula in (_UNARY | _VARIADIC).items():
    define(_name, (Elementwise,), {}, formula=_formula)
