"""Pooling, and its inverse. A window is a product of ranges, so the references pool one axis at a time."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from cvdnn_layers.base import Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.geometry import Axis
from cvdnn_layers.ops.convolution import Windowed
from cvdnn_layers.ops.operands import INT64, Flag, along, check_floating, check_rank, integers, specs_of, widened
from cvdnn_layers.ops.summation import accumulator, mean, total


def _taps_within(axis: Axis, low: int, high: int) -> tuple[Array, Array]:
    """For each window, the position of its first tap in [low, high), and how many of its taps lie there."""
    starts = np.arange(axis.out) * axis.stride - axis.begin
    skipped = np.maximum(-((starts - low) // axis.dilation), 0)
    reached = np.minimum((high - 1 - starts) // axis.dilation + 1, axis.kernel)
    return starts + skipped * axis.dilation, reached - skipped


def _taps(axis: Axis) -> Iterator[tuple[Array, Array]]:
    """Each window's next pixel, and whether it has one left: those that have none repeat their last."""
    first, counts = _taps_within(axis, 0, axis.size)
    for tap in range(counts.max()):
        yield first + np.minimum(tap, counts - 1) * axis.dilation, tap < counts


def _shrinking_first(axes: Sequence[Axis]) -> list[int]:
    """An order of the axes in which no partial result is larger than both the input and the output."""
    return sorted(range(len(axes)), key=lambda i: axes[i].out / axes[i].size)


class Pooling(Windowed):
    ceil_mode: Flag = 0
    takes_epilogue = True

    def axes(self, x: Shape) -> tuple[Axis, ...]:
        """The spatial axes for an input of this whole shape. Every window holds at least one pixel."""
        axes = self.geometry(len(x) - 2).sliding(x[2:], ceil_mode=bool(self.ceil_mode))
        for axis in axes:
            size, out, _, stride, dilation, begin, end = axis
            if max(axis.span, stride, begin, end) >= 2**31:
                raise error(f"a window spans {axis.span}, with stride {stride} and pads {begin}, {end}: too large")
            # Taps may straddle the input. If none of the first size + 1 windows does, the pattern repeats.
            straddles = dilation > size and any((o * stride - begin) % dilation >= size for o in range(out)[: size + 1])
            if straddles or begin >= axis.span or (out - 1) * stride - begin >= size:
                raise error(
                    f"with pads {begin} and {end}, a window of {axis.kernel} taps with dilation {dilation} "
                    f"holds only padding, but each must reach the input {x}"
                )
        return axes

    def pooled(self, x: Shape) -> Shape:
        return *x[:2], *[axis.out for axis in self.axes(x)]

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_floating(x)
        return [TensorSpec(self.pooled(x.shape), x.dtype)]

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return outputs[0].size * math.prod(axis.kernel for axis in self.axes(inputs[0].shape))


@register("MaxPool")
class MaxPool(Pooling):
    """With `indices`, a second output tells where in the flattened input each window's first maximum lies."""

    indices: bool = False
    storage_order: Flag = 0

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        shape = self.pooled(x.shape)
        y = TensorSpec(shape, x.dtype)
        return [y, TensorSpec(shape, INT64)] if self.indices else [y]

    def reference(self, x: Array) -> list[Array]:
        results = [x, np.arange(x.size, dtype=INT64).reshape(x.shape)] if self.indices else [x]
        if not x.size:
            return [y.reshape(self.pooled(x.shape)) for y in results]
        axes = self.axes(x.shape)
        for i in _shrinking_first(axes):
            taps = ([y.take(pixels, 2 + i) for y in results] for pixels, _ in _taps(axes[i]))
            best = next(taps)
            for tap in taps:
                if self.indices:
                    better = (tap[0] > best[0]) | (tap[0] == best[0]) & (tap[1] < best[1])
                    best[1] = np.where(better, tap[1], best[1])
                np.maximum(best[0], tap[0], out=best[0])
            results = best
        if self.indices and self.storage_order:  # column-major within each channel
            n, c, *place = np.unravel_index(results[1], x.shape)
            results[1] = np.asarray(np.ravel_multi_index((n, c, *place[::-1]), x.shape[:2] + x.shape[:1:-1]), INT64)
        return results


