"""Convolution and Deconvolution: which way to run one."""

import math
import operator
from collections.abc import Sequence
from contextlib import suppress

from cvdnn_layers.base import FLOAT32, TensorSpec
from cvdnn_layers.cpu.epilogue import Ending, map_strides
from cvdnn_layers.cpu.gemm import packing
from cvdnn_layers.cpu.gemm.arguments import GemmShape, launch_convolution, launch_matrices
from cvdnn_layers.cpu.gemm.axis import algorithms_for
from cvdnn_layers.cpu.gemm.choice import Candidates, roundings
from cvdnn_layers.cpu.gemm.overlap_add import add_up
from cvdnn_layers.cpu.gemm.task import InputStrides, WeightStrides
from cvdnn_layers.cpu.launch import Tensors, step
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.views import merge_axes, padded, strides_of
from cvdnn_layers.cpu.window import check_range, sliding_window
from cvdnn_layers.fused import Epilogue
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.lowering import AS_IT_IS, Declined, Launch, Lowering
from cvdnn_layers.ops.convolution import Convolution, Deconvolution
from cvdnn_layers.symbolic import opaque

MAX_TABLE_ENTRIES = 1 << 20  # taps or phases
MAX_PRODUCTS = 1 << 24  # floats between the two steps of an overlap-add


@lowers(Convolution, Deconvolution)
def convolution(work: Work[Convolution]) -> Lowering:
    layer, x = work.layer, work.input()
    axes: Sequence[Axis] = layer.axes(x.shape, work.input(1).shape)
    if bias := work.optional(2):
        work = work._replace(epilogue=work.epilogue.after_adding(2, (1, bias.size, *[1] * len(axes))))
    check_axes(axes, layer.transposed)
    if layer.group == x.shape[1] > 1 and not layer.transposed:
        with suppress(Declined):
            return sliding_window(work, "weigh", axes)
    one_window = all([_is_one_window(axis, layer.transposed) for axis in axes])
    if one_window and layer.group == 1 and sum([axis.out > 1 for axis in axes]) < 3:
        return _over_the_batch(work)
    axes = padded(axes, 3, UNIT_AXIS)
    ways = [_on_the_grid(work, axes, work.result())]
    # Only overlapping taps make the output's side the costlier one.
    if layer.transposed and any([axis.kernel > axis.stride for axis in axes]) and (other := _overlap_add(work, axes)):
        ways.append(other)
    return min(ways, key=cycles_of)


def check_axes(axes: Sequence[Axis], transposed: bool) -> None:
    check_range(axes)
    if math.prod([max(axis.kernel, axis.stride * transposed) for axis in axes]) > MAX_TABLE_ENTRIES:
        raise Declined(f"it has more than {MAX_TABLE_ENTRIES:,} taps or phases")


def cycles_of(lowering: Lowering) -> float:
    return sum([own.kernel.cycles for own in lowering.steps if isinstance(own.kernel, Launch)])


def _is_one_window(axis: Axis, transposed: bool) -> bool:
    """Whether one side is a single pixel, and the other exactly the kernel."""
    single, window = (axis.size, axis.out) if transposed else (axis.out, axis.size)
    return single == 1 and window == axis.kernel == axis.span and not axis.begin


def _over_the_batch(work: Work[Convolution]) -> Lowering:
    """With one window, the batch is the tile's rows and the weights are its image."""
    x, output = work.input(), work.output
    views = [strides_of(shape) for _, shape in work.epilogue.operands]
    sizes, merged = merge_axes(output.shape[1:], [own[1:] for own in views])
    strides = [[0, 0, own[0], *padded(inner, 3, 0)] for own, inner in zip(views, merged)]
    batch, sizes = x.shape[0], padded(sizes, 3, 1)
    shape = GemmShape(
        batch=1,
        groups=1,
        channels=x.size // batch,
        outputs=batch,
        sizes=sizes,
        outs=sizes,
        x=InputStrides(n=0, group=0, channel=output.size // batch),
        weights=WeightStrides(n=0, group=0, row=x.size // batch, column=1),
        ending=Ending.of(work, strides),
        strides=strides,
    )
    tensors = Tensors(x=1, y=work.result(), weights=0, epilogue=work.epilogue.indices)
    packer = AS_IT_IS if work.layer.transposed else packing.transposed(work.input(1))
    return Lowering("gemm over the batch", [step(launch_matrices(shape, work.options), tensors, 1, packer)])


def grid_shape(work: Work[Convolution], axes: Sequence[Axis]) -> tuple[GemmShape, Candidates]:
    x, groups, transposed = work.input(), work.layer.group, work.layer.transposed
    batch, channels, outputs = x.shape[0], x.shape[1] // groups, work.output.shape[1] // groups
    strides = map_strides(work.epilogue, outputs)
    # Rows should be long: an axis of one pixel goes first, and a pointwise layer's axes become one.
    if all([axis.kernel == axis.stride == 1 and axis.size == axis.out and not axis.begin for axis in axes]):
        sizes, inner = merge_axes([axis.out for axis in axes], [own[3:] for own in strides])
        axes = [Axis(size, size, 1, 1, 1, 0, 0) for size in padded(sizes, 3, 1)]
    else:
        is_long = [(axis.size, axis.out, axis.kernel, axis.begin) != (1, 1, 1, 0) for axis in axes]
        order = sorted(range(3), key=is_long.__getitem__)
        axes, inner = [axes[i] for i in order], [[own[3 + i] for i in order] for own in strides]
    strides = [own[:3] + padded(rest, 3, 0) for own, rest in zip(strides, inner)]
    pixels, taps = math.prod([axis.size for axis in axes]), math.prod([axis.kernel for axis in axes])
    row, column = (taps, outputs * taps) if transposed else (channels * taps, taps)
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
    return shape, tuple([algorithms_for(axis, transposed) for axis in axes])


def _on_the_grid(work: Work[Convolution], axes: Sequence[Axis], result: int) -> Lowering:
    shape, candidates = grid_shape(work, axes)
    if work.options.rounding and work.layer.roundable and (offers := roundings(shape.channels)):
        shape = shape._replace(element=offers[0])
    options = work.options._replace(winograd=False) if work.layer.exact else work.options
    name, found, packer = launch_convolution(shape, candidates, options)
    tensors = Tensors(x=0, y=result, weights=1, epilogue=work.epilogue.indices)
    return Lowering(name, [step(found, tensors, tensors.weights, packer)])


def _overlap_add(work: Work[Convolution], axes: Sequence[Axis]) -> Lowering | None:
    """Multiply every pixel by every tap in one pointwise GEMM, and then add the products up.

    Nothing is staged and no padding is multiplied, which wins with many channels in, few out, or a tiny map.
    """
    (d, h, w), (batch, outputs) = axes, work.output.shape[:2]
    products = TensorSpec((batch, outputs * d.kernel * h.kernel * w.kernel, d.size, h.size, w.size), FLOAT32)
    if products.size > MAX_PRODUCTS:
        return None
    pixels = [Axis(axis.size, axis.size, 1, 1, 1, 0, 0) for axis in axes]
    multiply = _on_the_grid(work._replace(outputs=[products], epilogue=Epilogue()), pixels, work.temporary())
    steps = [*multiply.steps, add_up(work, axes, products)]
    return Lowering(opaque(operator.add)(multiply.algorithm, ", then overlap-add"), steps, [products])
