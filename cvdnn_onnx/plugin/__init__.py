"""Our deconvolution inside OpenCV's own Net, 4.x and 5.x."""

from typing import Any

import numpy as np

from cvdnn_layers.base import error
from cvdnn_onnx.guarded import guarded
from cvdnn_onnx.importer import Source, load_model
from cvdnn_onnx.opencv import import_cv2, import_cv2_dnn, opencvs
from cvdnn_onnx.plugin.layer import LAYER_TYPE, OpenCVLayer, bind
from cvdnn_onnx.plugin.rewrite import replace_deconvolutions

__all__ = ["readNetFromONNX"]
_registered = False


@guarded
def readNetFromONNX(onnxFile: Source) -> Any:
    """A real `cv2.dnn.Net`, in which every ConvTranspose with stored weights runs on our layer."""
    global _registered
    cv2 = import_cv2("cvdnn_onnx.plugin")
    if not _registered:
        opencvs("dnn_registerLayer")(LAYER_TYPE, OpenCVLayer)
        _registered = True
    model, deconvolutions = replace_deconvolutions(load_model(onnxFile), not cv2.__version__.startswith("4."))
    try:
        buffer = np.frombuffer(model.SerializeToString(), np.uint8)
    except Exception as fault:  # protobuf raises the same for both causes
        raise error(f"OpenCV needs the model in one piece, but it is over 2 GB or memory ran out: {fault}") from fault
    net = import_cv2_dnn("cvdnn_onnx.plugin").readNetFromONNX(buffer)
    if net.empty():
        raise error(f"OpenCV {cv2.__version__} cannot import this model (see its log): try cvdnn_onnx.readNetFromONNX")
    bind(net, deconvolutions)
    return net
