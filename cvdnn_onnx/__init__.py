"""An ONNX importer and runtime in the style of cv2.dnn: `import cvdnn_onnx as dnn`."""

import importlib as _importlib
import numbers as _numbers
import sys as _sys
import typing as _typing

from cvdnn_layers import __version__ as __version__
from cvdnn_layers import threads as _threads
from cvdnn_layers.base import error as error
from cvdnn_layers.ops import random as _random
from cvdnn_onnx import opencv as _opencv
from cvdnn_onnx.constants import *  # noqa: F403
from cvdnn_onnx.limits import getLimits as getLimits
from cvdnn_onnx.limits import setLimits as setLimits
from cvdnn_onnx.models import *  # noqa: F403
from cvdnn_onnx.net import Net as Net
from cvdnn_onnx.net import createLayer as createLayer
from cvdnn_onnx.net import readNet as readNet
from cvdnn_onnx.net import readNetFromONNX as readNetFromONNX
from cvdnn_onnx.net import registerLayer as registerLayer
from cvdnn_onnx.net import unregisterLayer as unregisterLayer
from cvdnn_onnx.net.devices import getAvailableTargets as getAvailableTargets


def setNumThreads(nthreads: int) -> None:
    """As in OpenCV: 0 means one thread, and a negative number restores the default."""
    count = _whole("nthreads", nthreads)
    _threads.count = _threads.available() if count < 0 else max(count, 1)


def getNumThreads() -> int:
    """The threads that a forward pass may use."""
    return _threads.count


def setRNGSeed(seed: int) -> None:
    """Make the random ops repeat their numbers."""
    _random.seed(_whole("seed", seed))


def install() -> None:
    """`cv2.dnn = cvdnn_onnx`, and the same for the flat spellings, such as `cv2.dnn_Model`, and for FaceDetectorYN."""
    package = _sys.modules[__name__]
    cv2 = _opencv.import_cv2("install")
    names = {f"dnn_{name}": getattr(package, name) for name in package.__all__ if hasattr(cv2, f"dnn_{name}")}
    names["FaceDetectorYN"] = package.FaceDetectorYN
    names["FaceDetectorYN_create"] = package.FaceDetectorYN.create
    _opencv.replace_in_cv2(package, names)


def _whole(name: str, value: int) -> int:
    if not isinstance(value, _numbers.Integral):
        raise error(f"{name} is {value!r}, but must be a whole number")
    return int(value)


# These names are slow to import, so a program gets each when it first asks. A type checker must not see
# `__getattr__`, or it would take every misspelt name for one of them.
if _typing.TYPE_CHECKING:
    from cv2.dnn import Image2BlobParams as Image2BlobParams
    from cv2.dnn import NMSBoxes as NMSBoxes
    from cv2.dnn import NMSBoxesBatched as NMSBoxesBatched
    from cv2.dnn import NMSBoxesRotated as NMSBoxesRotated
    from cv2.dnn import blobFromImage as blobFromImage
    from cv2.dnn import blobFromImages as blobFromImages
    from cv2.dnn import blobFromImagesWithParams as blobFromImagesWithParams
    from cv2.dnn import blobFromImageWithParams as blobFromImageWithParams
    from cv2.dnn import imagesFromBlob as imagesFromBlob
    from cv2.dnn import readTensorFromONNX as readTensorFromONNX
    from cv2.dnn import softNMSBoxes as softNMSBoxes

    from cvdnn_onnx import onnxruntime as onnxruntime
    from cvdnn_onnx import plugin as plugin
    from cvdnn_onnx.tools import check as check
    from cvdnn_onnx.tools import compare as compare
    from cvdnn_onnx.tools import fix as fix
else:
    _TOOLS = ("check", "compare", "fix")
    _SUBMODULES = ("onnxruntime", "plugin")
    # OpenCV's own. None of them takes or makes a Net.
    _OPENCVS = (
        *("blobFromImage", "blobFromImages", "blobFromImageWithParams", "blobFromImagesWithParams", "Image2BlobParams"),
        *("imagesFromBlob", "readTensorFromONNX", "NMSBoxes", "NMSBoxesBatched", "NMSBoxesRotated", "softNMSBoxes"),
    )
    __all__ = [name for name, value in globals().items() if name[0] != "_" and not isinstance(value, type(_sys))]

    def __getattr__(name: str) -> object:
        if name in _TOOLS:
            return getattr(_importlib.import_module("cvdnn_onnx.tools"), name)
        if name in _SUBMODULES:
            return _importlib.import_module(f"cvdnn_onnx.{name}")
        if name in _OPENCVS:
            return getattr(_opencv.import_cv2_dnn(name), name)
        hint = ": use OpenCV's, on a Net from cvdnn_onnx.plugin.readNetFromONNX" if "Model" in name else ""
        raise AttributeError(f"module 'cvdnn_onnx' has no attribute {name!r}{hint}")

    def __dir__() -> list[str]:
        from importlib.util import find_spec

        # help() fetches every name that is listed, so without OpenCV its names would make that fail.
        from_opencv = _OPENCVS if find_spec("cv2") else ()
        return [*__all__, *_TOOLS, *_SUBMODULES, *from_opencv, *(name for name in globals() if name.startswith("__"))]
