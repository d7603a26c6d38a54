"""From a float32 to a pair of bfloat16, whose dot product with another such pair keeps 12 bits, not 8.

An input x becomes (a, x - 31/32 a), where a is x in bfloat16. A weight w becomes (c, 32 (w - c)), where c is 31/32 w in
bfloat16. Their dot product is a w + (x - a) * 32 (w - c), and since 32 (w - c) is nearly w, that is nearly x w.
Take x = 1.003 and w = 2: the pairs are (1, 0.03418) and (1.9375, 2), and give 2.0059 for 2.006. In plain bfloat16, x
would be 1, and the product 2.

There are no scales, so a value needs nothing but itself. A NaN or an infinity gives NaN.
"""

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.cpu.formats.base import OnAmx, WinogradSum
from cvdnn_layers.cpu.formats.rows import CodedWeights, RowBlock, RowCoding, in_words
from cvdnn_layers.cpu.launch import ceil_div
from cvdnn_layers.jit import amx
from cvdnn_layers.jit.ir import INDICES, VECTOR, Value, loop
from cvdnn_layers.jit.target import LANES
from cvdnn_layers.jit.vectors import first_lanes, load, store

MAX_NOISE_GAIN = 48  # Winograd's: up to here, the error stays at a third of bfloat16's
_UPPER = -1 << 16
_SHARE = 31 / 32  # nearer to 1, the second halves would be more exact, but "nearly w" less so
# A float is cut to bfloat16, which is quick and keeps a NaN. That takes 0.28% off, on average.
_LOSS = 1.0028
_GAIN = _LOSS**2 / (_LOSS - _SHARE)  # the 32 above, which is 1 / (1 - _SHARE) where nothing is lost


def _cut(x: Value) -> Value:
    return (x.cast("bitcast", INDICES) & _UPPER).cast("bitcast", VECTOR)


def _pair(cut: Value, other: Value) -> Value:
    return (cut.cast("bitcast", INDICES) | other.cast("bitcast", INDICES) >> 16 & 0xFFFF).cast("bitcast", VECTOR)


class SplitBfloat16(OnAmx):
    suffix = ", 16 bits on AMX"
    is_rounded = True
    converts_words = True

    def bears_winograd(self, transformed: WinogradSum) -> bool:
        return transformed.noise_gain <= MAX_NOISE_GAIN

    def words(self, channels: int) -> int:
        return amx.padded_depth(channels)

    def image_word(self, x: Value) -> Value:
        a = _cut(x)
        return _pair(a, x - a * _SHARE)

    def weight_word(self, weight: Value) -> Value:
        c = _cut(weight * (_SHARE * _LOSS))
        return _pair(c, (weight * _LOSS - c) * _GAIN)

    def pack_weights(self, weights: Array) -> Array:
        """`weight_word` in NumPy. The caller pads them."""
        with np.errstate(all="ignore"):
            c = (weights * (_SHARE * _LOSS)).view(np.int32) & _UPPER
            other = (weights * _LOSS - c.view(np.float32)) * _GAIN
            return c | other.view(np.int32) >> 16 & 0xFFFF


SPLIT_BFLOAT16 = SplitBfloat16()


class SplitRows(RowCoding):
    row_cycles = 4
    vector_cycles = 2

    @property
    def converts(self) -> bool:
        return True

    def words(self, terms: int) -> int:
        return ceil_div(terms, amx.SIDE) * amx.SIDE

    def is_lossless(self, header: Array) -> bool:
        return False

    def pack(self, weights: Array, zeros: Array | None) -> CodedWeights:
        return CodedWeights(in_words(self.format.pack_weights(weights), self.words(weights.shape[-1])))

    def convert(self, block: RowBlock) -> None:
        for row in block.each():
            for i in loop(0, block.words, LANES):
                store(row.target + i, self.format.image_word(load(row.source + i, first_lanes(block.terms - i))))
