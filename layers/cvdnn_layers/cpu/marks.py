"""Trilu, OneHot and Hardmax, which write each row of their output once."""

import math
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import create
from cvdnn_layers.cpu.epilogue import Operand
from cvdnn_layers.cpu.launch import MAX_AXIS, RowTasks, Scratch, cut_rows, launch
from cvdnn_layers.cpu.reduce import reducing
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.scalar_tasks import NUMBERS, bits_of, bounds
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, TensorField, Way, step, temporary
from cvdnn_layers.cpu.views import element_of
from cvdnn_layers.jit.ir import Value, ints, loop, max_, min_, select
from cvdnn_layers.jit.scalar import scalar, view
from cvdnn_layers.jit.vectors import lanes, load, span, splat, store
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.indexing import Trilu
from cvdnn_layers.ops.normalization import Hardmax
from cvdnn_layers.ops.operands import INT64
from cvdnn_layers.ops.selection import OneHot
from cvdnn_layers.symbolic import min_of

_COLUMNS = 256  # that a task of OneHot fills at the least


class TriangleArgs(NamedTuple):
    tasks: RowTasks
    height: int  # of a matrix


class TriangleTensors(NamedTuple):
    x: TensorField
    y: TensorField
    diagonal: TensorField


class TriangleVariant(NamedTuple):
    element: Operand
    upper: bool
    has_diagonal: bool


def triangle(p: TriangleArgs, tensors: TriangleTensors, task: Value, _: Scratch, variant: TriangleVariant) -> None:
    x = variant.element.at(tensors.x)
    y = variant.element.at(tensors.y)
    diagonal = min_(max_(ints(tensors.diagonal)[0], -p.height), p.tasks.width) if variant.has_diagonal else 0
    first, stop, left, width = p.tasks.bounds(task)
    for row in loop(first, stop):
        start = row * p.tasks.width + left
        edge = splat(row % p.height + diagonal - left)
        for at, mask in span(width):
            is_kept = lanes(at) >= edge if variant.upper else lanes(at) <= edge
            store(y + (start + at), select(is_kept, load(x + (start + at), mask), 0), mask)


@lowers(Trilu, dtypes=None)
def lower_triangle(work: Work[Trilu]) -> Way:
    x = work.input()
    diagonal = work.optional(1)
    height, width = x.shape[-2:]
    if diagonal and (diagonal.size != 1 or diagonal.dtype != INT64):
        raise Declined("its diagonal is not one int64")
    if height + width >= MAX_AXIS:
        raise Declined("an axis is too long for 32-bit positions")
    tasks = cut_rows(x.size // width, width, 4)
    variant = TriangleVariant(Operand(element_of(x.dtype)), bool(work.layer.upper), diagonal is not None)
    kernel = launch(triangle, variant, TriangleArgs(tasks, height), tasks.total, tasks.cycles)
    return Way("triangle", [step(kernel, TriangleTensors(x, work.output, diagonal))])


class OneHotArgs(NamedTuple):
    tasks: RowTasks  # over (outer, inner)
    depth: int


class OneHotTensors(NamedTuple):
    indices: TensorField
    values: TensorField
    y: TensorField


class OneHotVariant(NamedTuple):
    index_type: np.dtype
    dtype: np.dtype
    has_values: bool  # or else they are 0 and 1


@scalar
def one_hot(p: OneHotArgs, tensors: OneHotTensors, task: int, scratch: int, variant: OneHotVariant) -> None:
    outers = p.tasks.rows
    inner = p.tasks.width
    indices = view(tensors.indices, variant.index_type, (outers, inner))
    y = view(tensors.y, variant.dtype, (outers, p.depth, inner))
    values = view(tensors.values, variant.dtype, 2)
    off = values[0] if variant.has_values else 0
    on = values[1] if variant.has_values else 1
    first, stop, left, width = bounds(p.tasks, task)
    if width == inner:
        view(tensors.y, variant.dtype, y.size)[first * p.depth * inner : stop * p.depth * inner] = off
    else:
        y[first:stop, :, left : left + width] = off
    for outer in range(first, stop):
        for column in range(left, left + width):
            if -p.depth - 1 < indices[outer, column] < p.depth:
                y[outer, int(indices[outer, column]), column] = on


def _marking(indices: Tensor, values: Tensor | None, y: Tensor) -> NamedStep:
    """The output is (outer, depth, inner)."""
    outer, depth, inner = y.shape
    tasks = cut_rows(outer, inner, min_of(inner, _COLUMNS) * (depth // 4 + 3), _COLUMNS)
    variant = OneHotVariant(indices.dtype, bits_of(y.dtype) if values else y.dtype, values is not None)
    kernel = launch(one_hot, variant, OneHotArgs(tasks, depth), tasks.total, tasks.cycles)
    return step(kernel, OneHotTensors(indices, values, y))


@lowers(OneHot, dtypes=None)
def lower_one_hot(work: Work[OneHot]) -> Way:
    indices, _, values = work.given
    if indices.dtype not in NUMBERS:
        raise Declined(f"its kernel takes no {indices.dtype}")
    shape = work.output.shape
    axis = work.layer.axis % len(shape)
    y = work.output.reshaped((math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
    return Way("one hot", [_marking(indices, values, y)])


@lowers(Hardmax)
def hardmax(work: Work[Hardmax]) -> Way:
    outer, _, inner = extents = work.layer.extents(work.output.shape)
    peaks = temporary((outer, 1, inner), INT64)
    finding = work.nested(reducing, create("ArgMax", {"axis": 1}), [work.input().reshaped(extents)], peaks)
    return Way("one hot", [*finding, _marking(peaks, None, work.output.reshaped(extents))])
