"""MaxPool and AveragePool, on a map that lies channels last."""

import math
import operator
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32
from cvdnn_layers.cpu.channels_last import window
from cvdnn_layers.cpu.channels_last.finishing import MatrixEnding, OutputMatrices
from cvdnn_layers.cpu.channels_last.task import RowTensors
from cvdnn_layers.cpu.channels_last.window import STRIP, Reach, SlidingArgs, StripPlace
from cvdnn_layers.cpu.launch import Scratch, launch
from cvdnn_layers.cpu.registry import Work
from cvdnn_layers.cpu.tensors import Way, step
from cvdnn_layers.geometry import Axis
from cvdnn_layers.jit.ir import FLOAT, Value, Variable, loop, select, when
from cvdnn_layers.jit.math import maximum
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.vectors import load, splat
from cvdnn_layers.layout import to_first
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.pooling import AveragePool, Pooling
from cvdnn_layers.symbolic import max_of


class PoolVariant(NamedTuple):
    averages: bool
    dtype: np.dtype
    reach: Reach
    ending: MatrixEnding


def pool(p: SlidingArgs, tensors: RowTensors, task: Value, scratch: Scratch, variant: PoolVariant) -> None:
    """The `setting` is 1 if an average counts the pads."""
    h, w = p.h, p.w
    combine = operator.add if variant.averages else maximum

    def strip_at(place: StripPlace) -> list[Value]:
        totals = [Variable(0.0 if variant.averages else -math.inf) for _ in range(STRIP)]
        for tap in loop(h.kernel):
            y = place.line * h.stride + tap * h.dilation - h.begin
            line = tensor(tensors.x, variant.dtype.name) + ((place.item * h.size + y) * w.size * p.channels)
            with when(y.within(h.size)):
                for first in window.first_columns(p, place, variant.reach):
                    for offset, uses in variant.reach.columns():
                        with when((first + offset).within(w.size), likely=True):
                            value = load(line + ((first + offset) * p.channels + place.channel))
                            for output, _ in uses:
                                totals[output].set(combine(totals[output], value))
        if not variant.averages:
            return [total.get() for total in totals]
        lines = _counted(h, place.line, p.setting)
        counts = [lines * _counted(w, place.left + output, p.setting) for output in range(STRIP)]
        return [total / splat(count.cast("sitofp", FLOAT)) for total, count in zip(totals, counts)]

    window.slide(p, tensors, task, variant.ending, strip_at)


def _counted(axis: Axis, output: Value, pads_count: int) -> Value:
    """The taps that count for this output. What ceil_mode adds never does."""
    before = axis.begin * pads_count
    after = axis.end * pads_count
    count = Variable(0)
    for tap in loop(axis.kernel):
        position = output * axis.stride + tap * axis.dilation - axis.begin + before
        count.set(select(position.within(before + axis.size + after), count + 1, count))
    return count.get()


def pooling(work: Work[Pooling]) -> Way:
    layer, x = work.layer, work.input()
    if x.dtype not in (FLOAT32, np.uint8, np.int8) or len(work.outputs) > 1:
        raise Declined("channels last, it pools only floats and bytes, and gives no indices")
    h, w = window.lines_and_columns(layer.axes(to_first(x.shape)), x.shape[-1])
    if max(h.kernel, w.kernel) > 4 * max_of(h.size, w.size):
        raise Declined("its window is mostly padding")
    averages = isinstance(layer, AveragePool)
    matrices = OutputMatrices.of(work.output, work.epilogue, channels_last=True)
    strip_cycles = STRIP * (h.kernel * w.kernel * 0.7 + h.stride * w.stride + 4 * averages) + 20
    pads_count = layer.count_include_pad if isinstance(layer, AveragePool) else 0
    arguments, tasks, cycles = window.cut(x.shape[0], h, w, x.shape[-1], matrices, strip_cycles, pads_count)
    kernel = launch(pool, PoolVariant(averages, x.dtype, Reach.of(w), matrices.ending), arguments, tasks, cycles)
    tensors = RowTensors(x, work.output, weights=None, zero=None, epilogue=work.epilogue.operands)
    return Way("sliding window, channels last", [step(kernel, tensors)])
