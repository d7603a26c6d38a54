"""NonMaxSuppression."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from cvdnn_layers.base import Array, Params, TensorSpec, error, register
from cvdnn_layers.ops.operands import FLAG, INT64, Checked, scalar

_SETTINGS: Params = {"max_output_boxes_per_class": 0, "iou_threshold": 0, "score_threshold": None}  # and defaults


@register("NonMaxSuppression")
class NonMaxSuppression(Checked):
    """From boxes (N, boxes, 4) and scores (N, classes, boxes) to rows of batch, class and box, the best first."""

    center_point_box: int = 0
    allowed = {"center_point_box": FLAG}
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
    areas = (highs - lows).prod(1)
    while order.size:
        best, order = order[0], order[1:]
        yield best
        shared = (np.minimum(highs[order], highs[best]) - np.maximum(lows[order], lows[best])).clip(0).prod(1)
        order = order[~(shared / (areas[order] + areas[best] - shared) > iou)]
