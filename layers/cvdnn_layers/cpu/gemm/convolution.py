"""Convolution and Deconvolution on planar maps, with pixels along the vectors."""

import math
from collections.abc import Sequence
from contextlib import suppress

from cvdnn_layers.cpu.epilogue import Ending, map_strides
from cvdnn_layers.cpu.formats import roundings
from cvdnn_layers.cpu.gemm import packing
from cvdnn_layers.cpu.gemm.arguments import GemmShape, launch_convolution, launch_matrices
from cvdnn_layers.cpu.gemm.axis import algorithms_for
from cvdnn_layers.cpu.gemm.choice import Candidates
from cvdnn_layers.cpu.gemm.task import InputStrides, WeightStrides
from cvdnn_layers.cpu.launch import Tensors
from cvdnn_layers.cpu.registry import Work
from cvdnn_layers.cpu.tensors import Packed, Way, step
from cvdnn_layers.cpu.views import merge_axes, padded, strides_of
from cvdnn_layers.cpu.window import check_range, sliding_window
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.convolution import Convolution

MAX_TABLE_ENTRIES = 1 << 20  # taps or phases


def convolution(work: Work[Convolution]) -> Way:
    """Its bias is in the epilogue already."""
    layer = work.layer
    x = work.input()
    axes: Sequence[Axis] = layer.axes(x.shape, work.input(1).shape)
    check_axes(axes, layer.transposed)
    if layer.group == x.shape[1] > 1 and not layer.transposed:
        with suppress(Declined):
            return sliding_window(work, "weigh", axes)
    one_window = all([_is_one_window(axis, layer.transposed) for axis in axes])
    if one_window and layer.group == 1 and sum([axis.out > 1 for axis in axes]) < 3:
        return _over_the_batch(work)
    return on_the_grid(work, padded(axes, 3, UNIT_AXIS))


def check_axes(axes: Sequence[Axis], transposed: bool) -> None:
    check_range(axes)
    entries = [max(axis.kernel, axis.stride) if transposed else axis.kernel for axis in axes]
    if math.prod(entries) > MAX_TABLE_ENTRIES:
        raise Declined(f"it has more than {MAX_TABLE_ENTRIES:,} taps or phases")


def _is_one_window(axis: Axis, transposed: bool) -> bool:
    """Whether one side is a single pixel, and the other exactly the kernel."""
    single, window = (axis.size, axis.out) if transposed else (axis.out, axis.size)
    return single == 1 and window == axis.kernel == axis.span and not axis.begin


def _over_the_batch(work: Work[Convolution]) -> Way:
    """With one window, the batch is the tile's rows and the weights are its image."""
    x, weights = work.given[:2]
    batch = x.shape[0]
    plain = [strides_of(operand.shape) for operand in work.epilogue.operands]
    sizes, merged = merge_axes(work.output.shape[1:], [steps[1:] for steps in plain])
    strides = [[0, 0, steps[0], *padded(inner, 3, 0)] for steps, inner in zip(plain, merged)]
    shape = GemmShape(
        batch=1,
        groups=1,
        channels=x.size // batch,
        outputs=batch,
        sizes=padded(sizes, 3, 1),
        outs=padded(sizes, 3, 1),
        x=InputStrides(n=0, group=0, channel=work.output.size // batch),
        weights=WeightStrides(n=0, group=0, row=x.size // batch, column=1),
        ending=Ending.of(work, strides),
        strides=strides,
    )
    image = weights if work.layer.transposed else Packed(packing.transposed(weights.spec), weights)
    tensors = Tensors(x=image, y=work.output, weights=x, epilogue=work.epilogue.operands)
    return Way("gemm over the batch", [step(launch_matrices(shape, work.options), tensors)])


def _with_long_rows(axes: Sequence[Axis], strides: Sequence[Sequence[int]]) -> tuple[list[Axis], list[list[int]]]:
    """An axis of one pixel goes first, and a pointwise layer's axes become one. The operands' strides follow."""
    if all([axis.kernel == axis.stride == 1 and axis.size == axis.out and not axis.begin for axis in axes]):
        sizes, merged = merge_axes([axis.out for axis in axes], strides)
        return [Axis(size, size, 1, 1, 1, 0, 0) for size in padded(sizes, 3, 1)], [padded(x, 3, 0) for x in merged]
    is_long = [(axis.size, axis.out, axis.kernel, axis.begin) != (1, 1, 1, 0) for axis in axes]
    order = sorted(range(3), key=is_long.__getitem__)
    return [axes[i] for i in order], [[steps[i] for i in order] for steps in strides]


def grid_shape(work: Work[Convolution], axes: Sequence[Axis]) -> tuple[GemmShape, Candidates]:
    x = work.input()
    batch = x.shape[0]
    groups = work.layer.group
    channels, outputs = x.shape[1] // groups, work.output.shape[1] // groups
    strides = map_strides(work.epilogue, outputs)
    axes, inner = _with_long_rows(axes, [steps[3:] for steps in strides])
    strides = [steps[:3] + rest for steps, rest in zip(strides, inner)]
    pixels = math.prod([axis.size for axis in axes])
    taps = math.prod([axis.kernel for axis in axes])
    row, column = (taps, outputs * taps) if work.layer.transposed else (channels * taps, taps)
    shape = GemmShape(
        batch,
        groups,
        channels,
        outputs,
        sizes=[axis.size for axis in axes],
        outs=[axis.out for axis in axes],
        x=InputStrides(n=x.size // batch, group=channels * pixels, channel=pixels),
        weights=WeightStrides(n=0, group=channels * outputs * taps, row=row, column=column),
        ending=Ending.of(work, strides),
        strides=strides,
    )
    return shape, tuple([algorithms_for(axis, work.layer.transposed) for axis in axes])


def on_the_grid(work: Work[Convolution], axes: Sequence[Axis]) -> Way:
    shape, candidates = grid_shape(work, axes)
    if work.options.rounding and work.layer.facts.trained_weights and (offers := roundings(shape.channels)):
        shape = shape._replace(format=offers[0])
    options = work.options._replace(winograd=False) if work.layer.facts.designed_weights else work.options
    name, kernel, packer = launch_convolution(shape, candidates, options)
    tensors = Tensors(work.input(0), work.output, Packed(packer, work.input(1)), work.epilogue.operands)
    return Way(name, [step(kernel, tensors)])
