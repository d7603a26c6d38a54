"""Layers that make a tensor from a few numbers."""

import math

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec, error, register
from cvdnn_layers.ops.casting import Retyping
from cvdnn_layers.ops.operands import check_same_type, integers, scalar, widened
from cvdnn_layers.symbolic import opaque


@register("ConstantOfShape")
class ConstantOfShape(Retyping):
    value: float = 0.0
    dtype: str = "float32"
    value_inputs = (0,)

    def result_type(self, *dtypes: np.dtype | None) -> np.dtype | None:
        return np.dtype(self.dtype)

    def infer(self, shape: TensorSpec) -> list[TensorSpec]:
        return self.output(tuple(integers("the shape", shape.value)))

    def reference(self, shape: Array) -> Array:
        return np.full(shape.ravel().tolist(), self.value, self.dtype)


@register("Range")
class Range(Layer):
    value_inputs = (0, 1, 2)

    @opaque
    def count(self, *operands: Array) -> int:
        start, limit, delta = map(scalar, ("start", "limit", "delta"), operands)
        if delta == 0 or not all(map(math.isfinite, (start, limit, delta))):
            raise error(f"a range from {start} to {limit} in steps of {delta} has no end")
        if isinstance(delta, int):
            return max(-((start - limit) // delta), 0)
        # In the operands' own precision, or 0 to 0.3 in steps of 0.1 would have a fourth element.
        start, limit, delta = (widened(x).reshape(()) for x in operands)
        with np.errstate(over="ignore"):
            return max(math.ceil((limit - start) / delta), 0)

    def infer(self, start: TensorSpec, limit: TensorSpec, delta: TensorSpec) -> list[TensorSpec]:
        check_same_type(start, limit, delta)
        return [TensorSpec((self.count(start.value, limit.value, delta.value),), start.dtype)]

    def reference(self, start: Array, limit: Array, delta: Array) -> Array:
        steps = np.arange(self.count(start, limit, delta))
        return (start.item() + steps * delta.item()).astype(start.dtype, copy=False)
