"""An ONNX importer and runtime in the style of cv2.dnn."""

from cvdnn_layers import threads as _threads
from cvdnn_layers.base import error
from cvdnn_onnx.net import Net, readNetFromONNX

__version__ = "0.1.0"
__all__ = ["Net", "error", "getNumThreads", "readNetFromONNX", "setNumThreads"]


def setNumThreads(nthreads: int) -> None:
    """As in OpenCV: 0 means one thread, and a negative number restores the default."""
    _threads.count = _threads.available() if nthreads < 0 else max(nthreads, 1)


def getNumThreads() -> int:
    return _threads.count
