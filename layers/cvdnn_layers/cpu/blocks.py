"""Col2Im. A task adds up all blocks of some planes."""

import math
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.launch import RowTasks, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.scalar_tasks import bounds
from cvdnn_layers.cpu.tensors import Way, step
from cvdnn_layers.cpu.views import padded
from cvdnn_layers.geometry import UNIT_AXIS, Axis
from cvdnn_layers.jit.scalar import scalar, view
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.convolution import Col2Im
from cvdnn_layers.ops.summation import MAX_FLOAT32_TERMS


class BlocksArgs(NamedTuple):
    tasks: RowTasks  # of whole planes
    h: Axis
    w: Axis


@scalar
def _reach(axis: Axis, tap: int) -> tuple[int, int, int]:
    """The first block whose tap lies in the image, the block to stop at, and the first one's pixel."""
    shift = tap * axis.dilation - axis.begin
    first = max(0, -(shift // axis.stride))
    return first, min(axis.out, (axis.size - 1 - shift) // axis.stride + 1), first * axis.stride + shift


@scalar
def _add_row(terms: Array, sums: Array, count: int, stride: int) -> None:
    if stride == 1:  # which vectors can do
        for i in range(count):
            sums[i] += terms[i]
    else:
        for i in range(count):
            sums[i * stride] += terms[i]


@scalar
def add_blocks(p: BlocksArgs, tensors: Tensors, task: int, scratch: int, variant: None) -> None:
    h, w = p.h, p.w
    x = view(tensors.x, np.float32, (p.tasks.rows, h.kernel, w.kernel, h.out, w.out))
    y = view(tensors.y, np.float32, (p.tasks.rows, h.size, w.size))
    first, stop, _, _ = bounds(p.tasks, task)
    for plane in range(first, stop):
        y[plane] = 0
        for tap_h in range(h.kernel):
            top, bottom, line = _reach(h, tap_h)
            for tap_w in range(w.kernel):
                left, right, column = _reach(w, tap_w)
                for row in range(top, bottom):
                    sums = y[plane, line + (row - top) * h.stride, column:]
                    _add_row(x[plane, tap_h, tap_w, row, left:], sums, right - left, w.stride)


@lowers(Col2Im)
def adding_blocks(work: Work[Col2Im]) -> Way:
    x, image, block = work.given
    axes = work.layer.axes(image.spec.value, block.spec.value)
    if len(axes) > 2:
        raise Declined("its image has three axes")
    if math.prod([axis.span // axis.stride + 1 for axis in axes]) > MAX_FLOAT32_TERMS:
        raise Declined("its blocks overlap too much to add up in float32")
    h, w = padded(axes, 2, UNIT_AXIS)
    planes = math.prod(work.output.shape[:2])
    tasks = cut_rows(planes, 1, x.size // planes // 2)
    kernel = launch(add_blocks, None, BlocksArgs(tasks, h, w), tasks.total, tasks.cycles)
    return Way("overlap-add", [step(kernel, Tensors(x, work.output))])
