"""OpenCV's KeypointsModel."""

import numpy as np
from numpy.typing import ArrayLike

from cvdnn_layers.base import FLOAT32, Array, error
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.models.base import ImageModel
from cvdnn_onnx.models.frames import picture, zoom


@guarded_methods
class KeypointsModel(ImageModel):
    """A model that gives a heat map for each point, or the points themselves."""

    def estimate(self, frame: ArrayLike, thresh: float = 0.5) -> Array | tuple[()]:
        """Each heat map's peak in the frame's pixels, or (-1, -1). As in OpenCV, the last map is the background."""
        image = picture(frame)
        y = self._only_output(image)
        if y.ndim == 3 and y.shape[2] >= 2:  # the model gives the points themselves
            return y[0, :, :2].copy()
        if y.ndim != 4 or not y.size:
            raise error(f"the output has the shape {y.shape}, but must be (1, maps, height, width) or (1, points, 2)")
        maps = y[0].reshape(y.shape[1], -1)[:-1]
        peaks = maps.argmax(1)
        rows, columns = np.divmod(peaks, y.shape[3])
        points = np.stack([columns, rows], 1).astype(FLOAT32) * zoom(image, y)
        is_seen = maps[np.arange(len(maps)), peaks] > thresh
        points[~is_seen] = -1
        return points if len(points) else ()
