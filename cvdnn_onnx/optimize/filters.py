"""Telling designed filters from trained ones.

Winograd's transforms turn an exact 0 into 1e-7 of its neighbours. No trained layer minds, but a mask, a box filter
or a dilation is often followed by a comparison or a division, which makes that a wrong answer. Sixteen
bits would do it more harm still, so only weights that are stored and trained are ever rounded.
"""

import numpy as np

from cvdnn_layers.base import Array

SAMPLES = 1024
MAX_DESIGNED_SIZES = 32  # distinct magnitudes; even weights that were stored in 8 bits have more


def looks_trained(weights: Array) -> bool:
    """Trained weights are dense, of both signs and of many sizes, and no filter repeats one value."""
    if weights.dtype.kind not in "fV" or weights.size <= MAX_DESIGNED_SIZES:
        return False
    # Steps of the golden ratio keep in time with no period of the tensor.
    sample = weights.ravel()[(np.arange(SAMPLES) * 0.6180339887 % 1 * weights.size).astype(np.intp)].astype(np.float32)
    negative, positive = np.count_nonzero(sample < 0), np.count_nonzero(sample > 0)
    if min(negative, positive) < SAMPLES // 32 or len(set(np.abs(sample).tolist())) <= MAX_DESIGNED_SIZES:
        return False
    if weights.ndim < 3 or weights[0, 0].size < 3:
        return True
    # A mask may ride along as one more channel, on either side.
    return not _has_flat_filter(weights[:, :2]) and not _has_flat_filter(weights[:2].swapaxes(0, 1))


def _has_flat_filter(filters: Array) -> bool:
    """Whether one of them repeats a single value other than 0."""
    rows = filters.reshape(len(filters), -1)
    return bool(((rows == rows[:, :1]).all(1) & (np.abs(rows[:, 0]) > 1e-6)).any())
