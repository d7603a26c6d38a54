"""Chains of elementwise layers, as one pass over strided views."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32
from cvdnn_layers.cpu.epilogue import Access, Ending, Finisher, Operand
from cvdnn_layers.cpu.launch import MAX_AXIS, RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import BoundEpilogue, Work, lowers
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, Way, step
from cvdnn_layers.cpu.views import RANK, Dims, View, merge_axes, padded
from cvdnn_layers.expression import Expression
from cvdnn_layers.fused import Headless
from cvdnn_layers.jit.ir import Value, Variable, dot, loop, min_, repeat, unravel
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import lanes, scatter, span, splat, store
from cvdnn_layers.lowering import Declined, Launch
from cvdnn_layers.ops.generators import ConstantOfShape
from cvdnn_layers.symbolic import max_of, min_of


class ElementwiseArgs(NamedTuple):
    tasks: RowTasks
    sizes: Dims
    x_offset: int  # into every operand
    y_offset: int
    y_strides: Dims
    strides: Rows[Dims]


def elementwise(p: ElementwiseArgs, tensors: Tensors, task: Value, _: Scratch, variant: Ending) -> None:
    finisher, y = Finisher(variant, tensors.epilogue, p.strides), variant.output.at(tensors.y) + p.y_offset
    finisher.bases = [base + p.x_offset for base in finisher.bases]
    first, stop, left, width = p.tasks.bounds(task)
    row = Variable(first)
    with repeat(lambda: row < stop):
        *outer, top = unravel(row.get(), p.sizes[1:-1])
        count = min_(p.sizes[-2] - top, stop - row)
        rows = finisher.plane(*outer[:3])
        for line in loop(top, top + count):
            target, finish = y + dot((*outer, line, left), p.y_strides), rows(outer[3], line, left)
            for x, mask in span(width):
                value = finish(splat(0.0), x, mask)
                if variant.output.access == Access.DENSE:
                    store(target + x, value, mask)
                else:
                    scatter(target + x * p.y_strides[-1], lanes() * splat(p.y_strides[-1]), value, mask)
        row.set(row + count)


def one_pass(expression: Expression, dtypes: Sequence[np.dtype], views: Sequence[View]) -> Launch:
    """`dtypes` and `views` are those of the expression's operands, which share an offset, and then the output's."""
    sizes, strides = merge_axes(views[-1].shape, [view.strides for view in views])
    if not sizes:
        sizes = [1]
        strides = [[1] for _ in views]
    if len(sizes) > RANK:
        raise Declined(f"its operands need more than {RANK} axes")
    if len(sizes) > 1 and sizes[-1] * 4 <= min_of(sizes[-2], LANES):  # rows so short that a scatter is the lesser evil
        for by_axis in (sizes, *strides):
            by_axis[-2:] = by_axis[-1], by_axis[-2]
    if max_of([abs(steps[-1]) for steps in strides]) * LANES >= MAX_AXIS:
        raise Declined("its elements lie too far apart for 32-bit offsets")
    *operands, output = [Operand(dtype, Access.of(steps)) for dtype, steps in zip(dtypes, strides)]
    strided = sum([operand.access == Access.STRIDED for operand in (*operands, output)])
    tasks = cut_rows(math.prod(sizes[:-1]), sizes[-1], len(expression) + 2 + 2 * LANES * strided)
    *x_strides, y_strides = [padded(steps, RANK, 0) for steps in strides]
    arguments = ElementwiseArgs(
        tasks,
        sizes=padded(sizes, RANK, 1),
        x_offset=views[0].offset,
        y_offset=views[-1].offset,
        y_strides=y_strides,
        strides=x_strides,
    )
    return launch(elementwise, Ending(expression, tuple(operands), output), arguments, tasks.total, tasks.cycles)


def apply_epilogue(epilogue: BoundEpilogue, output: Tensor) -> NamedStep:
    """An epilogue that has no head, as a pass of its own."""
    tensors = [*epilogue.operands, output]
    kernel = one_pass(epilogue.expression, [x.dtype for x in tensors], [View.of(x.shape) for x in tensors])
    return step(kernel, Tensors(x=None, y=output, epilogue=epilogue.operands))


@lowers(Headless)
def chain(work: Work[Headless]) -> Way:
    return Way("elementwise", [apply_epilogue(work.epilogue, work.output)])


@lowers(ConstantOfShape)
def fill(work: Work[ConstantOfShape]) -> Way:
    if work.output.dtype != FLOAT32:
        raise Declined(f"its kernel makes no {work.output.dtype}")
    constant = BoundEpilogue((("constant", float(work.layer.value)),))
    return Way("elementwise", [apply_epilogue(constant, work.output)])
