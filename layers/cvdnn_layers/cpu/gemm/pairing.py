"""Passes that put a whole operand into pairs of int16 before a GEMM: floats are rounded, and bytes lose their zero."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import FLOAT32, TensorSpec
from cvdnn_layers.cpu.gemm.rounding import Magnitude, words_for
from cvdnn_layers.cpu.launch import RowTasks, Scratch, ceil_div, cut_rows, launch, step
from cvdnn_layers.jit.dots import paired
from cvdnn_layers.jit.ir import Int, Pointer, Value, loop, min_, select, unravel, when
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import Mask, deinterleave, first_lanes, lane, load, load_splat, span, splat, store
from cvdnn_layers.lowering import Step


class PairTensors(NamedTuple):
    x: int
    y: int
    zeros: int = 0  # if there are any


class PairArgs(NamedTuple):
    tasks: RowTasks
    channels: int


class Bytes(NamedTuple):
    """How a tensor of 8-bit integers is read."""

    dtype: np.dtype
    zeros: int  # its zero points: 0 for none, 1 for one, and 2 for one to each output

    @classmethod
    def of(cls, x: TensorSpec, zeros: TensorSpec | None) -> Bytes:
        return cls(x.dtype, 0 if zeros is None else 1 if zeros.size == 1 else 2)

    def at(self, address: Int) -> Pointer:
        return tensor(address, self.dtype.name)

    def zero(self, address: Int, output: Int) -> Value:
        return load_splat(self.at(address) + (output if self.zeros > 1 else 0)) if self.zeros else splat(0.0)


def _in_twos(row: Pointer, channels: Int) -> Iterator[tuple[Int, list[Value], Mask]]:
    """A vector of pairs at a time: where it starts, its even and odd channels, and which of its lanes exist."""
    whole = channels & -(2 * LANES)
    for start in loop(0, whole, 2 * LANES):
        yield start // 2, deinterleave([load(row + (start + i)) for i in (0, LANES)], 2, 2), None
    with when(whole < channels):
        parts = [load(row + (whole + i), first_lanes(channels - whole - i)) for i in (0, LANES)]
        yield whole // 2, deinterleave(parts, 2, 2), first_lanes((channels - whole + 1) // 2)


def round_rows(p: PairArgs, tensors: PairTensors, task: Value, scratch: Scratch, variant: None = None) -> None:
    words = words_for(p.channels)
    for row in loop(*p.tasks.bounds(task)[:2]):
        source, target, magnitude = Pointer(tensors.x) + row * p.channels, Pointer(tensors.y) + row * words, Magnitude()
        for _, values, _ in _in_twos(source, p.channels):
            magnitude.add(*values)
        magnitude.merge_lanes()
        inverse = 1.0 / (found := magnitude.step(p.channels))
        for pair, (even, odd), mask in _in_twos(source, p.channels):
            store(target + pair, paired(even * inverse, odd * inverse), mask)
        target[words - 1] = lane(found)


def pair_rows(p: PairArgs, tensors: PairTensors, task: Value, scratch: Scratch, variant: Bytes) -> None:
    """Beyond an odd channel the pair holds anything, since `pair_columns` puts a 0 against it."""
    for row in loop(*p.tasks.bounds(task)[:2]):
        zero, target = variant.zero(tensors.zeros, row), Pointer(tensors.y) + row * ((p.channels + 1) // 2)
        for pair, (even, odd), mask in _in_twos(variant.at(tensors.x) + row * p.channels, p.channels):
            store(target + pair, paired(even - zero, odd - zero), mask)


def pair_columns(p: PairArgs, tensors: PairTensors, task: Value, scratch: Scratch, variant: Bytes) -> None:
    first, stop, left, width = p.tasks.bounds(task)
    shared = variant.zero(tensors.zeros, 0)
    for row in loop(first, stop):
        image, pair = unravel(row, [(p.channels + 1) // 2])
        channels = [image * p.channels + min_(2 * pair + i, p.channels - 1) for i in (0, 1)]
        sources = [variant.at(tensors.x) + (channel * p.tasks.width + left) for channel in channels]
        exists = select(2 * pair + 1 < p.channels, 1.0, 0.0)
        for i, mask in span(width):
            zero = load(variant.at(tensors.zeros) + (left + i), mask) if variant.zeros > 1 else shared
            even, odd = (load(source + i, mask) - zero for source in sources)
            store(Pointer(tensors.y) + (row * p.tasks.width + left + i), paired(even, odd * exists), mask)


def by_rows(tensors: PairTensors, rows: int, channels: int, source: Bytes | None = None) -> tuple[Step, TensorSpec]:
    """From (rows, channels) to (rows, words). Without a `source`, they are floats."""
    tasks = cut_rows(rows, 1, channels / LANES * TARGET.costs.rounding + 50, 1)
    arguments, pairs = PairArgs(tasks, channels), ceil_div(channels, 2)
    if source:
        found = launch(pair_rows, source, arguments, tasks.total, tasks.cycles)
    else:
        found = launch(round_rows, None, arguments, tasks.total, tasks.cycles)
    return step(found, tensors), TensorSpec((rows, pairs if source else words_for(channels)), FLOAT32)


def by_columns(tensors: PairTensors, images: int, channels: int, pixels: int, source: Bytes) -> tuple[Step, TensorSpec]:
    """From (images, channels, pixels) to (images, pairs, pixels)."""
    pairs = ceil_div(channels, 2)
    tasks = cut_rows(images * pairs, pixels, TARGET.costs.rounding)
    found = launch(pair_columns, source, PairArgs(tasks, channels), tasks.total, tasks.cycles)
    return step(found, tensors), TensorSpec((images, pairs, pixels), FLOAT32)
