"""OpenCV's FaceDetectorYN: from YuNet's three grids of predictions to faces."""

from __future__ import annotations

import os
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from cvdnn_layers.base import FLOAT32, Array, TensorSpec, error
from cvdnn_onnx.graph import check_size
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.importer import Source
from cvdnn_onnx.listing import listing
from cvdnn_onnx.models.frames import picture, width_and_height
from cvdnn_onnx.net.net import Net
from cvdnn_onnx.net.reading import readNet
from cvdnn_onnx.opencv import import_cv2, import_cv2_dnn
from cvdnn_onnx.runtime.blobs import number

STRIDES = (8, 16, 32)  # the pixels from one cell of a grid to the next
HEADS = {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}  # the numbers that each predicts for a cell
OUTPUTS = tuple(f"{head}_{stride}" for stride in STRIDES for head in HEADS)
# A face's row: x, y, width and height; (x, y) of the eyes, the nose and the corners of the mouth; the score.
CORNER, SIZE, LANDMARKS, SCORE = slice(0, 2), slice(2, 4), slice(4, 14), 14


@guarded_methods
class FaceDetectorYN:
    """Finds faces and five landmarks of each, with the YuNet model. Make one with `create`."""

    def __init__(
        self,
        net: Net,
        input_size: ArrayLike,
        score_threshold: float = 0.9,
        nms_threshold: float = 0.3,
        top_k: int = 5000,
        backend_id: int = 0,
        target_id: int = 0,
    ) -> None:
        import_cv2("FaceDetectorYN")
        if missing := [name for name in OUTPUTS if name not in net.getUnconnectedOutLayersNames()]:
            raise error(f"the model lacks the outputs {listing(missing)}, but must be a YuNet of 2023 or later")
        net.setPreferableBackend(backend_id)
        net.setPreferableTarget(target_id)
        self._net = net
        self.setInputSize(input_size)
        self.setScoreThreshold(score_threshold)
        self.setNMSThreshold(nms_threshold)
        self.setTopK(top_k)

    @overload
    @classmethod
    def create(
        cls,
        model: Source,
        config: str | os.PathLike[str],
        input_size: ArrayLike,
        score_threshold: float = ...,
        nms_threshold: float = ...,
        top_k: int = ...,
        backend_id: int = ...,
        target_id: int = ...,
    ) -> FaceDetectorYN: ...
    @overload
    @classmethod
    def create(
        cls,
        framework: str,
        bufferModel: Array | bytes,
        bufferConfig: object,
        input_size: ArrayLike,
        score_threshold: float = ...,
        nms_threshold: float = ...,
        top_k: int = ...,
        backend_id: int = ...,
        target_id: int = ...,
    ) -> FaceDetectorYN: ...
    @classmethod
    def create(cls, *values: Any, **named: Any) -> FaceDetectorYN:
        """`create(model, config, input_size, ...)` or `create("onnx", bufferModel, bufferConfig, input_size, ...)`."""
        from_buffer = "bufferModel" in named or len(values) > 1 and isinstance(values[1], Array | bytes | bytearray)
        for_reading = ("framework", "bufferModel", "bufferConfig") if from_buffer else ("model", "config")
        source = dict(zip(for_reading, values))
        source |= {name: named.pop(name) for name in for_reading if name in named}
        return cls(readNet(**source), *values[len(for_reading) :], **named)

    def setInputSize(self, input_size: ArrayLike) -> None:
        """The (width, height) that every picture must have from now on."""
        self._size = width_and_height(input_size)

    def getInputSize(self) -> tuple[int, int]:
        """The (width, height) that a picture must have."""
        return self._size

    def setScoreThreshold(self, score_threshold: float) -> None:
        """The score below which a face is dropped."""
        self._score_threshold = number("score_threshold", score_threshold, np.float32)

    def getScoreThreshold(self) -> float:
        """The score below which a face is dropped."""
        return self._score_threshold

    def setNMSThreshold(self, nms_threshold: float) -> None:
        """The overlap (intersection over union) above which the weaker of two faces is dropped."""
        self._nms_threshold = number("nms_threshold", nms_threshold, np.float32)

    def getNMSThreshold(self) -> float:
        """The overlap above which the weaker of two faces is dropped."""
        return self._nms_threshold

    def setTopK(self, top_k: int) -> None:
        """How many of the best candidates are compared for overlap. 0 means all."""
        self._top_k = int(number("top_k", top_k, np.int32))

    def getTopK(self) -> int:
        """How many of the best candidates are compared for overlap."""
        return self._top_k

    def detect(self, image: ArrayLike | None, faces: object = None) -> tuple[int, Array | None]:
        """1 and a row of 15 numbers for each face, best first, or None for no face. An empty image gives (0, None)."""
        if image is None or isinstance(image, Array) and not image.size:
            return 0, None
        frame = picture(image)
        height, width = frame.shape[:2]
        if (width, height) != self._size:
            raise error(f"the image's size is {width, height}, but the input size is {self._size}: call setInputSize")
        blob = _padded_blob(frame)
        predictions = dict(zip(OUTPUTS, self._net.forward(blob, OUTPUTS)))
        grids = [_Grid(predictions, stride, blob.shape) for stride in STRIDES]
        candidates = np.concatenate([grid.faces(self._score_threshold) for grid in grids])
        kept = self._without_overlaps(candidates) if len(candidates) > 1 else candidates
        return 1, kept if len(kept) else None

    def _without_overlaps(self, faces: Array) -> Array:
        boxes = np.trunc(faces[:, :4]).astype(float)  # OpenCV compares them in whole pixels
        suppress = import_cv2_dnn("FaceDetectorYN").NMSBoxes
        kept = suppress(boxes, faces[:, SCORE], self._score_threshold, self._nms_threshold, top_k=self._top_k)
        return faces[np.asarray(kept, np.intp).ravel()]


