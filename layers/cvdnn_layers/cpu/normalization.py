"""The normalizations: row by row, or with one pass for the moments and one for the formula; and Softmax."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from cvdnn_layers.base import FLOAT32, Layer, Shape
from cvdnn_layers.cpu.elementwise import apply_epilogue, runs_of_rows
from cvdnn_layers.cpu.epilogue import Access, Ending, Finisher, Operand
from cvdnn_layers.cpu.folds import Direction, Fold, FoldArgs, Loaded, Walk, along_row, folds, over_axes, total
from cvdnn_layers.cpu.launch import Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import Tensor, TensorField, Way, step, temporary
from cvdnn_layers.cpu.views import RANK, Dims, merge_axes, padded, strides_of
from cvdnn_layers.expression import Term
from cvdnn_layers.jit.ir import FLOAT, Pointer, Value, Variable, loop, max_, select, stack
from cvdnn_layers.jit.math import builtin, flushing_denormals, log, normal_exp
from cvdnn_layers.jit.records import Rows
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import lane, load, prefetch, span, splat, store
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops import normalization as norms
from cvdnn_layers.substitutes import Standardize

MAX_ROW = 1 << 15  # floats. A longer one would leave the cache, and is shared between the threads instead.


class MomentTensors(NamedTuple):
    x: TensorField
    mean: TensorField
    inverse: TensorField  # of the standard deviation


class RowsArgs(NamedTuple):
    fold: FoldArgs
    sizes: Dims  # the last is the row
    strides: Rows[Dims]


class RowsVariant(NamedTuple):
    ending: Ending  # its head is the input less its mean
    inverse: int  # which of its operands is the row's inverse deviation. The kernel supplies that itself.


def _moments(fold: Fold, p: FoldArgs) -> tuple[Value, Value]:
    mean = total(fold) * splat(p.scale)
    return mean, total(fold, lambda x: (x - mean) * (x - mean)) * splat(p.scale)


def moments(p: FoldArgs, tensors: MomentTensors, task: Value, _: Scratch, variant: Walk) -> None:
    for fold, offset, mask, _y in folds(p, Pointer(tensors.x), task, variant):
        mean, variance = _moments(fold, p)
        store(Pointer(tensors.mean) + offset, mean, mask)
        store(Pointer(tensors.inverse) + offset, 1.0 / builtin("sqrt", variance + splat(p.epsilon)), mask)


def normalize_rows(p: RowsArgs, tensors: Tensors, task: Value, _: Scratch, variant: RowsVariant) -> None:
    """The moments, the formula and the epilogue of each row, while it is in the L1 cache."""
    x = Pointer(tensors.x)
    y = variant.ending.output.at(tensors.y)
    length = p.sizes[-1]
    finisher = Finisher(variant.ending, tensors.epilogue, p.strides)
    inverse = finisher.bases[variant.inverse] = stack(1, FLOAT)
    first, stop, _left, _width = p.fold.tasks.bounds(task)
    start = Variable(first * length)
    for outer, top, bottom in runs_of_rows(p.sizes, first, stop):
        rows = finisher.plane(*outer[:3])
        for line in loop(top, bottom):
            mean, variance = _moments(along_row(x, start.get(), length), p.fold)
            inverse[0] = lane(1.0 / builtin("sqrt", variance + splat(p.fold.epsilon)))
            finish = rows(outer[3], line, 0)
            for at, mask in span(length):
                store(y + (start + at), finish(load(x + (start + at), mask) - mean, at, mask), mask)
            start.set(start + length)


def _scaled(centred: Term, inverse: Term, scale: Term | float = 1.0, *bias: Term) -> Term:
    return sum(bias, centred * (inverse * scale))


def _row_by_row(work: Work[Layer], p: FoldArgs, shape: Shape, first: int, *scale_and_bias: Tensor) -> Way | None:
    """Over the axes from `first` on. None if some operand cannot see those as one."""
    inverse = len(work.epilogue.operands)
    work = work.after(_scaled, work.input().reshaped([1] * len(shape)), *scale_and_bias)  # any tensor can stand in
    plain = [strides_of(x.shape) for x in work.epilogue.operands]
    row, along = merge_axes(shape[first:], [steps[first:] for steps in plain])
    outer, across = merge_axes(shape[:first], [steps[:first] for steps in plain])
    if len(row) != 1 or len(outer) >= RANK:
        return None
    strides = [padded([*before, *last], RANK, 0) for before, last in zip(across, along)]
    tasks = cut_rows(p.tasks.rows, 1, (p.length / LANES + 4) * (4 + len(work.epilogue.expression)))
    arguments = RowsArgs(p._replace(tasks=tasks), padded([*outer, *row], RANK, 1), strides)
    ending = Ending.of(work, strides)
    operands = list(ending.operands)
    operands[inverse] = Operand(FLOAT32, Access.BROADCAST)
    variant = RowsVariant(ending._replace(operands=tuple(operands)), inverse)
    kernel = launch(normalize_rows, variant, arguments, tasks.total, tasks.cycles)
    return Way("normalize rows", [step(kernel, Tensors(work.input(), work.output, epilogue=work.epilogue.operands))])


def _normalized(_: Term, x: Term, mean: Term, *others: Term) -> Term:
    return _scaled(x - mean, *others)


Normalization = norms.InstanceNormalization | norms.LayerNormalization | Standardize


def _normalizing(work: Work[Normalization], shape: Shape, axes: range, *scale_and_bias: Tensor) -> Way:
    """Over these axes of the input, seen in this shape."""
    x = work.input().reshaped(shape)
    reduced = shape[: axes.start] + (1,) * len(axes) + shape[axes.stop :]
    mean = temporary(reduced)
    inverse = temporary(reduced)
    p, walk = over_axes(shape, axes.start, axes.stop, 3, work.layer.epsilon)
    if walk.direction == Direction.ALONG_ROWS and p.length <= MAX_ROW:
        way = _row_by_row(work, p, shape, axes.start, *scale_and_bias)
        if way:
            return way
    measuring = step(launch(moments, walk, p, p.tasks.total, p.tasks.cycles), MomentTensors(x, mean, inverse))
    formula = work.after(_normalized, x, mean, inverse, *scale_and_bias).epilogue
    return Way("moments, then elementwise", [measuring, apply_epilogue(formula, work.output.reshaped(shape))])


@lowers(norms.InstanceNormalization, norms.GroupNormalization)
def group_normalization(work: Work[norms.InstanceNormalization]) -> Way:
    shape = work.output.shape
    groups = work.layer.groups(shape[1])

    def grouped(plain: Shape) -> Shape:
        """The channels as (group, channel within it)."""
        batch, channels, *sizes = plain
        return (batch, groups, channels // groups, *sizes) if channels > 1 else (batch, 1, 1, *sizes)

    scale_and_bias = [x.reshaped(grouped((1, x.size, *[1] * (len(shape) - 2)))) for x in work.given[1:]]
    work = work._replace(epilogue=work.epilogue.viewed(grouped))
    return _normalizing(work, grouped(shape), range(2, len(shape) + 1), *scale_and_bias)


@lowers(norms.LayerNormalization)
def layer_normalization(work: Work[norms.LayerNormalization]) -> Way:
    if len(work.outputs) > 1:
        raise Declined("its kernel does not give the statistics as outputs")
    rank = work.output.rank
    scale_and_bias = [x.reshaped(padded(x.shape, rank, 1)) for x in work.given[1:]]
    return _normalizing(work, work.output.shape, range(work.layer.axis % rank, rank), *scale_and_bias)


@lowers(Standardize)
def standardization(work: Work[Standardize]) -> Way:
    rank = work.output.rank
    axes = sorted(axis + rank if axis < 0 else axis for axis in work.layer.axes)
    run = range(rank)[axes[0] : axes[-1] + 1]
    if axes != list(run):
        raise Declined("its axes are not one run of neighbours")
    return _normalizing(work, work.output.shape, run)


class SoftmaxVariant(NamedTuple):
    walk: Walk
    logarithm: bool


def _softmax_along(fold: Fold, y: Pointer, logarithm: bool, next_row: Pointer | None) -> None:
    def exponential(x: Loaded) -> Value:
        if next_row:  # only this pass has work to hide the wait for memory behind
            prefetch(next_row + x.offset, level=2)
            prefetch(y + x.offset, write=True)
        return normal_exp(x.value - peak)

    def written(x: Loaded, value: Value) -> Value:
        store(y + x.offset, value, x.mask)
        return value

    def write(result: Callable[[Loaded], Value]) -> None:
        fold(lambda nothing, _: nothing, 0.0, lambda x: written(x, result(x)))

    peak = fold(max_, -math.inf, lambda x: x.value)  # it passes over a NaN, which spoils the sum anyway
    if logarithm:  # the largest terms are 1, and stay out of the sum, where they would round small ones away
        smaller = fold(operator.add, 0.0, lambda x: select(x.value == peak, 0, exponential(x)))
        rest = smaller + (total(fold, lambda x: select(x == peak, 1.0, 0)) - 1)
        shift = select(rest + 1 == 1, rest, log(rest + 1) * rest / (rest + 1 - 1))
        write(lambda x: x.value - peak - shift)
    else:  # the exponentials wait in the output for their sum, so each is computed once
        inverse = 1.0 / fold(operator.add, 0.0, lambda x: written(x, exponential(x)))
        write(lambda x: load(y + x.offset, x.mask) * inverse)


@flushing_denormals()
def softmax(p: FoldArgs, tensors: Tensors, task: Value, _: Scratch, variant: SoftmaxVariant) -> None:
    next_row = Pointer(tensors.x) + p.length if variant.walk.direction == Direction.ALONG_ROWS else None
    for results in folds(p, Pointer(tensors.x), task, variant.walk, Pointer(tensors.y)):
        _softmax_along(results.fold, results.y, variant.logarithm, next_row)


@lowers(norms.Softmax, norms.LogSoftmax)
def lower_softmax(work: Work[norms.Softmax]) -> Way:
    p, walk = over_axes(work.layer.extents(work.output.shape), 1, 2, 16)
    kernel = launch(softmax, SoftmaxVariant(walk, work.layer.logarithm), p, p.tasks.total, p.tasks.cycles)
    return Way("softmax", [step(kernel, Tensors(work.input(), work.output))])
