"""The layers that write at indices that are data. Each kernel checks its indices as it goes.

Updates that can meet in one place belong to one task, which takes them in order. So the last one wins, and a sum has
the same bits on any number of threads.
"""

import math
from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array
from cvdnn_layers.cpu.copy import copying, copying_all
from cvdnn_layers.cpu.exact_chain import casting
from cvdnn_layers.cpu.gather import covered
from cvdnn_layers.cpu.launch import TASK_CYCLES, RowTasks, ceil_div, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.scalar_tasks import NUMBERS, bits_of, bounds
from cvdnn_layers.cpu.status import Rule, refuse
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, TensorField, Way, step, temporary
from cvdnn_layers.cpu.views import View
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.scalar import scalar, view
from cvdnn_layers.jit.vectors import LINE
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.indexing import ScatterElements, Scattering, ScatterND
from cvdnn_layers.ops.pooling import MaxUnpool
from cvdnn_layers.ops.summation import MAX_FLOAT32_TERMS
from cvdnn_layers.symbolic import min_of, pinned

FLOAT64 = np.dtype(np.float64)
_UNPOOLED_TOGETHER = 256  # indices. A pooling's lie close together, so most blocks concern one task alone.


class Merge(IntEnum):
    """How an update meets what is there."""

    NONE = auto()
    ADD = auto()
    MUL = auto()
    MAX = auto()
    MIN = auto()


class ScatterTensors(NamedTuple):
    y: TensorField  # holds the data already
    indices: TensorField
    updates: TensorField
    totals: TensorField  # like y, in float64. Only the places that are updated are ever touched.


class ScatterVariant(NamedTuple):
    dtype: np.dtype
    update_type: np.dtype
    index_type: np.dtype
    merge: Merge
    widens: bool  # whether there are `totals`


@scalar
def _merged(old: float, update: float, merge: Merge) -> float:
    if merge == Merge.ADD:
        return old + update
    if merge == Merge.MUL:
        return old * update
    if merge == Merge.MAX:
        return np.maximum(old, update)
    if merge == Merge.MIN:
        return np.minimum(old, update)
    return update


@scalar
def _update(y: Array, totals: Array, at: int, update: float, prepares: bool, variant: ScatterVariant) -> None:
    """With totals there are two passes, of which the first only prepares them."""
    if not variant.widens:
        y[at] = _merged(y[at], update, variant.merge)
    elif prepares:
        totals[at] = y[at]
    else:
        total = _merged(totals[at], update, variant.merge)
        totals[at] = total
        y[at] = total


class ElementsArgs(NamedTuple):
    tasks: RowTasks  # over (outer, inner)
    size: int  # of the indexed axis
    listed: int  # indices along it


@scalar
def _elements_pass(
    p: ElementsArgs, tensors: ScatterTensors, task: int, scratch: int, variant: ScatterVariant, prepares: bool
) -> None:
    outers = p.tasks.rows
    inner = p.tasks.width
    y = view(tensors.y, variant.dtype, outers * p.size * inner)
    totals = view(tensors.totals, np.float64, y.size)
    indices = view(tensors.indices, variant.index_type, outers * p.listed * inner)
    updates = view(tensors.updates, variant.update_type, indices.size)
    first, stop, left, width = bounds(p.tasks, task)
    for outer in range(first, stop):
        for row in range(outer * p.listed, (outer + 1) * p.listed):
            for column in range(left, left + width):
                entry = np.uint64(row * inner + column)  # unsigned, so that Numba does not count it from the end
                index = indices[entry]
                if not -p.size <= index < p.size:
                    refuse(scratch, Rule.INDEX, index, p.size)
                    return
                place = (outer * p.size + (index + p.size if index < 0 else index)) * inner + column
                _update(y, totals, np.uint64(place), updates[entry], prepares, variant)


@scalar
def put_elements(p: ElementsArgs, tensors: ScatterTensors, task: int, scratch: int, variant: ScatterVariant) -> None:
    for turn in range(2 if variant.widens else 1):
        _elements_pass(p, tensors, task, scratch, variant, turn == 0)


class SlicesArgs(NamedTuple):
    """The data is (slices, inner). A task reads all indices, and serves those that fall in its share of the slices."""

    slices: int
    inner: int
    share: int
    listed: int  # updates
    coordinates: int
    sizes: Rows[int]


@scalar
def put_slices(p: SlicesArgs, tensors: ScatterTensors, task: int, scratch: int, variant: ScatterVariant) -> None:
    y = view(tensors.y, variant.dtype, (p.slices, p.inner))
    totals = view(tensors.totals, np.float64, (p.slices, p.inner))
    indices = view(tensors.indices, variant.index_type, (p.listed, p.coordinates))
    updates = view(tensors.updates, variant.update_type, (p.listed, p.inner))
    for turn in range(2 if variant.widens else 1):
        for row in range(p.listed):
            place = 0
            for axis in range(p.coordinates):
                index = indices[row, axis]
                size = p.sizes[axis]
                if not -size <= index < size:
                    refuse(scratch, Rule.INDEX, index, size)
                    return
                place = place * size + (index + size if index < 0 else index)
            if task * p.share <= place < (task + 1) * p.share:
                target = y[place]
                total = totals[place]
                for i in range(p.inner):
                    _update(target, total, i, updates[row, i], turn == 0, variant)


