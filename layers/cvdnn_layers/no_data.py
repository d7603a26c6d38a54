"""Noticing no-data values, such as NaN, -9999 or 1e20, from the binary exponents that occur in a tensor.

Winograd's transforms mix the pixels of a tile, and cancel them again only to within rounding of the largest. So a value
that towers over the data spoils outputs whose taps never reach it. No list of such values would be complete, and they
may be few or most of the pixels. What marks them is the gap: heights of 20 to 500 have the exponents 4 to 8, and -9999
has 13, with nothing between. Ordinary data thins out towards its peak, and leaves no gap there.
"""

import math
from typing import Any

import numpy as np

from cvdnn_layers.base import Array, Layer, Shape, TensorSpec

# Exponents. From the first on a value always counts, as NaN and the infinities do.
HUGE = 36
LARGE = 9  # from 512 on, two empty exponents below a value are a gap
ALONE = 12  # from 4096 on, it counts even among nothing but zeros; a mask of 0 and 255 does not
# In a set of exponents, bit k stands for the one that is k below the peak's.
BENEATH_THE_PEAK = 0b111100  # if these are empty, there is a gap whatever the peak's size
FAR_BELOW = 30  # this bit stands for all lower ones too
MAX_BANDS = 16  # channels that may each have their own scale; more are taken to be alike
MIN_VALUES = 32  # fewer have gaps by chance

Bits = Any  # a Python integer, or a kernel's


def has_gap(seen: Bits, large: Bits) -> Bits:
    """Among these exponents. `large` has the bits of those from LARGE on."""
    lower = seen >> 3
    for shift in (1, 2, 4, 8, 16):
        lower = lower | (lower >> shift)  # at last, bit k tells whether anything is 3 or more below k
    neighbours = (seen >> 1) | (seen >> 2)
    under_a_large_one = (seen & large & lower & (neighbours ^ -1)) != 0
    under_the_peak = ((seen & BENEATH_THE_PEAK) == 0) & (seen > BENEATH_THE_PEAK)
    return under_a_large_one | under_the_peak


def rows_of(shape: Shape) -> int:
    """How many parts are judged apart: the items of a batch, and their channels if those are few."""
    rows = 1
    if len(shape) > 3 or len(shape) == 3 and shape[0] <= MAX_BANDS:
        for axis in (0, 1):
            if math.prod(shape[axis + 1 :]) >= MIN_VALUES and (axis == 0 or shape[1] <= MAX_BANDS):
                rows = math.prod(shape[: axis + 1])
    return rows


class FindNoData(Layer):
    """Gives one int32, which is 1 if its channels-first operand holds a no-data value. No file has this layer."""

    type = "FindNoData"

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec((), np.dtype(np.int32))]

    def reference(self, x: Array) -> Array:
        rows = x.astype(np.float32).reshape(rows_of(x.shape), -1) if x.size else ()
        return np.array(any(map(_holds_no_data, rows)), np.int32)


def _holds_no_data(row: Array) -> bool:
    exponents = (np.abs(row[row != 0]).view(np.int32) >> 23) - 127
    peak = int(exponents.max(initial=-127))
    if peak >= HUGE or len(row) < MIN_VALUES:
        return peak >= HUGE
    seen = sum(1 << int(depth) for depth in np.unique(np.minimum(peak - exponents, FAR_BELOW)))
    large = (1 << max(peak - LARGE + 1, 0)) - 1
    return has_gap(seen, large) or seen == 1 and peak >= ALONE and len(exponents) < len(row)
