"""The layers that read at indices that are data. Each kernel checks its indices as it goes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cvdnn_layers.cpu.copy import STRIDED_COPY, copying
from cvdnn_layers.cpu.epilogue import Operand
from cvdnn_layers.cpu.launch import RowTasks, Scratch, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.status import Rule, emit_refusal
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, TensorField, Way, step, temporary
from cvdnn_layers.cpu.views import View, element_of, strides_of
from cvdnn_layers.jit.ir import INT, Int, Pointer, Value, loop, max_, min_, select, when
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import load, span, store
from cvdnn_layers.ops.indexing import Gather, GatherElements, GatherND
from cvdnn_layers.symbolic import min_of, pinned


class GatherTensors(NamedTuple):
    x: TensorField
    y: TensorField
    indices: TensorField


class GatherArgs(NamedTuple):
    """The data is (outer, *sizes, inner), and the output (outer, listed, inner)."""

    tasks: RowTasks  # over (outer * listed, inner)
    listed: int
    lists_apart: int  # the indices from one outer position to the next: 0 if all share one list
    sizes: Rows[int]


class GatherVariant(NamedTuple):
    element: Operand
    index_type: str
    coordinates: int
    single: bool  # whether inner is 1


@contextmanager
def _place(scratch: Scratch, indices: Pointer, sizes: Sequence[Int], outer: Value) -> Iterator[Value]:
    """Gives the position in (outer, *sizes) of the coordinates at `indices`. The body is skipped if one is refused."""
    place = outer
    is_valid = outer == outer
    for axis, size in enumerate(sizes):
        index = indices[axis].cast("sext", INT)
        from_start = select(index < 0, index + size, index)
        with when(from_start.within(size) ^ 1, likely=False):
            emit_refusal(scratch, Rule.INDEX, index, size)
        is_valid &= from_start.within(size)
        place = place * size + from_start
    with when(is_valid, likely=True):
        yield place


def _rows(p: GatherArgs, first: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
    """Each as its outer position, and its position in that one's list. No row costs a division."""
    for outer in loop(first // p.listed, (stop + p.listed - 1) // p.listed):
        for entry in loop(max_(first - outer * p.listed, 0), min_(stop - outer * p.listed, p.listed)):
            yield outer, entry


def take_slices(p: GatherArgs, tensors: GatherTensors, task: Value, scratch: Scratch, variant: GatherVariant) -> None:
    x = variant.element.at(tensors.x)
    y = variant.element.at(tensors.y)
    sizes = [p.sizes[i] for i in range(variant.coordinates)]
    inner = p.tasks.width
    first, stop, left, width = p.tasks.bounds(task)
    for outer, entry in _rows(p, first, stop):
        indices = tensor(tensors.indices, variant.index_type) + (outer * p.lists_apart + entry * variant.coordinates)
        row = outer * p.listed + entry
        with _place(scratch, indices, sizes, outer) as place:
            if variant.single:
                y[row] = x[place]
                continue
            for at, mask in span(width):
                store(y + (row * inner + left + at), load(x + (place * inner + left + at), mask), mask)


def take_elements(p: GatherArgs, tensors: GatherTensors, task: Value, scratch: Scratch, variant: GatherVariant) -> None:
    x = variant.element.at(tensors.x)
    y = variant.element.at(tensors.y)
    indices = tensor(tensors.indices, variant.index_type)
    size = p.sizes[0]
    inner = 1 if variant.single else p.tasks.width
    first, stop, left, width = p.tasks.bounds(task)
    for outer, entry in _rows(p, first, stop):
        for column in [0] if variant.single else loop(left, left + width):
            target = (outer * p.listed + entry) * inner + column
            with _place(scratch, indices + target, [size], outer) as place:
                y[target] = x[place * inner + column]


def _slices(work: Work[Gather | GatherND], axes: range, is_list_shared: bool) -> Way:
    """`axes` are those of the data that are indexed."""
    x, indices = work.given
    outer = math.prod(x.shape[: axes.start])
    inner = math.prod(x.shape[axes.stop :])
    count = work.output.size // (outer * inner)
    tasks = cut_rows(outer * count, inner, 4)
    arguments = GatherArgs(tasks, count, 0 if is_list_shared else count * len(axes), x.shape[axes.start : axes.stop])
    variant = GatherVariant(Operand(element_of(x.dtype)), indices.dtype.name, len(axes), single=inner == 1)
    kernel = launch(take_slices, variant, arguments, tasks.total, tasks.cycles)
    return Way("gather", [step(kernel, GatherTensors(x, work.output, indices))])


@lowers(Gather, dtypes=None)
def gathering(work: Work[Gather]) -> Way:
    x, indices = work.given
    axis = work.layer.axis % x.rank
    size = x.shape[axis]
    if indices.size == 1 and indices.value is not None:
        index = indices.value.item()
        if -size <= index < size:
            return Way(STRIDED_COPY, [copying(x, View.of(x.shape).sliced(axis, index % size, 1), work.output)])
    return _slices(work, range(axis, axis + 1), is_list_shared=True)


@lowers(GatherND, dtypes=None)
def gathering_by_coordinates(work: Work[GatherND]) -> Way:
    batch_dims = work.layer.batch_dims
    return _slices(work, range(batch_dims, batch_dims + pinned(work.input(1).shape[-1])), is_list_shared=False)


def covered(x: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, View, list[NamedStep]]:
    """The part of the data that elementwise indices can reach, where that lies, and any step that cuts it out."""
    shape = (*indices.shape[:axis], x.shape[axis], *indices.shape[axis + 1 :])
    place = View(shape, strides_of(x.shape))
    if shape == x.shape:
        return x, place, []
    part = temporary(shape, x.dtype)
    return part, place, [copying(x, place, part)]


@lowers(GatherElements, dtypes=None)
def gathering_elements(work: Work[GatherElements]) -> Way:
    x, indices = work.given
    axis = work.layer.axis % x.rank
    x, _, cutting = covered(x, indices, axis)
    inner = math.prod(x.shape[axis + 1 :])
    tasks = cut_rows(indices.size // inner, inner, 2 * min_of(inner, LANES))
    arguments = GatherArgs(tasks, listed=indices.shape[axis], lists_apart=0, sizes=[x.shape[axis]])
    variant = GatherVariant(Operand(element_of(x.dtype)), indices.dtype.name, coordinates=1, single=inner == 1)
    kernel = launch(take_elements, variant, arguments, tasks.total, tasks.cycles)
    return Way("gather", [*cutting, step(kernel, GatherTensors(x, work.output, indices))])
