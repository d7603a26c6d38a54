"""An ONNX importer and runtime in the style of cv2.dnn: `import cvdnn_onnx as dnn`."""

import importlib as _importlib
import numbers as _numbers
import typing as _typing

from cvdnn_layers import __version__ as __version__
from cvdnn_layers import threads as _threads
from cvdnn_layers.base import error
from cvdnn_layers.ops import random as _random
from cvdnn_onnx.limits import getLimits, setLimits
from cvdnn_onnx.net import Net, createLayer, readNet, readNetFromONNX, registerLayer, unregisterLayer
from cvdnn_onnx.net.devices import CONSTANTS as _CONSTANTS
from cvdnn_onnx.net.devices import getAvailableTargets
from cvdnn_onnx.net.models import ImageModel as Model
from cvdnn_onnx.net.models import KeypointsModel, SegmentationModel
from cvdnn_onnx.net.text_detection import TextDetectionModel_DB
from cvdnn_onnx.net.text_recognition import TextRecognitionModel
from cvdnn_onnx.opencv import import_cv2 as _import_cv2

globals().update(_CONSTANTS)

__all__ = [
    "KeypointsModel",
    "Model",
    "Net",
    "SegmentationModel",
    "TextDetectionModel_DB",
    "TextRecognitionModel",
    "createLayer",
    "error",
    "getAvailableTargets",
    "getLimits",
    "getNumThreads",
    "readNet",
    "readNetFromONNX",
    "registerLayer",
    "setLimits",
    "setNumThreads",
    "setRNGSeed",
    "unregisterLayer",
    *_CONSTANTS,
]

_TOOLS = ("check", "compare", "fix")
# OpenCV's own, by how their names start. Nothing here takes or makes a Net.
_OPENCVS = (
    *("blobFromImage", "imagesFromBlob", "Image2BlobParams", "NMSBoxes", "softNMSBoxes", "readTensorFromONNX"),
    *("DNN_LAYOUT_", "DNN_PMODE_", "SOFT_NMSMETHOD_", "SoftNMSMethod_"),
)


def __getattr__(name: str) -> _typing.Any:
    if name in _TOOLS:
        return getattr(_importlib.import_module("cvdnn_onnx.tools"), name)
    if name == "plugin":
        return _importlib.import_module("cvdnn_onnx.plugin")
    if name.startswith(_OPENCVS):
        return getattr(_import_cv2(name).dnn, name)
    hint = ": use OpenCV's, on a Net from cvdnn_onnx.plugin.readNetFromONNX" if "Model" in name else ""
    raise AttributeError(f"module 'cvdnn_onnx' has no attribute {name!r}{hint}")


def setNumThreads(nthreads: int) -> None:
    """As in OpenCV: 0 means one thread, and a negative number restores the default."""
    count = _whole("nthreads", nthreads)
    _threads.count = _threads.available() if count < 0 else max(count, 1)


def getNumThreads() -> int:
    return _threads.count


def setRNGSeed(seed: int) -> None:
    """Make the random ops repeat their numbers."""
    _random.seed(_whole("seed", seed))


def _whole(name: str, value: int) -> int:
    if not isinstance(value, _numbers.Integral):
        raise error(f"{name} is {value!r}, but must be a whole number")
    return int(value)
