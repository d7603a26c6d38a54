"""What a number format knows. Every format fills 32-bit *words*, so tiles, pitches and tables have one form.

A product has two sides, the *image* and the *weights*, which a format may pack differently. Either may be the one that
a register tile broadcasts. Loads, stores and shuffles treat all words as floats, and leave their bits alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.tensors import WORD
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.ir import VECTOR, Kind, Value
from cvdnn_layers.jit.target import TARGET
from cvdnn_layers.jit.vectors import LINE


class WinogradSum(NamedTuple):
    """What a Winograd transform asks of a format."""

    channels: int
    taps: int
    noise_gain: float
    fraction_bits: int | None  # that keep its weights whole, if any do


@dataclass(frozen=True)
class Format:
    """A subclass has one instance, which may be part of a kernel's variant."""

    suffix: ClassVar[str]  # of an algorithm's name
    dtype: ClassVar[np.dtype] = WORD  # of a tensor of its words

    # Its sums
    sum_kind: ClassVar[Kind] = VECTOR
    is_exact: ClassVar[bool] = False  # they are int32, and reach the epilogue as such
    is_rounded: ClassVar[bool] = False  # it stands in for float32, with fewer bits
    long_sum: ClassVar[float] = np.inf  # terms, beyond which one running sum gathers too much error

    # Its packing
    step_words: ClassVar[int] = 0  # after a vector's channels, for the float that its integers are multiples of
    abreast: ClassVar[int] = 1  # the words of one output that lie side by side among packed weights
    row_alignment: ClassVar[int] = 1  # words; an image whose rows start on a multiple loads faster
    transform_kind: ClassVar[Kind] = VECTOR  # what Winograd's transforms take its words for
    converts_words: ClassVar[bool] = False  # `image_word` and `weight_word` change them
    packs_in_a_task: ClassVar[bool] = True  # from the weights as they are stored, since each word needs only one

    # Its dot product
    on_amx: ClassVar[bool] = False  # it runs in AMX's registers, and `add` is not for it
    peak_rate: ClassVar[int] = 2  # no core has a higher `rate`

    def available(self) -> bool:
        """Whether this CPU has it, and gains by it."""
        return True

    @property
    def rate(self) -> float:
        """Vectors of words that `add` takes in a cycle."""
        raise NotImplementedError

    @property
    def operand_registers(self) -> int:
        """That one vector of words takes. NEON holds the halves of a pair apart."""
        return 1 if TARGET.is_x86 else 2

    @property
    def product_registers(self) -> int:
        """That a product takes, if it is not fused with the addition."""
        return 1

    def add(self, total: Value, *, image: Value, weights: Value) -> Value:
        """In each lane, the total and the dot product of two words."""
        raise NotImplementedError

    @property
    def corrections(self) -> Format | None:
        """The format of the words that follow its own, for zero points."""
        return None

    def bears(self, channels: int) -> bool:
        """Whether it is exact enough for a plain sum over these."""
        return True

    def bears_winograd(self, transformed: WinogradSum) -> bool:
        return True

    def words(self, channels: int) -> int:
        """That one pixel's or one tap's channels fill, without any corrections."""
        return channels

    def pack_weights(self, weights: Array) -> Array:
        """From floats to words, along the last axis."""
        raise NotImplementedError

    def image_word(self, x: Value) -> Value:
        """In a kernel: what can be packed of a value without its neighbours."""
        return x

    def weight_word(self, weight: Value) -> Value:
        return weight

    @property
    def staged_as(self) -> Format:
        """The simplest format whose image is copied and transformed in the same way, so that they share kernels."""
        return self


class OnAmx(Format):
    """What the formats of Intel's matrix unit share."""

    on_amx = True
    abreast = amx.SIDE
    row_alignment = LINE  # it takes twice as long to load a row that lies in two cache lines
    peak_rate = amx.SIDE

    def available(self) -> bool:
        return amx.available()

    @property
    def rate(self) -> float:
        return amx.SIDE**2 / TARGET.costs.amx_product