@register("AveragePool")
class AveragePool(Pooling):
    count_include_pad: Flag = 0

    def divisors(self, axes: Sequence[Axis]) -> list[Array]:
        """Per axis, how many taps count for each output. What ceil_mode adds beyond the pads never does."""
        if self.count_include_pad:
            return [_taps_within(axis, -axis.begin, axis.size + axis.end)[1] for axis in axes]
        return [_taps_within(axis, 0, axis.size)[1] for axis in axes]

    def reference(self, x: Array) -> Array:
        if not x.size:
            return x.reshape(self.pooled(x.shape))
        y = widened(x)
        axes = self.axes(x.shape)
        divisors = self.divisors(axes)
        for i in _shrinking_first(axes):
            dim = 2 + i
            taps = (np.where(along(real, dim, x.ndim), y.take(pixels, dim), 0) for pixels, real in _taps(axes[i]))
            sums = sum(taps, np.zeros((), accumulator(y.dtype, axes[i].kernel)))
            y = (sums / along(divisors[i].astype(y.dtype), dim, x.ndim)).astype(y.dtype, copy=False)
        return y.astype(x.dtype, copy=False)


@register("GlobalMaxPool")
class GlobalMaxPool(Layer):
    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_rank("the input", x, 2)
        check_floating(x)
        if 0 in x.shape[2:]:
            raise error(f"the input has shape {x.shape}, but every spatial axis needs at least one pixel")
        return [TensorSpec(x.shape[:2] + (1,) * (x.rank - 2), x.dtype)]

    def reference(self, x: Array) -> Array:
        return x.max(tuple(range(2, x.ndim)), keepdims=True)

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return inputs[0].size


@register("GlobalAveragePool")
class GlobalAveragePool(GlobalMaxPool):
    def reference(self, x: Array) -> Array:
        return mean(x, range(2, x.ndim)).astype(x.dtype, copy=False)


class LpNorm(Layer):
    """Its powers are float64, since they overflow long before the norm does."""

    p: float = 2

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        if not 0 < self.p < np.inf:
            raise error(f"p is {self.p}, but must be positive and finite")
        return list(super().infer(x))


@register("LpPool")
class LpPool(LpNorm, Pooling):
    takes_epilogue = False

    def reference(self, x: Array) -> Array:
        average = AveragePool({key: value for key, value in self.params.items() if key != "p"})
        sums = average.reference(np.abs(x, dtype=np.float64) ** self.p)
        for axis, counts in enumerate(average.divisors(self.axes(x.shape)), 2):
            sums *= along(counts, axis, x.ndim)
        return (sums ** (1 / self.p)).astype(x.dtype, copy=False)


@register("GlobalLpPool")
class GlobalLpPool(LpNorm, GlobalMaxPool):
    def reference(self, x: Array) -> Array:
        return (total(np.abs(x, dtype=np.float64) ** self.p, range(2, x.ndim)) ** (1 / self.p)).astype(x.dtype)


@register("MaxUnpool")
class MaxUnpool(Windowed):
    """Operands: the values, their indices in the flattened output, and optionally the output's shape."""

    value_inputs = (2,)

    def infer(self, x: TensorSpec, indices: TensorSpec, output_shape: TensorSpec | None = None) -> list[TensorSpec]:
        if indices.shape != x.shape or indices.dtype != INT64:
            raise error(f"the indices are {indices.dtype} {indices.shape}, but must be int64 {x.shape}, like the input")
        shape = *x.shape[:2], *[axis.out for axis in self.geometry(x.rank - 2).transposed(x.shape[2:])]
        if output_shape:
            shape = tuple(integers("output_shape", output_shape.value))
            if len(shape) != x.rank or shape[:2] != x.shape[:2]:
                raise error(f"output_shape is {list(shape)}, but must keep the rank, batch and channels of {x.shape}")
        return [TensorSpec(shape, x.dtype)]

    def reference(self, x: Array, indices: Array, output_shape: Array | None = None) -> Array:
        y = np.zeros(self.infer(*specs_of(x, indices, output_shape))[0].shape, x.dtype)
        if (outside := indices[(indices < 0) | (indices >= y.size)]).size:
            raise error(f"index {outside[0]} is out of range for an output of shape {y.shape}")
        y.ravel()[indices] = x
        return y
