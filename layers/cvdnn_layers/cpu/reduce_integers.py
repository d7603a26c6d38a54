"""Reductions of integers and bools along the middle axis of (outer, length, inner). Totals have 64 bits, and wrap."""

from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.launch import RowTasks, Tensors, cut_rows, launch
from cvdnn_layers.cpu.scalar_tasks import bounds
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, step
from cvdnn_layers.jit.scalar import scalar, view
from cvdnn_layers.lowering import Declined
from cvdnn_layers.symbolic import min_of

_COLUMNS = 128  # that a task takes at the least


class Total(IntEnum):
    """Named as the layers are."""

    ReduceSum = auto()
    ReduceMean = auto()
    ReduceProd = auto()
    ReduceMax = auto()
    ReduceMin = auto()
    ArgMax = auto()
    ArgMin = auto()


class TotalsArgs(NamedTuple):
    tasks: RowTasks  # over (outer, inner)
    length: int


class TotalsVariant(NamedTuple):
    total: Total
    dtype: np.dtype
    result: np.dtype
    last: bool  # of equal extremes


@scalar
def _combined(so_far: int, x: int, total: Total) -> int:
    if total == Total.ReduceMax or total == Total.ArgMax:
        return max(so_far, x)
    if total == Total.ReduceMin or total == Total.ArgMin:
        return min(so_far, x)
    return so_far * x if total == Total.ReduceProd else so_far + x


@scalar
def _finished(so_far: int, line: Array, variant: TotalsVariant) -> int:
    if variant.total == Total.ReduceMean:  # towards zero
        return (so_far + len(line) - 1 if so_far < 0 else so_far) // len(line)
    if variant.total == Total.ArgMax or variant.total == Total.ArgMin:
        place = len(line) - 1 if variant.last else 0
        while line[place] != so_far:
            place += -1 if variant.last else 1
        return place
    return so_far


@scalar
def integer_totals(p: TotalsArgs, tensors: Tensors, task: int, scratch: int, variant: TotalsVariant) -> None:
    outers = p.tasks.rows
    inner = p.tasks.width
    x = view(tensors.x, variant.dtype, (outers, p.length, inner))
    y = view(tensors.y, variant.result, (outers, inner))
    first, stop, left, width = bounds(p.tasks, task)
    totals = view(scratch, np.int64, width)
    for outer in range(first, stop):
        for i in range(width):
            totals[i] = x[outer, 0, left + i]
        if inner == 1:
            others = view(tensors.x, variant.dtype, (outers, p.length))[outer, 1:]
            so_far = totals[0]
            for i in range(len(others)):
                so_far = _combined(so_far, others[i], variant.total)
            totals[0] = so_far
        else:
            for row in range(1, p.length):
                terms = x[outer, row, left:]
                for i in range(width):
                    totals[i] = _combined(totals[i], terms[i], variant.total)
        for i in range(width):
            y[outer, left + i] = _finished(totals[i], x[outer, :, left + i], variant)


def reducing_integers(name: str, last: bool, x: Tensor, y: Tensor) -> NamedStep:
    if x.dtype.kind not in "iub" or x.dtype == np.uint64 or name not in Total.__members__:
        raise Declined(f"its kernel takes no {x.dtype}")
    outer, length, inner = x.shape
    tasks = cut_rows(outer, inner, length * min_of(inner, _COLUMNS) // 4 + 10, _COLUMNS)
    dtype, result = [np.dtype(np.uint8) if each.dtype.kind == "b" else each.dtype for each in (x, y)]
    variant = TotalsVariant(Total[name], dtype, result, last)
    kernel = launch(integer_totals, variant, TotalsArgs(tasks, length), tasks.total, tasks.cycles, 2 * tasks.piece)
    return step(kernel, Tensors(x, y))
