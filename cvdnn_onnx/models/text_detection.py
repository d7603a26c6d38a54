"""OpenCV's TextDetectionModel_DB: from a map of text probabilities to a box around each line."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from cvdnn_layers.base import FLOAT32, Array, error
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.models.base import ImageModel
from cvdnn_onnx.models.frames import picture, zoom
from cvdnn_onnx.opencv import import_cv2
from cvdnn_onnx.runtime.blobs import number

RotatedRect = tuple[tuple[float, float], tuple[float, float], float]  # the centre, the size, and the angle in degrees
Confidences = Array | tuple[()]  # OpenCV gives an empty vector as a tuple
MIN_SIDE = 3  # of a box, in the map's pixels
MAX_SLOPE = 60  # of a line of text, in degrees


@guarded_methods
class TextDetectionModel_DB(ImageModel):
    """A model that gives each pixel's probability of lying in the core of a line of text."""

    _binary_threshold = float(np.float32(0.3))
    _polygon_threshold = 0.5
    _unclip_ratio = 2.0
    _max_candidates = 0

    def setBinaryThreshold(self, binaryThreshold: float) -> Self:
        """The probability above which a pixel is text."""
        self._binary_threshold = number("binaryThreshold", binaryThreshold, np.float32)
        return self

    def setPolygonThreshold(self, polygonThreshold: float) -> Self:
        """The mean probability below which a line is dropped."""
        self._polygon_threshold = number("polygonThreshold", polygonThreshold, np.float32)
        return self

    def setUnclipRatio(self, unclipRatio: float) -> Self:
        """How far a box grows from its line's core, in units of its area over its perimeter."""
        self._unclip_ratio = number("unclipRatio", unclipRatio)
        return self

    def setMaxCandidates(self, maxCandidates: int) -> Self:
        """How many outlines are looked at. 0 means all."""
        self._max_candidates = int(number("maxCandidates", maxCandidates, np.int64))
        return self

    def getBinaryThreshold(self) -> float:
        """The probability above which a pixel is text."""
        return self._binary_threshold

    def getPolygonThreshold(self) -> float:
        """The mean probability below which a line is dropped."""
        return self._polygon_threshold

    def getUnclipRatio(self) -> float:
        """How far a box grows from its line's core."""
        return self._unclip_ratio

    def getMaxCandidates(self) -> int:
        """How many outlines are looked at."""
        return self._max_candidates

    def detect(self, frame: ArrayLike) -> tuple[tuple[Array, ...], Confidences]:
        """Each line's corners, from the bottom left and clockwise, and its mean probability."""
        boxes, confidences = self._boxes(picture(frame))
        return tuple(np.rint(boxes).astype(np.int32)), confidences

    def detectTextRectangles(self, frame: ArrayLike) -> tuple[tuple[RotatedRect, ...], Confidences]:
        """Each line's centre, size and angle, and its mean probability."""
        boxes, confidences = self._boxes(picture(frame))
        return tuple(_levelled(import_cv2("a Model").minAreaRect(box)) for box in boxes), confidences

    def _boxes(self, image: Array) -> tuple[Array, Confidences]:
        cv2 = import_cv2("a Model")
        y = self._only_output(image)
        if y.ndim < 2 or not y.size or y.size != y.shape[-2] * y.shape[-1]:
            raise error(f"the output has the shape {y.shape}, but must be one map of probabilities")
        text = y.reshape(y.shape[-2:])
        is_text = (text > self._binary_threshold).view(np.uint8)
        outlines, _ = cv2.findContours(is_text, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        if self._max_candidates > 0:
            outlines = outlines[: self._max_candidates]
        factors = zoom(image, text)
        cores = []
        confidences = []
        for outline in outlines:
            confidence = _mean_within(outline, text)
            if confidence >= self._polygon_threshold:
                core = cv2.minAreaRect((outline.astype(FLOAT32) * factors).astype(np.int32))
                width, height = core[1]
                if min((height, width) / factors) >= MIN_SIDE:  # paired as OpenCV pairs them
                    cores.append(cv2.boxPoints(_levelled(core)))
                    confidences.append(confidence)
        boxes = _grown(np.array(cores, float).reshape(-1, 4, 2), self._unclip_ratio)
        return boxes, np.array(confidences, FLOAT32) if cores else ()


def _mean_within(outline: Array, plane: Array) -> float:
    cv2 = import_cv2("a Model")
    left, top, width, height = cv2.boundingRect(outline)
    inside = cv2.fillPoly(np.zeros((height, width), np.uint8), [outline], 1, offset=(-left, -top))
    return cv2.mean(plane[top : top + height, left : left + width], inside)[0]


def _levelled(box: RotatedRect) -> RotatedRect:
    """The same rectangle, named as OpenCV names it: a quarter turn on if it is taller than wide, or steep."""
    centre, (width, height), angle = box
    if width >= height and abs(angle) < MAX_SLOPE:
        return box
    return centre, (height, width), angle - 90 * float(np.sign(angle))


def _grown(cores: Array, ratio: float) -> Array:
    """The detector marks a line's core alone, so each side moves out by `ratio` times the area over the perimeter.

    With a ratio of 2, a core of 30 by 10 gains 2 * 300 / 80 = 7.5 on each side. As in OpenCV, the sides start from
    corners that are rounded to whole pixels, unless that would merge two.
    """
    _, exact_lengths = _sides(cores)
    width, height = exact_lengths[:, :1], exact_lengths[:, 1:2]
    distance = ratio * width * height / exact_lengths.sum(1, keepdims=True)
    rounded = np.rint(cores)
    _, rounded_lengths = _sides(rounded)
    corners = np.where(rounded_lengths.all(1, keepdims=True), rounded, cores)
    steps, lengths = _sides(corners)
    before = steps[..., ::-1] * (1, -1) / lengths  # the outward normal of the side that ends at each corner
    after = before[:, [1, 2, 3, 0]]
    spread = np.maximum(1 + (before * after).sum(2, keepdims=True), 0.25)  # a sliver's corner must not fly off
    return (corners + distance * (before + after) / spread).astype(FLOAT32)


def _sides(corners: Array) -> tuple[Array, Array]:
    """For each corner of each box, the step from the corner before it, and that step's length."""
    steps = corners - corners[:, [3, 0, 1, 2]]
    return steps, np.hypot(steps[..., :1], steps[..., 1:])
