"""The pictures that the Model classes are given."""

import numpy as np
from numpy.typing import ArrayLike

from cvdnn_layers.base import FLOAT32, Array, error
from cvdnn_onnx.net.inspection import as_shape
from cvdnn_onnx.runtime.blobs import convert

MAX_CHANNELS = 4


def picture(frame: ArrayLike) -> Array:
    """The frame as an array of a type that OpenCV can resize."""
    if frame is None:
        raise error("the frame is None, which cv2.imread gives for a file that it cannot read")
    image = frame if isinstance(frame, Array) and frame.dtype == np.uint8 else convert("the frame", frame)
    has_channels = image.ndim == 3 and image.shape[2] <= MAX_CHANNELS
    if not image.size or not (image.ndim == 2 or has_channels):
        raise error(f"the frame has the shape {image.shape}, but must be (height, width) or have 1 to 4 channels last")
    return image if image.dtype in (np.uint8, np.uint16, np.float64) else convert("the frame", image, FLOAT32)


def width_and_height(size: object) -> tuple[int, int]:
    """OpenCV's Size. (0, 0) stands for none."""
    sizes = as_shape(size) or (0, 0)
    if len(sizes) != 2:
        raise error(f"the input size is {sizes}, but must be a width and a height")
    return sizes[0], sizes[1]


def zoom(image: Array, maps: Array) -> Array:
    """The factors, for x and y, from a position on a map to the frame's pixels."""
    height, width = image.shape[:2]
    map_height, map_width = maps.shape[-2:]
    return np.array([width, height], FLOAT32) / np.array([map_width, map_height], FLOAT32)
