"""The epilogue of a kernel that sees its output as matrices, and stores a *column* of vectors at a time.

Channels last, a vector holds some channels, and the column runs down the pixels. A bias is then the same all the way
down, so it is loaded once, and so is whatever the epilogue computes from such operands alone. For a planar output,
pixels and channels change places.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cvdnn_layers.cpu.registry import BoundEpilogue
from cvdnn_layers.cpu.tensors import Tensor
from cvdnn_layers.cpu.views import merge_axes, padded, strides_of
from cvdnn_layers.expression import Expression
from cvdnn_layers.jit.bytes import BYTES
from cvdnn_layers.jit.ir import INDICES, Int, Pointer, Value, max_, min_
from cvdnn_layers.jit.math import evaluate
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.vectors import Mask, load, load_splat, prefetch, store
from cvdnn_layers.layout import to_first
from cvdnn_layers.lowering import Declined

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


class MatrixStrides(NamedTuple):
    """Of the output or an operand. Along a vector, the stride is 1 or 0."""

    image: int
    down: int


class MatrixOperand(NamedTuple):
    dtype: np.dtype
    varies_along: bool  # a vector
    varies_down: bool  # a column


class MatrixEnding(NamedTuple):
    """The part of a kernel's variant that the epilogue decides."""

    expression: Expression
    operands: tuple[MatrixOperand, ...]
    dtype: np.dtype
    is_planar: bool  # its vectors hold pixels


class OutputMatrices(NamedTuple):
    """An output as so many `images` of pixels by channels. A batch is one image, if every operand allows it."""

    images: int
    pixels: int
    ending: MatrixEnding
    strides: Sequence[MatrixStrides]  # the output's, and then each operand's

    @classmethod
    def of(cls, output: Tensor, epilogue: BoundEpilogue, channels_last: bool) -> OutputMatrices:
        """The shapes are as the tensors lie. Those of a matrix product count as channels last."""
        order = to_first(range(output.rank)) if channels_last else range(output.rank)
        channel_axis = order[1]
        views = [strides_of(x.shape) for x in (output, *epilogue.operands)]
        others = [axis for axis in range(output.rank) if axis != channel_axis]
        sizes, merged = merge_axes([output.shape[i] for i in others], [[view[i] for i in others] for view in views])
        if len(sizes) > 2:
            raise Declined("an operand of its epilogue varies along only some axes of the map")
        images, pixels = padded(sizes, 2, 1)
        is_planar = not channels_last and views[0][channel_axis] > 1
        strides = []
        operands = []
        for x, view, steps in zip((output, *epilogue.operands), views, merged):
            by_image, by_pixel = padded(steps, 2, 0)
            along, down = (by_pixel, view[channel_axis]) if is_planar else (view[channel_axis], by_pixel)
            if along > 1:
                raise Declined("an operand of its epilogue does not lie as the output does")
            strides.append(MatrixStrides(by_image, down))
            operands.append(MatrixOperand(x.dtype, bool(along == 1), bool(down != 0)))
        ending = MatrixEnding(epilogue.expression, tuple(operands[1:]), output.dtype, bool(is_planar))
        return cls(images, pixels, ending, strides)


class _Saturation(NamedTuple):
    """The end of an expression that rounds to bytes: min(max(zero + rint(steps), low), high). Terms go by index."""

    steps: int
    zero: int
    low: float
    high: float

    @classmethod
    def of(cls, ending: MatrixEnding) -> _Saturation | None:
        terms = ending.expression
        if ending.dtype not in (np.int8, np.uint8) or terms[-1][0] != "minimum":
            return None
        raised, high = terms[terms[-1][1]], terms[terms[-1][2]]
        if raised[0] != "maximum" or high[0] != "constant":
            return None
        shifted, low = terms[raised[1]], terms[raised[2]]
        if shifted[0] != "add" or low[0] != "constant":
            return None
        for zero, rounded in shifted[1:], shifted[:0:-1]:
            is_a_byte = terms[zero][0] == "input" and ending.operands[terms[zero][1] - 1].dtype == ending.dtype
            if is_a_byte and terms[zero][1] > 0 and terms[rounded][0] == "rint":
                return cls(terms[rounded][1], zero, low[1], high[1])
        return None

    def bytes_of(self, expression: Expression, inputs: Sequence[Value]) -> Value:
        """Clamped first, the steps are small enough for one addition to round them and to make integers of them."""
        steps = evaluate(expression[: self.steps + 1], inputs)
        zero = inputs[expression[self.zero][1]]
        clamped = min_(self.high - zero, max_(self.low - zero, steps))
        integers = (clamped + _ROUNDER).cast("bitcast", INDICES) + zero.cast("fptosi", INDICES)
        return integers.cast("trunc", BYTES)


Column = Callable[[Int, Value], None]  # stores the head's result, so many steps down


class MatrixFinisher:
    """A MatrixEnding within a kernel, for one image."""

    def __init__(
        self, ending: MatrixEnding, y: Int, operands: Rows[int], strides: Rows[MatrixStrides], image: Int
    ) -> None:
        self._ending = ending
        self._saturation = _Saturation.of(ending)
        self._strides = [strides[i] for i in range(1 + len(ending.operands))]
        stored_as = "void8" if self._saturation else ending.dtype.name
        starts = [tensor(y, stored_as), *[tensor(operands[i], x.dtype.name) for i, x in enumerate(ending.operands)]]
        self._starts = [start + image * steps.image for start, steps in zip(starts, self._strides)]

    def column(self, top: Int, left: Int, mask: Mask = None) -> Column:
        """The vectors at `left`, from `top` down."""
        target = self._starts[0] + (top * self._strides[0].down + left)
        readers = [self._reader(i, top, left, mask) for i in range(len(self._ending.operands))]

        def finish(down: Int, head: Value) -> None:
            inputs = [head, *[read(down) for read in readers]]
            if self._saturation:
                value = self._saturation.bytes_of(self._ending.expression, inputs)
            else:
                value = evaluate(self._ending.expression, inputs)
            store(target + down * self._strides[0].down, value, mask)

        return finish

    def prefetch(self, down: Int, left: Int) -> None:
        """The line of the output that will be stored there."""
        prefetch(self._starts[0] + (down * self._strides[0].down + left), write=True)

    def _reader(self, index: int, top: Int, left: Int, mask: Mask) -> Callable[[Int], Value]:
        operand = self._ending.operands[index]
        start = self._starts[1 + index]
        pitch = self._strides[1 + index].down

        def read(row: Pointer) -> Value:
            return load(row + left, mask) if operand.varies_along else load_splat(row)

        if operand.varies_down:
            return lambda down: read(start + (top + down) * pitch)
        value = read(start)
        return lambda down: value
