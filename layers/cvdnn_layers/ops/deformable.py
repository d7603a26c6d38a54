"""DeformConv."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec, check_choice, error, register
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.operands import POSITIVE, OptionalSpec, along, check_same_type, widened
from cvdnn_layers.ops.sampling import GridSample
from cvdnn_layers.ops.summation import accumulator


@register("DeformConv")
class DeformConv(Layer):
    """A convolution whose taps each read at an offset of their own. It has Convolution's parameters and `offset_group`.

    Operands: the input, the weights, the offsets (N, offset groups * taps * axes, ...), and optionally the bias and a
    mask (N, offset groups * taps, ...).
    """

    def __init__(self, params: Mapping[str, object]) -> None:
        self.params = dict(params)
        self.plain = Convolution({key: value for key, value in params.items() if key != "offset_group"})
        self.offset_groups = self.params.get("offset_group", 1)
        check_choice("offset_group", self.offset_groups, POSITIVE)

    def infer(self, x: TensorSpec, weights: TensorSpec, offsets: TensorSpec, *others: OptionalSpec) -> list[TensorSpec]:
        bias, mask, *_ = *others, None, None
        [y] = self.plain.infer(x, weights, bias)
        check_same_type(x, offsets, mask)
        if x.shape[1] % self.offset_groups:
            raise error(f"offset_group is {self.offset_groups}, but must divide the input's {x.shape[1]} channels")
        taps = self.offset_groups * math.prod(weights.shape[2:])
        for name, spec, channels in ("offsets", offsets, taps * (x.rank - 2)), ("mask", mask, taps):
            if spec and spec.shape != (needed := (x.shape[0], channels, *y.shape[2:])):
                raise error(f"the shape of the {name} is {spec.shape}, but these weights and this input need {needed}")
        return [y]

    def reference(self, x: Array, weights: Array, offsets: Array, *others: Array | None) -> Array:
        bias, mask, *_ = *others, None, None
        axes, kernel, group = self.plain.axes(x.shape, weights.shape), weights.shape[2:], self.plain.group
        sizes, taps, maps = [axis.out for axis in axes], math.prod(kernel), len(x) * self.offset_groups
        y = np.zeros((len(x), group, len(weights) // group, math.prod(sizes)), accumulator(x.dtype, taps))
        # Each offset group is an image of its own to GridSample, which reads channels last.
        images = widened(x).reshape(maps, x.shape[1] // self.offset_groups, *x.shape[2:])
        images = np.moveaxis(np.ascontiguousarray(np.moveaxis(images, 1, -1)), -1, 1)
        moves, sampler = offsets.reshape(maps, taps, len(axes), *sizes), GridSample({})
        for index, tap in enumerate(np.ndindex(kernel)) if y.size and x.size else ():
            grid = []
            for i, axis in enumerate(axes):
                regular = np.arange(axis.out, dtype=float) * axis.stride + tap[i] * axis.dilation - axis.begin
                grid.append((2 * (moves[:, index, i] + along(regular, i, len(axes))) + 1) / axis.size - 1)
            sampled = sampler.reference(images, np.stack(grid[::-1], -1))
            if mask is not None:
                sampled *= mask.reshape(maps, taps, 1, *sizes)[:, index]
            matrices = np.ascontiguousarray(widened(weights[..., *tap])).reshape(group, y.shape[2], -1)
            y += matrices @ sampled.reshape(len(x), group, -1, y.shape[3])
        y = y.reshape(len(x), len(weights), *sizes)
        return (y if bias is None else y + along(bias.ravel(), 1, x.ndim)).astype(x.dtype, copy=False)

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        return self.plain.flops(inputs, outputs)
