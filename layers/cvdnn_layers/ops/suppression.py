"""NonMaxSuppression in two layers, so that all its work has shapes that are known beforehand, and can be planned."""

import numpy as np

from cvdnn_layers.base import Array, Layer, TensorSpec
from cvdnn_layers.ops.operands import INT64, Flag, scalar
from cvdnn_layers.ops.regions import NonMaxSuppression


class KeptBoxes(Layer):
    """Takes NonMaxSuppression's operands. Gives each class's kept boxes, the best first, and how many those are.

    The first result has the scores' shape. What follows a class's last kept box is undefined.
    """

    type = "NonMaxSuppression"
    center_point_box: Flag = 0

    def infer(self, boxes: TensorSpec, scores: TensorSpec, *settings: TensorSpec | None) -> list[TensorSpec]:
        if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            self._whole(*[np.broadcast_to(0, spec.shape) for spec in (boxes, scores)])  # which words the refusal
        for name, spec in zip(("max_output_boxes_per_class", "iou_threshold", "score_threshold"), settings):
            if spec and spec.size > 1:
                scalar(name, np.broadcast_to(0, spec.shape))
        return [TensorSpec(scores.shape, np.dtype(np.int32)), TensorSpec(scores.shape[:2], INT64)]

    def _whole(self, *operands: Array | None) -> Array:
        return NonMaxSuppression(self.params).evaluate(*operands)[0]

    def reference(self, boxes: Array, scores: Array, *settings: Array | None) -> tuple[Array, Array]:
        batches, classes, chosen = self._whole(boxes, scores, *settings).T
        counts = np.zeros(scores.shape[:2], INT64)
        np.add.at(counts, (batches, classes), 1)
        kept = np.zeros(scores.shape, np.int32)
        is_kept = _is_kept(counts)
        kept[..., : is_kept.shape[2]][is_kept] = chosen
        return kept, counts


def _is_kept(counts: Array) -> Array:
    """By batch, class and rank, as far as the longest list goes."""
    return np.arange(counts.max(initial=0)) < counts[..., None]


class KeptRows(Layer):
    """From the results of KeptBoxes to NonMaxSuppression's rows of batch, class and box."""

    type = "NonMaxSuppression"
    data_dependent = True

    def foresee(self, *inputs: Array) -> list[TensorSpec]:
        return [TensorSpec((int(inputs[1].sum()), 3), INT64)]

    def reference(self, kept: Array, counts: Array) -> Array:
        batches, classes = counts.shape
        heads = np.empty((batches, classes, 3), INT64)
        heads[..., 0] = np.arange(batches)[:, None]
        heads[..., 1] = np.arange(classes)
        rows = heads.reshape(-1, 3).repeat(counts.ravel(), 0)
        is_kept = _is_kept(counts)
        rows[:, 2] = kept[..., : is_kept.shape[2]][is_kept]
        return rows
