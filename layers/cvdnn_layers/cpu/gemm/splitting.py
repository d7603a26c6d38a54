"""From a float32 to a pair of bfloat16, whose dot product with another such pair keeps 12 bits, not 8.

An input x becomes (a, a + 32 (x - a)), where a is x in bfloat16. A weight w becomes (c, w - c), where c is 31/32 of it
in bfloat16. Their dot product is a w + (x - a) * 32 (w - c), and since 32 (w - c) is nearly w, that is nearly x w.
Take x = 1.003 and w = 2: the pairs are (1, 1.094) and (1.9375, 0.0625), and give 2.0059 for 2.006. In plain bfloat16, x
would be 1, and the product 2.

There are no scales, so a value needs nothing but itself. A NaN stays one, and an infinity becomes one.
"""

from __future__ import annotations

import numpy as np

from cvdnn_layers.base import Array
from cvdnn_layers.jit.ir import INDICES, VECTOR, Value

MAX_NOISE_GAIN = 48  # Winograd's: up to here, the error stays at a third of bfloat16's
_UPPER, _HALF = -1 << 16, 1 << 15
_GAIN = 32  # more would shrink the error of the second halves, but grow that of "nearly w"
_UNBIASED = 1.0028  # cutting takes so much off, on average. Rounding would carry some NaNs over into a zero.
_SHARE = (1 - 1 / _GAIN) * _UNBIASED


def _cut(x: Value) -> Value:
    return (x.cast("bitcast", INDICES) & _UPPER).cast("bitcast", VECTOR)


def _pair(cut: Value, other: Value) -> Value:
    nearest = (other.cast("bitcast", INDICES) + _HALF) >> 16 & 0xFFFF
    return (cut.cast("bitcast", INDICES) | nearest).cast("bitcast", VECTOR)


def split_input(x: Value) -> Value:
    return _pair(a := _cut(x * _UNBIASED), a + (x - a) * _GAIN)


def split_weight(w: Value) -> Value:
    return _pair(c := _cut(w * _SHARE), w - c)


def split_weights(weights: Array) -> Array:
    """The same in NumPy."""
    with np.errstate(all="ignore"):
        cut = (weights * _SHARE).view(np.int32) & _UPPER
        return (cut | ((weights - cut.view(np.float32)).view(np.int32) + _HALF) >> 16 & 0xFFFF).view(np.float32)