def _padded_blob(frame: Array) -> Array:
    """The frame in NCHW, with zeros below and to the right up to a whole number of the largest cells."""
    height, width = frame.shape[:2]
    planes = import_cv2("FaceDetectorYN").split(frame)  # with vector instructions, which a strided copy does not get
    shape = (1, len(planes), height + -height % max(STRIDES), width + -width % max(STRIDES))
    check_size(TensorSpec(shape, FLOAT32))
    blob = np.empty(shape, FLOAT32)
    for channel, plane in enumerate(planes):
        blob[0, channel, :height, :width] = plane
    blob[:, :, height:] = 0
    blob[:, :, :, width:] = 0
    return blob


class _Grid:
    """The predictions at one stride. Places are in cells, from a cell's own corner, and sizes are logarithms.

    At stride 8, the cell in column 3 with the box (0.5, _, log 4, _) has its centre at x = 28, and is 32 pixels wide.
    """

    def __init__(self, predictions: dict[str, Array], stride: int, blob_shape: tuple[int, ...]) -> None:
        self.stride = stride
        self.columns = blob_shape[3] // stride
        cells = blob_shape[2] // stride * self.columns
        self.heads = {}
        for head, count in HEADS.items():
            y = predictions[f"{head}_{stride}"]
            if y.size != cells * count:
                raise error(f"the output '{head}_{stride}' has the shape {y.shape}, but must be {1, cells, count}")
            self.heads[head] = y.reshape(cells, count).astype(FLOAT32, copy=False)

    def faces(self, threshold: float) -> Array:
        """A row for each cell that scores enough. Few do, so only those are decoded."""
        scores = np.sqrt(self.heads["cls"].clip(0, 1) * self.heads["obj"].clip(0, 1)).ravel()
        (cells,) = np.nonzero(scores >= threshold)
        faces = np.empty((len(cells), SCORE + 1), FLOAT32)
        if not len(cells):
            return faces
        rows, columns = np.divmod(cells, self.columns)
        corners = np.stack([columns, rows], 1).astype(FLOAT32)
        boxes = self.heads["bbox"][cells]
        centres = (corners + boxes[:, :2]) * self.stride
        faces[:, SIZE] = np.exp(boxes[:, 2:]) * self.stride
        faces[:, CORNER] = centres - faces[:, SIZE] / 2
        faces[:, LANDMARKS] = (self.heads["kps"][cells] + np.tile(corners, 5)) * self.stride
        faces[:, SCORE] = scores[cells]
        return faces
