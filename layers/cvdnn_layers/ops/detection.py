"""NonMaxSuppression."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from cvdnn_layers.base import Array, Layer, Params, TensorSpec, error, register
from cvdnn_layers.ops.operands import INT64, Flag, scalar

_SETTINGS: Params = {"max_output_boxes_per_class": 0, "iou_threshold": 0, "score_threshold": None}  # and defaults
_BLOCK = 128  # boxes


@register("NonMaxSuppression")
class NonMaxSuppression(Layer):
    """From boxes (N, boxes, 4) and scores (N, classes, boxes) to rows of batch, class and box, the best first."""

    center_point_box: Flag = 0
    data_dependent = True

    def foresee(self, boxes: Array, scores: Array, *settings: Array | None) -> list[TensorSpec]:
        """The rows if no box is suppressed."""
        candidates, max_boxes, _ = _candidates(boxes, scores, *settings)
        return [TensorSpec((int(np.minimum(candidates.sum(2), max_boxes).sum()) if scores.size else 0, 3), INT64)]

    def reference(self, boxes: Array, scores: Array, *settings: Array | None) -> Array:
        candidates, max_boxes, iou = _candidates(boxes, scores, *settings)
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.center_point_box:
            first, second = first - second / 2, first + second / 2
        lows, highs = np.minimum(first, second), np.maximum(first, second)

        def rows() -> Iterator[tuple[int, int, int]]:
            for batch, label in np.argwhere(candidates.any(2)) if scores.size else ():
                order = np.flatnonzero(candidates[batch, label])
                order = order[np.argsort(-scores[batch, label, order], kind="stable")]
                for box in islice(_survivors(lows[batch], highs[batch], order, iou), max_boxes):
                    yield batch, label, box

        return np.fromiter(rows(), (INT64, 3))


def _candidates(boxes: Array, scores: Array, *settings: Array | None) -> tuple[Array, int, float]:
    """Which scores pass, how many boxes a class may keep, and by how much they may overlap."""
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        found = f"the boxes have shape {boxes.shape} and the scores {scores.shape}"
        raise error(f"{found}, but they must be (N, boxes, 4) and (N, classes, boxes)")
    given = {name: scalar(name, x) for name, x in zip(_SETTINGS, settings) if x is not None and x.size}
    max_boxes, iou, min_score = (_SETTINGS | given).values()
    if not 0 <= iou <= 1:
        raise error(f"iou_threshold is {iou}, but must be from 0 to 1")
    return ~np.isnan(scores) if min_score is None else scores > min_score, max(max_boxes, 0), iou


def _survivors(lows: Array, highs: Array, order: Array, iou: float) -> Iterator[int]:
    """The boxes, in this order, that no earlier survivor overlaps by more than `iou`."""
    boxes = np.stack([*lows[order].T, *highs[order].T, (highs - lows).prod(1)[order]])
    kept = boxes[:, :0]
    for start in range(0, len(order), _BLOCK):  # a block meets the earlier survivors, and then itself
        block = boxes[:, start : start + _BLOCK]
        alive = np.ones(block.shape[1], bool)
        for first in range(0, kept.shape[1], 4 * _BLOCK):
            alive &= ~_overlapping(block, kept[:, first : first + 4 * _BLOCK], iou).any(1)
        within = np.triu(_overlapping(block, block, iou), 1)
        for i in np.flatnonzero(within.any(1) & alive):
            if alive[i]:
                alive &= ~within[i]
        yield from order[start : start + _BLOCK][alive].tolist()
        kept = np.concatenate([kept, block[:, alive]], 1)


def _overlapping(some: Array, others: Array, iou: float) -> Array:
    """For each pair. The rows of both are two low corners, two high ones and the areas."""
    a, b = some[:, :, None], others[:, None]
    sides = [(np.minimum(a[i + 2], b[i + 2]) - np.maximum(a[i], b[i])).clip(0) for i in (0, 1)]
    shared = sides[0] * sides[1]
    return shared / (a[4] + b[4] - shared) > iou
