"""Pooling by, and dividing by, the p-norm. The powers are float64, since they overflow long before the norm does."""

from __future__ import annotations

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec, error, register
from cvdnn_layers.ops.operands import FLAG, Checked, along, axis_index, check_floating, widened
from cvdnn_layers.ops.pooling import AveragePool, GlobalMaxPool, Pooling


def _powers(x: Array, p: float) -> Array:
    powers = np.abs(x, dtype=np.float64)
    powers **= p
    return powers


def _check_order(p: float) -> None:
    if not 0 < p < np.inf:
        raise error(f"p is {p}, but must be positive and finite")


@register("LpPool")
class LpPool(Pooling):
    p: float = 2
    allowed = {"ceil_mode": FLAG}
    takes_epilogue = False

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_floating(x)
        _check_order(self.p)
        return [TensorSpec(self.pooled(x.shape), x.dtype)]

    def reference(self, x: Array) -> Array:
        average = AveragePool({key: value for key, value in self.params.items() if key != "p"})
        sums = average.reference(_powers(x, self.p))
        for axis, counts in enumerate(average.divisors(self.axes(x.shape)), 2):
            sums *= along(counts, axis, x.ndim)
        return (sums ** (1 / self.p)).astype(x.dtype, copy=False)


@register("GlobalLpPool")
class GlobalLpPool(Layer):
    p: float = 2

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        _check_order(self.p)
        return GlobalMaxPool({}).infer(x)

    def reference(self, x: Array) -> Array:
        return (_powers(x, self.p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / self.p)).astype(x.dtype)


@register("LpNormalization")
class LpNormalization(Checked):
    """Zeros, which have no norm, stay zeros."""

    axis: int = -1
    p: int = 2
    allowed = {"p": (1, 2)}

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_floating(x)
        axis_index(self.axis, x.rank)
        return [TensorSpec(x.shape, x.dtype)]

    def reference(self, x: Array) -> Array:
        norms, wide = _powers(x, self.p).sum(self.axis, keepdims=True) ** (1 / self.p), widened(x)
        return (wide / np.where(norms == 0, 1, norms).astype(wide.dtype)).astype(x.dtype, copy=False)
