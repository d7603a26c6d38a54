"""Layers that read or change a shape, and move no element."""

import math
from collections.abc import Sequence
from typing import Any

from cvdnn_layers.base import Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.ops.operands import INT64, Flag, axis_index, axis_indices, integers, values
from cvdnn_layers.symbolic import array_of


class Arranging(Layer):
    """The output holds elements of the first operand. The values of the others say which, and in what shape."""

    symbolic = True  # no subclass looks at an element
    flops_per_element = 0

    def output_shape(self, *operands: Any, **_: Any) -> Shape:
        """From the first operand's shape and the others' values."""
        raise NotImplementedError

    def view(self, *operands: Any, **_: Any) -> Array:
        """A view of the first operand, of any rank, whose C-order copy is the output. It reads no element."""
        return operands[0]

    def infer(self, x: TensorSpec, *others: TensorSpec | None) -> list[TensorSpec]:
        return [TensorSpec(self.output_shape(x.shape, *values(others)), x.dtype)]

    def reference(self, x: Array, *others: Array | None) -> Array:
        return self.view(x, *others).reshape(self.output_shape(x.shape, *others))


class Reshaping(Arranging):
    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        return True


@register("Reshape")
class Reshape(Reshaping):
    allowzero: Flag = 0
    value_inputs = (1,)

    def output_shape(self, x: Shape, shape: Array) -> Shape:
        sizes = asked = integers("shape", shape)
        if 0 in asked and not self.allowzero:
            if 0 in asked[len(x) :]:
                raise error(f"shape is {asked}, but a 0 copies a size of the input, which has only {len(x)} axes")
            sizes = [size or x[axis] for axis, size in enumerate(asked)]
        if asked.count(-1) > 1 or any([size < -1 for size in asked]):
            raise error(f"shape is {asked}, but its only negative value may be a single -1")
        count = math.prod(x)
        if -1 in asked:
            rest, total = -math.prod(sizes), count
            if not rest and not self.allowzero:  # an empty batch that is copied cancels out
                rest, total = -math.prod(filter(None, sizes)), math.prod(filter(None, x))
            if rest:
                sizes = [total // rest if size == -1 else size for size in sizes]
        if math.prod(sizes) != count or -1 in sizes:
            raise error(f"the input {x} has {count} elements, which do not fit the shape {asked}")
        return tuple(sizes)


@register("Flatten")
class Flatten(Reshaping):
    axis: int = 1

    def output_shape(self, x: Shape) -> Shape:
        axis = self.axis if self.axis == len(x) else axis_index(self.axis, len(x))
        return math.prod(x[:axis]), math.prod(x[axis:])


@register("Squeeze")
class Squeeze(Reshaping):
    value_inputs = (1,)

    def output_shape(self, x: Shape, axes: Array | None = None) -> Shape:
        if axes is None or not axes.size:
            return tuple([size for size in x if size != 1])
        dropped = {axis_index(axis, len(x)) for axis in integers("axes", axes)}
        if any(x[axis] != 1 for axis in dropped):
            raise error(f"axes is {axes.tolist()} and the input has shape {x}, but only an axis of size 1 can go")
        return tuple([size for axis, size in enumerate(x) if axis not in dropped])


@register("Unsqueeze")
class Unsqueeze(Reshaping):
    value_inputs = (1,)

    def output_shape(self, x: Shape, axes: Array) -> Shape:
        sizes = list(x)
        for axis in sorted(axis_indices(integers("axes", axes), len(x) + axes.size)):
            sizes.insert(axis, 1)
        return tuple(sizes)


@register("Size")
class Size(Layer):
    shape_only = True
    flops_per_element = 0

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        value = self.reference(x)
        return [TensorSpec(value.shape, INT64, value)]

    def reference(self, x: Array | TensorSpec) -> Array:
        return array_of([x.size], INT64).reshape(())


@register("Shape")
class ShapeOf(Size):
    start: int = 0
    end: int | None = None

    def reference(self, x: Array | TensorSpec) -> Array:
        return array_of(x.shape[self.start : self.end], INT64)
