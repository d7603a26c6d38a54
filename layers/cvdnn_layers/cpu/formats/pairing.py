"""Winograd's inner product, for cores whose adders are idle in a GEMM. It trades a multiplication for two additions:

    a1 b1 + a2 b2 = (a1 + b2)(a2 + b1) - a1 a2 - b1 b2

So 2*5 + 3*7 = (2 + 7)(3 + 5) - 6 - 35 = 31. The 6 belongs to the row alone and the 35 to the output, so those *terms*
are summed once, and a sum opens with minus both. Words go in *triples*, of which the first two are
paired so, and the third is multiplied plainly, which keeps the multipliers and the adders equally busy.

In int16 that is exact, if no value exceeds half of the range. In float32 it is about as exact as a plain sum if both
sides have one size, and their terms are small. So:

    - each input channel is scaled by a power of two that evens out its weights, and the weights by its inverse;
    - each row, and each output's weights, are scaled by a power of two to a norm near 1;
    - the first word of every other triple changes its sign on both sides, or the terms would add up after a Relu;
    - a row whose term is large all the same, or that is a few values or not finite, has its tile summed plainly.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.formats.int16 import Int16Rows
from cvdnn_layers.cpu.formats.rows import CodedWeights, Coder, Row, RowBlock, RowCoding, lanes_of
from cvdnn_layers.jit.dots import INT16S, add_dots
from cvdnn_layers.jit.ir import BOOL, INDICES, VECTOR, Int, Pointer, Value, Variable, loop, raw, select
from cvdnn_layers.jit.math import builtin
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import Mask, first_lanes, lanes, load, span, splat, store

TRIPLE = 3  # words
# Of a side with the norm 1, the square of its term plus the squares of the term's products, times its length. Noise has
# 0.7 on average. Two outliers that meet in a pair have hundreds.
MAX_ROW_TERM = 3.5
MAX_WEIGHTS_TERM = 3.0  # on average over the outputs
# A plain sum adds zeros exactly, and small values nearly so, but a paired one does not. A row's bulk is
# sum(|x|)**2 / sum(x**2): 0.64 of its length for noise, 0.32 after a Relu, and 1 if one value outweighs all others.
MIN_BULK_SHARE = 0.06
MIN_BULK = 5.0  # beyond that share
MIN_WEIGHTS_DENSITY = 0.6  # the share of them that are not zero
MAX_EVENING = 2.0**30
_ORDINARY_SQUARES = 1e-15, 1e15  # beyond these, the squares of a row's products may have left float32's range
_FAR_EXPONENT = 24  # such a row is scaled by this power of two instead
_TINY = float(np.finfo(np.float32).tiny)


class Paired(RowCoding):
    """A row's extras are its step and its term. An output's leads are its step and minus its term."""

    @property
    def suffix(self) -> str:
        return f"{self.format.suffix}, paired"

    @property
    def leads(self) -> int:
        return 2

    @property
    def converts(self) -> bool:
        return True

    def is_safe(self, extras: Pointer) -> Value:
        """Whether a row may be paired."""
        return Value(raw(1, BOOL))

    def plus(self, image: Value, weights: Value) -> Value:
        return image + weights

    def opening(self, extras: Pointer, leads: Sequence[Value], zero: Value | None) -> Value:
        kind = self.format.sum_kind
        return leads[1].cast("bitcast", kind) - splat(extras[1]).cast("bitcast", kind)


def _pairs(words: Array) -> tuple[Array, Array]:
    """The first and the second word of each whole triple."""
    whole = words.shape[-1] // TRIPLE * TRIPLE
    return words[..., 0:whole:TRIPLE], words[..., 1:whole:TRIPLE]


class PairedInt16(Paired, Int16Rows):
    row_cycles = 20
    vector_cycles = 2.7
    peak = 2**14 - 1

    def pack(self, weights: Array, zeros: Array | None) -> CodedWeights:
        words, leads = super().pack(weights, zeros)
        first, second = (np.ascontiguousarray(side).view(np.int16) for side in _pairs(words))
        return CodedWeights(words, [*leads, -np.einsum("...i,...i", first, second, dtype=np.int32)])

    def convert(self, block: RowBlock) -> None:
        whole = block.words // TRIPLE * TRIPLE

        def measure(row: Row) -> list[Value]:
            term = Variable(splat(0))
            for start in loop(0, whole, TRIPLE * LANES):
                for offset in range(0, TRIPLE * LANES, LANES):
                    is_first = (lanes(offset) % TRIPLE == 0) & first_lanes(whole - start - offset)
                    first, second = (load(row.target + (start + offset + i), is_first) for i in (0, 1))
                    term.set(add_dots(term, first, second))
            return [term.get()]

        steps = self._round(block)
        block.set_extras(steps, *block.folded(measure, Value.__add__))

    def plus(self, image: Value, weights: Value) -> Value:
        return image.cast("bitcast", INT16S) + weights.cast("bitcast", INT16S)


def _nearest_power_of_two(sizes: Array, lowest: float, highest: float) -> Array:
    return np.exp2(np.rint(np.log2(np.nan_to_num(sizes, nan=1).clip(lowest, highest)))).astype(np.float32)


class _Scale(NamedTuple):
    """Of a row, in a kernel."""

    factor: Value
    step: Value  # its inverse
    is_ordinary: Value

    @classmethod
    def of(cls, squares: Value) -> "_Scale":
        is_ordinary = (squares > _ORDINARY_SQUARES[0]) & (squares < _ORDINARY_SQUARES[1])
        of_the_norm = ((squares.cast("bitcast", INDICES) >> 23) - 126) >> 1
        exponent = select(is_ordinary, of_the_norm, select(squares < 1, splat(-_FAR_EXPONENT), _FAR_EXPONENT))
        factor, step = (((127 + power) << 23).cast("bitcast", VECTOR) for power in (-exponent, exponent))
        return cls(factor, step, is_ordinary)


def _unscaled(words: Array, steps: Array, factors: Array) -> Array:
    weights = words * steps[..., None]
    weights *= factors
    return weights


def _median(values: Array) -> float:
    """NumPy's own imports its masked arrays, which slows every start."""
    ordered = np.sort(values)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


