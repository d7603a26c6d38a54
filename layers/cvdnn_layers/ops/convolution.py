"""Convolution, Deconvolution and Col2Im."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import ClassVar

import numpy as np

from cvdnn_layers.base import Array, Layer, Shape, TensorSpec, error, register
from cvdnn_layers.geometry import SLIDING_KEYS, TRANSPOSED_KEYS, Axis, Geometry
from cvdnn_layers.ops.indexing import Places
from cvdnn_layers.ops.operands import integers
from cvdnn_layers.ops.summation import accumulator, matmul


class Windowed(Layer):
    """A layer with a kernel, strides, dilations and pads, under OpenCV's names."""

    keys = SLIDING_KEYS

    @cached_property
    def geometry(self) -> Callable[[int], Geometry]:
        """The dict as tuples, for an input with so many spatial axes."""
        return cache(partial(Geometry.from_params, self.params))


@register("Convolution")
class Convolution(Windowed):
    """Operands: the input (N, C, ...), the weights (M, C/group, ...) and optionally the bias (M)."""

    group: int = 1
    num_output: int | None = None
    bias_term: bool | None = None
    transposed: ClassVar[bool] = False
    takes_epilogue = True

    def axes(self, x: Shape, weights: Shape) -> tuple[Axis, ...]:
        geometry = self.geometry(len(x) - 2)
        return (geometry.transposed if self.transposed else geometry.sliding)(x[2:], weights[2:])

    def channels(self, weights: Shape) -> tuple[int, int]:
        """The input and output channels that these weights stand for."""
        return (weights[0], weights[1] * self.group) if self.transposed else (weights[1] * self.group, weights[0])

    def infer(self, x: TensorSpec, weights: TensorSpec, bias: TensorSpec | None = None) -> list[TensorSpec]:
        if x.rank != weights.rank or x.rank < 3:
            shapes = f"the input has shape {x.shape} and the weights {weights.shape}"
            raise error(f"{shapes}, but both need one rank, 3 to 5")
        if x.dtype.kind in "biu" or any(spec.dtype != x.dtype for spec in (weights, bias) if spec):
            types = ", ".join(str(spec.dtype) for spec in (x, weights, bias) if spec)
            raise error(f"the operands are {types}, but must share one floating-point type")
        if not isinstance(self.group, int | np.integer) or self.group < 1 or weights.shape[0] % self.group:
            channels = f"{weights.shape[0]} {'input' if self.transposed else 'output'} channels"
            raise error(f"group is {self.group}, but must be positive and divide the {channels}")
        inputs, outputs = self.channels(weights.shape)
        if x.shape[1] != inputs:
            raise error(
                f"the input {x.shape} has {x.shape[1]} channels, but weights of shape {weights.shape} "
                f"with group {self.group} need {inputs} channels"
            )
        if self.num_output not in (None, outputs):
            raise error(f"num_output is {self.num_output}, but the weights {weights.shape} give {outputs} channels")
        if self.bias_term is not None and bool(self.bias_term) != (bias is not None):
            raise error(f"bias_term is {self.bias_term}, but a bias is {'given' if bias else 'missing'}")
        if bias and (bias.size != outputs or max(bias.shape, default=1) != outputs):  # OpenCV keeps it as (M, 1)
            raise error(
                f"the bias has shape {bias.shape}, but needs one value per output channel, and there are {outputs}"
            )
        return [TensorSpec((x.shape[0], outputs, *[axis.out for axis in self.axes(x.shape, weights.shape)]), x.dtype)]

    def reference(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        axes = self.axes(x.shape, weights.shape)
        _, outputs = self.channels(weights.shape)
        wide = np.promote_types(x.dtype, np.float32)
        batch = len(x)
        source = x.astype(wide, copy=False).reshape(batch, self.group, x.shape[1] // self.group, *x.shape[2:])
        grouped = weights.astype(wide, copy=False).reshape(self.group, len(weights) // self.group, *weights.shape[1:])
        terms = math.prod([-(-axis.kernel // axis.stride) if self.transposed else axis.kernel for axis in axes])
        y = np.zeros((batch, self.group, outputs // self.group, *[axis.out for axis in axes]), accumulator(wide, terms))
        for tap, dense, strided in _taps(axes, self.transposed):
            reads, writes = (dense, strided) if self.transposed else (strided, dense)
            matrix = grouped[tap]
            pixels = source[reads]
            flat = pixels.reshape(*pixels.shape[:3], np.prod(pixels.shape[3:]))
            product = matmul(matrix.mT if self.transposed else matrix, flat)
            y[writes] += product.reshape(y.shape[:3] + pixels.shape[3:])
        y = y.reshape(batch, outputs, *y.shape[3:])
        return (y if bias is None else y + bias.reshape(-1, *[1] * len(axes))).astype(x.dtype, copy=False)

    def flops(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> int:
        weights = inputs[1]
        dense = inputs[0] if self.transposed else outputs[0]
        return 2 * dense.size * weights.size // max(weights.shape[0], 1)


@register("Deconvolution")
class Deconvolution(Convolution):
    """ONNX's ConvTranspose. The weights are (C, M/group, ...), not flipped."""

    keys = TRANSPOSED_KEYS
    transposed = True


@register("Col2Im")
class Col2Im(Windowed):
    """Adds up overlapping blocks. Operands: the blocks (N, C * taps, count), the image's size and a block's."""

    value_inputs = (1, 2)

    def axes(self, image: Array, block: Array) -> tuple[Axis, ...]:
        sizes = integers("image_shape", image)
        kernel = integers("block_shape", block)
        if len(sizes) != len(kernel) or not 1 <= len(sizes) <= 3:
            raise error(f"image_shape is {sizes} and block_shape {kernel}, but both need one length, 1 to 3")
        return self.geometry(len(sizes)).sliding(tuple(sizes), tuple(kernel))

    def infer(self, x: TensorSpec, image: TensorSpec, block: TensorSpec) -> list[TensorSpec]:
        sizes, places, kernel, *_ = zip(*self.axes(image.value, block.value))
        taps = math.prod(kernel)
        count = math.prod(places)
        if x.rank != 3 or x.shape[1] % taps or x.shape[2] != count:
            raise error(f"the input has shape {x.shape}, but these blocks need (N, C * {taps}, {count})")
        return [TensorSpec((x.shape[0], x.shape[1] // taps, *sizes), x.dtype)]

    def reference(self, x: Array, image: Array, block: Array) -> Array:
        axes = self.axes(image, block)
        sizes, places, kernel, *_ = zip(*axes)
        y = np.zeros((len(x), x.shape[1] // math.prod(kernel), *sizes), accumulator(x.dtype, math.prod(kernel)))
        if x.size:
            blocks = x.reshape(*y.shape[:2], *kernel, *places)
            for tap, dense, strided in _taps(axes, transposed=False):
                y[strided] += blocks[:, :, *tap[1:]][dense]
        return y.astype(x.dtype, copy=False)


def _taps(axes: Sequence[Axis], transposed: bool) -> Iterator[list[Places]]:
    """For each tap: its index in the weights, and the pixels that it joins, on the dense side and the strided one."""

    def along(axis: Axis) -> Iterator[tuple[int, slice, slice]]:
        for tap in range(axis.kernel):
            if reach := axis.reach(tap, transposed):
                first = reach.start * axis.stride + tap * axis.dilation - axis.begin
                yield tap, slice(reach.start, reach.stop), slice(first, first + len(reach) * axis.stride, axis.stride)

    for per_axis in itertools.product(*map(along, axes)):
        yield [(..., *index) for index in zip(*per_axis)]
