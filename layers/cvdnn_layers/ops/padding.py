"""Pad."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec, error, register
from cvdnn_layers.ops.operands import OptionalSpec, axis_indices, integers, scalar, specs_of

Widths = list[tuple[int, int]]


@register("Pad")
class Pad(Layer):
    """Operands: the input, pads, and optionally the fill value and axes. Negative pads crop, before any padding."""

    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"
    value_inputs = (1, 2, 3)
    flops_per_element = 0

    def widths(self, x: TensorSpec, pads: TensorSpec, _: OptionalSpec = None, axes: OptionalSpec = None) -> Widths:
        """What each axis gains at its start and at its end."""
        which = axis_indices(integers("axes", axes.value), x.rank) if axes else range(x.rank)
        given = integers("pads", pads.value.ravel())
        widths = [(0, 0)] * x.rank
        if len(given) != 2 * len(which):
            raise error(f"pads is {given}, but {len(which)} axes need {2 * len(which)} values")
        for axis, begin, end in zip(which, given, given[len(which) :]):
            widths[axis] = (begin, end)
            size = x.shape[axis]
            if size + begin + end < 0:
                raise error(f"pads is {given}, which cuts more than the {size} elements of axis {axis}")
            if self.mode != "constant" and size + min(begin, 0) + min(end, 0) < 1 <= size + begin + end:
                raise error(f"pads is {given}, but mode {self.mode} has nothing to repeat on axis {axis} of {x.shape}")
        return widths

    def fill(self, x: TensorSpec, pads: OptionalSpec = None, value: OptionalSpec = None, *_: OptionalSpec) -> Array:
        """The fill value, as a scalar of the input's type."""
        if not value or not value.size:
            return np.zeros((), x.dtype)
        return np.array(scalar("constant_value", value.value)).astype(x.dtype)

    def _source(self, size: int, begin: int, end: int) -> Array:
        """Along one axis, the input index of each output index. Not for mode constant."""
        first = max(-begin, 0)
        kept = size + min(begin, 0) + min(end, 0)
        index = np.arange(size + begin + end) - max(begin, 0)
        if self.mode == "edge" or kept <= 1:
            return first + index.clip(0, kept - 1)
        if self.mode == "wrap":
            return first + index % kept
        return first + kept - 1 - abs(index % (2 * kept - 2) - (kept - 1))

    def infer(self, x: TensorSpec, pads: TensorSpec, *others: OptionalSpec) -> list[TensorSpec]:
        self.fill(x, pads, *others)
        shape = [size + begin + end for size, (begin, end) in zip(x.shape, self.widths(x, pads, *others))]
        return [TensorSpec(tuple(shape), x.dtype)]

    def reference(self, x: Array, *others: Array | None) -> Array:
        specs = specs_of(x, *others)
        widths = self.widths(*specs)
        shape = [size + begin + end for size, (begin, end) in zip(x.shape, widths)]
        if self.mode == "constant" or 0 in shape:
            y = np.full(shape, self.fill(*specs))
            kept = x[tuple(slice(max(-b, 0), max(size + min(e, 0), 0)) for size, (b, e) in zip(x.shape, widths))]
            y[tuple(slice(max(b, 0), max(b, 0) + size) for size, (b, _) in zip(kept.shape, widths))] = kept
            return y
        for axis in sorted(range(x.ndim), key=lambda axis: sum(widths[axis])):  # crops first, to stay small
            if any(widths[axis]):
                x = x.take(self._source(x.shape[axis], *widths[axis]), axis)
        return x

    def is_view(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
        return not inputs[1].value.any()
