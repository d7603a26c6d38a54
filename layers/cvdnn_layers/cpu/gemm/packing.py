"""The two packers of weights: in NumPy for a copy that is kept, and within a task where that would be too large."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, TensorSpec
from cvdnn_layers.cpu.gemm.algorithm import Algorithm
from cvdnn_layers.cpu.gemm.microkernel import PANEL
from cvdnn_layers.cpu.gemm.rounding import rounded_vectors, words_for
from cvdnn_layers.cpu.gemm.splitting import split_weight, split_weights
from cvdnn_layers.cpu.gemm.task import Box, Element, GemmArgs
from cvdnn_layers.cpu.gemm.winograd import weighted
from cvdnn_layers.cpu.launch import aligned, ceil_div
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.dots import INT16S
from cvdnn_layers.jit.ir import VECTOR, Pointer, Value, ints, loop, min_
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import LINE, Mask, first_lanes, interleave, load, prefetch, store
from cvdnn_layers.lowering import Packer

Factors = Sequence[Sequence[float]]  # for each of an axis's packed weights, a factor for every tap
_PACKED_AT_ONCE = 1 << 18  # weights
_CHANNELS_AHEAD = 8


def _floats(shape: Sequence[int]) -> Array:
    return aligned(4 * math.prod(shape)).view(np.float32).reshape(shape)


@lru_cache(2048)
def prepacked(a: Algorithm, groups: int) -> Packer:
    key = frozenset([(a.key, groups)])  # every plan looks it up, and a frozenset remembers its hash
    return Packer(key, partial(_prepack, a), TensorSpec((groups, a.weights), FLOAT32))


def transposed(spec: TensorSpec) -> Packer:
    """The first axis last. Like the next two, it takes its sizes from the array, since it serves other plans too."""
    inner = spec.rank - 1  # an LSTM's array has one more axis before these, for its directions

    def pack(x: Array) -> Array:
        return x.reshape(-1, math.prod(x.shape[-inner:])).T.copy()

    return Packer(("transposed", inner), pack, TensorSpec((spec.size // spec.shape[0], spec.shape[0]), FLOAT32))


def panels(channels: int, columns: int, is_transposed: bool) -> Packer:
    """A MatMul's second matrix, in the order in which the micro-kernel reads it."""

    def pack(b: Array) -> Array:
        b = b.T if is_transposed else b
        b = _zero_padded(b, 1, ceil_div(b.shape[1], PANEL) * PANEL).reshape(len(b), -1, PANEL).swapaxes(0, 1)
        np.copyto(packed := _floats(b.shape), b)
        return packed

    return Packer(("panels", is_transposed), pack, TensorSpec((ceil_div(columns, PANEL), channels, PANEL), FLOAT32))


def rounded_image(channels: int, columns: int, is_transposed: bool) -> Packer:
    """A MatMul's second matrix, with each column rounded to 16 bits."""

    def pack(b: Array) -> Array:
        return np.ascontiguousarray(rounded_vectors(b if is_transposed else b.T).T)

    return Packer(("rounded", is_transposed), pack, TensorSpec((words_for(channels), columns), FLOAT32))


