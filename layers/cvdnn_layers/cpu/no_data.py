"""FindNoData. One step reads everything, but only for the peaks.

The second collects exponents until a gap is ruled out, which on ordinary data takes the first few vectors of a row.
"""

import operator
from typing import NamedTuple

import numpy as np

from cvdnn_layers.cpu.launch import RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.registry import Work, lowers
from cvdnn_layers.cpu.tensors import TensorField, Way, step, temporary
from cvdnn_layers.jit.ir import INDICES, INT, INT32, Pointer, Value, Variable, loop, max_, min_, repeat, select, when
from cvdnn_layers.jit.storage import STORAGES, tensor
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import Mask, across, first_lanes, lane, load, span, splat
from cvdnn_layers.lowering import Declined
from cvdnn_layers.no_data import ALONE, FAR_BELOW, HUGE, LARGE, MIN_VALUES, FindNoData, has_gap, rows_of

_BIAS = 127  # of a float32's exponent
_ZERO = 31  # the bit that stands for zeros, beside the exponents'
_UNROLLED = 4 * LANES
_LOOK = 256  # elements, after which the exponents are judged again


class NoDataArgs(NamedTuple):
    tasks: RowTasks


class VerdictTensors(NamedTuple):
    x: TensorField
    peaks: TensorField
    flag: TensorField


def _magnitudes(x: Pointer, mask: Mask = None) -> Value:
    """As integers, which are ordered like the floats, with NaN above them all."""
    return load(x, mask).cast("bitcast", INDICES) & 0x7FFFFFFF


def find_peaks(p: NoDataArgs, tensors: Tensors, task: Value, _: Scratch, variant: str) -> None:
    first, stop, left, width = p.tasks.bounds(task)
    whole = width & -_UNROLLED
    for row in loop(first, stop):
        x = tensor(tensors.x, variant) + (row * p.tasks.width + left)
        peak = Variable(splat(0))
        for i in loop(0, whole, _UNROLLED):
            a, b, c, d = (_magnitudes(x + (i + offset)) for offset in range(0, _UNROLLED, LANES))
            peak.set(max_(peak.get(), max_(max_(a, b), max_(c, d))))
        for i in loop(whole, width, LANES):
            peak.set(max_(peak.get(), _magnitudes(x + i, first_lanes(width - i))))
        Pointer(tensors.y, INT32)[row * p.tasks.pieces + task % p.tasks.pieces] = lane(across(peak.get(), max_))


def _exponents(x: Pointer, count: Value, peak: Value) -> Value:
    """The set of those of `count` elements, with the bit for zeros."""
    seen = Variable(splat(0))
    for i, mask in span(count):
        magnitudes = _magnitudes(x + i, mask)
        # Another thread may be writing to the blob, so not even the peak bounds the shift.
        depths = min_(max_(splat(peak + _BIAS) - (magnitudes >> 23), 0), FAR_BELOW)
        bits = splat(1) << select(magnitudes == 0, splat(_ZERO), depths)
        seen.set(seen | (bits if mask is None else select(mask, bits, 0)))
    return lane(across(seen.get(), operator.or_)).cast("zext", INT)


def _holds_no_data(x: Pointer, width: Value | int, peak: Value) -> Value:
    large = (Variable(1) << min_(max_(peak - (LARGE - 1), 0), FAR_BELOW)) - 1
    nonzero = (1 << _ZERO) - 1
    seen = Variable(1)
    done = Variable(0)

    def is_open() -> Value:
        """Whether one tiny value among the rest of the row would leave a gap."""
        return (done < width) & has_gap((seen & nonzero) | (1 << FAR_BELOW), large)

    with repeat(is_open):
        seen.set(seen | _exponents(x + done, min_(width - done, _LOOK), peak))
        done.set(done + _LOOK)
    is_alone = (seen == 1 | 1 << _ZERO) & (peak >= ALONE)
    return has_gap(seen & nonzero, large) | is_alone


def judge_peaks(p: NoDataArgs, tensors: VerdictTensors, task: Value, _: Scratch, variant: str) -> None:
    width, pieces = p.tasks.width, p.tasks.pieces
    flag = Pointer(tensors.flag, INT32)
    flag[0] = 0
    for row in loop(p.tasks.rows):
        largest = Variable(0)
        for piece in loop(pieces):
            largest.set(max_(largest.get(), Pointer(tensors.peaks, INT32)[row * pieces + piece].cast("zext", INT)))
        peak = (largest >> 23) - _BIAS
        with when(peak >= HUGE):
            flag[0] = 1
        with when((flag[0] == 0) & (largest != 0) & (width >= MIN_VALUES)):
            flag[0] = _holds_no_data(tensor(tensors.x, variant) + row * width, width, peak).cast("zext", INT32)


@lowers(FindNoData, dtypes=None)
def lower_find_no_data(work: Work[FindNoData]) -> Way:
    x = work.input()
    if x.dtype.name not in STORAGES:
        raise Declined(f"its kernel takes no {x.dtype}")
    rows = rows_of(x.shape)
    tasks = cut_rows(rows, x.size // rows, 1.5)
    peaks = temporary((rows, tasks.pieces), np.dtype(np.int32))
    reading = launch(find_peaks, x.dtype.name, NoDataArgs(tasks), tasks.total, tasks.cycles)
    judging = launch(judge_peaks, x.dtype.name, NoDataArgs(tasks), 1, 200 * rows)
    return Way("exponents", [step(reading, Tensors(x, peaks)), step(judging, VerdictTensors(x, peaks, work.output))])
