"""What a number format adds for the GEMM on rows, where a whole row has one step, or one correction.

A row's words may be followed by *extras* of its own, and an output's weights are led by some of theirs, its *leads*.
A sum *opens* with what those say it would otherwise lack, and *closes* by being scaled back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.formats.base import Format
from cvdnn_layers.cpu.tensors import WORD
from cvdnn_layers.jit.ir import FLOAT, VECTOR, Address, Int, Pointer, Value, loop, min_, raw, stack
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import deinterleave, load, store

Combine = Callable[[Value, Value], Value]


class CodedWeights(NamedTuple):
    """Each array holds 32-bit words."""

    words: Array  # (planes, outputs, words)
    leads: Sequence[Array] = ()  # each (planes, outputs)


class Coder:
    """Codes one group's weights, a few outputs at a time, so that the work stays in the cache."""

    def __init__(self, coding: RowCoding) -> None:
        self._coding = coding

    def pack(self, weights: Array, zeros: Array | None) -> CodedWeights:
        return self._coding.pack(weights, zeros)

    def header(self) -> Array:
        """What `convert` needs to know of the weights, once all are packed."""
        return np.empty(0, WORD)


class Row(NamedTuple):
    """In a kernel. The target has room for a vector beyond its words."""

    lane: Value
    source: Pointer
    target: Pointer


class RowBlock(NamedTuple):
    """In a kernel: at most a vector's lanes of rows, so that what is worked out for each row can lie in its lane."""

    rows: Int
    source: Pointer
    source_pitch: Int
    target: Pointer
    target_pitch: Int
    terms: Int
    words: Int
    header: Pointer

    def each(self) -> Iterator[Row]:
        for i in loop(self.rows):
            yield Row(i, self.source + i * self.source_pitch, self.target + i * self.target_pitch)

    def folded(self, measure: Callable[[Row], Sequence[Value]], *combines: Combine) -> list[Value]:
        """`measure` gives some vectors for a row. The lanes of each are combined into that row's lane of a result."""
        squares = [stack(LANES * LANES, FLOAT) for _ in combines]
        for row in self.each():
            vectors = measure(row)
            for square, vector in zip(squares, vectors):
                store(square + row.lane * LANES, vector.cast("bitcast", VECTOR))
        results = []
        last = Value(raw(self.rows)) - 1
        for square, combine, vector in zip(squares, combines, vectors):
            parts = [load(square + min_(i, last) * LANES).cast("bitcast", vector.kind) for i in range(LANES)]
            while len(parts) > 1:
                parts = [combine(*deinterleave(parts[i : i + 2], 2, 2)) for i in range(0, len(parts), 2)]
            results += parts
        return results

    def set_extras(self, *extras: Value) -> None:
        by_lane = [lanes_of(extra) for extra in extras]
        for row in self.each():
            for i, values in enumerate(by_lane):
                row.target[self.words + i] = values[row.lane]


def lanes_of(vector: Value) -> Pointer:
    """A copy from which a lane can be loaded."""
    copy = stack(LANES, FLOAT)
    store(copy, vector.cast("bitcast", VECTOR))
    return copy


@dataclass(frozen=True)
class RowCoding:
    """As it stands, it takes rows and weights for words. A subclass lies beside its format."""

    format: Format
    row_cycles: ClassVar[float] = 0  # that `convert` takes for each row,
    vector_cycles: ClassVar[float] = 0  # and for each vector of its terms

    @property
    def suffix(self) -> str:
        return self.format.suffix

    @property
    def leads(self) -> int:
        return 0

    @property
    def converts(self) -> bool:
        """Whether rows must be made into words, by `convert`."""
        return False

    def words(self, terms: int) -> int:
        """Without the extras."""
        return self.format.words(terms) - self.format.step_words

    def header_words(self, terms: int) -> int:
        return 0

    def pack(self, weights: Array, zeros: Array | None) -> CodedWeights:
        """From (planes, outputs, terms). Bytes may have a zero point, or one for each output."""
        return CodedWeights(weights)

    def coder(self, pieces: Iterable[Array]) -> Coder:
        """It may look through all that it will be given to pack."""
        return Coder(self)

    def is_lossless(self, header: Array) -> bool:
        """Whether `unpack` gives back every bit."""
        return True

    def unpack(self, coded: CodedWeights, header: Array, zeros: Array | None, dtype: np.dtype) -> Array:
        """To (planes, outputs, terms), and any padding after the terms."""
        return coded.words.view(dtype)

    def convert(self, block: RowBlock) -> None:
        raise NotImplementedError

    def zero(self, address: Address | None) -> Value | None:
        """The input's zero point, as its words hold it."""
        return None

    def opening(self, extras: Pointer, leads: Sequence[Value], zero: Value | None) -> Value:
        return Value(raw(0, self.format.sum_kind))

    def closing(self, total: Value, extras: Pointer, leads: Sequence[Value]) -> Value:
        """Floats, or the bits of an exact sum."""
        return total.cast("bitcast", VECTOR)


def in_words(values: Array, words: int) -> Array:
    """Along the last axis, with zeros up to so many words."""
    missing = words * 4 // values.itemsize - values.shape[-1]
    if missing:
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, missing)])
    return np.ascontiguousarray(values).view(WORD)
