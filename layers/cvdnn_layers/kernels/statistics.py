"""Reductions along the middle axis of (outer, length, inner): means, maxima, and what normalizations need."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from cvdnn_layers.kernels.formulas import builtin, exp, maximum
from cvdnn_layers.kernels.ir import INT, VECTOR, Pointer, Value, Variable, emit, ints, least, loop, read, select
from cvdnn_layers.kernels.strided import Tasks
from cvdnn_layers.kernels.target import LANES
from cvdnn_layers.kernels.vectors import across, lanes, load, splat, store

_RUN = 4096  # elements that are summed apart, which keeps the rounding error of a long sum small
_CHAINS = 4  # independent sums, to hide the latency of an addition

Fold = Callable[..., Any]  # (combine, identity, term) gives the combination of term(x, its index) over the axis


class Extents(NamedTuple):
    length: Any
    inner: Any
    scale: Any  # the bits of a float
    epsilon: Any  # the same


def _as_floats(indices: Any) -> Any:
    return Value(emit().sitofp(indices.raw, VECTOR))


def _results(statistic: str, fold: Fold, scale: Any, epsilon: Any) -> list[Any]:
    if statistic in ("max", "argmax", "softmax"):
        peak = fold(maximum, -math.inf, lambda x, _: x)
        if statistic == "argmax":
            return [fold(least, math.inf, lambda x, i: select((x == peak) | (x != x), _as_floats(i), math.inf))]
        return [peak] if statistic == "max" else [peak, 1.0 / fold(operator.add, 0.0, lambda x, _: exp(x - peak))]
    mean = fold(operator.add, 0.0, lambda x, _: x) * scale
    if statistic == "sum":
        return [mean]
    variance = fold(operator.add, 0.0, lambda x, _: (x - mean) * (x - mean)) * scale
    return [mean, 1.0 / builtin("sqrt", variance + epsilon)]


def _along_row(row: Pointer, length: Any) -> Fold:
    def fold(combine: Any, identity: float, term: Any) -> Any:
        total, whole = Variable(identity), length & -(_CHAINS * LANES)
        for start in loop(0, whole, _RUN):
            chains = [Variable(identity) for _ in range(_CHAINS)]
            for x in loop(start, least(start + _RUN, whole), _CHAINS * LANES):
                for i, chain in enumerate(chains):
                    chain.set(combine(chain, term(load(row + (x + i * LANES)), lanes(x + i * LANES))))
            total.set(reduce(combine, chains, total))
        for x in loop(whole, length, LANES):
            mask = lanes() < splat(length - x)
            total.set(combine(total, select(mask, term(load(row + x, mask), lanes(x)), identity)))
        return across(total, combine)

    return fold


def _down_columns(top: Pointer, length: Any, pitch: Any, mask: Any) -> Fold:
    def fold(combine: Any, identity: float, term: Any) -> Any:
        total = Variable(identity)
        for start in loop(0, length, _RUN // LANES):
            part = Variable(identity)
            for i in loop(start, least(start + _RUN // LANES, length)):
                part.set(combine(part, term(load(top + i * pitch, mask), splat(i))))
            total.set(combine(total, part))
        return Value(total.raw)

    return fold


def _store_integers(target: Pointer, values: Any, count: Any) -> None:
    for lane in loop(count):
        target[lane] = Value(emit().fptosi(emit().extract_element(values.raw, lane.raw), INT))


def statistics(arguments: Value, operands: Value, task: Value, _: Value, statistic: str, contiguous: bool) -> None:
    """Operands: the input, then (outer, inner) results.

    "sum" gives the scaled sum; "max" the maximum; "argmax" where it first occurs, as int64;
    "moments" the mean and the inverse standard deviation;
    "softmax" the maximum and the inverse sum of exponentials.
    """
    tasks, e = read(Tasks, arguments), read(Extents, arguments + 8 * len(Tasks._fields))
    first, stop, left, width = tasks.bounds(task, e.inner)
    scale, epsilon = (splat(bits).bits_as(VECTOR) for bits in (e.scale, e.epsilon))
    for row in loop(first, stop):
        for column in loop(left, left + width, LANES):
            count, place = least(left + width - column, LANES), row * e.inner + column
            mask, source = lanes() < splat(count), Pointer(ints(operands)[0]) + (row * e.length * e.inner + column)
            fold = _along_row(source, e.length) if contiguous else _down_columns(source, e.length, e.inner, mask)
            for i, result in enumerate(_results(statistic, fold, scale, epsilon), 1):
                if statistic == "argmax":
                    _store_integers(ints(ints(operands)[i]) + place, result, count)
                else:
                    store(Pointer(ints(operands)[i]) + place, result, mask)
