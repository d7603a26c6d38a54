"""The Python layer that OpenCV calls, and what it takes to free it and to get an error out of it."""

import itertools
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from cvdnn_layers.base import Array, TensorSpec, blaming
from cvdnn_layers.ops.convolution import Deconvolution
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.guarded import guarded
from cvdnn_onnx.net import Net
from cvdnn_onnx.opencv import import_cv2

LAYER_TYPE = "CvdnnDeconvolution"
Given = TypeVar("Given")
Made = TypeVar("Made")
_KEYS = itertools.count(1)
_BY_KEY = weakref.WeakValueDictionary[int, "PluginDeconvolution"]()
_pending = threading.local()  # `fault`: why this thread's layer gave OpenCV no result


class PluginDeconvolution:
    """One ConvTranspose, as a Net of its own. Each output size is `input size * scale + offset`."""

    def __init__(self, graph: Graph) -> None:
        (node,) = graph.nodes
        weights, *bias = map(TensorSpec.of, graph.blobs(node))
        assert isinstance(node.layer, Deconvolution)
        with blaming(node):
            geometry = node.layer.geometry(weights.rank - 2)
            sizes = geometry.output_shape or (1 << 20,) * (weights.rank - 2)  # sizes that any valid node takes
            x = TensorSpec((1, node.layer.channels(weights.shape)[0], *sizes), weights.dtype)
            (y,) = node.layer.infer(x, weights, *bias)
        self.scale = np.array([1, 0, *[0 if geometry.output_shape else s for s in geometry.strides]], np.int64)
        self.offset = y.shape - self.scale * x.shape
        self.net = Net(graph)
        self.dtype = y.dtype
        self.key = next(_KEYS)
        _BY_KEY[self.key] = self


class OpenCVLayer:
    """OpenCV never frees one of these, so it holds no more than a key."""

    def __init__(self, params: dict[str, int], blobs: Sequence[Array]) -> None:
        self.key = params["key"]
        self.getMemoryShapes = _muted(self._shapes)
        self.forward = _muted(guarded(self._forward, "forward"))

    def _shapes(self, inputs: Sequence[Sequence[int]]) -> list[list[int]]:
        """It leaves refusing to `forward`, since OpenCV 4 also asks at import, with 0 for each undeclared size."""
        layer = _BY_KEY[self.key]
        shape = inputs[0]
        sizes = np.resize(shape, len(layer.scale)) * layer.scale + layer.offset
        return [(np.maximum(sizes, 1) if min(shape) > 0 else sizes).tolist()]

    def _forward(self, inputs: Sequence[Array]) -> list[Array]:
        if vars(_pending):  # OpenCV 4 can carry on after a failed getMemoryShapes
            return []
        y = _BY_KEY[self.key].net.forward(np.asarray(inputs[-1])).astype(inputs[0].dtype, copy=False)
        # OpenCV would take a bare rank-3 array for an image.
        return [import_cv2(LAYER_TYPE).Mat(y, wrap_channels=False)] * len(inputs)


def _muted(function: Callable[[Given], list[Made]]) -> Callable[[Given], list[Made]]:
    """`function`, giving an empty list where it would raise: an exception that reaches OpenCV hangs the process.

    A plain wrapper would meet a pending Ctrl-C on entry, before its `try`. A generator wakes inside one.
    """

    def serve() -> Generator[list[Made], Given, None]:
        answer: list[list[Made]] = [[]]  # popped, so that no result outlives its call
        while True:
            try:
                while True:
                    answer.append(function((yield answer.pop())))
            except GeneratorExit:
                return
            except BaseException as fault:
                _hook_errors()
                _pending.fault = fault
                answer = [[]]

    server = serve()
    next(server)
    return server.send


@cache
def _hook_errors() -> None:
    """OpenCV answers the empty list with an assertion of its own. Have that cv2.error give way to our fault."""
    theirs = import_cv2(LAYER_TYPE).error
    original = theirs.__init__

    def __init__(self: BaseException, *args: object) -> None:
        if fault := vars(_pending).pop("fault", None):
            raise fault
        original(self, *args)

    theirs.__init__ = __init__


class _Owner(np.ndarray):
    deconvolutions: Sequence[PluginDeconvolution]


def bind(net: Any, deconvolutions: Sequence[PluginDeconvolution]) -> None:
    """Keep these alive for as long as the C++ net is, which a cv2.dnn.Model may hold after Python's has gone.

    A Mat keeps the array that it wraps, so they ride on a blob of our layers.
    """
    owner = np.zeros((1, 1), np.float32).view(_Owner)
    owner.deconvolutions = deconvolutions
    for name in net.getLayerNames():
        layer = net.getLayer(net.getLayerId(name))
        if layer.type == LAYER_TYPE:
            layer.blobs = [owner]
