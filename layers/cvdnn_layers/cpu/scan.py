"""CumSum and CumProd along the middle axis of (outer, length, inner). Floats are carried in float64."""

import math
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32
from cvdnn_layers.cpu.launch import RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.scalar_tasks import NUMBERS, bounds
from cvdnn_layers.cpu.tensors import Way, step
from cvdnn_layers.jit.ir import DOUBLES, VECTOR, Pointer, Value, Variable, either, loop, min_, raw
from cvdnn_layers.jit.scalar import scalar, view
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import interleave, load_columns, store_rows
from cvdnn_layers.ops.cumulative import CumProd, CumSum

COLUMNS = 128  # that a task carries at the least, so that it reads whole cache lines
MIN_ABREAST = 8  # fewer columns are taken one by one


class ScanArgs(NamedTuple):
    tasks: RowTasks  # over (outer, inner), or for turned squares over (1, outer)
    length: int


class ScanVariant(NamedTuple):
    dtype: np.dtype
    carried: np.dtype
    multiplies: bool
    exclusive: bool
    reverse: bool


@scalar
def _next(carried: float, term: float, variant: ScanVariant) -> float:
    return carried * term if variant.multiplies else carried + term


@scalar
def scan_singly(p: ScanArgs, tensors: Tensors, task: int, scratch: int, variant: ScanVariant) -> None:
    shape = p.tasks.rows, p.length, p.tasks.width
    x = view(tensors.x, variant.dtype, shape)
    y = view(tensors.y, variant.dtype, shape)
    identity = view(scratch, variant.carried, 1)
    identity[0] = variant.multiplies
    first, stop, left, width = bounds(p.tasks, task)
    for outer in range(first, stop):
        for column in range(left, left + width):
            terms = x[outer, :, column]
            results = y[outer, :, column]
            if variant.reverse:
                terms = terms[::-1]
                results = results[::-1]
            before = identity[0]
            for i in range(p.length):
                after = _next(before, terms[i], variant)
                results[i] = before if variant.exclusive else after
                before = after


@scalar
def scan_abreast(p: ScanArgs, tensors: Tensors, task: int, scratch: int, variant: ScanVariant) -> None:
    shape = p.tasks.rows, p.length, p.tasks.width
    x = view(tensors.x, variant.dtype, shape)
    y = view(tensors.y, variant.dtype, shape)
    first, stop, left, width = bounds(p.tasks, task)
    carried = view(scratch, variant.carried, width)
    for outer in range(first, stop):
        carried[:] = variant.multiplies
        for turn in range(p.length):
            row = p.length - 1 - turn if variant.reverse else turn
            terms = x[outer, row, left:]
            results = y[outer, row, left:]
            for i in range(width):
                after = _next(carried[i], terms[i], variant)
                results[i] = carried[i] if variant.exclusive else after
                carried[i] = after


def sum_turned(p: ScanArgs, tensors: Tensors, task: Value, _: Scratch, variant: ScanVariant) -> None:
    """Along rows of float32. Squares are turned, so that each lane adds up one row, in the order of `scan_singly`."""
    _first, _stop, top, height = p.tasks.bounds(task)
    last_square = (p.length - 1) & -LANES
    for row in loop(top, top + height, LANES):
        rows = min_(top + height - row, LANES)
        carried = Variable(Value(raw(0, DOUBLES)))
        for done in loop(0, p.length, LANES):
            left = last_square - done if variant.reverse else done
            corner = row * p.length + left
            for is_whole in either((rows == LANES) & (left + LANES <= p.length), likely=True):
                extent = (LANES, LANES) if is_whole else (rows, p.length - left)
                columns = load_columns(Pointer(tensors.x) + corner, p.length, *extent)  # zeros beyond the rows' ends
                for i in reversed(range(LANES)) if variant.reverse else range(LANES):
                    before = carried.get()
                    carried.set(before + columns[i].cast("fpext", DOUBLES))
                    columns[i] = (before if variant.exclusive else carried).cast("fptrunc", VECTOR)
                store_rows(Pointer(tensors.y) + corner, p.length, interleave(columns), *extent)


@lowers(CumSum, CumProd, dtypes=NUMBERS)
def lower_scan(work: Work[CumSum]) -> Way:
    layer = work.layer
    x = work.input()
    axis = work.input(1).spec.value.item() % x.rank
    outer = math.prod(x.shape[:axis])
    inner = math.prod(x.shape[axis + 1 :])
    length = x.shape[axis]
    carried = np.dtype(f"{x.dtype.kind}8")
    variant = ScanVariant(x.dtype, carried, type(layer) is CumProd, bool(layer.exclusive), bool(layer.reverse))
    if x.dtype == FLOAT32 and not variant.multiplies and inner == 1 and outer >= LANES and length >= LANES:
        tasks = cut_rows(1, outer, 10 * length)
        kernel = launch(sum_turned, variant, ScanArgs(tasks, length), tasks.total, tasks.cycles)
        return Way("scan", [step(kernel, Tensors(x, work.output))])
    if inner < MIN_ABREAST:
        function = scan_singly
        tasks = cut_rows(outer, inner, 3 * length * inner, MIN_ABREAST)
    else:
        function = scan_abreast
        tasks = cut_rows(outer, inner, length * COLUMNS // 3, COLUMNS)
    kernel = launch(function, variant, ScanArgs(tasks, length), tasks.total, tasks.cycles, 2 * tasks.piece)
    return Way("scan", [step(kernel, Tensors(x, work.output))])
