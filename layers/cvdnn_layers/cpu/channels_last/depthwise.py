"""Depthwise convolution along the channels, in floats and in bytes. In floats, also groups of 2, 4 or 8 channels.

Bytes have no channels to put in one word, so a word holds a *column*: one channel of up to four input lines. One dot
product then does three taps of a 3x3 kernel. Padding is the zero point, and a sum starts at minus the zero point times
the weights' sum.

A narrow group lies within one vector. Each of its members in turn is spread over the group's lanes, and multiplied.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Layer, TensorSpec
from cvdnn_layers.cpu.channels_last import window
from cvdnn_layers.cpu.channels_last.finishing import MatrixEnding, OutputMatrices
from cvdnn_layers.cpu.channels_last.task import RowTensors
from cvdnn_layers.cpu.channels_last.window import STRIP, Reach, SlidingArgs, StripPlace
from cvdnn_layers.cpu.factors import Factors
from cvdnn_layers.cpu.formats import column_coding
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.formats.int8 import ByteRows
from cvdnn_layers.cpu.formats.rows import RowCoding
from cvdnn_layers.cpu.launch import Scratch, aligned, ceil_div, launch
from cvdnn_layers.cpu.registry import Work
from cvdnn_layers.cpu.tensors import WORD, Way, step
from cvdnn_layers.geometry import Axis
from cvdnn_layers.jit.bytes import BYTES, zero_point
from cvdnn_layers.jit.ir import Int, Pointer, Value, Variable, loop, select, stack, when
from cvdnn_layers.jit.math import flushing_denormals
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import lanes, load, permute, splat, store
from cvdnn_layers.lowering import Packer


class DepthwiseVariant(NamedTuple):
    coding: RowCoding
    lines: int  # in a word
    group_width: int
    has_zero: bool
    reach: Reach
    ending: MatrixEnding


@flushing_denormals()
def weigh(p: SlidingArgs, tensors: RowTensors, task: Value, scratch: Scratch, variant: DepthwiseVariant) -> None:
    """The `setting` is the packed vectors for each vector of channels."""
    if not isinstance(variant.coding, ByteRows):
        window.slide(p, tensors, task, variant.ending, partial(_strip_of_floats, p, tensors, variant))
        return
    padding = Pointer(stack(LANES, BYTES.element).address, BYTES.element)
    store(padding, (zero_point(tensors.zero) if variant.has_zero else splat(0)).cast("trunc", BYTES))
    window.slide(p, tensors, task, variant.ending, partial(_strip_of_bytes, p, tensors, variant, padding))


def _input_line(p: SlidingArgs, x: Pointer, place: StripPlace, tap: Int) -> tuple[Pointer, Value]:
    """Where the strip's channels start in it, and whether it exists."""
    y = place.line * p.h.stride + tap * p.h.dilation - p.h.begin
    return x + ((place.item * p.h.size + y) * p.w.size * p.channels + place.channel), y.within(p.h.size)


def _strip_of_floats(p: SlidingArgs, tensors: RowTensors, variant: DepthwiseVariant, place: StripPlace) -> list[Value]:
    reach, width = variant.reach, variant.group_width
    totals = [Variable(0.0) for _ in range(STRIP)]
    for tap in loop(p.h.kernel):
        line, is_inside = _input_line(p, Pointer(tensors.x), place, tap)
        with when(is_inside, likely=True):
            for member in loop(width) if width > 1 else [0]:
                taps = Variable(place.vector * p.setting + (tap * width + member) * p.w.kernel)
                for first in window.first_columns(p, place, reach):
                    weights = [load(Pointer(tensors.weights) + (taps + i) * LANES) for i in range(reach.taps)]
                    taps.set(taps + reach.taps)
                    for offset, uses in reach.columns():
                        with when((first + offset).within(p.w.size), likely=True):
                            value = load(line + (first + offset) * p.channels)
                            if width > 1:
                                value = permute(value, (lanes() & -width) + splat(member))
                            for output, i in uses:
                                totals[output].set(totals[output] + value * weights[i])
    return [total.get() for total in totals]


