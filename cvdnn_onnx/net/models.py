"""OpenCV's Model classes for pictures, on our Net. OpenCV makes the blobs."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from cvdnn_layers.base import FLOAT32, Array, TensorSpec, error
from cvdnn_onnx.graph import check_size
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.importer import Source
from cvdnn_onnx.net.blobs import COLOURS, convert
from cvdnn_onnx.net.inspection import as_shape
from cvdnn_onnx.net.names import listing
from cvdnn_onnx.net.net import Net
from cvdnn_onnx.net.reading import readNet
from cvdnn_onnx.opencv import import_cv2


@guarded_methods
class ImageModel:
    """`dnn.Model`: a Net, and how to turn a picture into its input."""

    def __init__(self, model: Source | Net | None = None, config: Source = "", *, network: Net | None = None) -> None:
        source = model if network is None else network
        if isinstance(source, import_cv2(type(self).__name__).dnn.Net):
            raise error("the network is OpenCV's own: read it with cvdnn_onnx.readNetFromONNX, or give its path")
        self._net = source if isinstance(source, Net) else readNet(source, config)
        self._outputs = self._net.getUnconnectedOutLayersNames()
        first = self._net._inputs.get(self._net._first_input)
        nchw = first.declared if first and first.channel_axis == 1 else ()
        height, width = nchw[2:] if len(nchw) == 4 else (None, None)
        self.setInputParams(size=(width, height) if isinstance(width, int) and isinstance(height, int) else None)

    def setInputParams(
        self,
        scale: float = 1.0,
        size: ArrayLike | None = None,
        mean: ArrayLike = 0,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        """As in OpenCV, whatever is not given goes back to its default, and the size to none."""
        self.setInputScale(1.0 if scale is None else scale).setInputMean(mean).setInputSwapRB(swapRB).setInputCrop(crop)
        self.setInputSize((0, 0) if size is None else size)

    def setInputSize(
        self, size: ArrayLike | None = None, height: int | None = None, *, width: int | None = None
    ) -> Self:
        """`setInputSize((width, height))` or `setInputSize(width, height)`."""
        sizes = as_shape(size if height is None else (size if width is None else width, height)) or (0, 0)
        if len(sizes) != 2:
            raise error(f"the input size is {sizes}, but must be a width and a height")
        self._size = sizes
        return self

    def setInputMean(self, mean: ArrayLike) -> Self:
        self._mean = _scalar("mean", mean)
        return self

    def setInputScale(self, scale: ArrayLike) -> Self:
        """One factor for every channel, or one each."""
        factors = _scalar("scale", scale)
        self._scale = factors if any(factors[1:]) else factors[:1] * 4
        return self

    def setInputCrop(self, crop: bool) -> Self:
        self._crop = bool(crop)
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        self._swap = bool(swapRB)
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        names = (outNames,) if isinstance(outNames, str) else tuple(outNames)
        self._outputs = tuple(map(self._net._names.tensor, names)) or self._net.getUnconnectedOutLayersNames()
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        self._net.enableWinograd(useWinograd)
        return self

    def enableTF32(self, useTF32: bool) -> Self:
        """A setting of OpenCV's CUDA back end, so it has no effect."""
        return self

    def predict(self, frame: ArrayLike, outs: object = None) -> tuple[Array, ...]:
        return self._run(picture(frame), self._outputs)

    def _run(self, image: Array, outputs: tuple[str, ...]) -> tuple[Array, ...]:
        """Any further inputs are those that the Net's `setInput` has kept."""
        if not all(self._size):
            raise error("the input size is not specified: call setInputSize, or give setInputParams a size")
        check_size(TensorSpec((1, *image.shape[2:], *self._size[::-1]), FLOAT32))
        cv2 = import_cv2("a Model")
        padding = cv2.dnn.DNN_PMODE_CROP_CENTER if self._crop else cv2.dnn.DNN_PMODE_NULL
        params = cv2.dnn.Image2BlobParams(self._scale, self._size, self._mean, self._swap, mode=padding)
        blob = cv2.dnn.blobFromImageWithParams(image, params)
        return self._net.forward(self._net._kept() | {self._net._first_input: blob}, outputs)

    def _only_output(self, image: Array) -> Array:
        if len(self._outputs) != 1:
            raise error(f"the outputs are {listing(self._outputs)}, but it needs one: choose it with setOutputNames")
        return self._run(image, self._outputs)[0].astype(FLOAT32, copy=False)


