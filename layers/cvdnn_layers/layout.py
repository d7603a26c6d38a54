"""Channels last: a feature map (N, C, H, W) that lies in memory as (N, H, W, C).

The graph shows such a tensor as it lies, so the planner and elementwise layers need know nothing of layouts. Any other
layer that meets one is wrapped in `Relaid`, and goes on seeing its channels on axis 1.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec
from cvdnn_layers.expression import Primitives, Values
from cvdnn_layers.ops.elementwise import Elementwise
from cvdnn_layers.ops.movement import Concat, Transpose
from cvdnn_layers.ops.shape import Reshaping
from cvdnn_layers.substitutes import BiasedProduct

Item = TypeVar("Item")


def to_last(axes: Sequence[Item]) -> tuple[Item, ...]:
    """(n, c, h, w) becomes (n, h, w, c)."""
    return *axes[:1], *axes[2:], *axes[1:2]


def to_first(axes: Sequence[Item]) -> tuple[Item, ...]:
    """(n, h, w, c) becomes (n, c, h, w)."""
    return *axes[:1], *axes[1:][-1:], *axes[1:-1]


class Layout(NamedTuple):
    """Whether the maps that a layer reads, and those that it writes, lie channels last."""

    reads_last: bool = False
    writes_last: bool = False


def map_operands(layer: Layer, count: int) -> Sequence[int]:
    """Which of its operands are feature maps. The others, such as weights and bounds, have no layout."""
    if isinstance(layer, Concat):
        return range(count)
    return (1,) if isinstance(layer, BiasedProduct) else (0,)


class Relaid(Layer):
    """A layer, on maps of another layout. Around an Identity, it only changes the layout."""

    type = "Relaid"

    def __init__(self, inner: Layer, layout: Layout) -> None:
        self.inner = inner
        self.layout = layout
        self.params = inner.params
        self.value_inputs = inner.value_inputs
        self.shape_only = inner.shape_only
        self.takes_epilogue = inner.takes_epilogue
        self.signature = Relaid, inner.signature, layout

    def last_operands(self, count: int) -> Sequence[int]:
        return map_operands(self.inner, count) if self.layout.reads_last else ()

    def as_they_lie(self, inputs: Sequence[Any]) -> list[Any]:
        """Its operands' specs, from those of the inner layer's."""
        last = self.last_operands(len(inputs))
        return [TensorSpec(to_last(x.shape), x.dtype) if i in last else x for i, x in enumerate(inputs)]

    def _as_inner_sees(self, inputs: Sequence[Any]) -> list[Any]:
        last = self.last_operands(len(inputs))
        return [TensorSpec(to_first(x.shape), x.dtype) if i in last else x for i, x in enumerate(inputs)]

    def infer(self, *inputs: TensorSpec | None) -> Sequence[TensorSpec]:
        outputs = self.inner.infer(*self._as_inner_sees(inputs))
        if not self.layout.writes_last:
            return outputs
        return [TensorSpec(to_last(y.shape), y.dtype) for y in outputs]

    def reference(self, *inputs: Any) -> list[Array]:
        last = self.last_operands(len(inputs))
        planar = [x.transpose(to_first(range(x.ndim))) if i in last else x for i, x in enumerate(inputs)]
        outputs = self.inner.evaluate(*planar)
        return [np.transpose(y, to_last(range(y.ndim))) for y in outputs] if self.layout.writes_last else outputs

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        x = self._as_inner_sees(inputs)[0]
        y = outputs[0]
        if isinstance(self.inner, Transpose):
            order = self.inner.order(x.rank)
            source = to_last(range(x.rank)) if self.layout.reads_last else range(x.rank)
            target = to_last(order) if self.layout.writes_last else order
            return tuple(source) == tuple(target)
        if not isinstance(self.inner, Reshaping) and self.inner.type != "Identity":
            return False
        y_shape = to_first(y.shape) if self.layout.writes_last else y.shape
        if all(self.layout) and x.shape[:2] == y_shape[:2]:  # only the pixels' axes change
            return True
        sides = (x.shape, self.layout.reads_last), (y_shape, self.layout.writes_last)
        return all([_lies_alike_either_way(shape) for shape, is_last in sides if is_last])


class MultiplyAdd(Elementwise):
    """A Scale, whose operands broadcast like any others."""

    type = "Scale"

    def formula(self, m: Primitives, x: Values, scale: Values, shift: Values) -> Values:
        return x * scale + shift


def _lies_alike_either_way(shape: Sequence[int]) -> bool:
    return all([size == 1 for size in shape[2:]]) or shape[1] == 1
