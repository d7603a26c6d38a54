"""Reductions along the middle axis of (outer, length, inner). Softmax and the normalizations share their loops."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from cvdnn_layers.base import LAYERS, Layer, Shape
from cvdnn_layers.cpu.launch import RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import Way, step
from cvdnn_layers.jit.ir import VECTOR, Int, Pointer, Value, Variable, loop, min_, select
from cvdnn_layers.jit.math import builtin, exp, log, maximum, minimum
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import Mask, across, first_lanes, lanes, load, splat, store
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.reduction import ArgExtreme, Reduce

_RUN = 4096  # elements that are summed apart, which keeps the rounding error of a long sum small
_CHAINS = 4  # independent sums, to hide the latency of an addition

Combine = Callable[[Value, Value], Value]


class ReduceArgs(NamedTuple):
    tasks: RowTasks  # over (outer, inner)
    length: int
    scale: float  # 1 / length
    epsilon: float


class Loaded(NamedTuple):
    """A vector of the input."""

    value: Value
    position: Value  # along the reduced axis
    offset: Int  # in the tensor
    mask: Mask


# `fold(combine, identity, term)` combines the terms of all elements along the axis.
Fold = Callable[[Combine, float, Callable[[Loaded], Value]], Value]


def _along_row(x: Pointer, start: Value, length: int) -> Fold:
    def element(i: Int, mask: Mask = None) -> Loaded:
        return Loaded(load(x + (start + i), mask), lanes(i), start + i, mask)

    def fold(combine: Combine, identity: float, term: Callable[[Loaded], Value]) -> Value:
        total, whole = Variable(identity), length & -(_CHAINS * LANES)
        for first in loop(0, whole, _RUN):
            chains = [Variable(identity) for _ in range(_CHAINS)]
            for i in loop(first, min_(first + _RUN, whole), _CHAINS * LANES):
                for j, chain in enumerate(chains):
                    chain.set(combine(chain, term(element(i + j * LANES))))
            total.set(reduce(combine, chains, total.get()))
        for i in loop(whole, length, LANES):
            mask = first_lanes(length - i)
            total.set(combine(total, select(mask, term(element(i, mask)), identity)))
        return across(total.get(), combine)

    return fold


def _down_columns(x: Pointer, start: Value, length: int, pitch: int, mask: Value) -> Fold:
    def fold(combine: Combine, identity: float, term: Callable[[Loaded], Value]) -> Value:
        total = Variable(identity)
        for first in loop(0, length, _RUN // LANES):
            part = Variable(identity)
            for i in loop(first, min_(first + _RUN // LANES, length)):
                offset = start + i * pitch
                part.set(combine(part, term(Loaded(load(x + offset, mask), splat(i), offset, mask))))
            total.set(combine(total, part))
        return total.get()

    return fold


def folds(p: ReduceArgs, x: Pointer, task: Value, contiguous: bool) -> Iterator[tuple[Fold, Value, Value]]:
    """For each vector of a task's results: how to fold its inputs, its offset in (outer, inner), and its mask."""
    (first, stop, left, width), inner = p.tasks.bounds(task), p.tasks.width
    for row in loop(first, stop):
        for column in loop(left, left + width, LANES):
            mask, start = first_lanes(left + width - column), row * p.length * inner + column
            fold = _along_row(x, start, p.length) if contiguous else _down_columns(x, start, p.length, inner, mask)
            yield fold, row * inner + column, mask


def over_axes(shape: Shape, first: int, stop: int, vector_cycles: float, epsilon: float = 0.0) -> ReduceArgs:
    """From `first` up to `stop`."""
    outer, length, inner = math.prod(shape[:first]), math.prod(shape[first:stop]), math.prod(shape[stop:])
    tasks = cut_rows(outer, inner, (length / LANES + 4 if inner == 1 else length) * vector_cycles)
    return ReduceArgs(tasks, length=length, scale=1 / length, epsilon=epsilon)


def total(fold: Fold, term: Callable[[Value], Value] = lambda x: x) -> Value:
    return fold(operator.add, 0.0, lambda x: term(x.value))


def largest(fold: Fold) -> Value:
    return fold(maximum, -math.inf, lambda x: x.value)


def _smallest(fold: Fold) -> Value:
    return fold(minimum, math.inf, lambda x: x.value)


def _first_at(fold: Fold, extreme: Value) -> Value:
    def position(x: Loaded) -> Value:
        return select((x.value == extreme) | (x.value != x.value), x.position.cast("sitofp", VECTOR), math.inf)

    return fold(min_, math.inf, position)


def _log_sum_exp(fold: Fold) -> Value:
    peak = largest(fold)
    peak = select(builtin("fabs", peak) < math.inf, peak, 0)
    return log(total(fold, lambda x: exp(x - peak))) + peak


# By layer type: the result, from a fold over the axis.
_REDUCTIONS: dict[str, Callable[[Fold, ReduceArgs], Value]] = {
    "ReduceSum": lambda fold, p: total(fold),
    "ReduceMean": lambda fold, p: total(fold) * splat(p.scale),
    "ReduceMax": lambda fold, p: largest(fold),
    "ReduceMin": lambda fold, p: _smallest(fold),
    "ReduceProd": lambda fold, p: fold(operator.mul, 1.0, lambda x: x.value),
    "ReduceL1": lambda fold, p: total(fold, lambda x: builtin("fabs", x)),
    "ReduceL2": lambda fold, p: builtin("sqrt", total(fold, lambda x: x * x)),
    "ReduceSumSquare": lambda fold, p: total(fold, lambda x: x * x),
    "ReduceLogSum": lambda fold, p: log(total(fold)),
    "ReduceLogSumExp": lambda fold, p: _log_sum_exp(fold),
    "ArgMin": lambda fold, p: _first_at(fold, _smallest(fold)),
    "ArgMax": lambda fold, p: _first_at(fold, largest(fold)),
}
_GLOBAL_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


class ReduceVariant(NamedTuple):
    reduction: str
    contiguous: bool
    output: str


def reduction(p: ReduceArgs, tensors: Tensors, task: Value, _: Scratch, variant: ReduceVariant) -> None:
    for fold, offset, mask in folds(p, Pointer(tensors.x), task, variant.contiguous):
        store(tensor(tensors.y, variant.output) + offset, _REDUCTIONS[variant.reduction](fold, p), mask)


@lowers(*[LAYERS[name] for name in (*_REDUCTIONS, *_GLOBAL_POOLS)])
def reducing(work: Work[Layer]) -> Way:
    layer = work.layer
    x = work.input()
    axes: Sequence[int] = range(2, x.rank)
    if isinstance(layer, Reduce):
        axes = layer.reduced_axes(x.spec, *work.specs[1:])
    elif isinstance(layer, ArgExtreme):
        axes = [layer.axis % x.rank]
        if layer.select_last_index or x.shape[axes[0]] > 2**24:
            raise Declined("its kernel finds the first of equals, and counts in float32")
    if not axes or axes[-1] - axes[0] >= len(axes):
        raise Declined("its axes are not one run of neighbours")
    p = over_axes(x.shape, axes[0], axes[-1] + 1, 2)
    variant = ReduceVariant(_GLOBAL_POOLS.get(layer.type, layer.type), p.tasks.width == 1, work.output.dtype.name)
    kernel = launch(reduction, variant, p, p.tasks.total, p.tasks.cycles)
    return Way("reduction", [step(kernel, Tensors(x, work.output))])
