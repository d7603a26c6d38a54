"""OpenCV's Model: a Net, and how a picture becomes its input. OpenCV makes the blobs."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from cvdnn_layers.base import FLOAT32, Array, TensorSpec, error
from cvdnn_onnx.constants import DNN_PMODE_CROP_CENTER, DNN_PMODE_NULL
from cvdnn_onnx.graph import check_size
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.importer import Source
from cvdnn_onnx.listing import listing
from cvdnn_onnx.models.frames import MAX_CHANNELS, picture, width_and_height
from cvdnn_onnx.net.net import Net
from cvdnn_onnx.net.reading import readNet
from cvdnn_onnx.opencv import import_cv2_dnn
from cvdnn_onnx.runtime.blobs import convert

HALF_TYPES = ("float16", "bfloat16")


@guarded_methods
class ImageModel:
    """`dnn.Model`: a Net, and how to turn a picture into its input. It takes a Net, or whatever `readNet` takes."""

    def __init__(self, model: Source | Net | None = None, config: Source = "", *, network: Net | None = None) -> None:
        source = model if network is None else network
        if isinstance(source, import_cv2_dnn(type(self).__name__).Net):
            raise error("the network is OpenCV's own: read it with cvdnn_onnx.readNetFromONNX, or give its path")
        self._net = source if isinstance(source, Net) else readNet(source, config)
        self._outputs = self._net.getUnconnectedOutLayersNames()
        self.setInputParams(size=_declared_size(self._net))

    def setInputParams(
        self,
        scale: float = 1.0,
        size: ArrayLike | None = None,
        mean: ArrayLike = 0,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        """As in OpenCV, whatever is not given goes back to its default, and the size to none."""
        self.setInputScale(1.0 if scale is None else scale)
        self.setInputSize((0, 0) if size is None else size)
        self.setInputMean(mean)
        self.setInputSwapRB(swapRB)
        self.setInputCrop(crop)

    def setInputSize(
        self, size: ArrayLike | None = None, height: int | None = None, *, width: int | None = None
    ) -> Self:
        """`setInputSize((width, height))` or `setInputSize(width, height)`."""
        first = size if width is None else width
        self._size = width_and_height(size if height is None else (first, height))
        return self

    def setInputMean(self, mean: ArrayLike) -> Self:
        """What is subtracted from each channel. A single number touches the first channel only."""
        self._mean = _scalar("mean", mean)
        return self

    def setInputScale(self, scale: ArrayLike) -> Self:
        """One factor for every channel, or one each."""
        factors = _scalar("scale", scale)
        self._scale = factors if any(factors[1:]) else (factors[0],) * MAX_CHANNELS
        return self

    def setInputCrop(self, crop: bool) -> Self:
        """Whether a frame keeps its proportions, and loses what sticks out of the input size."""
        self._crop = bool(crop)
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        """Whether the first and third channels change places, as from BGR to RGB."""
        self._swap = bool(swapRB)
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        """The tensors or layers whose results count. An empty list restores the model's outputs."""
        names = (outNames,) if isinstance(outNames, str) else tuple(outNames)
        self._outputs = tuple(map(self._net.tensor_name, names)) or self._net.getUnconnectedOutLayersNames()
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        """As `Net.setPreferableBackend`."""
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        """As `Net.setPreferableTarget`."""
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        """As `Net.enableWinograd`."""
        self._net.enableWinograd(useWinograd)
        return self

    def enableTF32(self, useTF32: bool) -> Self:
        """A setting of OpenCV's CUDA back end, so it has no effect."""
        return self

    def predict(self, frame: ArrayLike, outs: object = None) -> tuple[Array, ...]:
        """The outputs for this picture. `outs` is never written to."""
        return self._run(picture(frame), self._outputs)

    def _run(self, image: Array, outputs: tuple[str, ...]) -> tuple[Array, ...]:
        """Any further inputs are those that the Net's `setInput` has kept. As in OpenCV, halves come as float32."""
        blobs = self._net.kept_blobs() | {_first_input(self._net): self._blob(image)}
        results = self._net.forward(blobs, outputs)
        return tuple(y.astype(FLOAT32) if y.dtype.name in HALF_TYPES else y for y in results)

    def _blob(self, image: Array) -> Array:
        width, height = self._size
        if not (width and height):
            raise error("the input size is not specified: call setInputSize, or give setInputParams a size")
        check_size(TensorSpec((1, *image.shape[2:], height, width), FLOAT32))
        cv2_dnn = import_cv2_dnn("a Model")
        padding = DNN_PMODE_CROP_CENTER if self._crop else DNN_PMODE_NULL
        params = cv2_dnn.Image2BlobParams(self._scale, self._size, self._mean, self._swap, mode=padding)
        return cv2_dnn.blobFromImageWithParams(image, params)

    def _only_output(self, image: Array) -> Array:
        if len(self._outputs) != 1:
            raise error(f"the outputs are {listing(self._outputs)}, but it needs one: choose it with setOutputNames")
        return self._run(image, self._outputs)[0].astype(FLOAT32, copy=False)


def _first_input(net: Net) -> str:
    return next(iter(net.session.inputs), "")


def _declared_size(net: Net) -> tuple[int, int] | None:
    """The width and height of the first input, if that is NCHW and fixes both."""
    first = net.session.inputs.get(_first_input(net))
    if first is None or first.channel_axis != 1 or len(first.declared) != 4:
        return None
    height, width = first.declared[2:]
    return (width, height) if isinstance(width, int) and isinstance(height, int) else None


def _scalar(name: str, value: ArrayLike) -> tuple[float, ...]:
    """OpenCV's Scalar: four numbers, filled up with zeros."""
    numbers = convert(name, 0 if value is None else value, np.dtype(float)).ravel().tolist()
    if len(numbers) > MAX_CHANNELS:
        raise error(f"{name} has {len(numbers)} values, but a picture has at most {MAX_CHANNELS} channels")
    return tuple(numbers + [0.0] * (MAX_CHANNELS - len(numbers)))
