"""Chains of elementwise layers, as one pass over strided views."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer, Shape
from cvdnn_layers.cpu.epilogue import Access, Ending, Finisher, Operand
from cvdnn_layers.cpu.launch import MAX_AXIS, RowTasks, Scratch, Tensors, cut_rows, launch, step
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.views import RANK, Dims, View, merge_axes, padded
from cvdnn_layers.expression import Expression
from cvdnn_layers.fused import Epilogue, Headless
from cvdnn_layers.jit.ir import Value, Variable, dot, loop, min_, repeat, unravel
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import lanes, scatter, span, splat, store
from cvdnn_layers.lowering import Declined, Launch, Lowering, Step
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


def one_pass(expression: Expression, dtypes: Sequence[np.dtype], tensors: Sequence[View]) -> Launch:
    """`dtypes` and `tensors` are the expression's operands, which share an offset, and then the output."""
    sizes, views = merge_axes(tensors[-1].shape, [own.strides for own in tensors])
    if not sizes:
        sizes, views = [1], [[1] for _ in tensors]
    if len(sizes) > RANK:
        raise Declined(f"its operands need more than {RANK} axes")
    if len(sizes) > 1 and sizes[-1] * 4 <= min_of(sizes[-2], LANES):  # rows so short that a scatter is the lesser evil
        for own in (sizes, *views):
            own[-2:] = own[-1], own[-2]
    if max_of([abs(own[-1]) for own in views]) * LANES >= MAX_AXIS:
        raise Declined("its elements lie too far apart for 32-bit offsets")
    *operands, output = [Operand(dtype, Access.of(own)) for dtype, own in zip(dtypes, views)]
    strided = sum([operand.access == Access.STRIDED for operand in (*operands, output)])
    tasks = cut_rows(math.prod(sizes[:-1]), sizes[-1], len(expression) + 2 + 2 * LANES * strided)
    (*x, y), sizes = [padded(own, RANK, 0) for own in views], padded(sizes, RANK, 1)
    x_offset, y_offset = tensors[0].offset, tensors[-1].offset
    arguments = ElementwiseArgs(tasks, sizes, x_offset=x_offset, y_offset=y_offset, y_strides=y, strides=x)
    return launch(elementwise, Ending(expression, tuple(operands), output), arguments, tasks.total, tasks.cycles)


def apply_epilogue(work: Work[Layer], shape: Shape) -> Step:
    """The work's epilogue as a pass of its own, with the output seen in this shape."""
    expression, indices = work.epilogue.expression, work.epilogue.indices
    tensors = [*[View.of(own) for _, own in work.epilogue.operands], View.of(shape)]
    found = one_pass(expression, [*map(work.dtype, indices), work.output.dtype], tensors)
    return step(found, Tensors(x=0, y=work.result(), epilogue=indices))


@lowers(Headless)
def chain(work: Work[Headless]) -> Lowering:
    return Lowering("elementwise", [apply_epilogue(work, work.output.shape)])


@lowers(ConstantOfShape)
def fill(work: Work[ConstantOfShape]) -> Lowering:
    if work.output.dtype != FLOAT32:
        raise Declined(f"its kernel makes no {work.output.dtype}")
    work = work._replace(epilogue=Epilogue((("constant", float(work.layer.value)),)))
    return Lowering("elementwise", [apply_epilogue(work, work.output.shape)])
