"""From float32 to int16, so that no int32 sum can overflow, and with no calibration.

Each vector of channels, a pixel's or a tap's, is rounded in a *step* of its own, chosen so that its Euclidean norm is
at most 46,000 steps. By Cauchy and Schwarz, a dot product of two such vectors is then at most 46,000**2 < 2**31.
The channels (3, -4, 0) have the norm 5, and would get the step 5 / 46,000, but for their peak, which must fit an int16:
so the step is 4 / 32,000. They become three words: the pairs (24,000, -32,000) and (0, 0), and the step as a float.

No pixel's step depends on another pixel, so neither does a result on the box or the threads. A NaN or an Inf makes the
step one too, and so reaches the sums.
"""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.formats.base import Format, WinogradSum
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.formats.rows import CodedWeights, Row, RowBlock, RowCoding, lanes_of
from cvdnn_layers.cpu.launch import RowTasks, Scratch, Tensors, cut_rows, launch
from cvdnn_layers.cpu.tensors import WORD, NamedStep, Tensor, step, temporary
from cvdnn_layers.jit.dots import add_dots, paired, shortened
from cvdnn_layers.jit.ir import INDICES, VECTOR, Int, Number, Pointer, Value, Variable, dot, loop, max_, select, when
from cvdnn_layers.jit.math import builtin
from cvdnn_layers.jit.target import LANES, TARGET
from cvdnn_layers.jit.vectors import Mask, across, first_lanes, lane, load, splat, store

MAX_NORM = 46_000  # in steps, with room for rounding
MAX_PEAK = 32_000
# The error grows with the square root of the channels times Winograd's gain. Here it reaches a third of bfloat16's,
# which leaves room for channels of unequal size.
MAX_NOISE = 8192
_MIN_STEP = float(np.finfo(np.float32).tiny)  # its inverse is finite
_MIN_SQUARES = 1e-30  # below this, squares may have been lost to underflow


class Int16(Format):
    suffix = ", 16 bits"
    sum_kind = INDICES
    is_rounded = True
    step_words = 1
    packs_in_a_task = False

    def available(self) -> bool:
        return 2 * self.rate > FLOATS.rate

    @property
    def rate(self) -> float:
        return TARGET.costs.dots_per_cycle

    def add(self, total: Value, *, image: Value, weights: Value) -> Value:
        return add_dots(total, weights, image)

    def bears(self, channels: int) -> bool:
        return 2 <= channels <= MAX_NOISE

    def bears_winograd(self, transformed: WinogradSum) -> bool:
        return transformed.channels * transformed.noise_gain <= MAX_NOISE

    def words(self, channels: int) -> int:
        return (channels + 1) // 2 + self.step_words

    def pack_weights(self, weights: Array) -> Array:
        """An image is packed alike."""
        return _rounded(weights, MAX_PEAK)

    @property
    def staged_as(self) -> Format:
        return FLOATS  # and `round_columns` follows


INT16 = Int16()


def _rounded(vectors: Array, peak: int) -> Array:
    """Along the last axis, to words."""
    channels = vectors.shape[-1]
    words = np.zeros((*vectors.shape[:-1], INT16.words(channels)), WORD)
    steps = words.view(np.float32)[..., -1:]
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.einsum("...i,...i", vectors, vectors, dtype=np.float64))
        steps[..., 0] = np.maximum(np.maximum(norms / MAX_NORM, abs(vectors).max(-1) / peak), _MIN_STEP)
        words.view(np.int16)[..., :channels] = np.rint(vectors / steps)
    return words


class Magnitude:
    """In a kernel: the norm and the peak of the channels so far."""

    def __init__(self, squares: Number = 0.0, peak: Number = 0.0) -> None:
        self.squares = Variable(squares)
        self.peak = Variable(peak)

    def add(self, *values: Value) -> None:
        """One channel, or two."""
        self.squares.set(self.squares + dot(values, values))
        self.peak.set(max_(self.peak, max_(*[builtin("fabs", x) for x in (values[0], values[-1])])))

    def merge_lanes(self) -> None:
        self.squares.set(across(self.squares, Value.__add__))
        self.peak.set(across(self.peak, max_))

    def step(self, channels: Int, peak: int = MAX_PEAK) -> Value:
        """Where the squares have left float32's range, the peak bounds the norm."""
        squares = self.squares
        bound = self.peak * (builtin("sqrt", splat(channels).cast("sitofp", VECTOR)) / MAX_NORM)
        by_norm = select((squares < _MIN_SQUARES) | (squares == np.inf), bound, builtin("sqrt", squares) / MAX_NORM)
        return max_(by_norm, max_(self.peak / peak, _MIN_STEP))  # a NaN must come first


