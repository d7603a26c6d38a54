"""How two arrays differ: in size, by a shift, or in values."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from cvdnn_layers.base import Array

REACH = {1: 64, 2: 8, 3: 4}  # the largest shift that is looked for, by the number of spatial axes


def deviation(ours: Array, theirs: Array) -> Array:
    """The absolute difference. A NaN or Inf is no difference if both have it, and an infinite one otherwise."""
    wide = np.result_type(ours.dtype if ours.dtype.kind in "fc" else float, np.float32)
    a = ours.astype(wide, copy=False)
    b = theirs.astype(wide, copy=False)
    with np.errstate(all="ignore"):
        apart = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, apart)


def relative_error(ours: Array, theirs: Array) -> float:
    """The largest difference, as a share of our largest finite value."""
    largest, apart = _extremes(ours, theirs)
    return apart / (largest or 1)


def _extremes(ours: Array, theirs: Array) -> tuple[float, float]:
    """Our largest finite value and the largest difference, a block at a time: the temporaries are many."""
    largest = apart = 0.0
    for a, b in np.nditer([ours, theirs], ("external_loop", "buffered", "zerosize_ok"), buffersize=1 << 16):
        largest = max(largest, float(np.abs(a[np.isfinite(a)].astype(float)).max(initial=0)))
        apart = max(apart, float(deviation(a, b).max()))
    return largest, apart


def signal_to_noise(exact: Array, rough: Array) -> float:
    """In decibels: at 20 the noise is a tenth of the signal, and at 40 a hundredth. Equal arrays give infinity."""
    signal = noise = 0.0
    for a, b in np.nditer([exact, rough], ("external_loop", "buffered", "zerosize_ok"), buffersize=1 << 16):
        signal += float(np.square(a[np.isfinite(a)].astype(float)).sum())
        noise += float(np.square(deviation(a, b).astype(float)).sum())
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise else -math.inf


def as_scores(y: Array) -> Array | None:
    """A classifier's output as a row for each item, as from (N, 1000) or (N, 1000, 1, 1). None for any other."""
    if y.dtype.kind in "bOSU" or not y.ndim or not y.size:
        return None
    rows = y.reshape(1 if y.ndim == 1 else len(y), -1)
    classes = rows.shape[1]
    return rows if classes > 1 and classes in y.shape[-1:] + y.shape[1:] else None


def is_rounding(ours: Array, theirs: Array, tolerance: float) -> bool:
    """Whether they differ as little as two engines' sigmoids do near zero, and not by a shift."""
    return tolerance > 0 and _extremes(ours, theirs)[1] < 1e-6 and not find_shift(ours, theirs, tolerance)


def overlap(ours: Array, theirs: Array, shift: Sequence[int] = ()) -> tuple[Array, Array]:
    """The parts that lie on each other once theirs is moved back by `shift`, which is for the last axes."""
    here = []
    there = []
    for a, b, by in zip(ours.shape, theirs.shape, [0] * (ours.ndim - len(shift)) + list(shift)):
        start = max(-by, 0)
        stop = max(min(a, b - by), start)
        here.append(slice(start, stop))
        there.append(slice(start + by, stop + by))
    return ours[tuple(here)], theirs[tuple(there)]


def find_shift(ours: Array, theirs: Array, tolerance: float) -> tuple[int, ...] | None:
    """The smallest shift of the spatial axes, zero included, under which the common part agrees."""
    rank = ours.ndim - 2
    if rank not in REACH or theirs.ndim != ours.ndim or theirs.shape[:2] != ours.shape[:2] or not ours.size:
        return None
    # Half of each axis must remain, or a sliver could match by chance.
    reaches = [min(REACH[rank], size // 2) for size in map(min, ours.shape[2:], theirs.shape[2:])]
    shifts = itertools.product(*[range(-reach, reach + 1) for reach in reaches])
    for shift in sorted(shifts, key=lambda shift: sum(map(abs, shift))):
        a, b = overlap(ours, theirs, shift)
        sample = tuple(slice(None, None, size // 16 + 1) for size in a.shape)  # most shifts fail on a few pixels
        if a.size and relative_error(a[sample], b[sample]) <= 100 * tolerance and relative_error(a, b) <= tolerance:
            planes = a.reshape(*a.shape[:2], -1)
            return shift if not any(shift) or np.any(planes != planes[..., :1]) else None  # flat maps match anywhere
    return None
