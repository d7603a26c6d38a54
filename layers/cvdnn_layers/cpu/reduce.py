"""Reductions along the middle axis of (outer, length, inner).

A long axis is cut into parts, whose results a second step reduces. That makes enough tasks even of a single sum, and
since the parts follow from the shape alone, the result has the same bits on any number of threads.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cvdnn_layers.base import FLOAT32, LAYERS, Layer
from cvdnn_layers.cpu.copy import copying
from cvdnn_layers.cpu.folds import RUN, Combine, Fold, FoldArgs, Loaded, Walk, folds, largest, over_axes, total
from cvdnn_layers.cpu.launch import Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.reduce_integers import reducing_integers
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, Way, step, temporary
from cvdnn_layers.cpu.views import View
from cvdnn_layers.jit.ir import FLOAT, VECTOR, Pointer, Value, Variable, either, loop, max_, min_, select, stack
from cvdnn_layers.jit.math import builtin, exp, log, maximum, minimum
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import first_lanes, load, prefetch, span, splat, store
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.reduction import ArgExtreme, Reduce
from cvdnn_layers.symbolic import min_of

_ABREAST = 4  # vectors that go down their columns together
_ROW_PART = 1 << 15  # elements
_WIDE = 1024  # rows of so many floats lie in pages of their own
_STRIP = 512  # columns whose extremes so far stay in the L1 cache
_WIDE_PART = 32  # rows: prefetchers follow no more pages at once


class Reduction(NamedTuple):
    combine: Combine
    identity: float
    term: Callable[[Value], Value] = lambda x: x
    finish: Callable[[Value, FoldArgs], Value] = lambda total, p: total


_SUM = Reduction(operator.add, 0.0)
_REDUCTIONS = {
    "ReduceSum": _SUM,
    "ReduceMean": _SUM._replace(finish=lambda total, p: total * splat(p.scale)),
    "ReduceMax": Reduction(maximum, -math.inf),
    "ReduceMin": Reduction(minimum, math.inf),
    "ReduceProd": Reduction(operator.mul, 1.0),
    "ReduceL1": _SUM._replace(term=lambda x: builtin("fabs", x)),
    "ReduceL2": _SUM._replace(term=lambda x: x * x, finish=lambda total, p: builtin("sqrt", total)),
    "ReduceSumSquare": _SUM._replace(term=lambda x: x * x),
    "ReduceLogSum": _SUM._replace(finish=lambda total, p: log(total)),
}
_GLOBAL_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


class Stage(NamedTuple):
    """One of the steps of a reduction."""

    name: str
    dtype: str  # of its input
    is_first: bool
    is_last: bool

    @property
    def reduction(self) -> Reduction:
        combine, identity, term, finish = _REDUCTIONS[self.name]
        term = term if self.is_first else _SUM.term
        finish = finish if self.is_last else _SUM.finish
        return Reduction(combine, identity, term, finish)


def reduce_rows(p: FoldArgs, tensors: Tensors, task: Value, _: Scratch, variant: tuple[Stage, Walk]) -> None:
    stage, walk = variant
    combine, identity, term, finish = stage.reduction
    for fold, offset, mask, _y in folds(p, tensor(tensors.x, stage.dtype), task, walk):
        store(Pointer(tensors.y) + offset, finish(fold(combine, identity, lambda x: term(x.value)), p), mask)


def reduce_columns(p: FoldArgs, tensors: Tensors, task: Value, _: Scratch, variant: tuple[Stage, int]) -> None:
    stage, abreast = variant
    combine, identity, term, finish = stage.reduction
    inner = p.tasks.width
    offsets = range(0, abreast * LANES, LANES)
    first, stop, left, width = p.tasks.bounds(task)
    for row in loop(first, stop):
        top, length = p.extent(row)
        for column in loop(left, left + width, abreast * LANES):
            count = left + width - column
            totals = [Variable(identity) for _ in offsets]
            for is_whole in either(count >= abreast * LANES):
                for i in loop(top, top + length):
                    for offset, so_far in zip(offsets, totals):
                        mask = None if is_whole else first_lanes(count - offset)
                        x = load(tensor(tensors.x, stage.dtype) + (i * inner + column + offset), mask)
                        so_far.set(combine(so_far, term(x)))
            for offset, so_far in zip(offsets, totals):
                target = Pointer(tensors.y) + (row * inner + column + offset)
                store(target, finish(so_far.get(), p), first_lanes(count - offset))


def _stages(name: str, x: Tensor, y: Tensor, scale: float, is_first: bool = True) -> list[NamedStep]:
    outer, length, inner = x.shape
    longest = _ROW_PART if inner == 1 else RUN if inner < _WIDE or length <= 2 * _WIDE_PART else _WIDE_PART
    stage = Stage(name, x.dtype.name, is_first, is_last=bool(length <= longest))
    p, walk = over_axes(x.shape, 1, 2, 2, part=None if stage.is_last else longest)
    p = p._replace(scale=scale)
    if inner == 1:
        kernel = launch(reduce_rows, (stage, walk), p, p.tasks.total, p.tasks.cycles)
    else:
        abreast = next((count for count in (1, 2) if inner <= count * LANES), _ABREAST)
        tasks = cut_rows(outer * p.parts, inner, min_of(length, longest) * (abreast * 1.5 + 1), abreast * LANES)
        kernel = launch(reduce_columns, (stage, abreast), p._replace(tasks=tasks), tasks.total, tasks.cycles)
    if stage.is_last:
        return [step(kernel, Tensors(x, y))]
    parts = temporary((outer, p.parts, inner))
    return [step(kernel, Tensors(x, parts)), *_stages(name, parts, y, scale, is_first=False)]


def _smallest(fold: Fold) -> Value:
    return fold(minimum, math.inf, lambda x: x.value)


def _position_of(fold: Fold, extreme: Value, last: bool) -> Value:
    nowhere = -math.inf if last else math.inf

    def position(x: Loaded) -> Value:
        return select((x.value == extreme) | (x.value != x.value), x.position.cast("sitofp", VECTOR), nowhere)

    return fold(max_ if last else min_, nowhere, position)


def _log_sum_exp(fold: Fold) -> Value:
    peak = largest(fold)
    peak = select(builtin("fabs", peak) < math.inf, peak, 0)
    return log(total(fold, lambda x: exp(x - peak))) + peak


class TwiceVariant(NamedTuple):
    name: str
    walk: Walk
    last: bool  # of equal extremes


def reduce_twice(p: FoldArgs, tensors: Tensors, task: Value, _: Scratch, variant: TwiceVariant) -> None:
    """The reductions that first find the extreme, and then read the axis again."""
    for fold, offset, mask, _y in folds(p, Pointer(tensors.x), task, variant.walk):
        if variant.name == "ReduceLogSumExp":
            store(Pointer(tensors.y) + offset, _log_sum_exp(fold), mask)
        else:
            extreme = largest(fold) if variant.name == "ArgMax" else _smallest(fold)
            store(tensor(tensors.y, "int64") + offset, _position_of(fold, extreme, variant.last), mask)


def _replaces(x: Value, best: Value, variant: TwiceVariant) -> Value:
    """A NaN is the extreme in either direction."""
    high, low = (x, best) if variant.name == "ArgMax" else (best, x)
    if variant.last:
        return (high >= low) | (x != x)
    return (high > low) | (x != x) & (best == best)


def locate_in_strips(p: FoldArgs, tensors: Tensors, task: Value, _: Scratch, variant: TwiceVariant) -> None:
    """ArgMax or ArgMin down wide columns. Each row is read once, and in runs that a prefetcher can follow."""
    inner = p.tasks.width
    extremes = stack(_STRIP, FLOAT)
    positions = stack(_STRIP, FLOAT)
    first, stop, left, width = p.tasks.bounds(task)
    for outer in loop(first, stop):
        for column in loop(left, left + width, _STRIP):
            count = min_(left + width - column, _STRIP)
            top = Pointer(tensors.x) + (outer * p.length * inner + column)
            for at, mask in span(count):
                store(extremes + at, load(top + at, mask))
                store(positions + at, splat(0.0))
            for row in loop(1, p.length):
                position = splat(row).cast("sitofp", VECTOR)
                ahead = top + min_(row + 2, p.length - 1) * inner
                for at, mask in span(count):
                    prefetch(ahead + at)
                    x = load(top + (row * inner + at), mask)
                    best = load(extremes + at)
                    replaces = _replaces(x, best, variant)
                    store(extremes + at, select(replaces, x, best))
                    store(positions + at, select(replaces, position, load(positions + at)))
            for at, mask in span(count):
                store(tensor(tensors.y, "int64") + (outer * inner + column + at), load(positions + at), mask)


def _in_the_middle(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, list[NamedStep]]:
    """The input as (outer, length, inner). Axes that are not neighbours take a copy, which brings them together."""
    stop = axes[-1] + 1 if axes else x.rank
    kept = [axis for axis in range(stop) if axis not in axes]
    order = [*kept, *axes, *range(stop, x.rank)]
    shape = [math.prod([x.shape[axis] for axis in group]) for group in (kept, axes, range(stop, x.rank))]
    if order == sorted(order):
        return x.reshaped(shape), []
    moved = temporary(tuple(shape), x.dtype)
    return moved, [copying(x, View.of(x.shape).transposed(order), moved)]


@lowers(*[LAYERS[name] for name in (*_REDUCTIONS, *_GLOBAL_POOLS, "ReduceLogSumExp", "ArgMax", "ArgMin")], dtypes=None)
def reducing(work: Work[Layer]) -> Way:
    layer = work.layer
    x = work.input()
    name = _GLOBAL_POOLS.get(layer.type, layer.type)
    axes: Sequence[int] = range(2, x.rank)
    last = False
    if isinstance(layer, Reduce):
        axes = layer.reduced_axes(x.spec, *work.specs[1:])
    elif isinstance(layer, ArgExtreme):
        axes = [layer.axis % x.rank]
        last = bool(layer.select_last_index)
    x, steps = _in_the_middle(x, axes)
    length = x.shape[1]
    if FLOAT32 not in (x.dtype, work.output.dtype):  # bytes may be reduced to floats
        steps.append(reducing_integers(name, last, x, work.output))
    elif name in _REDUCTIONS:
        steps += _stages(name, x, work.output, 1 / length)
    elif isinstance(layer, ArgExtreme) and length > 2**24:
        raise Declined("its kernel counts in float32")
    else:
        p, walk = over_axes(x.shape, 1, 2, 12 if name == "ReduceLogSumExp" else 4)
        function = reduce_twice
        if isinstance(layer, ArgExtreme) and x.shape[2] >= _ABREAST * LANES:
            function = locate_in_strips
            strip_cycles = 3 * length * min_of(x.shape[2], _STRIP) / LANES
            p = p._replace(tasks=cut_rows(x.shape[0], x.shape[2], strip_cycles, _STRIP))
        kernel = launch(function, TwiceVariant(name, walk, last), p, p.tasks.total, p.tasks.cycles)
        steps.append(step(kernel, Tensors(x, work.output)))
    return Way("reduction", steps)