@guarded_methods
class SegmentationModel(ImageModel):
    def segment(self, frame: ArrayLike, mask: Array | None = None) -> Array:
        """The best class of each pixel of the first output. A `mask` of that shape and type is filled and returned."""
        (scores,) = self._run(picture(frame), self._outputs[:1])
        if scores.ndim != 4 or not scores.size:
            raise error(f"the output has the shape {scores.shape}, but segment needs (1, classes, height, width)")
        classes = _best_plane(scores[0].astype(FLOAT32) if scores.dtype.itemsize == 2 else scores[0])
        if not isinstance(mask, Array) or (mask.shape, mask.dtype) != (classes.shape, classes.dtype):
            return classes
        mask[...] = classes
        return mask


@guarded_methods
class KeypointsModel(ImageModel):
    def estimate(self, frame: ArrayLike, thresh: float = 0.5) -> Array | tuple[()]:
        """Each heat map's peak in the frame's pixels, or (-1, -1). As in OpenCV, the last map is the background."""
        y = self._only_output(image := picture(frame))
        if y.ndim == 3 and y.shape[2] >= 2:  # the model gives the points themselves
            return y[0, :, :2].copy()
        if y.ndim != 4 or not y.size:
            raise error(f"the output has the shape {y.shape}, but must be (1, maps, height, width) or (1, points, 2)")
        maps = y[0].reshape(y.shape[1], -1)[:-1]
        peaks = maps.argmax(1)
        points = np.stack(divmod(peaks, y.shape[3])[::-1], 1, dtype=FLOAT32, casting="unsafe") * zoom(image, y)
        points[~(maps[np.arange(len(maps)), peaks] > thresh)] = -1
        return points if len(points) else ()


def picture(frame: ArrayLike) -> Array:
    if frame is None:
        raise error("the frame is None, which cv2.imread gives for a file that it cannot read")
    image = frame if isinstance(frame, Array) and frame.dtype == np.uint8 else convert("the frame", frame)
    if image.ndim not in (2, 3) or not image.size or image.ndim == 3 and image.shape[2] not in (2, *COLOURS):
        raise error(f"the frame has the shape {image.shape}, but must be (height, width) or have 1 to 4 channels last")
    return image if image.dtype in (np.uint8, np.uint16, np.float64) else convert("the frame", image, FLOAT32)


def zoom(image: Array, maps: Array) -> Array:
    """The factors, for x and y, from a position on a map to the frame's pixels."""
    return np.array(image.shape[1::-1], FLOAT32) / np.array(maps.shape[:-3:-1], FLOAT32)


def _scalar(name: str, value: ArrayLike) -> tuple[float, ...]:
    """OpenCV's Scalar: four numbers, filled up with zeros."""
    numbers = convert(name, 0 if value is None else value, np.dtype(float)).ravel().tolist()
    if len(numbers) > 4:
        raise error(f"{name} has {len(numbers)} values, but a picture has at most 4 channels")
    return (*numbers, 0.0, 0.0, 0.0, 0.0)[:4]


def _best_plane(planes: Array) -> Array:
    """`planes.argmax(0)` in whole-plane steps, where NumPy would transpose the scores. It overwrites the first."""
    best, beats = planes[0], np.empty(planes.shape[1:], bool)
    classes = np.zeros(best.shape, np.min_scalar_type(len(planes) - 1))
    for index, plane in enumerate(planes[1:], 1):
        np.greater(plane, best, out=beats)
        np.maximum(best, plane, out=best)
        np.maximum(classes, beats.view(np.uint8) * classes.dtype.type(index), out=classes)  # the index only rises
    return classes
