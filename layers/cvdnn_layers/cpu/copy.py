"""The layers that only move elements, as copies from one strided view to another. A type is just its bytes."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer
from cvdnn_layers.cpu.elementwise import COPY, one_pass
from cvdnn_layers.cpu.epilogue import Operand
from cvdnn_layers.cpu.launch import RowTasks, Scratch, Tensors, ceil_div, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, Way, step
from cvdnn_layers.cpu.views import RANK, Dims, View, element_of, merge_axes, padded, strides_of
from cvdnn_layers.jit.ir import Pointer, Value, dot, loop, min_, unravel
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import LINE, first_lanes, interleave, load, load_columns, prefetch, store, store_rows
from cvdnn_layers.lowering import Declined, Launch
from cvdnn_layers.ops.casting import BitCast
from cvdnn_layers.ops.control import Identity
from cvdnn_layers.ops.movement import (
    Concat,
    DepthToSpace,
    Expand,
    Permuting,
    Slice,
    SpaceToDepth,
    Split,
    Tile,
    Transpose,
)
from cvdnn_layers.ops.operands import values
from cvdnn_layers.symbolic import min_of

MAX_INTERLEAVED = 4  # rows that are interleaved whole, as in a pixel shuffle or an RGB image
BAND = 64  # rows of the source. Each row of the target then gets some cache lines at a time.
STRIDED_COPY = "strided copy"


class TransposeArgs(NamedTuple):
    """The source runs along the last axis, and the target along the one before."""

    tasks: RowTasks
    sizes: Dims
    x_offset: int
    x_strides: Dims
    y_offset: int
    y_strides: Dims


class TransposeVariant(NamedTuple):
    element: Operand
    interleaved: int  # if the target's axis is so short and leaves no gaps, its length


def _transpose_square(p: TransposeArgs, source: Pointer, target: Pointer, height: Value, width: Value) -> None:
    x_pitch = p.x_strides[-2]
    y_pitch = p.y_strides[-1]
    for i in range(LANES):
        prefetch(target + (i * y_pitch + LINE), write=True)
        prefetch(source + (i * x_pitch + 2 * LINE))
    store_rows(target, y_pitch, load_columns(source, x_pitch, height, width), width, height)


def transpose(p: TransposeArgs, tensors: Tensors, task: Value, _: Scratch, variant: TransposeVariant) -> None:
    """It transposes squares of LANES by LANES."""
    element, interleaved = variant
    x = element.at(tensors.x) + p.x_offset
    y = element.at(tensors.y) + p.y_offset
    first, stop, left, width = p.tasks.bounds(task)
    for index in loop(first, stop):
        *outer, band = unravel(index, [*p.sizes[1:-2], (p.sizes[-2] + BAND - 1) // BAND])
        bottom = min_(p.sizes[-2], (band + 1) * BAND)
        for column in loop(left, left + width, LANES):
            count = min_(left + width - column, LANES)
            for top in loop(band * BAND, bottom, LANES):
                corner = *outer, top, column
                source = x + dot(corner, p.x_strides)
                target = y + dot(corner, p.y_strides)
                if interleaved:
                    rows = [load(source + i * p.x_strides[-2], first_lanes(count)) for i in range(interleaved)]
                    _store_interleaved(target, rows, count)
                else:
                    _transpose_square(p, source, target, min_(bottom - top, LANES), count)


def _store_interleaved(target: Pointer, vectors: Sequence[Value], count: Value, run: int = 1) -> None:
    for i, vector in enumerate(interleave(vectors, run)):
        store(target + i * LANES, vector, first_lanes(count * len(vectors) - i * LANES))


def _transposition(dtype: np.dtype, source: View, target: View) -> Launch | None:
    """For a copy whose source runs along another axis than its target does."""
    sizes, (x, y) = merge_axes(source.shape, [source.strides, target.strides])
    if not 1 < len(sizes) <= RANK or x[-1] <= 1 or y[-1] != 1 or 1 not in x:
        return None
    dense = x.index(1)
    interleaved = next((n for n in range(2, MAX_INTERLEAVED + 1) if sizes[-1] == n == y[dense]), 0)
    if sizes[dense] < LANES // 2 or (sizes[-1] < LANES // 2 and not interleaved):
        return None
    order = [*range(dense), *range(dense + 1, len(sizes)), dense]
    sizes, x, y = ([by_axis[i] for i in order] for by_axis in (sizes, x, y))
    *outer, across, along = sizes
    tasks = cut_rows(math.prod(outer) * ceil_div(across, BAND), along, 6 * min_of(across, BAND))
    arguments = TransposeArgs(
        tasks,
        sizes=padded(sizes, RANK, 1),
        x_offset=source.offset,
        x_strides=padded(x, RANK, 0),
        y_offset=target.offset,
        y_strides=padded(y, RANK, 0),
    )
    return launch(transpose, TransposeVariant(Operand(dtype), interleaved), arguments, tasks.total, tasks.cycles)


def copying(x: Tensor, source: View, y: Tensor, target: View | None = None) -> NamedStep:
    """From a view of x to a view of y, or else to all of y in C order."""
    element = element_of(y.dtype)
    target = target or View.of(source.shape)
    kernel = _transposition(element, source, target) or one_pass(COPY, [element] * 2, [source, target])
    return step(kernel, Tensors(x, y, epilogue=[x]))


def copying_all(x: Tensor, y: Tensor) -> NamedStep:
    return copying(x, View.of([y.size]), y)


@lowers(Identity, dtypes=None)
def identity(work: Work[Identity]) -> Way:
    return Way(STRIDED_COPY, [copying_all(work.input(), work.output)])


@lowers(BitCast, dtypes=None)
def same_bits(work: Work[BitCast]) -> Way:
    if work.output.dtype == bool:
        raise Declined("a bool must become 0 or 1")
    return Way(STRIDED_COPY, [copying_all(work.input(), work.output)])


def transposing(x: Tensor, y: Tensor) -> NamedStep:
    """y is x with its last two axes swapped."""
    return copying(x, View.of([math.prod(x.shape[:-2]), *x.shape[-2:]]).transposed([0, 2, 1]), y)


def _gathered(work: Work[Layer], *views: View) -> Way:
    """Each output is a view of the input, read in C order."""
    return Way(STRIDED_COPY, [copying(work.input(), view, y) for view, y in zip(views, work.outputs)])


@lowers(Transpose, DepthToSpace, SpaceToDepth, dtypes=None)
def permutation(work: Work[Permuting]) -> Way:
    return _gathered(work, View.of(work.layer.parts(work.input().shape)).transposed(work.layer.order(work.output.rank)))


@lowers(Slice, dtypes=None)
def slicing(work: Work[Slice]) -> Way:
    shape = work.input().shape
    view = View.of(shape)
    for axis, kept in enumerate(work.layer.ranges(shape, *values(work.specs[1:]))):
        view = view.sliced(axis, *kept)
    return _gathered(work, view)


@lowers(Expand, dtypes=None)
def expansion(work: Work[Expand]) -> Way:
    return _gathered(work, View(work.output.shape, padded(strides_of(work.input().shape), work.output.rank, 0)))


@lowers(Tile, dtypes=None)
def repetition(work: Work[Tile]) -> Way:
    shape, strides, _ = View.of(work.input().shape)
    sizes = [size for whole, part in zip(work.output.shape, shape) for size in (whole // part, part)]
    return _gathered(work, View(sizes, [each for stride in strides for each in (0, stride)]))


def _slices(whole: Tensor, axis: int, parts: Sequence[Tensor]) -> list[View]:
    sizes = [part.shape[axis] for part in parts]
    return [View.of(whole.shape).sliced(axis, *kept) for kept in zip(accumulate(sizes, initial=0), sizes)]


@lowers(Split, dtypes=None)
def split(work: Work[Split]) -> Way:
    return _gathered(work, *_slices(work.input(), work.layer.axis, work.outputs))


class StackVariant(NamedTuple):
    element: Operand
    inputs: int
    run: int  # the elements that each gives in its turn


def stack_runs(p: RowTasks, tensors: Tensors, task: Value, _: Scratch, variant: StackVariant) -> None:
    """A Concat whose inputs take turns within a vector, as real and imaginary parts do. They are the `epilogue`."""
    element, inputs, run = variant
    left, width = p.bounds(task)[2:]
    for at in loop(left, left + width, LANES):
        count = min_(left + width - at, LANES)
        vectors = [load(element.at(tensors.epilogue[i]) + at, first_lanes(count)) for i in range(inputs)]
        _store_interleaved(element.at(tensors.y) + at * inputs, vectors, count, run)


@lowers(Concat, dtypes=None)
def concat(work: Work[Concat]) -> Way:
    parts = work.given
    first = parts[0]
    run = next((n for n in (1, 2, 4, 8) if n < LANES and n == math.prod(first.shape[work.layer.axis :])), 0)
    alike = all([part.size == first.size for part in parts])
    if run and alike and len(parts) <= MAX_INTERLEAVED and first.dtype == FLOAT32:
        tasks = cut_rows(1, first.size, 3 * len(parts))
        variant = StackVariant(Operand(first.dtype), len(parts), run)
        kernel = launch(stack_runs, variant, tasks, tasks.total, tasks.cycles)
        return Way("interleave", [step(kernel, Tensors(x=None, y=work.output, epilogue=parts))])
    slices = _slices(work.output, work.layer.axis, parts)
    return Way(STRIDED_COPY, [copying(x, View.of(x.shape), work.output, place) for x, place in zip(parts, slices)])
