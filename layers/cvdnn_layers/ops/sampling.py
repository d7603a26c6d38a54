"""GridSample, the grids that it samples at, and the convolution that is built on it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec, check_choice, error, register
from cvdnn_layers.ops import operands
from cvdnn_layers.ops.convolution import Convolution
from cvdnn_layers.ops.operands import (
    Flag,
    OptionalSpec,
    along,
    check_floating,
    check_same_type,
    integers,
    or_none,
    widened,
)
from cvdnn_layers.ops.resize import FILTERS, saturated
from cvdnn_layers.ops.summation import accumulator


@register("GridSample")
class GridSample(Layer):
    """Operands: the input (N, C, ...) and the grid (N, ..., coordinates), which lists x first, from -1 to 1."""

    mode: Annotated[str, ("nearest", *FILTERS)] = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: Flag = 0

    def infer(self, x: TensorSpec, grid: TensorSpec) -> list[TensorSpec]:
        check_floating(grid)
        if not 3 <= x.rank <= 5 or 0 in x.shape[2:]:
            raise error(f"the input has shape {x.shape}, but needs 1, 2 or 3 spatial axes of at least one pixel")
        if grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.rank - 2):
            raise error(
                f"the grid has shape {grid.shape}, but needs the rank and batch of the input {x.shape}, "
                f"and {x.rank - 2} coordinates on its last axis"
            )
        return [TensorSpec(x.shape[:2] + grid.shape[1:-1], x.dtype)]

    def reference(self, x: Array, grid: Array) -> Array:
        sizes = x.shape[2:]
        points = widened(grid)
        pixels = np.moveaxis(x, 1, -1).reshape(len(x) * math.prod(sizes), x.shape[1])
        wide = x.dtype if self.mode == "nearest" else np.promote_types(x.dtype, np.float32)
        y = np.zeros((*grid.shape[:-1], x.shape[1]), wide)
        for corner in itertools.product(*[self._taps(points[..., -1 - i], size) for i, size in enumerate(sizes)]):
            index = np.arange(len(x)).reshape(len(x), *[1] * len(sizes))
            weight = np.ones((), wide)
            for size, (positions, weights) in zip(sizes, corner):
                index = index * size + positions
                weight = weight * weights.astype(wide)
            # Not even an Inf at the border may show through zero padding.
            np.add(y, pixels.take(index, 0) * weight[..., None], out=y, where=weight[..., None] != 0)
        return np.moveaxis(saturated(y, x.dtype), -1, 1)

    def _taps(self, coordinates: Array, size: int) -> list[tuple[Array, Array]]:
        """The pixels that each point reads along one axis, and their weights."""
        centres = (coordinates + 1) / 2 * (size - 1) if self.align_corners else ((coordinates + 1) * size - 1) / 2
        centres = np.nan_to_num(centres, nan=-(2**30)).clip(-(2**30), 2**30)
        if self.mode == "nearest":
            taps = [(np.rint(self._padded(centres, size)), np.ones_like(centres))]
        else:
            reach, weight = FILTERS[self.mode]
            floor = np.floor(centres)
            offsets = range(1 - reach, reach + 1)
            taps = [(self._padded(floor + i, size), weight(abs(centres - floor - i), -0.75)) for i in offsets]
        return [(at.astype(np.int64).clip(0, size - 1), w * ((at >= 0) & (at < size))) for at, w in taps]

    def _padded(self, positions: Array, size: int) -> Array:
        """The positions inside the input that stand for these, unless the padding is zeros."""
        if self.padding_mode == "zeros":
            return positions
        if self.padding_mode == "reflection" and size > 1:
            margin, span = (0, size - 1) if self.align_corners else (0.5, size)
            folded = abs(positions + margin) % (2 * span)
            positions = np.minimum(folded, 2 * span - folded) - margin
        return positions.clip(0, size - 1)

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        taps = 2 * FILTERS[self.mode][0] if self.mode in FILTERS else 0
        return 2 * outputs[0].size * taps ** (outputs[0].rank - 2)


@register("AffineGrid")
class AffineGrid(Layer):
    """Operands: one affine matrix per sample, and an image's shape. ONNX's own definition fails on a batch of 1."""

    align_corners: Flag = 0
    value_inputs = (1,)

    def infer(self, theta: TensorSpec, size: TensorSpec) -> list[TensorSpec]:
        shape = integers("size", size.value)
        rank = len(shape) - 2
        if rank not in (2, 3) or theta.shape != (shape[0], rank, rank + 1):
            raise error(f"theta has shape {theta.shape} and size is {shape}, but 2-D needs (N, 2, 3) and 3-D (N, 3, 4)")
        return [TensorSpec((shape[0], *shape[2:], rank), theta.dtype)]

    def reference(self, theta: Array, size: Array) -> Array:
        sizes = size.tolist()[2:]
        rank = theta.shape[1]
        columns = widened(theta).reshape(len(theta), *[1] * rank, rank, rank + 1)
        grid = np.zeros((len(theta), *sizes, rank), columns.dtype) + columns[..., rank]
        for i, count in enumerate(sizes[::-1] if grid.size else ()):
            centres = np.linspace(-1, 1, count) * (1 if self.align_corners else 1 - 1 / count)
            grid += centres.reshape(count, *[1] * (i + 1)) * columns[..., i]
        return grid.astype(theta.dtype, copy=False)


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
        check_choice("offset_group", self.offset_groups, operands.POSITIVE)

    def infer(self, x: TensorSpec, weights: TensorSpec, offsets: TensorSpec, *others: OptionalSpec) -> list[TensorSpec]:
        bias, mask = or_none(others, 2)
        [y] = self.plain.infer(x, weights, bias)
        check_same_type(x, offsets, mask)
        if x.shape[1] % self.offset_groups:
            raise error(f"offset_group is {self.offset_groups}, but must divide the input's {x.shape[1]} channels")
        taps = self.offset_groups * math.prod(weights.shape[2:])
        for name, spec, channels in ("offsets", offsets, taps * (x.rank - 2)), ("mask", mask, taps):
            needed = (x.shape[0], channels, *y.shape[2:])
            if spec and spec.shape != needed:
                raise error(f"the shape of the {name} is {spec.shape}, but these weights and this input need {needed}")
        return [y]

    def reference(self, x: Array, weights: Array, offsets: Array, *others: Array | None) -> Array:
        bias, mask = or_none(others, 2)
        axes = self.plain.axes(x.shape, weights.shape)
        kernel = weights.shape[2:]
        group = self.plain.group
        sizes = [axis.out for axis in axes]
        taps = math.prod(kernel)
        maps = len(x) * self.offset_groups
        y = np.zeros((len(x), group, len(weights) // group, math.prod(sizes)), accumulator(x.dtype, taps))
        # Each offset group is an image of its own to GridSample, which reads channels last.
        images = widened(x).reshape(maps, x.shape[1] // self.offset_groups, *x.shape[2:])
        images = np.moveaxis(np.ascontiguousarray(np.moveaxis(images, 1, -1)), -1, 1)
        moves = offsets.reshape(maps, taps, len(axes), *sizes)
        sampler = GridSample({})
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
