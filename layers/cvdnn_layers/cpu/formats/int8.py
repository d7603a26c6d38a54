"""Bytes with zero points, as pairs of int16 or as quads of bytes. The sums are exact.

A pair is less its zero point. A quad has no room for that, so after a vector's quads comes one pair for every 128
channels, which corrects the sum: (x - a).(w - b) = x.w + sum(x) * -b + -a * sum(w - b).
Take the pixel (7, 9) with the zero point 5, and the weights (3, 4) with 1. Their quads give 57, and their pairs
(16, -5) and (-1, 5) give -41. That is 16 = (2, 4).(2, 3). Padding is all zeros, and so adds nothing.
If a and b are both 0, as they are on x86 for neutral zero points, the corrections are left out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import reduce
from operator import or_
from typing import ClassVar, NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.formats.base import Format, OnAmx, WinogradSum
from cvdnn_layers.cpu.formats.rows import CodedWeights, Row, RowBlock, RowCoding, in_words
from cvdnn_layers.cpu.launch import ceil_div
from cvdnn_layers.cpu.tensors import WORD, Tensor
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.bytes import SHORTS, joined, zero_point
from cvdnn_layers.jit.dots import FIRST_IS_SIGNED, INT16S, add_dots, add_quads
from cvdnn_layers.jit.ir import INDICES, VECTOR, Address, Int, Pointer, Value, Variable, max_, select
from cvdnn_layers.jit.storage import tensor
from cvdnn_layers.jit.target import TARGET
from cvdnn_layers.jit.vectors import lanes, load, load_splat, span, splat, store
from cvdnn_layers.ops.quantized import MAX_INT32_TERMS

BLOCK = 128  # channels, whose sum fits an int16


class ByteFormat(Format):
    sum_kind = INDICES
    is_exact = True
    transform_kind = INT16S
    packs_in_a_task = False
    in_a_word: ClassVar[int]  # channels

    def words(self, channels: int) -> int:
        return ceil_div(channels, self.in_a_word)

    @property
    def staged_as(self) -> Format:
        return PAIRS

    def side(self, data: Tensor, zeros: Tensor | None, is_image: bool, neutral: bool = False) -> Bytes:
        """Zero points are `neutral` if the image's is its lowest byte, and the weights' the middle."""
        count = ZeroPoints.NONE if not zeros else ZeroPoints.ONE if zeros.size == 1 else ZeroPoints.MANY
        has_corrections = self.corrections is not None and (FIRST_IS_SIGNED or not neutral)
        return Bytes(data.dtype, count, self, is_image, has_corrections)


class Pairs(ByteFormat):
    suffix = ", 8 bits in pairs"
    in_a_word = 2

    @property
    def rate(self) -> float:
        return TARGET.costs.dots_per_cycle

    def add(self, total: Value, *, image: Value, weights: Value) -> Value:
        return add_dots(total, weights, image)

    def bears_winograd(self, transformed: WinogradSum) -> bool:
        """With its fraction bits, the largest sum must still fit an int32. Its channels are words."""
        words, taps, _, bits = transformed
        return bits is not None and self.in_a_word * words * taps * 2**bits <= MAX_INT32_TERMS


class Quads(ByteFormat):
    suffix = ", 8 bits in quads"
    in_a_word = 4

    def available(self) -> bool:
        return self.rate > 0

    @property
    def rate(self) -> float:
        return TARGET.costs.quads_per_cycle

    def add(self, total: Value, *, image: Value, weights: Value) -> Value:
        return add_quads(total, image, weights)

    @property
    def corrections(self) -> Format:
        return PAIRS

    def bears_winograd(self, transformed: WinogradSum) -> bool:
        return False  # bytes have no room for a transform


class AmxQuads(OnAmx, Quads):
    suffix = ", 8 bits on AMX"

    def words(self, channels: int) -> int:
        """With zeros up to a whole number of AMX's steps."""
        return amx.padded_depth(super().words(channels))


PAIRS = Pairs()
QUADS = Quads()
AMX_QUADS = AmxQuads()


class ZeroPoints(Enum):
    NONE = auto()
    ONE = auto()
    MANY = auto()


