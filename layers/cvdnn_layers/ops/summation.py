"""Long sums that do not drift.

NumPy adds pairwise along a contiguous axis only. Elsewhere it adds in order, and in float32 a million times 0.1 then
comes to 100,958. So long sums run in float64, a block at a time where that would otherwise take a copy.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from cvdnn_layers.base import FLOAT32, Array

MAX_FLOAT32_TERMS = 128  # added in order, this many stay within about 1e-6
MAX_BLAS_TERMS = 1 << 12  # BLAS keeps many partial sums, so it drifts later
BLOCK_ELEMENTS = 1 << 18


def accumulator(dtype: np.dtype, terms: int) -> np.dtype:
    """The type in which to add up so many values. Integers keep theirs."""
    if dtype.kind not in "fV":
        return dtype
    return np.dtype(np.float64) if terms > MAX_FLOAT32_TERMS or dtype.itemsize == 8 else FLOAT32


def blocks(count: int, elements_each: int) -> Iterator[slice]:
    """`range(count)` in slices whose temporaries stay small."""
    step = max(BLOCK_ELEMENTS // max(elements_each, 1), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def total(x: Array, axes: Sequence[int], ufunc: np.ufunc = np.add) -> Array:
    """The sum, or another ufunc's reduction, keeping the axes. It is at least float32, and integers have 64 bits."""
    if x.dtype.kind not in "fV":
        return ufunc.reduce(x, tuple(axes), keepdims=True)
    wide = accumulator(x.dtype, math.prod([x.shape[axis] for axis in axes]))
    return ufunc.reduce(x, tuple(axes), wide, keepdims=True).astype(accumulator(x.dtype, 1), copy=False)


def mean(x: Array, axes: Sequence[int]) -> Array:
    """Keeps the axes. Integers round towards zero."""
    summed = total(x, axes)
    count = math.prod([x.shape[axis] for axis in axes])
    return (summed - np.fmod(summed, count)) // count if x.dtype.kind in "iu" else summed / count


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, with a long inner axis cut into parts."""
    if a.dtype != FLOAT32 or a.shape[-1] <= MAX_BLAS_TERMS:
        return a @ b
    cuts = range(MAX_BLAS_TERMS, a.shape[-1], MAX_BLAS_TERMS)
    parts = map(np.matmul, np.split(a, cuts, -1), np.split(b, cuts, max(b.ndim - 2, 0)))
    return sum(parts, np.zeros((), np.float64)).astype(FLOAT32)
