"""Chains of elementwise layers, as one pass over strided views."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from cvdnn_layers.base import Layer
from cvdnn_layers.cpu.epilogue import Access, Ending, Finisher, Operand, PassArgs
from cvdnn_layers.cpu.exact import ExactFormula
from cvdnn_layers.cpu.launch import MAX_AXIS, RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import NO_EPILOGUE, BoundEpilogue, Work, lowers
from cvdnn_layers.cpu.short_rows import ShortRowsVariant, Spread, short_rows
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, Way, step, temporary
from cvdnn_layers.cpu.views import RANK, View, merge_axes, padded
from cvdnn_layers.expression import Expression, Term
from cvdnn_layers.fused import Headless
from cvdnn_layers.jit.ir import Pointer, Value, Variable, dot, loop, min_, repeat, unravel
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import MAX_SHUFFLED_STEP, lanes, load, scatter, span, splat, store
from cvdnn_layers.lowering import Declined, Launch
from cvdnn_layers.symbolic import max_of, pinned

COPY = (("input", 1),)
_VECTOR_BYTES = 4 * LANES


def runs_of_rows(sizes: Sequence[int], first: Value, stop: Value) -> Iterator[tuple[list[Value], Value, Value]]:
    """Rows that differ only on the last axis but one: their other coordinates, and from where to where on that."""
    row = Variable(first)
    with repeat(lambda: row < stop):
        *outer, top = unravel(row.get(), sizes[1:-1])
        count = min_(sizes[-2] - top, stop - row)
        yield outer, top, top + count
        row.set(row + count)


def elementwise(p: PassArgs, tensors: Tensors, task: Value, scratch: Scratch, variant: Ending) -> None:
    finisher = Finisher(variant, tensors.epilogue, p.strides, scratch)
    finisher.bases = [base + p.x_offset for base in finisher.bases]
    y = variant.output.at(tensors.y) + p.y_offset
    first, stop, left, width = p.tasks.bounds(task)
    for outer, top, bottom in runs_of_rows(p.sizes, first, stop):
        rows = finisher.plane(*outer[:3])
        for line in loop(top, bottom):
            target = y + dot((*outer, line, left), p.y_strides)
            finish = rows(outer[3], line, left)
            for x, mask in span(width):
                value = finish(splat(0.0), x, mask)
                if variant.output.access == Access.DENSE:
                    store(target + x, value, mask)
                else:
                    scatter(target + x * p.y_strides[-1], lanes() * splat(p.y_strides[-1]), value, mask)


def copy_narrow_rows(p: PassArgs, tensors: Tensors, task: Value, _: Scratch, variant: Operand) -> None:
    """Elements of one or two bytes go in vectors as wide as those of floats. A row's last overlaps the one before."""
    x = variant.at(tensors.epilogue[0]) + p.x_offset
    y = variant.at(tensors.y) + p.y_offset
    together = _VECTOR_BYTES // variant.dtype.itemsize
    first, stop, left, width = p.tasks.bounds(task)
    for outer, top, bottom in runs_of_rows(p.sizes, first, stop):
        for line in loop(top, bottom):
            source = x + dot((*outer, line), p.strides[0])
            target = y + dot((*outer, line), p.y_strides)
            for column in loop(left, left + width, together):
                at = min_(column, p.tasks.width - together)
                store(Pointer((target + at).address), load(Pointer((source + at).address)))


def _operand(dtype: np.dtype, strides: Sequence[int]) -> Operand:
    access = Access.of(strides)
    is_near = access == Access.STRIDED and 0 < strides[-1] <= MAX_SHUFFLED_STEP
    return Operand(dtype, access, step=pinned(strides[-1]) if is_near else 0)


def _access_cycles(operand: Operand) -> int:
    """For a vector, beyond a plain load's."""
    return 2 * (operand.step or LANES) if operand.access == Access.STRIDED else 0


def one_pass(formula: Expression | ExactFormula, dtypes: Sequence[np.dtype], views: Sequence[View]) -> Launch:
    """`dtypes` and `views` are those of the formula's operands, which share an offset, and then the output's."""
    sizes, strides = merge_axes(views[-1].shape, [view.strides for view in views])
    if not sizes:
        sizes = [1]
        strides = [[1] for _ in views]
    if len(sizes) > RANK:
        raise Declined(f"its operands need more than {RANK} axes")
    has_short_rows = len(sizes) > 1 and sizes[-1] <= LANES // 2 and sizes[-2] >= LANES
    within_vectors = [abs(stride) for steps in strides for stride in (steps[-2:] if has_short_rows else steps[-1:])]
    if max_of(within_vectors) * LANES >= MAX_AXIS:
        raise Declined("its elements lie too far apart for 32-bit offsets")

    def arguments(tasks: RowTasks) -> PassArgs:
        *x_strides, y_strides = [padded(steps, RANK, 0) for steps in strides]
        return PassArgs(tasks, padded(sizes, RANK, 1), views[0].offset, views[-1].offset, y_strides, x_strides)

    cycles = 2 + (formula.cycles if isinstance(formula, ExactFormula) else len(formula))
    if has_short_rows:
        width = pinned(sizes[-1])
        spreads = [Spread.of(steps, width, dtype.itemsize) for dtype, steps in zip(dtypes, strides)]
        cycles += sum([spread.cycles(width) for spread in spreads])
        tasks = cut_rows(math.prod(sizes[:-2]), sizes[-2], cycles, LANES // width)
        variant = ShortRowsVariant(formula, width, tuple(zip(map(Operand, dtypes), spreads)))
        return launch(short_rows, variant, arguments(tasks), tasks.total, tasks.cycles)

    *operands, output = [_operand(dtype, steps) for dtype, steps in zip(dtypes, strides)]
    output = output._replace(step=0)
    is_narrow_copy = formula is COPY and operands == [output] == [Operand(output.dtype)] and output.dtype.itemsize < 4
    if is_narrow_copy and sizes[-1] * output.dtype.itemsize >= _VECTOR_BYTES:
        tasks = cut_rows(math.prod(sizes[:-1]), sizes[-1], cycles, _VECTOR_BYTES // output.dtype.itemsize)
        return launch(copy_narrow_rows, output, arguments(tasks), tasks.total, tasks.cycles)
    tasks = cut_rows(math.prod(sizes[:-1]), sizes[-1], cycles + sum(map(_access_cycles, (*operands, output))))
    return launch(elementwise, Ending(formula, tuple(operands), output), arguments(tasks), tasks.total, tasks.cycles)


def apply_epilogue(epilogue: BoundEpilogue, output: Tensor) -> NamedStep:
    """An epilogue that has no head, as a pass of its own."""
    tensors = [*epilogue.operands, output]
    kernel = one_pass(epilogue.expression, [x.dtype for x in tensors], [View.of(x.shape) for x in tensors])
    return step(kernel, Tensors(x=None, y=output, epilogue=epilogue.operands))


def _written(_: Term, result: Term) -> Term:
    return result


def before_epilogue(work: Work[Layer]) -> tuple[Tensor, list[NamedStep]]:
    """For a kernel that takes no epilogue: where it is to write, and any step that applies the epilogue to that."""
    if work.epilogue == NO_EPILOGUE:
        return work.output, []
    result = temporary(work.output.shape)
    return result, [apply_epilogue(work.after(_written, result).epilogue, work.output)]


@lowers(Headless)
def chain(work: Work[Headless]) -> Way:
    return Way("elementwise", [apply_epilogue(work.epilogue, work.output)])
