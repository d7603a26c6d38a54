"""Convolution and Deconvolution: which way to run one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, TensorSpec
from cvdnn_layers.cpu.cost import FAR_BYTES_PER_CYCLE
from cvdnn_layers.cpu.gemm import Product, launch_convolution, launch_matrices, transposition
from cvdnn_layers.cpu.launch import (
    Launch,
    Work,
    address,
    cut_rows,
    flat,
    indices_of,
    kinds_of,
    map_strides,
    merge_axes,
    padded,
    strides_of,
)
from cvdnn_layers.cpu.schemes import phases_of, schemes_for
from cvdnn_layers.cpu.windows import in_range, slide_window
from cvdnn_layers.fused import Epilogue
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.kernels import boxes
from cvdnn_layers.kernels.overlap import overlap
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.lowering import Lowering, Step
from cvdnn_layers.symbolic import opaque

MOST_TABLE_ENTRIES = 1 << 17  # taps or phases; the reference takes anything larger
MOST_PRODUCTS = 1 << 24  # floats between the two steps of an overlap-add


def convolution(work: Work) -> Lowering | None:
    layer, (x, weights, bias, *_) = work.head, work.given
    axes = layer.axes(x.shape, weights.shape)
    if bias:
        work = work._replace(epilogue=work.epilogue.after_adding(2, (1, bias.size, *[1] * len(axes))))
    entries = math.prod([axis.kernel * (axis.stride if layer.transposed else 1) for axis in axes])
    if not in_range(axes) or entries > MOST_TABLE_ENTRIES:
        return None
    if layer.group == x.shape[1] > 1 and not layer.transposed and (depthwise := slide_window(work, "weigh", axes)):
        return depthwise
    one_window = all([_is_one_window(axis, layer.transposed) for axis in axes])
    if one_window and layer.group == 1 and sum([axis.out > 1 for axis in axes]) < 3:
        return _over_the_batch(work)
    axes = padded(axes, 3, UNIT_AXIS)
    ways = [_on_the_grid(work, axes, work.output.shape[1], work.epilogue, work.result)]
    # Only overlapping taps make the output's side the costlier one.
    if layer.transposed and any([axis.kernel > axis.stride for axis in axes]) and (other := _overlap_add(work, axes)):
        ways.append(other)
    return min(ways, key=cycles_of)


def cycles_of(lowering: Lowering) -> float:
    return sum([step.kernel.cycles for step in lowering.steps])


def _is_one_window(axis: Axis, transposed: bool) -> bool:
    """Whether one side is a single pixel, and the other exactly the kernel."""
    single, window = (axis.size, axis.out) if transposed else (axis.out, axis.size)
    return single == 1 and window == axis.kernel == axis.span and not axis.begin


def _over_the_batch(work: Work) -> Lowering:
    """With one window, the batch is the tile's rows and the weights are its image."""
    (x, weights, *_), output, epilogue = work.inputs, work.output, work.epilogue
    views = [strides_of(shape) for _, shape in epilogue.operands]
    shape, merged = merge_axes(output.shape[1:], [own[1:] for own in views])
    strides = [[0, 0, own[0], *padded(inner, 3)] for own, inner in zip(views, merged)]
    batch, shape = x.shape[0], padded(shape, 3, 1)
    x_strides, w_strides = (0, 0, output.size // batch), (0, 0, x.size // batch, 1)
    p = Product(1, 1, x.size // batch, batch, shape, shape, x_strides, w_strides, epilogue.expression, strides)
    image = 1 if work.head.transposed else transposition(1, weights)
    return Lowering(
        "gemm over the batch", [Step(launch_matrices(work.chooser, p), (image, 0, work.result, *indices_of(epilogue)))]
    )


def _on_the_grid(work: Work, axes: Sequence[Axis], all_outputs: int, epilogue: Epilogue, result: int) -> Lowering:
    x, groups, transposed = work.inputs[0], work.head.group, work.head.transposed
    batch, channels, outputs = x.shape[0], x.shape[1] // groups, all_outputs // groups
    strides = map_strides(epilogue, outputs)
    # Rows should be long: an axis of one pixel goes first, and a pointwise layer's axes become one.
    if all([axis.kernel == axis.stride == 1 and axis.size == axis.out and not axis.begin for axis in axes]):
        sizes, inner = merge_axes([axis.out for axis in axes], [own[3:] for own in strides])
        axes = [Axis(size, size, 1, 1, 1, 0, 0) for size in padded(sizes, 3, 1)]
    else:
        order = sorted(
            range(3), key=lambda i: (axes[i].size, axes[i].out, axes[i].kernel, axes[i].begin) != (1, 1, 1, 0)
        )
        axes, inner = [axes[i] for i in order], [[own[3 + i] for i in order] for own in strides]
    strides = [own[:3] + padded(rest, 3) for own, rest in zip(strides, inner)]
    sizes, outs, kernel, *_ = map(list, zip(*axes))
    pixels, taps = math.prod(sizes), math.prod(kernel)
    x_strides = x.size // batch, channels * pixels, pixels
    w_strides = 0, channels * outputs * taps, *((taps, outputs * taps) if transposed else (channels * taps, taps))
    p = Product(batch, groups, channels, outputs, sizes, outs, x_strides, w_strides, epilogue.expression, strides)
    name, launch, packed = launch_convolution(work.chooser, p, tuple([schemes_for(axis, transposed) for axis in axes]))
    return Lowering(name, [Step(launch, (0, packed or 1, result, *indices_of(epilogue)))])


def _overlap_add(work: Work, axes: Sequence[Axis]) -> Lowering | None:
    """Multiply every pixel by every tap in one pointwise GEMM, and then add the products up.

    Nothing is staged and no padding is multiplied, which wins with many channels in, few out, or a tiny map.
    """
    (d, h, w), (batch, outputs), epilogue = axes, work.output.shape[:2], work.epilogue
    taps = d.kernel * h.kernel * w.kernel
    products = TensorSpec((batch, outputs * taps, d.size, h.size, w.size), FLOAT32)
    if products.size > MOST_PRODUCTS:
        return None
    pixels = [Axis(axis.size, axis.size, 1, 1, 1, 0, 0) for axis in axes]
    (multiply,) = _on_the_grid(work, pixels, outputs * taps, Epilogue(), work.result + 1).steps
    tables = [_tap_table(axis.kernel, axis.stride, axis.dilation, axis.begin) for axis in axes]
    order = np.arange(w.stride * LANES, dtype=np.int32).reshape(w.stride, LANES).T.copy()
    per_run = taps / (d.stride * h.stride) * 5 + w.kernel * 12 + w.stride * 10 + min(w.out, w.stride * LANES) * 3 + 60
    *tasks, count, cycles = cut_rows(batch * outputs * d.out * h.out, w.out, per_run, w.stride * LANES)
    described = [(axis.size, axis.out, axis.kernel, axis.stride, address(own)) for axis, own in zip(axes, tables)]
    strides = map_strides(epilogue)
    arguments = *tasks, outputs, address(order), *flat(described), *flat(strides)
    cycles += products.nbytes / FAR_BYTES_PER_CYCLE / 2
    scratch = 4 * (boxes.HEADER + order.size)
    add = Launch.of(
        overlap, (epilogue.expression, kinds_of(strides)), arguments, count, cycles, scratch, (tables, order)
    )
    steps = multiply, Step(add, (work.result + 1, work.result, *indices_of(epilogue)))
    return Lowering("gemm, then overlap-add", steps, [products])


@opaque
@lru_cache(512)
def _tap_table(kernel: int, stride: int, dilation: int, begin: int) -> Array:
    phases = phases_of(range(kernel), stride, dilation, begin, True)
    starts = accumulate([2 * len(phase) for phase in phases], initial=stride + 1)
    return np.array([*starts, *flat(map(flat, phases))], np.int64)