def _strip_of_bytes(
    p: SlidingArgs, tensors: RowTensors, variant: DepthwiseVariant, padding: Pointer, place: StripPlace
) -> list[Value]:
    coding, reach = variant.coding, variant.reach
    assert isinstance(coding, ByteRows)
    packed = Pointer(tensors.weights) + place.vector * p.setting * LANES
    zero = coding.zero(tensors.zero if variant.has_zero else None)
    opening = coding.opening(packed, [load(packed)], zero)
    totals = [Variable(opening) for _ in range(STRIP)]
    outside = coding.column([load(padding)] * variant.lines)
    taps = Variable(1)
    for top in loop(0, p.h.kernel, variant.lines):
        starts, pitches = [], []
        for tap in range(variant.lines):
            line, is_inside = _input_line(p, tensor(tensors.x, "void8"), place, top + tap)
            starts.append(tensor(select(is_inside, line.address, padding.address), "void8"))
            pitches.append(select(is_inside, p.channels, 0))
        for first in window.first_columns(p, place, reach):
            weights = [load(packed + (taps + i) * LANES) for i in range(reach.taps)]
            taps.set(taps + reach.taps)
            for offset, uses in reach.columns():
                word = Variable(outside)
                with when((first + offset).within(p.w.size), likely=True):
                    parts = [load(start + (first + offset) * pitch) for start, pitch in zip(starts, pitches)]
                    word.set(coding.column(parts))
                for output, i in uses:
                    totals[output].set(coding.format.add(totals[output], image=word.get(), weights=weights[i]))
    return [coding.closing(total.get(), packed, []) for total in totals]


def _pack(coding: RowCoding, lines: int, kernel: tuple[int, int], weights: Array, zeros: Array | None = None) -> Array:
    """For each vector of channels: a format's leading vector, and then those of the taps in the order of their use."""
    channels, width = weights.shape[:2]
    taps = weights.reshape(channels, width, *kernel)
    if isinstance(coding, ByteRows):
        centres = np.zeros(1, weights.dtype) if zeros is None else zeros.ravel()
        height = ceil_div(kernel[0], lines)
        columns = np.empty((channels, height, kernel[1], coding.format.in_a_word), weights.dtype)
        columns[:] = centres[:, None, None, None]
        for line in range(kernel[0]):
            columns[:, line // lines, :, line % lines] = taps[:, 0, line]
        words, leads = coding.pack(columns.reshape(1, channels, -1), zeros)
        rows = np.concatenate([leads[0][0, :, None], words[0]], axis=1)
    else:
        rows = taps.swapaxes(1, 2).reshape(channels, -1).view(WORD)
    firsts = np.minimum(np.arange(0, channels, LANES), channels - LANES)
    vectors = rows[firsts[:, None] + np.arange(LANES)].mT
    packed = aligned(vectors.nbytes).view(WORD).reshape(vectors.shape)
    packed[:] = vectors
    return packed


@lru_cache(1024)
def _packer(coding: RowCoding, lines: int, kernel: tuple[int, int], channels: int, vectors: int) -> Packer:
    spec = TensorSpec((ceil_div(channels, LANES), vectors, LANES), WORD)
    return Packer(("depthwise", coding, lines, kernel), partial(_pack, coding, lines, kernel), spec)


def is_narrow(factors: Factors, groups: int) -> bool:
    """Whether each group has as many outputs as inputs, and so few that it lies within a vector."""
    outputs, width = factors.weights.shape[:2]
    widths = (1, 2, 4, 8) if factors.x.dtype == FLOAT32 else (1,)
    return groups > 1 and outputs == groups * width and width in widths and width < LANES


def depthwise(work: Work[Layer], factors: Factors, axes: Sequence[Axis]) -> Way:
    x = factors.x
    channels, width = factors.weights.shape[:2]
    h, w = window.lines_and_columns(axes, channels)
    coding = RowCoding(FLOATS) if x.dtype == FLOAT32 else column_coding(x.dtype, work.layer.facts.centred_weights)
    words_down = coding.words(h.kernel)
    lines = ceil_div(h.kernel, words_down)
    vectors = coding.leads + words_down * width * w.kernel
    reach = Reach.of(w)
    loads = len(reach.columns()) * (w.kernel // reach.taps) * h.kernel * width
    strip_cycles = (
        max(STRIP * vectors / coding.format.rate, loads) + STRIP * (2 + h.stride * w.stride * x.dtype.itemsize / 4) + 10
    )
    matrices = OutputMatrices.of(work.output, work.epilogue, channels_last=True)
    arguments, tasks, cycles = window.cut(x.shape[0], h, w, channels, matrices, strip_cycles, vectors)
    variant = DepthwiseVariant(coding, lines, width, factors.x_zero is not None, reach, matrices.ending)
    weights = factors.packed(_packer(coding, lines, (h.kernel, w.kernel), channels, vectors))
    tensors = RowTensors(x, work.output, weights, factors.x_zero, work.epilogue.operands)
    name = "depthwise" if width == 1 else "narrow groups"
    return Way(
        f"{name}, channels last{coding.suffix}",
        [step(launch(weigh, variant, arguments, tasks, cycles), tensors)],
    )
