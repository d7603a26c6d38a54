"""The layers that read or write at indices that are data. NumPy checks those first, since kernels check no bounds."""

import math
from functools import partial
from typing import NamedTuple

from cvdnn_layers.base import FLOAT32, Array
from cvdnn_layers.cpu.copy import BYTES, STRIDED_COPY, copying, copying_all
from cvdnn_layers.cpu.epilogue import Operand
from cvdnn_layers.cpu.launch import RowTasks, Scratch, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import NamedStep, TensorField, Way, numpy_step, step
from cvdnn_layers.cpu.views import View
from cvdnn_layers.jit.ir import INT, INT32, Pointer, Value, loop, select
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import load, span, store
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.indexing import Gather, GatherElements, ScatterElements

MIN_GATHERED = 2048  # elements; NumPy gathers fewer in the time that it takes to check the indices
_SMALL = "it is small, or of a rare type"


class GatherTensors(NamedTuple):
    x: TensorField
    y: TensorField
    indices: TensorField


class GatherArgs(NamedTuple):
    tasks: RowTasks
    size: int  # of the indexed axis
    indices: int


class GatherVariant(NamedTuple):
    element: Operand
    index_bytes: int


def _index(tensors: GatherTensors, index_bytes: int, at: Value, size: int) -> Value:
    index = Pointer(tensors.indices, INT if index_bytes == 8 else INT32)[at].cast("sext", INT)
    return select(index < 0, index + size, index)


def take(p: GatherArgs, tensors: GatherTensors, task: Value, _: Scratch, variant: GatherVariant) -> None:
    """Its tasks are over (outer * indices, inner)."""
    x, y, inner = variant.element.at(tensors.x), variant.element.at(tensors.y), p.tasks.width
    first, stop, left, width = p.tasks.bounds(task)
    for row in loop(first, stop):
        index = _index(tensors, variant.index_bytes, row % p.indices, p.size)
        source = x + ((row // p.indices * p.size + index) * inner + left)
        for at, mask in span(width):
            store(y + (row * inner + left + at), load(source + at, mask), mask)


def _check(layer: Gather | GatherElements, x: Array, indices: Array, *updates: Array) -> list[Array]:
    if not -x.shape[layer.axis] <= indices.min() <= indices.max() < x.shape[layer.axis]:
        layer.evaluate(x, indices, *updates)  # which words the refusal
    return []


def _checking(work: Work[Gather | GatherElements]) -> NamedStep:
    return numpy_step(partial(_check, work.layer), work.given, "its indices are checked first")


@lowers(Gather, dtypes=None)
def gathering(work: Work[Gather]) -> Way:
    x, indices = work.given
    axis = work.layer.axis % x.rank
    size = x.shape[axis]
    if indices.size == 1 and indices.value is not None:
        index = indices.value.item()
        if -size <= index < size:
            return Way(STRIDED_COPY, [copying(x, View.of(x.shape).sliced(axis, index % size, 1), work.output)])
    is_rare = x.dtype.hasobject or x.dtype.itemsize not in BYTES or indices.dtype.itemsize < 4
    if work.output.size < MIN_GATHERED or is_rare:
        raise Declined(_SMALL)
    inner = math.prod(x.shape[axis + 1 :])
    tasks = cut_rows(work.output.size // inner, inner, 2)
    variant = GatherVariant(Operand(BYTES[x.dtype.itemsize]), indices.dtype.itemsize)
    kernel = launch(take, variant, GatherArgs(tasks, size=size, indices=indices.size), tasks.total, tasks.cycles)
    return Way("gather", [_checking(work), step(kernel, GatherTensors(x, work.output, indices))])


class ElementsVariant(NamedTuple):
    index_bytes: int
    scatters: bool


def elements(p: GatherArgs, tensors: GatherTensors, task: Value, _: Scratch, variant: ElementsVariant) -> None:
    """Its tasks are over (outer, inner), so one has all that can meet in one place, and takes it in order."""
    (first, stop, left, width), inner, x, y = p.tasks.bounds(task), p.tasks.width, *map(Pointer, tensors[:2])
    for outer in loop(first, stop):
        for row in loop(outer * p.indices, (outer + 1) * p.indices):
            for column in loop(left, left + width):
                listed = row * inner + column
                chosen = (outer * p.size + _index(tensors, variant.index_bytes, listed, p.size)) * inner + column
                if variant.scatters:
                    y[chosen] = x[listed]
                else:
                    y[listed] = x[chosen]


@lowers(GatherElements, ScatterElements, dtypes=None)
def by_elements(work: Work[GatherElements]) -> Way:
    layer = work.layer
    x, indices = work.given[:2]
    axis = layer.axis % x.rank
    if indices.size < MIN_GATHERED or x.dtype != FLOAT32 or indices.dtype.itemsize < 4:
        raise Declined(_SMALL)
    if x.shape[:axis] + x.shape[axis + 1 :] != indices.shape[:axis] + indices.shape[axis + 1 :]:
        raise Declined("its indices cover only a part of the data")
    if isinstance(layer, ScatterElements) and layer.reduction != "none":
        raise Declined("its kernel has no reduction")
    tasks = cut_rows(math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :]), 3 * LANES * indices.shape[axis])
    arguments = GatherArgs(tasks, size=x.shape[axis], indices=indices.shape[axis])
    variant = ElementsVariant(indices.dtype.itemsize, scatters=isinstance(layer, ScatterElements))
    kernel = launch(elements, variant, arguments, tasks.total, tasks.cycles)
    if not variant.scatters:
        return Way("gather", [_checking(work), step(kernel, GatherTensors(x, work.output, indices))])
    updating = step(kernel, GatherTensors(work.input(2), work.output, indices))
    return Way("scatter", [_checking(work), copying_all(x, work.output), updating])
