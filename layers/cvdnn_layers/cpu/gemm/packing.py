"""The two packers of weights: in NumPy for a copy that is kept, and within a task where that would be too large."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, TensorSpec
from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.formats.int8 import Bytes
from cvdnn_layers.cpu.gemm.algorithm import Algorithm
from cvdnn_layers.cpu.gemm.task import Box, GemmArgs
from cvdnn_layers.cpu.gemm.winograd import weighted
from cvdnn_layers.cpu.launch import aligned, ceil_div
from cvdnn_layers.cpu.tensors import WORD
from cvdnn_layers.jit.ir import VECTOR, Pointer, Value, ints, loop, min_
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import LINE, Mask, first_lanes, interleave, load, prefetch, store
from cvdnn_layers.lowering import Packer

Factors = Sequence[Sequence[float]]  # for each of an axis's packed weights, a factor for every tap
_PACKED_AT_ONCE = 1 << 18  # weights
_CHANNELS_AHEAD = 8


def _aligned(shape: Sequence[int], dtype: np.dtype) -> Array:
    return aligned(dtype.itemsize * math.prod(shape)).view(dtype).reshape(shape)


@lru_cache(2048)
def prepacked(a: Algorithm, groups: int, side: Bytes | None = None) -> Packer:
    """Of floats, or of a `side` of bytes and any zero points."""
    key = frozenset([(a.key, groups, side)])  # every plan looks it up, and a frozenset remembers its hash
    pack = partial(_prepack_bytes, a, groups, side) if side else partial(_prepack_floats, a, groups)
    return Packer(key, pack, TensorSpec((groups, a.weights), a.format.dtype))


def transposed(spec: TensorSpec) -> Packer:
    """The first axis last. Like the next two, it takes its sizes from the array, since it serves other plans too."""
    inner = spec.rank - 1  # an LSTM's array has one more axis before these, for its directions

    def pack(x: Array) -> Array:
        return x.reshape(-1, math.prod(x.shape[-inner:])).T.copy()

    return Packer(("transposed", inner), pack, TensorSpec((spec.size // spec.shape[0], spec.shape[0]), FLOAT32))


def _by_taps(a: Algorithm, groups: int, weights: Array) -> Array:
    """A view, from the layer's own order to (d, h, w, group, output, channel)."""
    kernel = [axis.kernel for axis in a.axes]
    if a.transposed:
        return weights.reshape(groups, -1, a.outputs, *kernel).transpose(3, 4, 5, 0, 2, 1)
    return weights.reshape(groups, a.outputs, -1, *kernel).transpose(3, 4, 5, 0, 1, 2)


def _transformed(a: Algorithm, weights: Array) -> Array:
    with np.errstate(all="ignore"):
        for index, axis in enumerate(a.axes):
            weights = axis.filtered(weights, index)
    return weights


def _prepack_floats(a: Algorithm, groups: int, weights: Array) -> Array:
    weights = _by_taps(a, groups, weights)
    return _prepack(a, groups, lambda outputs: a.format.pack_weights(_transformed(a, weights[..., outputs, :])))


def _prepack_bytes(a: Algorithm, groups: int, side: Bytes, weights: Array, zeros: Array | None = None) -> Array:
    weights = _by_taps(a, groups, weights)
    if zeros is not None:
        zeros = np.broadcast_to(zeros.ravel(), groups * a.outputs).reshape(groups, a.outputs)

    def words_of(outputs: slice) -> Array:
        words = side.pack(weights[..., outputs, :], None if zeros is None else zeros[:, outputs])
        if not a.winograd:
            return _transformed(a, words)
        halves = _transformed(a, words.view(np.int16)) * 2 ** sum(a.fraction_bits)  # whole, and so exact in float32
        return np.ascontiguousarray(halves, np.int16).view(WORD)

    return _prepack(a, groups, words_of)