def _merge_of(work: Work[Scattering]) -> Merge:
    reduction = work.layer.reduction
    if reduction.upper() not in Merge.__members__:
        raise Declined(f"its kernel has no reduction {reduction}")
    if reduction != "none" and work.output.dtype not in NUMBERS:
        raise Declined(f"its kernel reduces no {work.output.dtype}")
    return Merge[reduction.upper()]


def _scattering(work: Work[Scattering], may_meet: int, updating: Callable[[Tensor, bool], list[NamedStep]]) -> Way:
    """`may_meet` is how many updates one place can get. `updating` is given the tensor, and whether to widen it.

    In float32, a million times 0.1 would come to 100,958. So long sums are made in float64: in a whole copy of the data
    if that is small, and otherwise only at the places that are updated.
    """
    x, _, updates = work.given
    is_sum = _merge_of(work) in (Merge.ADD, Merge.MUL)
    would_drift = bool(is_sum and x.dtype == FLOAT32 and may_meet > MAX_FLOAT32_TERMS)
    if would_drift and x.size <= 2 * updates.size:
        wide = temporary(x.shape, FLOAT64)
        return Way("scatter", [casting(x, wide), *updating(wide, False), casting(wide, work.output)])
    return Way("scatter", [copying_all(x, work.output), *updating(work.output, would_drift)])


def _operands(work: Work[Scattering], y: Tensor, widens: bool) -> tuple[ScatterVariant, ScatterTensors]:
    _, indices, updates = work.given
    merge = _merge_of(work)
    dtype, update_type = [bits_of(x.dtype) if merge == Merge.NONE else x.dtype for x in (y, updates)]
    totals = temporary(y.shape, FLOAT64) if widens else None
    return ScatterVariant(dtype, update_type, indices.dtype, merge, widens), ScatterTensors(y, indices, updates, totals)


@lowers(ScatterElements, dtypes=None)
def scattering_elements(work: Work[ScatterElements]) -> Way:
    x, indices, _ = work.given
    axis = work.layer.axis % x.rank
    count = indices.shape[axis]
    outer = math.prod(indices.shape[:axis])
    inner = math.prod(indices.shape[axis + 1 :])
    tasks = cut_rows(outer, inner, 4 * min_of(inner, 2 * LINE) * count, 2 * LINE)

    def updating(whole: Tensor, widens: bool) -> list[NamedStep]:
        y, place, cutting = covered(whole, indices, axis)
        variant, tensors = _operands(work, y, widens)
        kernel = launch(put_elements, variant, ElementsArgs(tasks, x.shape[axis], count), tasks.total, tasks.cycles)
        pasting = [copying(y, View.of(y.shape), whole, place)] if cutting else []
        return [*cutting, step(kernel, tensors), *pasting]

    return _scattering(work, count, updating)


@lowers(ScatterND, dtypes=None)
def scattering_slices(work: Work[ScatterND]) -> Way:
    x, indices, _ = work.given
    coordinates = pinned(indices.shape[-1])
    slices = math.prod(x.shape[:coordinates])
    inner = math.prod(x.shape[coordinates:])
    count = indices.size // coordinates
    cycles = count * (20 + inner // 2)
    # Each task reads every index, which only pays if the slices are long.
    tasks = min_of(work.options.threads, cycles // TASK_CYCLES + 1, inner // LINE + 1)
    arguments = SlicesArgs(slices, inner, ceil_div(slices, tasks), count, coordinates, x.shape[:coordinates])

    def updating(y: Tensor, widens: bool) -> list[NamedStep]:
        variant, tensors = _operands(work, y, widens)
        return [step(launch(put_slices, variant, arguments, tasks, cycles), tensors)]

    return _scattering(work, count, updating)


class UnpoolArgs(NamedTuple):
    """A task clears its share of the output, and fills in what falls there."""

    size: int  # of the output
    share: int
    listed: int


@scalar
def unpool(p: UnpoolArgs, tensors: ScatterTensors, task: int, scratch: int, variant: np.dtype) -> None:
    start = task * p.share
    y = view(tensors.y, variant, p.size)[start : start + p.share]
    indices = view(tensors.indices, np.int64, p.listed)
    values = view(tensors.updates, variant, p.listed)
    y[:] = 0
    for first in range(0, p.listed, _UNPOOLED_TOGETHER):
        block = indices[first : first + _UNPOOLED_TOGETHER]
        lowest = highest = block[0]
        for i in range(len(block)):
            lowest = min(lowest, block[i])
            highest = max(highest, block[i])
        if lowest < 0 or highest >= p.size:
            refuse(scratch, Rule.FLAT_INDEX, lowest if lowest < 0 else highest, p.size)
            return
        if highest < start or lowest >= start + len(y):
            continue
        for i in range(len(block)):
            if 0 <= block[i] - start < len(y):
                y[block[i] - start] = values[first + i]


@lowers(MaxUnpool, dtypes=None)
def unpooling(work: Work[MaxUnpool]) -> Way:
    x, indices = work.given[:2]
    y = work.output
    cycles = y.size // 4 + 2 * x.size
    tasks = min_of(work.options.threads, cycles // TASK_CYCLES + 1)
    arguments = UnpoolArgs(y.size, ceil_div(y.size, tasks), x.size)
    kernel = launch(unpool, bits_of(x.dtype), arguments, tasks, cycles)
    return Way("scatter", [step(kernel, ScatterTensors(y, indices, updates=x, totals=None))])