class Bytes(NamedTuple):
    """A tensor of 8-bit integers, as one side of a product."""

    dtype: np.dtype
    zeros: ZeroPoints
    format: ByteFormat
    is_image: bool
    has_corrections: bool

    def padded(self, channels: int) -> int:
        """With the zeros that fill their words."""
        return self.format.in_a_word * self.format.words(channels)

    def corrections(self, channels: int) -> int:
        return ceil_div(channels, BLOCK) if self.has_corrections else 0

    def words(self, channels: int) -> int:
        """With the corrections."""
        return self.format.words(channels) + self.corrections(channels)

    @property
    def _holds_signed(self) -> bool:
        """x86 multiplies an unsigned quad by a signed one, and Arm two signed ones."""
        return self.format.in_a_word == 4 and (FIRST_IS_SIGNED or not self.is_image)

    def pack(self, data: Array, zeros: Array | None) -> Array:
        """To words, along the last axis. The zero points broadcast to the others."""
        *outer, channels = data.shape
        words = np.zeros((*outer, self.words(channels)), WORD)
        zero = np.zeros((), np.int16) if zeros is None else zeros.astype(np.int16)
        if self.format.in_a_word == 2:
            np.subtract(data, zero[..., None], out=words.view(np.int16)[..., :channels])
            return words
        # Flipping the top bit turns int8 into uint8 or back, and moves the zero point along.
        shift = (0 if self._holds_signed else 128) - (0 if self.dtype.kind == "i" else 128)
        held = words.view(np.int8 if self._holds_signed else np.uint8)[..., :channels]
        np.bitwise_xor(data.view(np.uint8), np.uint8(abs(shift)), out=held.view(np.uint8))
        minus = -(zero + shift)
        for block in range(self.corrections(channels)):
            part = held[..., block * BLOCK : (block + 1) * BLOCK]
            total = part.sum(-1, np.int32)
            low, high = (total, minus) if self.is_image else (minus, total + minus * part.shape[-1])
            words[..., self.format.words(channels) + block] = low.astype(WORD) & 0xFFFF | high.astype(WORD) << 16
        return words

    # The same in a kernel, where each lane holds the bits of a byte.

    def zero(self, address: Int, index: Int) -> Value:
        if self.zeros is ZeroPoints.NONE:
            return splat(0)
        pointer = tensor(address, "void8") + (index if self.zeros is ZeroPoints.MANY else 0)
        return load_splat(pointer).cast("zext", INDICES)

    def _joined(self, channels: Sequence[Value]) -> Value:
        shifts = range(0, 32, 32 // len(channels))
        top_bits = sum(0x80 << shift for shift in shifts)
        flips = self._holds_signed != (self.dtype.kind == "i")
        return reduce(or_, [channel << shift for channel, shift in zip(channels, shifts)]) ^ (top_bits if flips else 0)

    def word(self, channels: Sequence[Value], count: Value, zero: Value) -> Value:
        """Of the first `count` channels, in each lane."""
        word = self._joined(channels)
        if self.format.in_a_word == 2:
            word = word.cast("bitcast", INT16S) - self._joined([zero, zero]).cast("bitcast", INT16S)
        bits = 32 // len(channels)
        kept = select(count < len(channels), (splat(1) << max_(count, 0) * bits) - 1, -1)
        return word.cast("bitcast", INDICES) & kept

    def add_up(self, total: Value, quads: Value) -> Value:
        """The total, and the four bytes in each lane."""
        ones = splat(0x01010101)
        return add_quads(total, quads, ones) if self.is_image else add_quads(total, ones, quads)

    def correction(self, total: Value, count: Value, zero: Value) -> Value:
        """For a block of `count` channels with this total."""
        minus = -self.add_up(splat(0), self._joined([zero] * 4) & 0xFF)
        low, high = (total, minus) if self.is_image else (minus, total + minus * splat(count))
        return (low & 0xFFFF) | (high << 16)


def _signed(weights: Array, zeros: Array | None) -> tuple[Array, Array]:
    """The weights as int8, and each output's zero point moved along."""
    points = np.zeros(1, np.int32) if zeros is None else zeros.astype(np.int32).ravel()
    if weights.dtype == np.uint8:
        weights = (weights ^ np.uint8(128)).view(np.int8)
        points -= 128
    return weights, np.broadcast_to(points, weights.shape[:-1])


@dataclass(frozen=True)
class ByteRows(RowCoding):
    """Rows keep their zero point a, and a sum opens with a times the output's lead, which is -sum(w - b)."""

    format: ByteFormat
    dtype: np.dtype  # the input's

    def zero(self, address: Address | None) -> Value:
        return splat(0) if address is None else zero_point(address, is_signed=self.dtype == np.int8)

    def opening(self, extras: Pointer, leads: Sequence[Value], zero: Value | None) -> Value:
        assert zero is not None
        return leads[0].cast("bitcast", INDICES) * zero

    def column(self, lines: Sequence[Value]) -> Value:
        """Words of one channel each, from vectors of bytes. Where those are too few, the weights are 0."""
        raise NotImplementedError


class PairRows(ByteRows):
    row_cycles = 6
    vector_cycles = 0.7

    @property
    def leads(self) -> int:
        return 1

    @property
    def converts(self) -> bool:
        return True

    def pack(self, weights: Array, zeros: Array | None) -> CodedWeights:
        signed, points = _signed(weights, zeros)
        pairs = signed - points[..., None].astype(np.int16)
        return CodedWeights(in_words(pairs, self.words(weights.shape[-1])), [-pairs.sum(-1, np.int32)])

    def unpack(self, coded: CodedWeights, header: Array, zeros: Array | None, dtype: np.dtype) -> Array:
        pairs = coded.words.view(np.int16)
        return (pairs if zeros is None else pairs + zeros.reshape(-1, 1)).astype(dtype)

    def _widened(self, x: Value) -> Value:
        return x.cast("sext" if self.dtype == np.int8 else "zext", SHORTS)

    def convert(self, block: RowBlock) -> None:
        for row in block.each():
            source = tensor(row.source.address, "void8")
            target = tensor(row.target.address, "void16")
            for i, mask in span(block.terms):
                store(target + i, self._widened(load(source + i, mask)))

    def column(self, lines: Sequence[Value]) -> Value:
        return joined([self._widened(lines[0]), self._widened(lines[-1])])


@dataclass(frozen=True)
class QuadRows(ByteRows):
    """Unless the weights are centred, so that b is 0, a row's extra is sum(x), and an output's second lead is -b."""

    is_centred: bool
    row_cycles = 6
    vector_cycles = 0.3

    @property
    def leads(self) -> int:
        return 1 if self.is_centred else 2

    @property
    def _top_bits(self) -> int:
        """Those to flip, for the bytes to be signed or unsigned as the instruction wants."""
        return -0x7F7F7F80 if (self.dtype == np.int8) != FIRST_IS_SIGNED else 0

    @property
    def converts(self) -> bool:
        return bool(self._top_bits) or not self.is_centred or self.format.on_amx  # AMX reads past a band's end

    def words(self, terms: int) -> int:
        return ceil_div(terms, 4 * self.format.abreast) * self.format.abreast

    def zero(self, address: Address | None) -> Value:
        shift = 128 if self.dtype == np.int8 else -128
        return super().zero(address) + (shift if self._top_bits else 0)

    def pack(self, weights: Array, zeros: Array | None) -> CodedWeights:
        signed, points = _signed(weights, zeros)
        terms = weights.shape[-1]
        sums = signed.sum(-1, np.int32) - terms * points
        return CodedWeights(in_words(signed, self.words(terms)), [-sums, -points][: self.leads])

    def unpack(self, coded: CodedWeights, header: Array, zeros: Array | None, dtype: np.dtype) -> Array:
        signed = coded.words.view(dtype)
        return signed if dtype == np.int8 else signed ^ 0x80

    def convert(self, block: RowBlock) -> None:
        def flipped_and_summed(row: Row) -> list[Value]:
            total = Variable(splat(0))
            for i, mask in span((block.terms + 3) // 4):
                quads = load(row.source + i, mask).cast("bitcast", INDICES) ^ self._top_bits
                store(row.target + i, quads.cast("bitcast", VECTOR))
                count = max_(splat(block.terms) - lanes(i) * 4, 0)
                kept = select(count < 4, (splat(1) << count * 8) - 1, -1)
                total.set(add_quads(total, quads, kept & 0x01010101))
            return [total.get()]

        [sums] = block.folded(flipped_and_summed, Value.__add__)
        if not self.is_centred:  # or else LLVM drops the sums
            block.set_extras(sums)

    def opening(self, extras: Pointer, leads: Sequence[Value], zero: Value | None) -> Value:
        total = super().opening(extras, leads, zero)
        if self.is_centred:
            return total
        return total + leads[1].cast("bitcast", INDICES) * splat(extras[0]).cast("bitcast", INDICES)

    def column(self, lines: Sequence[Value]) -> Value:
        return joined([*lines, *[lines[-1]] * (4 - len(lines))]) ^ self._top_bits
