"""OpenCV's SegmentationModel."""

import numpy as np
from numpy.typing import ArrayLike

from cvdnn_layers.base import Array, error
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.models.base import ImageModel
from cvdnn_onnx.models.frames import picture


@guarded_methods
class SegmentationModel(ImageModel):
    """A model that gives a plane of scores for each class."""

    def segment(self, frame: ArrayLike, mask: Array | None = None) -> Array:
        """The best class of each pixel of the first output. A `mask` of that shape and type is filled and returned."""
        (scores,) = self._run(picture(frame), self._outputs[:1])
        if scores.ndim != 4 or not scores.size:
            raise error(f"the output has the shape {scores.shape}, but segment needs (1, classes, height, width)")
        classes = _best_plane(scores[0])
        if not isinstance(mask, Array) or (mask.shape, mask.dtype) != (classes.shape, classes.dtype):
            return classes
        mask[...] = classes
        return mask


def _best_plane(planes: Array) -> Array:
    """`planes.argmax(0)` in whole-plane steps, where NumPy would transpose the scores. It overwrites the first."""
    best = planes[0]
    beats = np.empty(best.shape, bool)
    classes = np.zeros(best.shape, np.min_scalar_type(len(planes) - 1))
    for index, plane in enumerate(planes[1:], 1):
        np.greater(plane, best, out=beats)
        np.maximum(best, plane, out=best)
        # The index only rises, so a maximum does the work of a masked store, which is far slower.
        index_where_better = beats.view(np.uint8) * classes.dtype.type(index)
        np.maximum(classes, index_where_better, out=classes)
    return classes
