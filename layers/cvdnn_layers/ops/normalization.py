"""Layers that scale their input by its own statistics, or by stored ones."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.ops.elementwise import broadcast
from cvdnn_layers.ops.operands import Flag, Positive, axis_index, check_floating, check_rank, widened
from cvdnn_layers.ops.summation import accumulator, mean, total


class Normalizing(Layer):
    flops_per_element = 5


def _moments(x: Array, axes: Shape) -> tuple[Array, Array, Array]:
    """The input less its mean, the mean and the variance."""
    centre = mean(x, axes)
    centred = x - centre
    return centred, centre, mean(np.square(centred), axes)


def _check_per_channel(x: TensorSpec, shapes: Sequence[Shape], **operands: TensorSpec) -> None:
    check_floating(x, *operands.values())
    for name, spec in operands.items():
        if spec.shape not in shapes:
            raise error(f"the input {x.shape} has {shapes[0][0]} channels, but the {name} has shape {spec.shape}")


@register("BatchNormalization")
class BatchNormalization(Normalizing):
    """Operands: the input, scale, bias, mean and variance.

    The last four hold a value per channel or, as opset 7's `spatial=0` has it, per element of a sample.
    Training also gives the running mean and variance, and then the batch's own.
    """

    epsilon: float = 1e-5
    momentum: float = 0.9
    training_mode: Flag = 0
    flops_per_element = 2

    def infer(
        self, x: TensorSpec, scale: TensorSpec, bias: TensorSpec, mean: TensorSpec, variance: TensorSpec
    ) -> list[TensorSpec]:
        check_rank("the input", x, 1)
        per_channel = x.shape[1:2] or (1,)
        shapes = [per_channel] if self.training_mode else [per_channel, x.shape[1:]]
        _check_per_channel(x, shapes, scale=scale, bias=bias, mean=mean, variance=variance)
        like = [x, mean, variance, mean, variance] if self.training_mode else [x]
        return [TensorSpec(spec.shape, spec.dtype) for spec in like]

    def reference(self, x: Array, *stored: Array) -> list[Array]:
        scale, bias, mean, variance = [widened(v).reshape(v.shape + (1,) * (x.ndim - 1 - v.ndim)) for v in stored]
        statistics = []
        if self.training_mode:
            _, mean, variance = _moments(widened(x), (0, *range(2, x.ndim)))
            for kept in self.momentum, 0:
                for old, new in zip(stored[2:], (mean, variance)):
                    statistics.append((old * kept + new.ravel() * (1 - kept)).astype(old.dtype))
        y = (x - mean) * (scale / np.sqrt(variance + self.epsilon)) + bias
        return [y.astype(x.dtype, copy=False), *statistics]


@register("InstanceNormalization")
class InstanceNormalization(Normalizing):
    """Operands: the input (N, C, ...), and a scale and a bias with one value per channel."""

    epsilon: float = 1e-5
    takes_epilogue = True

    def groups(self, channels: int) -> int:
        """How many runs of channels have statistics of their own."""
        return channels

    def infer(self, x: TensorSpec, scale: TensorSpec, bias: TensorSpec) -> list[TensorSpec]:
        check_rank("the input", x, 2)
        _check_per_channel(x, [x.shape[1:2], (self.groups(x.shape[1]),)], scale=scale, bias=bias)
        return [TensorSpec(x.shape, x.dtype)]

    def reference(self, x: Array, scale: Array, bias: Array) -> Array:
        if not x.size:
            return x
        groups = self.groups(x.shape[1])
        centred, _, variance = _moments(widened(x).reshape(len(x), groups, x.shape[1] // groups, -1), (2, 3))
        centred *= scale.reshape(groups, -1, 1) / np.sqrt(variance + self.epsilon)
        centred += bias.reshape(groups, -1, 1)
        return centred.reshape(x.shape).astype(x.dtype, copy=False)


@register("GroupNormalization")
class GroupNormalization(InstanceNormalization):
    """The scale and the bias hold one value per channel or, as in opset 18, one per group."""

    num_groups: Positive

    def groups(self, channels: int) -> int:
        if channels % self.num_groups:
            raise error(f"num_groups is {self.num_groups}, but must divide the input's {channels} channels")
        return self.num_groups


@register("LayerNormalization")
class LayerNormalization(Normalizing):
    """Operands: the input, a scale and optionally a bias, which broadcast to it.

    With `statistics`, the mean and the inverse standard deviation are outputs too.
    """

    axis: int = -1
    epsilon: float = 1e-5
    statistics: bool = False
    takes_epilogue = True

    def infer(self, x: TensorSpec, scale: TensorSpec, bias: TensorSpec | None = None) -> list[TensorSpec]:
        axis = axis_index(self.axis, x.rank)
        check_floating(x, scale, bias)
        for name, spec in (("scale", scale), ("bias", bias)):
            if spec and broadcast([x.shape, spec.shape]) != x.shape:
                raise error(f"the {name} has shape {spec.shape}, but must broadcast to the input's {x.shape}")
        statistic = TensorSpec(x.shape[:axis] + (1,) * (x.rank - axis), FLOAT32)
        y = TensorSpec(x.shape, x.dtype)
        return [y, statistic, statistic] if self.statistics else [y]

    def reference(self, x: Array, scale: Array, bias: Array | None = None) -> list[Array]:
        y, mean, variance = _moments(widened(x), tuple(range(self.axis % x.ndim, x.ndim)))
        inverse = 1 / np.sqrt(variance + self.epsilon)
        y *= inverse
        y *= scale
        if bias is not None:
            y += bias
        statistics = [mean.astype(FLOAT32), inverse.astype(FLOAT32)] if self.statistics else []
        return [y.astype(x.dtype, copy=False), *statistics]


@register("LRN")
class LRN(Normalizing):
    size: Positive
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        check_rank("the input", x, 2)
        check_floating(x)
        return [TensorSpec(x.shape, x.dtype)]

    def reference(self, x: Array) -> Array:
        squares = np.square(widened(x))
        sums = squares.astype(accumulator(x.dtype, self.size))
        for shift in range(1, min(self.size // 2 + 1, x.shape[1], x.size)):
            sums[:, :-shift] += squares[:, shift:]
            if 2 * shift < self.size:  # an even window reaches one channel further up than down
                sums[:, shift:] += squares[:, :-shift]
        return (x / (self.bias + self.alpha / self.size * sums) ** self.beta).astype(x.dtype, copy=False)


class AcrossAxis(Normalizing):
    """It keeps the shape. With `flatten`, as before opset 13, `axis` and all the axes after it count as one."""

    axis: int = -1
    flatten: bool = False

    def extents(self, x: Shape) -> tuple[int, int, int]:
        """The input as three axes, of which the middle one is normalized."""
        first = axis_index(self.axis, len(x))
        stop = len(x) if self.flatten else first + 1
        return math.prod(x[:first]), math.prod(x[first:stop]), math.prod(x[stop:])

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        axis_index(self.axis, x.rank)
        check_floating(x)
        return [TensorSpec(x.shape, x.dtype)]


@register("Softmax")
class Softmax(AcrossAxis):
    logarithm: ClassVar[bool] = False

    def reference(self, x: Array) -> Array:
        rows = widened(x).reshape(self.extents(x.shape))
        y = rows - rows.max(1, keepdims=True, initial=-np.inf)
        if self.logarithm:
            # The largest term is 1. It stays out of the sum, where it would round small ones away.
            largest = y == 0
            y -= np.log1p(total(np.exp(y) - largest, [1]) + (total(largest, [1]) - 1).astype(y.dtype))
        else:
            y /= total(np.exp(y, out=y), [1])
        return y.reshape(x.shape).astype(x.dtype, copy=False)


@register("LogSoftmax")
class LogSoftmax(Softmax):
    logarithm = True


@register("Hardmax")
class Hardmax(AcrossAxis):
    """Marks the first maximum."""

    def reference(self, x: Array) -> Array:
        rows = widened(x).reshape(self.extents(x.shape))
        y = np.zeros(rows.shape, x.dtype)
        if x.size:
            np.put_along_axis(y, rows.argmax(1, keepdims=True), 1, 1)
        return y.reshape(x.shape)
