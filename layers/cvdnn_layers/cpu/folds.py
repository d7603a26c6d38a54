"""Loops along the middle axis of (outer, length, inner), for the reductions, Softmax and the normalizations."""

import math
import operator
from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from functools import reduce
from typing import NamedTuple

from cvdnn_layers.base import Shape
from cvdnn_layers.cpu.launch import RowTasks, ceil_div, cut_rows
from cvdnn_layers.jit.ir import FLOAT, Int, Pointer, Value, Variable, loop, min_, select, stack, unravel
from cvdnn_layers.jit.math import maximum
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import (
    MAX_SHUFFLED_STEP,
    Mask,
    across,
    deinterleave,
    first_lanes,
    interleave,
    lanes,
    load,
    load_columns,
    splat,
    store,
    store_rows,
)
from cvdnn_layers.symbolic import pinned

RUN = 256  # vectors that are summed apart, which keeps the rounding error of a long sum small
_CHAINS = 4  # independent sums, to hide the latency of an addition
_SHORT = 2 * LANES  # rows up to this length are turned, so that each lane has one

Combine = Callable[[Value, Value], Value]


class Direction(IntEnum):
    ALONG_ROWS = auto()  # inner is 1, and a vector lies along the axis
    DOWN_COLUMNS = auto()  # a vector lies along inner
    ACROSS_ROWS = auto()  # inner is 1 and the axis short, so a vector lies along outer


class Walk(NamedTuple):
    """The part of a kernel's variant that the shape decides."""

    direction: Direction
    length: int = 0  # of rows so short that they are turned by deinterleaving


class FoldArgs(NamedTuple):
    tasks: RowTasks  # over (outer * parts, inner), or ACROSS_ROWS over (1, outer)
    length: int
    part: int  # the axis may be cut into parts of this length, each with a result of its own
    parts: int
    scale: float  # for a mean
    epsilon: float

    def extent(self, row: Value) -> tuple[Value, Value]:
        """Where one of the tasks' rows starts in (outer * length), and how long it is."""
        outer, part = unravel(row, [self.parts])
        return outer * self.length + part * self.part, min_(self.part, self.length - part * self.part)


def over_axes(
    shape: Shape, first: int, stop: int, vector_cycles: float, epsilon: float = 0.0, part: int | None = None
) -> tuple[FoldArgs, Walk]:
    """From `first` up to `stop`."""
    outer = math.prod(shape[:first])
    length = math.prod(shape[first:stop])
    inner = math.prod(shape[stop:])
    parts = 1 if part is None else ceil_div(length, part)
    part = length if part is None else part
    if inner > 1:
        walk = Walk(Direction.DOWN_COLUMNS)
        tasks = cut_rows(outer * parts, inner, part * vector_cycles)
    elif outer >= 2 * LANES and 1 < length <= _SHORT:
        walk = Walk(Direction.ACROSS_ROWS, pinned(length) if length <= MAX_SHUFFLED_STEP else 0)
        tasks = cut_rows(1, outer, length * (vector_cycles + 4))
    else:
        walk = Walk(Direction.ALONG_ROWS)
        tasks = cut_rows(outer * parts, 1, (part / LANES + 4) * vector_cycles)
    return FoldArgs(tasks, length, part, parts, scale=1 / length, epsilon=epsilon), walk


class Loaded(NamedTuple):
    """A vector of the input."""

    value: Value
    position: Value  # along the reduced axis
    offset: Int  # from where the fold reads
    mask: Mask


# `fold(combine, identity, term)` combines the terms of all elements along the axis.
Fold = Callable[[Combine, float, Callable[[Loaded], Value]], Value]


class Results(NamedTuple):
    """A vector of them, or ALONG_ROWS a single one."""

    fold: Fold
    offset: Value  # in (outer * parts, inner)
    mask: Value
    y: Pointer  # for an output of the input's shape: where the offsets of what is Loaded count from


