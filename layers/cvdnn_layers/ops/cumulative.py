"""Running sums and products."""

from typing import ClassVar

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec, register
from cvdnn_layers.ops.operands import Flag, axis_index, check_floating, scalar
from cvdnn_layers.ops.summation import accumulator, blocks


def _accumulate(ufunc: np.ufunc, terms: Array, results: Array) -> None:
    """Along the first axis. What is carried from block to block is never rounded to the results' type."""
    if not terms.size:
        return
    wide = accumulator(terms.dtype, len(terms))
    carried = None
    for rows in blocks(len(terms), terms[0].size):
        block = terms[rows].astype(wide)
        if carried is not None:
            ufunc(carried, block[:1], out=block[:1])
        results[rows] = ufunc.accumulate(block, 0, wide, block)
        carried = block[-1:]


@register("CumSum")
class CumSum(Layer):
    exclusive: Flag = 0
    reverse: Flag = 0
    value_inputs = (1,)
    ufunc: ClassVar[np.ufunc] = np.add

    def infer(self, x: TensorSpec, axis: TensorSpec) -> list[TensorSpec]:
        axis_index(scalar("axis", axis.value), x.rank)
        return [TensorSpec(x.shape, x.dtype)]

    def reference(self, x: Array, axis: Array) -> Array:
        y = np.full(x.shape, self.ufunc.identity, x.dtype)
        terms, results = (a.swapaxes(axis.item(), 0) for a in (x, y))
        if self.reverse:
            terms, results = terms[::-1], results[::-1]
        if self.exclusive:
            terms, results = terms[:-1], results[1:]
        _accumulate(self.ufunc, terms, results)
        return y


@register("CumProd")
class CumProd(CumSum):
    ufunc = np.multiply


@register("LogCumSumExp")
class LogCumSumExp(Layer):
    axis: int = 0

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_floating(x)
        axis_index(self.axis, x.rank)
        return [TensorSpec(x.shape, x.dtype)]

    def reference(self, x: Array) -> Array:
        y = np.empty(x.shape, x.dtype)
        _accumulate(np.logaddexp, x.swapaxes(self.axis, 0), y.swapaxes(self.axis, 0))
        return y
