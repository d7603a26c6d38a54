"""Layers that reorder, repeat, cut or join elements, in a pattern that does not depend on the data."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import numpy as np

from cvdnn_layers.base import Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.ops.elementwise import broadcast
from cvdnn_layers.ops.operands import (
    Positive,
    axis_index,
    axis_indices,
    check_same_type,
    integers,
    or_none,
    scalar,
    values,
)
from cvdnn_layers.ops.shape import Arranging
from cvdnn_layers.symbolic import max_of, min_of


class Permuting(Arranging):
    """It sees its input in the shape `parts`, and puts those axes in `order`."""

    def parts(self, x: Shape) -> Shape:
        return x

    def order(self, rank: int) -> Sequence[int]:
        raise NotImplementedError

    def view(self, x: Array) -> Array:
        return x.reshape(self.parts(x.shape)).transpose(self.order(x.ndim))


@register("Transpose")
class Transpose(Permuting):
    perm: Sequence[int] | None = None

    def order(self, rank: int) -> Sequence[int]:
        if self.perm is None:
            return range(rank)[::-1]
        order = [axis + rank if axis < 0 else axis for axis in self.perm]
        if sorted(order) != list(range(rank)):
            raise error(f"perm is {list(self.perm)}, but must name each of the input's {rank} axes once")
        return order

    def output_shape(self, x: Shape) -> Shape:
        return tuple([x[axis] for axis in self.order(len(x))])

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        moved = [axis for axis in self.order(inputs[0].rank) if inputs[0].shape[axis] != 1]
        return moved == sorted(moved)


@register("Slice")
class Slice(Arranging):
    """Operands: the input, starts, ends, and optionally axes and steps."""

    value_inputs = (1, 2, 3, 4)

    def ranges(self, x: Shape, starts: Array, ends: Array, *optional: Array | None) -> list[Shape]:
        """The first index that each axis keeps, how many it keeps, and their step."""
        axes, steps = or_none(optional, 2)
        firsts, lasts = integers("starts", starts), integers("ends", ends)
        which = range(len(firsts)) if axes is None else integers("axes", axes)
        strides = [1] * len(firsts) if steps is None else integers("steps", steps)
        if not len(firsts) == len(lasts) == len(which) == len(strides):
            raise error(f"starts {firsts}, ends {lasts}, axes {list(which)} and steps {strides} differ in length")
        if 0 in strides:
            raise error(f"steps is {strides}, but a step cannot be 0")
        kept: list[Shape] = [(0, size, 1) for size in x]
        for axis, start, end, step in zip(axis_indices(which, len(x)), firsts, lasts, strides):
            # Unlike Python, ONNX takes the first element when a backward slice starts before it.
            size = x[axis]
            least_end, most = (-1, size - 1) if step < 0 else (0, size)
            start = min_of(max_of(start + size if start < 0 else start, 0), most)
            end = min_of(max_of(end + size if end < 0 else end, least_end), most)
            count = -((start - end) // step)
            if count > 1:
                kept[axis] = (start, count, step)
            else:
                kept[axis] = (start, 1, 1) if count > 0 else (0, 0, 1)
        return kept

    def output_shape(self, x: Shape, *bounds: Array) -> Shape:
        return tuple([count for _, count, _ in self.ranges(x, *bounds)])

    def view(self, x: Array, *bounds: Array) -> Array:
        for axis, (first, count, step) in enumerate(self.ranges(x.shape, *bounds)):
            stop = first + count * step
            x = x[(slice(None),) * axis + (slice(first, stop if stop >= 0 else None, step),)]
        return x

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        shape = inputs[0].shape
        return shape == outputs[0].shape and all(step == 1 for *_, step in self.ranges(shape, *values(inputs[1:])))


class Repeating(Arranging):
    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        return inputs[0].size == outputs[0].size


@register("Expand")
class Expand(Repeating):
    value_inputs = (1,)

    def output_shape(self, x: Shape, shape: Array) -> Shape:
        sizes = integers("shape", shape)
        if any([size < 0 for size in sizes]):
            raise error(f"shape is {sizes}, but sizes cannot be negative")
        return broadcast([x, tuple(sizes)])

    def view(self, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, self.output_shape(x.shape, shape))


@register("Tile")
class Tile(Repeating):
    """Operands: the input and one count per axis; or, as in opset 1, the input, one count and its axis."""

    value_inputs = (1, 2)

    def counts(self, rank: int, repeats: Array, axis: Array | None = None) -> list[int]:
        if axis is None:
            counts = integers("repeats", repeats)
        else:
            counts = [1] * rank
            counts[axis_index(int(scalar("axis", axis)), rank)] = int(scalar("tiles", repeats))
        if len(counts) != rank or min(counts, default=0) < 0:
            raise error(f"repeats is {counts}, but needs a count of 0 or more for each of the input's {rank} axes")
        return counts

    def output_shape(self, x: Shape, *repeats: Array) -> Shape:
        return tuple([size * count for size, count in zip(x, self.counts(len(x), *repeats))])

    def view(self, x: Array, *repeats: Array) -> Array:
        shape = [size for pair in zip(self.counts(x.ndim, *repeats), x.shape) for size in pair]
        return np.broadcast_to(x[..., *(None, slice(None)) * x.ndim], shape)


class Blocks(Permuting):
    """Trades channels for blocks of pixels. In DCR mode a channel's index starts with the place in the block."""

    blocksize: Positive
    mode: Literal["DCR", "CRD"] = "DCR"

    def order(self, rank: int) -> Sequence[int]:
        """From (N, the channel's parts..., sizes...) to (N, C, size, block, size, block...)."""
        channel, block = (rank - 1, 1) if self.mode == "DCR" else (1, 2)
        return [0, channel, *[axis for i in range(rank - 2) for axis in (rank + i, block + i)]]