class _PairingCoder(Coder):
    def __init__(self, coding: RowCoding, pieces: Iterable[Array]) -> None:
        super().__init__(coding)
        sizes = np.sqrt(sum(np.einsum("poi,poi->i", piece, piece, dtype=np.float64) for piece in pieces))
        self._factors = _nearest_power_of_two(sizes / _median(sizes), 1 / MAX_EVENING, MAX_EVENING)
        self._factors[:: 2 * TRIPLE] *= -1
        self._excess = 0.0  # of the outputs' terms over their limit, each weighted by its squares
        self._spare_density = 0.0  # weights that are not zero, beyond those needed
        self._is_lossless = True

    def pack(self, weights: Array, zeros: Array | None) -> CodedWeights:
        words = weights / self._factors
        squares = np.einsum("...i,...i", words, words, dtype=np.float64)
        steps = _nearest_power_of_two(np.sqrt(squares), _TINY, 1 / _TINY)
        words /= steps[..., None]
        steps[squares == 0] = 0
        products = np.multiply(*_pairs(words))
        sums = products.sum(-1)
        term_sizes = (np.einsum("...i,...i", products, products) + sums * sums) * weights.shape[-1]
        self._excess += ((term_sizes - MAX_WEIGHTS_TERM) * squares).sum()
        self._spare_density += np.count_nonzero(weights) - MIN_WEIGHTS_DENSITY * weights.size
        # Powers of two lose nothing, unless a weight becomes subnormal or infinite.
        restored = _unscaled(words, steps, self._factors)
        self._is_lossless &= np.array_equal(restored.view(np.int32), weights.view(np.int32))
        return CodedWeights(words, [steps, -sums])

    def header(self) -> Array:
        terms = self._factors.size
        header = np.zeros(self._coding.header_words(terms), np.float32)
        header[:terms] = self._factors
        _pairs(header[header.size // 2 :][:terms])[0][:] = _pairs(self._factors)[1]
        header[-2] = self._is_lossless
        header[-1] = MAX_ROW_TERM / terms if self._excess < 0 < self._spare_density else -1
        return header


class PairedFloat32(Paired):
    """The header's first half has each channel's factor. Its second has, for the first word of a pair, the second's.

    It ends with whether no bit was lost, and the limit for a row's term. An unsafe row's term is NaN.
    """

    row_cycles = 20
    vector_cycles = 5.5

    def header_words(self, terms: int) -> int:
        return 2 * ((terms + 2 * LANES) & -LANES)

    def coder(self, pieces: Iterable[Array]) -> Coder:
        return _PairingCoder(self, pieces)

    def is_lossless(self, header: Array) -> bool:
        return bool(header.view(np.float32)[-2])

    def unpack(self, coded: CodedWeights, header: Array, zeros: Array | None, dtype: np.dtype) -> Array:
        words, steps, factors = (x.view(np.float32) for x in (coded.words, coded.leads[0], header))
        return _unscaled(words, steps, factors[: words.shape[-1]])

    def convert(self, block: RowBlock) -> None:
        header = block.header
        header_words = self.header_words(block.terms)  # type: ignore[arg-type]
        last = (block.terms - 1) & -LANES

        def measure(row: Row) -> list[Value]:
            """The squares, the pairs' products, their squares, and the magnitudes."""
            totals = [Variable(0.0) for _ in range(4)]

            def add_vector(i: Int, mask: Mask = None, later_mask: Mask = None) -> None:
                value = load(row.source + i, mask) * load(header + i)
                product = value * (load(row.source + (i + 1), later_mask) * load(header + (header_words // 2 + i)))
                addends = value * value, product, product * product, builtin("fabs", value)
                for total, addend in zip(totals, addends):
                    total.set(total + addend)

            for i in loop(0, last, LANES):
                add_vector(i)
            add_vector(last, first_lanes(block.terms - last), first_lanes(block.terms - last - 1))
            return [total.get() for total in totals]

        squares, products, squared_products, magnitudes = block.folded(measure, *[Value.__add__] * 4)
        scale = _Scale.of(squares)
        factors = lanes_of(scale.factor)
        for row in block.each():
            factor = splat(factors[row.lane])
            for start, mask in span(block.terms):
                store(row.target + start, load(row.source + start, mask) * factor * load(header + start))
        term = products * (scale.factor * scale.factor)
        is_small = squared_products + products * products < splat(header[header_words - 1]) * squares * squares
        min_bulk = splat(block.terms).cast("sitofp", VECTOR) * MIN_BULK_SHARE + MIN_BULK
        has_bulk = magnitudes * magnitudes > squares * min_bulk
        is_safe = scale.is_ordinary & has_bulk & is_small
        block.set_extras(scale.step, select(is_safe, term, np.nan))

    def is_safe(self, extras: Pointer) -> Value:
        return extras[1] == extras[1]

    def closing(self, total: Value, extras: Pointer, leads: Sequence[Value]) -> Value:
        return total * leads[0] * splat(extras[0])
