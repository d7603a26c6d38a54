"""Layers that work on each element alone, with broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from cvdnn_layers.base import Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.expression import NUMPY


def broadcast(shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result and shape:
            rank = max(len(shape), len(result))
            pairs = list(zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape))
            if any(a != b and a != 1 != b for a, b in pairs):
                raise error(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
            result = tuple([b if a == 1 else a for a, b in pairs])
    return result


class Elementwise(Layer):
    """A layer whose float32 result is `formula`, in the primitives of expression.py. These fuse, and run natively."""

    formula: ClassVar[Callable[..., Any]]  # (layer, m, *operands)

    def aligned(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        """The shapes to view the given operands in, so that NumPy's broadcasting applies."""
        return shapes

    def infer(self, *inputs: Any) -> list[TensorSpec]:
        given = [spec for spec in inputs if spec]
        if any(spec.dtype != given[0].dtype for spec in given):
            raise error(f"the operands are {', '.join(str(spec.dtype) for spec in given)}, but must share one type")
        return [TensorSpec(broadcast(self.aligned([spec.shape for spec in given])), given[0].dtype)]

    def reference(self, *inputs: Any) -> Array:
        shapes = iter(self.aligned([x.shape for x in inputs if x is not None]))
        operands = [x if x is None else x.reshape(next(shapes)) for x in inputs]
        return np.asarray(self.formula(NUMPY, *operands), inputs[0].dtype)


@register("Scale")
class Scale(Elementwise):
    """`x * scale + shift`, with one scale and one shift per channel: BatchNormalization with stored statistics."""

    def aligned(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        x = shapes[0]
        channels = x[1:2] or (1,)
        if any(shape != channels for shape in shapes[1:]):
            raise error(f"the input {x} has {channels[0]} channels, but the scale and shift have shape {shapes[1]}")
        return [x, *[channels + (1,) * (len(x) - 2)] * 2]

    def formula(self, m: Any, x: Any, scale: Any, shift: Any) -> Any:
        return x * scale + shift


_FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": lambda p, m, a, b: a + b,
    "Mul": lambda p, m, a, b: a * b,
    "Relu": lambda p, m, x: m.maximum(x, 0),
}
for _name, _formula in _FORMULAS.items():
    register(_name)(type(_name, (Elementwise,), {"formula": _formula}))