@register("DepthToSpace")
class DepthToSpace(Blocks):
    def output_shape(self, x: Shape) -> Shape:
        block = self.blocksize ** (len(x) - 2)
        if len(x) < 3 or x[1] % block:
            raise error(
                f"the input has shape {x}, but must be (N, C, H, W), "
                f"with channels that fill whole blocks of blocksize {self.blocksize}"
            )
        return x[0], x[1] // block, *[size * self.blocksize for size in x[2:]]

    def parts(self, x: Shape) -> Shape:
        block = [self.blocksize] * (len(x) - 2)
        channels = [x[1] // math.prod(block)]
        return x[0], *(block + channels if self.mode == "DCR" else channels + block), *x[2:]


@register("SpaceToDepth")
class SpaceToDepth(Blocks):
    def output_shape(self, x: Shape) -> Shape:
        if len(x) < 3 or any(size % self.blocksize for size in x[2:]):
            raise error(
                f"the input has shape {x}, but must be (N, C, H, W), with sizes that blocksize {self.blocksize} divides"
            )
        return x[0], x[1] * self.blocksize ** (len(x) - 2), *[size // self.blocksize for size in x[2:]]

    def parts(self, x: Shape) -> Shape:
        return *x[:2], *[part for size in x[2:] for part in (size // self.blocksize, self.blocksize)]

    def order(self, rank: int) -> Sequence[int]:
        return np.argsort(super().order(rank)).tolist()


@register("Split")
class Split(Layer):
    """Operands: the input, and optionally the parts' sizes. Without them, only the last part may be smaller."""

    num_outputs: Positive
    axis: int = 0
    flops_per_element = 0
    value_inputs = (1,)

    def sizes(self, total: int, split: Array | None) -> list[int]:
        count = self.num_outputs
        if split is None or not split.size:
            part = -(-total // count)
            if part * (count - 1) > total:
                raise error(f"axis {self.axis} has size {total}, which cannot be cut into {count} equal parts")
            return [part] * (count - 1) + [total - part * (count - 1)]
        sizes = integers("split", split.astype(np.int64))  # opset 1 gives them in the input's type
        if len(sizes) != count or min_of(sizes) < 0 or sum(sizes) != total:
            raise error(f"split is {sizes}, but must be {count} sizes that add up to the {total} of axis {self.axis}")
        return sizes

    def infer(self, x: TensorSpec, split: TensorSpec | None = None) -> list[TensorSpec]:
        shape = x.shape
        axis = axis_index(self.axis, x.rank)
        sizes = self.sizes(shape[axis], split and split.value)
        return [TensorSpec((*shape[:axis], size, *shape[axis + 1 :]), x.dtype) for size in sizes]

    def reference(self, x: Array, split: Array | None = None) -> list[Array]:
        before = (slice(None),) * (self.axis % x.ndim)
        sizes = self.sizes(x.shape[self.axis], split)
        return [x[*before, end - size : end] for size, end in zip(sizes, accumulate(sizes))]

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        return self.num_outputs == 1


@register("Concat")
class Concat(Layer):
    axis: int
    symbolic = True
    flops_per_element = 0

    def infer(self, first: TensorSpec, *others: TensorSpec) -> list[TensorSpec]:
        axis = axis_index(self.axis, first.rank)
        before = first.shape[:axis]
        total = first.shape[axis]
        after = first.shape[axis + 1 :]
        check_same_type(first, *others)
        for shape, _, _ in others:
            if len(shape) != first.rank or shape[:axis] != before or shape[axis + 1 :] != after:
                raise error(f"the operands have shapes {first.shape} and {shape}, but may differ on axis {axis} only")
            total += shape[axis]
        return [TensorSpec((*before, total, *after), first.dtype)]

    def reference(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        return inputs[0].shape == outputs[0].shape