def _prepack(a: Algorithm, groups: int, words_of: Callable[[slice], Array]) -> Array:
    """To (group, the order in which the micro-kernel reads them).

    `words_of` gives some outputs' transformed weights as (d, h, w, group, output, word).
    """
    packed = _aligned((groups, a.blocks, a.steps * a.rows), a.format.dtype)
    at_once = max(_PACKED_AT_ONCE // (groups * a.steps * a.rows or 1), 1)
    for first in range(0, a.blocks, at_once):
        target = packed[:, first : first + at_once]
        blocks = target.shape[1]
        words = words_of(slice(first * a.block, (first + blocks) * a.block))
        words = _zero_padded(_zero_padded(words, 4, blocks * a.block), 5, a.words)
        words = words.reshape(-1, groups, blocks, a.block, a.words)
        start = 0
        for reads in a.reads:
            rows = words[reads].transpose(2, 3, 0, 4, 1, 5).reshape(groups, blocks, len(reads) * a.block, -1)
            tiles = ceil_div(rows.shape[2], a.rows)
            rows = _zero_padded(rows, 2, tiles * a.rows).reshape(groups, blocks, tiles, a.rows, -1, a.format.abreast)
            stop = start + rows[0, 0].size
            target[:, :, start:stop] = rows.swapaxes(3, 4).reshape(groups, blocks, -1)
            start = stop
    return packed.reshape(groups, -1)


def _zero_padded(array: Array, axis: int, size: int) -> Array:
    """The rows that this adds give sums that are never stored, so a NaN cannot spread through them."""
    missing = size - array.shape[axis]
    return np.pad(array, [(0, missing if i == axis else 0) for i in range(array.ndim)]) if missing else array


class PackVariant(NamedTuple):
    rows: int
    filters: tuple[Factors, ...]
    transposed: bool
    format: Format


def pack(p: GemmArgs, box: Box, weights: Pointer, target: Pointer, variant: PackVariant) -> None:
    """The block is one tile of `rows` outputs. A vector holds one tap of some, and of as many channels as fill it."""
    rows, filters, transposed, format = variant
    strides = p.weights
    kernel = [len(factors[0]) for factors in filters]
    taps = math.prod(kernel)
    width = min(rows, LANES // format.abreast)  # the outputs in a vector
    abreast = LANES // width  # and the channels
    ahead = max(_CHANNELS_AHEAD, 2 * abreast)

    def kernel_of(output: Value, word: Value, first: int, mask: Mask) -> Value:
        """Some of its taps. Lanes beyond the last channel or output repeat it."""
        offset = min_(output, box.outputs - 1) * strides.row + min_(word, p.channels - 1) * strides.column
        return load(weights + offset + first, mask)

    def vectors(output: Value, channel: Value) -> list[Value]:
        """One for each tap."""
        if width == 1 and taps == 1 and not transposed:  # it lies as it is wanted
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
            values = [value.cast("bitcast", format.transform_kind) for value in vectors(output, channel)]
            first = target + (channel * rows + output * abreast)
            for entry, value in enumerate(_filtered(np.array(values, object).reshape(kernel), filters)):
                word = format.weight_word(value.cast("bitcast", VECTOR))
                store(first + ints(p.tables.weight_places)[entry], word, inside)


def _by_tap(kernels: Sequence[Callable[[int, Mask], Value]], taps: int) -> list[Value]:
    """A vector for each tap, with a kernel in each lane."""
    vectors = []
    for first in range(0, taps, LANES):
        mask = first_lanes(taps - first) if taps - first < LANES else None
        vectors += interleave([kernel(first, mask) for kernel in kernels])
    return vectors[:taps]


def _filtered(kernel: Array, filters: Sequence[Factors]) -> Iterator[Value]:
    """From an array of Values. In C order, and one at a time, so that few are in registers at once."""
    for factors in filters[0]:
        part = weighted(factors, list(kernel))
        yield from _filtered(part, filters[1:]) if filters[1:] else [part]