def along_row(x: Pointer, start: Int, length: Int) -> Fold:
    def element(i: Int, mask: Mask = None) -> Loaded:
        return Loaded(load(x + (start + i), mask), lanes(i), start + i, mask)

    def fold(combine: Combine, identity: float, term: Callable[[Loaded], Value]) -> Value:
        total = Variable(identity)
        whole = length & -(_CHAINS * LANES)
        for first in loop(0, whole, RUN * LANES):
            chains = [Variable(identity) for _ in range(_CHAINS)]
            for i in loop(first, min_(first + RUN * LANES, whole), _CHAINS * LANES):
                for j, chain in enumerate(chains):
                    chain.set(combine(chain, term(element(i + j * LANES))))
            total.set(reduce(combine, chains, total.get()))
        for i in loop(whole, length, LANES):
            mask = first_lanes(length - i)
            total.set(combine(total, select(mask, term(element(i, mask)), identity)))
        return across(total.get(), combine)

    return fold


def _down_columns(x: Pointer, start: Int, length: Int, pitch: Int, mask: Mask) -> Fold:
    def fold(combine: Combine, identity: float, term: Callable[[Loaded], Value]) -> Value:
        total = Variable(identity)
        for first in loop(0, length, RUN):
            part = Variable(identity)
            for i in loop(first, min_(first + RUN, length)):
                offset = start + i * pitch
                part.set(combine(part, term(Loaded(load(x + offset, mask), splat(i), offset, mask))))
            total.set(combine(total, part))
        return total.get()

    return fold


def _turn(rows: Pointer, count: Value, length: int, walk: Walk, turned: Pointer) -> None:
    """So many rows become a vector for each of their positions."""
    if walk.length:
        vectors = [load(rows + i, first_lanes(count * length - i)) for i in range(0, walk.length * LANES, LANES)]
        for i, vector in enumerate(deinterleave(vectors, walk.length, walk.length)):
            store(turned + i * LANES, vector)
        return
    for left in loop(0, length, LANES):
        for i, vector in enumerate(load_columns(rows + left, length, count, length - left)):
            store(turned + (left + i) * LANES, vector)


def _turn_back(turned: Pointer, count: Value, length: int, walk: Walk, rows: Pointer) -> None:
    if walk.length:
        for i, vector in enumerate(interleave([load(turned + i * LANES) for i in range(walk.length)])):
            store(rows + i * LANES, vector, first_lanes(count * length - i * LANES))
        return
    for left in loop(0, length, LANES):
        square = interleave([load(turned + (left + i) * LANES) for i in range(LANES)])
        store_rows(rows + left, length, square, count, length - left)


def folds(p: FoldArgs, x: Pointer, task: Value, walk: Walk, y: Pointer | None = None) -> Iterator[Results]:
    """All of a task's results. `y` is any output that has the input's shape."""
    first, stop, left, width = p.tasks.bounds(task)
    if walk.direction == Direction.ACROSS_ROWS:
        turned = stack(_SHORT * LANES, FLOAT)
        for row in loop(left, left + width, LANES):
            count = min_(left + width - row, LANES)
            _turn(x + row * p.length, count, p.length, walk, turned)
            fold = _down_columns(turned, 0, walk.length or p.length, LANES, None)
            yield Results(fold, row, first_lanes(count), turned)
            if y:
                _turn_back(turned, count, p.length, walk, y + row * p.length)
        return
    inner = p.tasks.width
    for row in loop(first, stop):
        top, length = p.extent(row)
        for column in loop(left, left + width, LANES):
            mask = first_lanes(left + width - column)
            if walk.direction == Direction.ALONG_ROWS:
                fold = along_row(x, top, length)
            else:
                fold = _down_columns(x, top * inner + column, length, inner, mask)
            yield Results(fold, row * inner + column, mask, y or x)


def total(fold: Fold, term: Callable[[Value], Value] = lambda x: x) -> Value:
    return fold(operator.add, 0.0, lambda x: term(x.value))


def largest(fold: Fold) -> Value:
    return fold(maximum, -math.inf, lambda x: x.value)
