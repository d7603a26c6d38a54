"""Passes that put a tensor of bytes into words, as int8.py describes them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cvdnn_layers.cpu.formats.int8 import BLOCK, Bytes, ZeroPoints
from cvdnn_layers.cpu.formats.int16 import row_tasks
from cvdnn_layers.cpu.launch import RowTasks, Scratch, ceil_div, cut_rows, launch
from cvdnn_layers.cpu.tensors import WORD, NamedStep, Tensor, TensorField, step, temporary
from cvdnn_layers.jit.ir import INDICES, INT32, Int, Pointer, Value, Variable, dot, loop, min_, unravel
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import Mask, across, deinterleave, first_lanes, lane, lanes, load, prefetch, splat, store
from cvdnn_layers.symbolic import min_of

_STRIP = 4 * LANES  # columns
_BYTES_AHEAD = 2048


class WordTensors(NamedTuple):
    x: TensorField
    y: TensorField
    zeros: TensorField


class ByteStrides(NamedTuple):
    group: int
    matrix: int
    channel: int


class WordArgs(NamedTuple):
    tasks: RowTasks
    channels: int
    padded: int  # the channels, with the zeros that follow them
    words: int
    matrices: int = 1  # in a group
    strides: ByteStrides = ByteStrides(0, 0, 0)


def _bits(address: Int, offset: Int, mask: Mask) -> Value:
    return load(tensor(address, "void8") + offset, mask).cast("zext", INDICES)


def along_rows(p: WordArgs, tensors: WordTensors, task: Value, scratch: Scratch, variant: Bytes) -> None:
    size = variant.format.in_a_word
    for row in loop(*p.tasks.bounds(task)[:2]):
        zero = variant.zero(tensors.zeros, row)
        target = Pointer(tensors.y, INT32) + row * p.words
        for block in loop(0, p.channels, BLOCK):
            total = Variable(splat(0))
            count = min_(p.channels - block, BLOCK)
            for start in loop(block, min_(block + BLOCK, p.padded), size * LANES):
                first = row * p.channels + start
                rest = p.channels - start
                parts = [_bits(tensors.x, first + i, first_lanes(rest - i)) for i in range(0, size * LANES, LANES)]
                word = variant.word(deinterleave(parts, size, size), splat(rest) - lanes() * size, zero)
                store(target + start // size, word, first_lanes((p.padded - start) // size))
                if variant.has_corrections:
                    total.set(variant.add_up(total, word))
            if variant.has_corrections:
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
    first, stop, left, width = p.tasks.bounds(task)
    pitch = p.tasks.width
    size = variant.format.in_a_word
    by_column = variant.is_image and variant.zeros is ZeroPoints.MANY
    for row in loop(first, stop):
        matrix, block = unravel(row, [(p.channels + BLOCK - 1) // BLOCK])
        source = dot(unravel(matrix, [p.matrices]), (p.strides.group, p.strides.matrix)) + left
        target = Pointer(tensors.y, INT32) + (matrix * p.words * pitch + left)
        count = min_(p.channels - block * BLOCK, BLOCK)
        for strip in _strips(width):
            zeros = [
                _bits(tensors.zeros, left + i, mask) if by_column else variant.zero(tensors.zeros, matrix)
                for i, mask in strip
            ]
            totals = [Variable(splat(0)) for _ in strip]
            for start in loop(block * BLOCK, min_((block + 1) * BLOCK, p.padded), size):
                rows = [source + min_(start + i, p.channels - 1) * p.strides.channel for i in range(size)]
                if len(strip) > 1:
                    for at in rows:
                        prefetch(tensor(tensors.x, "void8") + (at + strip[0][0] + 2 * _STRIP))
                elif not variant.is_image:  # a few taps: a Conv's channels then follow one another in memory
                    prefetch(tensor(tensors.x, "void8") + (rows[0] + _BYTES_AHEAD))
                    prefetch(target + (start // size * pitch + _BYTES_AHEAD // 4), write=True)
                for (i, mask), zero, total in zip(strip, zeros, totals):
                    channels = [_bits(tensors.x, at + i, mask) for at in rows]
                    word = variant.word(channels, splat(p.channels - start), zero)
                    store(target + (start // size * pitch + i), word, mask)
                    if variant.has_corrections:
                        total.set(variant.add_up(total, word))
            if variant.has_corrections:
                for (i, mask), zero, total in zip(strip, zeros, totals):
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
        strides = ByteStrides(group=channels * matrices * columns, matrix=columns, channel=matrices * columns)
    else:
        groups, matrices, channels, columns = x.shape
        strides = ByteStrides(group=matrices * channels * columns, matrix=channels * columns, channel=columns)
    blocks = ceil_div(channels, BLOCK)
    words = source.words(channels)
    cycles = words / blocks * TARGET.costs.rounding * ceil_div(min_of(columns, _STRIP), LANES)
    tasks = cut_rows(groups * matrices * blocks, columns, cycles, _STRIP)
    arguments = WordArgs(tasks, channels, source.padded(channels), words=words, matrices=matrices, strides=strides)
    y = temporary((groups, matrices, words, columns), WORD)
    return step(launch(along_columns, source, arguments, tasks.total, tasks.cycles), WordTensors(x, y, zeros)), y
