"""Layers that combine or rank the elements along axes."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from cvdnn_layers.base import Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.ops.elementwise import define
from cvdnn_layers.ops.operands import INT64, Flag, axis_index, integers, scalar, specs_of, widened
from cvdnn_layers.ops.summation import mean, total


def _reduced(shape: Shape, axes: Sequence[int], keepdims: int) -> Shape:
    return tuple([1 if i in axes else size for i, size in enumerate(shape) if keepdims or i not in axes])


class Reduce(Layer):
    """The axes are an optional operand or, in older opsets, a parameter."""

    axes: Sequence[int] = ()
    keepdims: Flag = 1
    noop_with_empty_axes: Flag = 0
    value_inputs = (1,)
    function: ClassVar[Callable[..., Array]]  # (x, axes), keeping the axes

    def reduced_axes(self, x: TensorSpec, axes: TensorSpec | None = None) -> tuple[int, ...]:
        listed = integers("axes", axes.value) if axes else self.axes
        if not listed and not self.noop_with_empty_axes:
            return tuple(range(x.rank))
        return tuple(sorted({axis_index(axis, x.rank) for axis in listed}))

    def infer(self, x: TensorSpec, axes: TensorSpec | None = None) -> list[TensorSpec]:
        return [TensorSpec(_reduced(x.shape, self.reduced_axes(x, axes), self.keepdims), x.dtype)]

    def reference(self, x: Array, axes: Array | None = None) -> Array:
        over = self.reduced_axes(*specs_of(x, axes))
        y = np.asarray(type(self).function(widened(x), over)).astype(x.dtype, copy=False)
        return y if self.keepdims else y.squeeze(over)

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return inputs[0].size


def _extremes(dtype: np.dtype) -> tuple[float, float]:
    """The maximum and the minimum of nothing."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _log_sum_exp(x: Array, axes: tuple[int, ...]) -> Array:
    x = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    top = np.nan_to_num(x.max(axes, keepdims=True, initial=-np.inf), posinf=0, neginf=0)
    return np.log(total(np.exp(x - top), axes)) + top


_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceL1": lambda x, axes: total(np.abs(x), axes),
    "ReduceL2": lambda x, axes: np.sqrt(total(np.square(x, dtype=float if x.dtype.kind in "iu" else None), axes)),
    "ReduceLogSum": lambda x, axes: np.log(total(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: np.maximum.reduce(x, axes, keepdims=True, initial=_extremes(x.dtype)[0]),
    "ReduceMean": mean,
    "ReduceMin": lambda x, axes: np.minimum.reduce(x, axes, keepdims=True, initial=_extremes(x.dtype)[1]),
    "ReduceProd": lambda x, axes: total(x, axes, np.multiply),
    "ReduceSum": total,
    "ReduceSumSquare": lambda x, axes: total(np.square(x), axes),
}
for _name, _function in _REDUCTIONS.items():
    define(_name, (Reduce,), {}, function=_function)


class ArgExtreme(Layer):
    axis: int = 0
    keepdims: Flag = 1
    select_last_index: Flag = 0
    function: ClassVar[Callable[..., Array]]

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        axis = axis_index(self.axis, x.rank)
        if x.shape[axis] == 0:
            raise error(f"the input {x.shape} has no elements along axis {self.axis} to choose from")
        return [TensorSpec(_reduced(x.shape, (axis,), self.keepdims), INT64)]

    def reference(self, x: Array) -> Array:
        last = self.select_last_index
        index = type(self).function(np.flip(x, self.axis) if last else x, self.axis, keepdims=bool(self.keepdims))
        return np.asarray(x.shape[self.axis] - 1 - index if last else index, INT64)


define("ArgMax", (ArgExtreme,), {}, function=np.argmax)
define("ArgMin", (ArgExtreme,), {}, function=np.argmin)


@register("TopK")
class TopK(Layer):
    """The results are always sorted, and of equal values the earlier one comes first."""

    axis: int = -1
    largest: Flag = 1
    sorted: Flag = 1
    value_inputs = (1,)

    def infer(self, x: TensorSpec, k: TensorSpec) -> list[TensorSpec]:
        axis = axis_index(self.axis, x.rank)
        count = scalar("k", k.value)
        if not 0 <= count <= x.shape[axis]:
            raise error(f"k is {count}, but the input {x.shape} has {x.shape[axis]} elements along axis {self.axis}")
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return [TensorSpec(shape, x.dtype), TensorSpec(shape, INT64)]

    def reference(self, x: Array, k: Array) -> tuple[Array, Array]:
        keys = widened(x)
        if self.largest:
            keys = ~keys if x.dtype.kind in "iu" else -keys  # negating would overflow the least integer
        indices = np.argsort(keys, self.axis, stable=True).take(np.arange(k.item()), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices.astype(INT64, copy=False)
