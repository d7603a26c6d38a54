"""Passes that put a tensor of bytes into the micro-kernel's words: pairs of int16, or quads of bytes.

A pair is less its zero point. A quad has no room for that, so after a vector's quads comes one pair for every 128
channels, which corrects the sum: (x - a).(w - b) = x.w + sum(x) * -b + -a * sum(w - b).
Take the pixel (7, 9) with the zero point 5, and the weights (3, 4) with 1. Their quads give 57, and their pairs
(16, -5) and (-1, 5) give -41. That is 16 = (2, 4).(2, 3). Padding is all zeros, and so adds nothing.
If a and b are both 0, as in a `rectified` convolution on x86, the pairs are left out.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from cvdnn_layers.cpu.gemm.rounding import row_tasks
from cvdnn_layers.cpu.gemm.task import Element, WeightStrides
from cvdnn_layers.cpu.launch import RowTasks, Scratch, ceil_div, cut_rows, launch
from cvdnn_layers.cpu.tensors import WORD, NamedStep, Tensor, TensorField, step, temporary
from cvdnn_layers.jit import amx, vectors
from cvdnn_layers.jit.dots import FIRST_IS_SIGNED, INT16S, add_quads
from cvdnn_layers.jit.ir import INDICES, INT32, Int, Pointer, Value, Variable, dot, loop, max_, min_, select, unravel
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import Mask, across, deinterleave, first_lanes, lane, lanes, load, prefetch, splat, store
from cvdnn_layers.symbolic import min_of

BLOCK = 128  # channels, whose sum fits an int16
_STRIP = 4 * LANES  # columns
_BYTES_AHEAD = 2048


class WordTensors(NamedTuple):
    x: TensorField
    y: TensorField
    zeros: TensorField


class WordArgs(NamedTuple):
    tasks: RowTasks
    channels: int
    padded: int  # the channels, with the zeros that follow them
    words: int
    matrices: int = 1  # in a group
    strides: WeightStrides = WeightStrides(0, 0, 0, 0)  # `row` is from one matrix to the next


def _bits(address: Int, offset: Int, mask: Mask) -> Value:
    return load(tensor(address, "void8") + offset, mask).cast("zext", INDICES)


class Bytes(NamedTuple):
    """A tensor of 8-bit integers, as one side of the GEMM."""

    dtype: np.dtype
    zeros: int  # its zero points: 0 for none, 1 for one, and 2 for many
    element: Element
    is_image: bool
    has_pairs: bool  # after its quads

    @property
    def in_a_word(self) -> int:
        return 4 if self.element.in_quads else 2

    def padded(self, channels: int) -> int:
        """Up to whole words, or to AMX's whole steps."""
        words = ceil_div(channels, self.in_a_word)
        return self.in_a_word * (amx.padded_depth(words) if self.element.on_amx else words)

    def words(self, channels: int) -> int:
        return self.padded(channels) // self.in_a_word + self.pairs(channels)

    def pairs(self, channels: int) -> int:
        return ceil_div(channels, BLOCK) * self.has_pairs

    def zero(self, address: Int, index: Int) -> Value:
        pointer = tensor(address, "void8") + (index if self.zeros > 1 else 0)
        return vectors.load_splat(pointer).cast("zext", INDICES) if self.zeros else splat(0)

    def _joined(self, channels: Sequence[Value]) -> Value:
        """Flipping the top bit turns int8 into uint8 or back, and leaves the distance to the zero point as it is."""
        shifts = range(0, 32, 32 // len(channels))
        signed = self.element.in_quads and (FIRST_IS_SIGNED or not self.is_image)
        flip = sum(0x80 << shift for shift in shifts) * (signed != (self.dtype.kind == "i"))
        return reduce(or_, [channel << shift for channel, shift in zip(channels, shifts)]) ^ flip

    def word(self, channels: Sequence[Value], count: Value, zero: Value) -> Value:
        """Of the first `count` channels, in each lane."""
        word, bits = self._joined(channels), 32 // len(channels)
        if self.element == Element.PAIRS:
            word = word.cast("bitcast", INT16S) - self._joined([zero, zero]).cast("bitcast", INT16S)
        kept = select(count < len(channels), (splat(1) << max_(count, 0) * bits) - 1, -1)
        return word.cast("bitcast", INDICES) & kept

    def add(self, total: Value, quads: Value) -> Value:
        ones = splat(0x01010101)
        return add_quads(total, quads, ones) if self.is_image else add_quads(total, ones, quads)

    def correction(self, total: Value, count: Value, zero: Value) -> Value:
        minus = -self.add(splat(0), self._joined([zero] * 4) & 0xFF)
        low, high = (total, minus) if self.is_image else (minus, total + minus * splat(count))
        return (low & 0xFFFF) | (high << 16)


def along_rows(p: WordArgs, tensors: WordTensors, task: Value, scratch: Scratch, variant: Bytes) -> None:
    size, has_pairs = variant.in_a_word, variant.has_pairs
    for row in loop(*p.tasks.bounds(task)[:2]):
        zero, target = variant.zero(tensors.zeros, row), Pointer(tensors.y, INT32) + row * p.words
        for block in loop(0, p.channels, BLOCK):
            total, count = Variable(splat(0)), min_(p.channels - block, BLOCK)
            for start in loop(block, min_(block + BLOCK, p.padded), size * LANES):
                first, rest = row * p.channels + start, p.channels - start
                parts = [_bits(tensors.x, first + i, first_lanes(rest - i)) for i in range(0, size * LANES, LANES)]
                word = variant.word(deinterleave(parts, size, size), splat(rest) - lanes() * size, zero)
                store(target + start // size, word, first_lanes((p.padded - start) // size))
                total.set(variant.add(total, word) if has_pairs else total)
            if has_pairs:
                correction = variant.correction(across(total, Value.__add__), count, zero)
                target[p.padded // 4 + block // BLOCK] = lane(correction)


def _strips(width: Value) -> Iterator[list[tuple[Int, Mask]]]:
    """Offsets and masks of vectors: four at a time, so that a cache line of bytes is seldom fetched twice, then one."""
    whole = width & -_STRIP
    for start in loop(0, whole, _STRIP):
        yield [(start + i, None) for i in range(0, _STRIP, LANES)]
    for start in loop(whole, width, LANES):
        yield [(start, first_lanes(width - start))]


def along_columns(p: WordArgs, tensors: WordTensors, task: Value, scratch: Scratch, variant: Bytes) -> None:
    """An image may have a zero point for each column, and weights for each matrix."""
    (first, stop, left, width), pitch = p.tasks.bounds(task), p.tasks.width
    size, has_pairs = variant.in_a_word, variant.has_pairs
    by_column = variant.is_image and variant.zeros > 1
    for row in loop(first, stop):
        matrix, block = unravel(row, [(p.channels + BLOCK - 1) // BLOCK])
        source = dot(unravel(matrix, [p.matrices]), (p.strides.group, p.strides.row)) + left
        target = Pointer(tensors.y, INT32) + (matrix * p.words * pitch + left)
        count = min_(p.channels - block * BLOCK, BLOCK)
        for strip in _strips(width):
            zeros = [
                _bits(tensors.zeros, left + i, mask) if by_column else variant.zero(tensors.zeros, matrix)
                for i, mask in strip
            ]
            totals = [Variable(splat(0)) for _ in strip]
            for start in loop(block * BLOCK, min_((block + 1) * BLOCK, p.padded), size):
                starts = [source + min_(start + i, p.channels - 1) * p.strides.column for i in range(size)]
                if len(strip) > 1:
                    for own in starts:
                        prefetch(tensor(tensors.x, "void8") + (own + strip[0][0] + 2 * _STRIP))
                elif not variant.is_image:  # a few taps: a Conv's channels then follow one another in memory
                    prefetch(tensor(tensors.x, "void8") + (starts[0] + _BYTES_AHEAD))
                    prefetch(target + (start // size * pitch + _BYTES_AHEAD // 4), write=True)
                for (i, mask), zero, total in zip(strip, zeros, totals):
                    channels = [_bits(tensors.x, own + i, mask) for own in starts]
                    word = variant.word(channels, splat(p.channels - start), zero)
                    store(target + (start // size * pitch + i), word, mask)
                    total.set(variant.add(total, word) if has_pairs else total)
            for (i, mask), zero, total in zip(strip, zeros, totals) if has_pairs else ():
                store(target + ((p.padded // 4 + block) * pitch + i), variant.correction(total, count, zero), mask)


def by_rows(x: Tensor, zeros: Tensor | None, source: Bytes) -> tuple[NamedStep, Tensor]:
    """From (..., channels) to (..., words)."""
    *outer, channels = x.shape
    tasks = row_tasks(math.prod(outer), channels)
    words = source.words(channels)
    arguments = WordArgs(tasks, channels=channels, padded=source.padded(channels), words=words)
    y = temporary((*outer, words), WORD)
    return step(launch(along_rows, source, arguments, tasks.total, tasks.cycles), WordTensors(x, y, zeros)), y


def by_columns(x: Tensor, zeros: Tensor | None, source: Bytes, transposed: bool = False) -> tuple[NamedStep, Tensor]:
    """From (groups, matrices, channels, columns) to (groups, matrices, words, columns).

    A `transposed` x, as a deconvolution's weights are, has its channels before its matrices.
    """
    if transposed:
        groups, channels, matrices, columns = x.shape
        strides = WeightStrides(n=0, group=channels * matrices * columns, row=columns, column=matrices * columns)
    else:
        groups, matrices, channels, columns = x.shape
        strides = WeightStrides(n=0, group=matrices * channels * columns, row=channels * columns, column=columns)
    blocks = ceil_div(channels, BLOCK)
    words = source.words(channels)
    cycles = words / blocks * TARGET.costs.rounding * ceil_div(min_of(columns, _STRIP), LANES)
    tasks = cut_rows(groups * matrices * blocks, columns, cycles, _STRIP)
    arguments = WordArgs(tasks, channels, source.padded(channels), words=words, matrices=matrices, strides=strides)
    y = temporary((groups, matrices, words, columns), WORD)
    return step(launch(along_columns, source, arguments, tasks.total, tasks.cycles), WordTensors(x, y, zeros)), y