def _prepack(a: Algorithm, weights: Array) -> Array:
    """From the layer's own order to (group, the order in which the micro-kernel reads them)."""
    sides = (a.channels, a.outputs) if a.transposed else (a.outputs, a.channels)
    weights = weights.reshape(-1, *sides, *[axis.kernel for axis in a.axes])
    weights, groups = weights.swapaxes(1, 1 + a.transposed), len(weights)
    packed = _floats((groups, a.blocks, a.steps * a.rows))
    abreast = amx.SIDE if a.element.on_amx else 1  # words of one row
    at_once = max(_PACKED_AT_ONCE // (groups * a.steps * a.rows or 1), 1)
    for first in range(0, a.blocks, at_once):
        target, start = packed[:, first : first + at_once], 0
        count = target.shape[1]
        part = _zero_padded(weights[:, first * a.block : (first + count) * a.block], 1, count * a.block)
        part = part.transpose(3, 4, 5, 0, 1, 2)
        with np.errstate(all="ignore"):
            for index, axis in enumerate(a.axes):
                part = axis.filtered(part, index)
        part = part.reshape(-1, groups, count, a.block, a.channels)
        if a.element:
            part = rounded_vectors(part) if a.rounds else _zero_padded(split_weights(part), 4, a.words)
        for reads in a.reads:
            rows = part[reads].transpose(2, 3, 0, 4, 1, 5).reshape(groups, count, len(reads) * a.block, -1)
            tiles = ceil_div(rows.shape[2], a.rows)
            rows = _zero_padded(rows, 2, tiles * a.rows).reshape(groups, count, tiles, a.rows, -1, abreast)
            stop = start + rows[0, 0].size
            target[:, :, start:stop] = rows.swapaxes(3, 4).reshape(groups, count, -1)
            start = stop
    return packed.reshape(groups, -1)


def _zero_padded(array: Array, axis: int, size: int) -> Array:
    """The rows that this adds give sums that are never stored, so a NaN cannot spread through them."""
    missing = size - array.shape[axis]
    return np.pad(array, [(0, missing * (i == axis)) for i in range(array.ndim)]) if missing else array


class PackVariant(NamedTuple):
    rows: int
    filters: tuple[Factors, ...]
    transposed: bool
    element: Element


def pack(p: GemmArgs, box: Box, weights: Pointer, target: Pointer, variant: PackVariant) -> None:
    """The block is one tile of `rows` outputs. A vector holds one tap of some, and of as many channels as fill it."""
    (rows, filters, transposed, element), strides = variant, p.weights
    kernel, exact = [len(own[0]) for own in filters], element.is_exact
    taps, width = math.prod(kernel), 1 if element.on_amx else min(rows, LANES)
    ahead = max(_CHANNELS_AHEAD, 2 * (abreast := LANES // width))

    def kernel_of(output: Value, word: Value, first: int, mask: Mask) -> Value:
        """Some of its taps. Lanes beyond the last channel or output repeat it."""
        offset = min_(output, box.outputs - 1) * strides.row + min_(word, p.channels - 1) * strides.column
        return load(weights + offset + first, mask)

    def vectors(output: Value, channel: Value) -> list[Value]:
        """One for each tap."""
        if element.on_amx and taps == 1 and not transposed:
            return [kernel_of(output, channel, 0, first_lanes(p.channels - channel))]
        for word in range(abreast):
            column = weights + (channel + word) * strides.column
            for i in range(0, width, max(LINE // taps, 1) if transposed else 1):
                for j in range(0, taps, LINE):
                    prefetch(column + ((output + i) * strides.row + ahead * strides.column + j))
        kernels = [partial(kernel_of, output + i, channel + j) for j in range(abreast) for i in range(width)]
        return _by_tap(kernels, taps)

    for channel in loop(0, p.channels, abreast):
        inside = first_lanes((p.channels - channel) * width) if 1 < abreast < LANES else None
        for output in loop(0, rows, width):
            values = [value.cast("bitcast", INT16S if exact else VECTOR) for value in vectors(output, channel)]
            first = target + (channel * rows + output * abreast)
            for entry, value in enumerate(_filtered(np.array(values, object).reshape(kernel), filters)):
                value = split_weight(value) if element == Element.SPLIT else value.cast("bitcast", VECTOR)
                store(first + ints(p.tables.weight_places)[entry], value, inside)


def _by_tap(kernels: Sequence[Callable[[int, Mask], Value]], taps: int) -> list[Value]:
    """A vector for each tap, with a kernel in each lane."""
    found = []
    for first in range(0, taps, LANES):
        mask = first_lanes(taps - first) if taps - first < LANES else None
        found += interleave([kernel(first, mask) for kernel in kernels])
    return found[:taps]


def _filtered(kernel: Array, filters: Sequence[Factors]) -> Iterator[Value]:
    """From an array of Values. In C order, and one at a time, so that few are in registers at once."""
    for factors in filters[0]:
        part = weighted(factors, list(kernel))
        yield from _filtered(part, filters[1:]) if filters[1:] else [part]