def round_columns(column: Pointer, pitch: Int, channels: Int, pairs: Int) -> None:
    """A vector of pixels whose channels lie `pitch` apart. In place: the pairs and the step replace the first ones."""
    whole = channels // 2
    magnitude = Magnitude()
    for pair in loop(whole):
        magnitude.add(*[load(column + (2 * pair + i) * pitch) for i in (0, 1)])
    with when(whole < pairs):
        magnitude.add(load(column + 2 * whole * pitch))
    steps = magnitude.step(channels)
    inverse = 1.0 / steps
    for pair in loop(whole):
        store(column + pair * pitch, paired(*[load(column + (2 * pair + i) * pitch) * inverse for i in (0, 1)]))
    with when(whole < pairs):
        store(column + whole * pitch, paired(load(column + 2 * whole * pitch) * inverse, splat(0.0)))
    store(column + pairs * pitch, steps)


class RoundingArgs(NamedTuple):
    tasks: RowTasks
    channels: int


def _in_twos(row: Pointer, channels: Int) -> Iterator[tuple[Int, list[Value], Mask]]:
    """A vector of pairs at a time: where it starts, its two vectors of channels, and which of its lanes exist."""
    whole = channels & -(2 * LANES)
    for start in loop(0, whole, 2 * LANES):
        yield start // 2, [load(row + (start + i)) for i in (0, LANES)], None
    with when(whole < channels):
        parts = [load(row + (whole + i), first_lanes(channels - whole - i)) for i in (0, LANES)]
        yield whole // 2, parts, first_lanes((channels - whole + 1) // 2)


def round_rows(p: RoundingArgs, tensors: Tensors, task: Value, scratch: Scratch, variant: None = None) -> None:
    words = INT16.words(p.channels)
    for row in loop(*p.tasks.bounds(task)[:2]):
        source = Pointer(tensors.x) + row * p.channels
        target = Pointer(tensors.y) + row * words
        magnitude = Magnitude()
        for _, values, _ in _in_twos(source, p.channels):
            magnitude.add(*values)
        magnitude.merge_lanes()
        steps = magnitude.step(p.channels)
        inverse = 1.0 / steps
        for pair, values, mask in _in_twos(source, p.channels):
            store(target + pair, shortened([value * inverse for value in values]), mask)
        target[words - 1] = lane(steps)


def row_tasks(rows: int, channels: int) -> RowTasks:
    """For a pass that puts each row into words."""
    return cut_rows(rows, 1, channels / LANES * TARGET.costs.rounding + 50, 1)


def rounded_rows(x: Tensor) -> tuple[NamedStep, Tensor]:
    """A pass of its own, from (..., channels) to (..., words)."""
    *outer, channels = x.shape
    tasks = row_tasks(math.prod(outer), channels)
    words = temporary((*outer, INT16.words(channels)), WORD)
    kernel = launch(round_rows, None, RoundingArgs(tasks, channels), tasks.total, tasks.cycles)
    return step(kernel, Tensors(x, words)), words


class Int16Rows(RowCoding):
    """A row's extra is its step, and so is an output's lead."""

    row_cycles = 13
    vector_cycles = 2.5
    peak: ClassVar[int] = MAX_PEAK

    @property
    def leads(self) -> int:
        return 1

    @property
    def converts(self) -> bool:
        return True

    def is_lossless(self, header: Array) -> bool:
        return False

    def pack(self, weights: Array, zeros: Array | None) -> CodedWeights:
        words = _rounded(weights, self.peak)
        return CodedWeights(words[..., :-1], [words[..., -1]])

    def convert(self, block: RowBlock) -> None:
        block.set_extras(self._round(block))

    def _round(self, block: RowBlock) -> Value:
        """Gives the rows' steps."""

        def measure(row: Row) -> list[Value]:
            magnitude = Magnitude()
            for _, values, _ in _in_twos(row.source, block.terms):
                magnitude.add(*values)
            return [magnitude.squares.get(), magnitude.peak.get()]

        steps = Magnitude(*block.folded(measure, Value.__add__, max_)).step(block.terms, self.peak)
        inverses = lanes_of(1.0 / steps)
        for row in block.each():
            inverse = splat(inverses[row.lane])
            for pair, values, _ in _in_twos(row.source, block.terms):
                store(row.target + pair, shortened([value * inverse for value in values]))
        return steps

    def closing(self, total: Value, extras: Pointer, leads: Sequence[Value]) -> Value:
        return total.cast("sitofp", VECTOR) * leads[0] * splat(extras[0])
