"""Layers that mark or select elements."""

import math
from typing import Literal

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec, error, register
from cvdnn_layers.ops.casting import Retyping
from cvdnn_layers.ops.operands import INT64, Flag, along, axis_index, check_rank, check_same_type, scalar, widened


@register("OneHot")
class OneHot(Layer):
    """Operands: the indices, the depth, and the values for off and on. An index out of range marks nothing."""

    axis: int = -1
    value_inputs = (1,)

    def infer(self, indices: TensorSpec, depth: TensorSpec, values: TensorSpec) -> list[TensorSpec]:
        axis = axis_index(self.axis, indices.rank + 1)
        count = scalar("depth", depth.value)
        if not 1 <= count < 2**63:
            raise error(f"depth is {count}, but must be at least 1, and finite")
        if values.size != 2:
            raise error(f"values has shape {values.shape}, but must hold two: off and on")
        count = int(count) if isinstance(count, float) else count
        return [TensorSpec((*indices.shape[:axis], count, *indices.shape[axis:]), values.dtype)]

    def reference(self, indices: Array, depth: Array, values: Array) -> Array:
        axis = self.axis % (indices.ndim + 1)
        count = int(depth.item())
        y = np.full((*indices.shape[:axis], count, *indices.shape[axis:]), values.flat[0], values.dtype)
        places = np.trunc(indices.astype(np.float64)).reshape(math.prod(y.shape[:axis]), math.prod(y.shape[axis + 1 :]))
        outer, inner = np.nonzero((places >= -count) & (places < count))
        marks = y.reshape(len(places), count, places.shape[1])
        marks[outer, places[outer, inner].astype(INT64), inner] = values.flat[1]
        return y


@register("EyeLike")
class EyeLike(Retyping):
    k: int = 0
    dtype: str | None = None

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if x.rank != 2:
            raise error(f"the input has shape {x.shape}, but must be a matrix")
        return self.output(x.shape, x)

    def reference(self, x: Array) -> Array:
        return np.eye(len(x), x.shape[1], max(self.k, -len(x)), self.dtype or x.dtype)


@register("Compress")
class Compress(Layer):
    """Keeps the slices, or without `axis` the elements, where the condition holds. It may be the shorter one."""

    axis: int | None = None
    data_dependent = True

    def reference(self, x: Array, condition: Array) -> Array:
        if condition.ndim != 1 or condition.dtype != bool:
            raise error(f"the condition is {condition.dtype} {condition.shape}, but must be a list of bool")
        size = x.size if self.axis is None else x.shape[axis_index(self.axis, x.ndim)]
        return np.compress(condition[:size], x, self.axis)


@register("Unique")
class Unique(Layer):
    """Results: the distinct elements or slices, where each first occurs, which each input is, and their counts."""

    axis: int | None = None
    sorted: Flag = 1
    data_dependent = True

    def foresee(self, x: Array) -> list[TensorSpec]:
        return [TensorSpec((x.size if self.axis is None else x.shape[axis_index(self.axis, x.ndim)],), INT64)]

    def reference(self, x: Array) -> list[Array]:
        axis = None if self.axis is None else axis_index(self.axis, x.ndim)
        _, first, inverse, counts = np.unique(widened(x), True, True, True, axis)
        if not self.sorted:
            order = first.argsort()
            first = first[order]
            inverse = order.argsort()[inverse]
            counts = counts[order]
        return [x.take(first, axis), *[y.ravel().astype(INT64, copy=False) for y in (first, inverse, counts)]]


def _check_per_sample(name: str, spec: TensorSpec, batch: int) -> None:
    if spec.shape != (batch,) or spec.dtype.kind != "i":
        raise error(f"{name} is {spec.dtype} {spec.shape}, but must hold an integer for each of the {batch} samples")


@register("ReverseSequence")
class ReverseSequence(Layer):
    """Reverses each sample's first steps. The second operand says how many."""

    batch_axis: Flag = 1
    time_axis: Flag = 0

    def infer(self, x: TensorSpec, lengths: TensorSpec) -> list[TensorSpec]:
        check_rank("the input", x, 2)
        if self.batch_axis == self.time_axis:
            raise error(f"batch_axis and time_axis are both {self.time_axis}, but must differ")
        _check_per_sample("sequence_lens", lengths, x.shape[self.batch_axis])
        return [TensorSpec(x.shape, x.dtype)]

    def reference(self, x: Array, lengths: Array) -> Array:
        steps = x.shape[self.time_axis]
        if (wrong := lengths[(lengths < 0) | (lengths > steps)]).size:
            raise error(f"sequence_lens holds {wrong[0]}, but each must be from 0 to the input's {steps} steps")
        time = along(np.arange(steps), self.time_axis, 2)
        ends = along(lengths, self.batch_axis, 2)
        source = np.where(time < ends, ends - 1 - time, time)
        samples = np.arange(len(lengths))
        return x[samples[:, None], source] if self.time_axis else x[source, samples]


@register("TensorScatter")
class TensorScatter(Layer):
    """Operands: a cache, the steps to write into it along `axis`, and optionally where each sample's go."""

    axis: int = -2
    mode: Literal["linear", "circular"] = "linear"

    def infer(self, cache: TensorSpec, update: TensorSpec, starts: TensorSpec | None = None) -> list[TensorSpec]:
        check_same_type(cache, update)
        axis = axis_index(self.axis, cache.rank)
        if axis == 0:
            raise error(f"axis is {self.axis}, but cannot be the batch's")
        others = [spec.shape[:axis] + spec.shape[axis + 1 :] for spec in (cache, update)]
        if update.rank != cache.rank or others[0] != others[1] or update.shape[axis] > cache.shape[axis]:
            raise error(f"the update is {update.shape}, but may only be shorter than {cache.shape}, on axis {axis}")
        if starts:
            _check_per_sample("write_indices", starts, cache.shape[0])
        return [TensorSpec(cache.shape, cache.dtype)]

    def reference(self, cache: Array, update: Array, starts: Array | None = None) -> Array:
        y = cache.copy()
        size = cache.shape[self.axis]
        count = update.shape[self.axis]
        starts = np.zeros(len(cache), INT64) if starts is None else starts
        wrong = starts[(starts < 0) | (starts > size - count)]
        if self.mode == "linear" and wrong.size:
            raise error(f"write_indices holds {wrong[0]}, but {count} steps must start from 0 to {size - count}")
        places = (starts[:, None] % max(size, 1) + np.arange(count)) % size
        y.swapaxes(1, self.axis)[np.arange(len(y))[:, None], places] = update.swapaxes(1, self.axis)
        return y
