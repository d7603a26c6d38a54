"""The face that cv2.dnn scripts know."""

from cvdnn_onnx.net.custom import registerLayer, unregisterLayer
from cvdnn_onnx.net.net import Net
from cvdnn_onnx.net.reading import createLayer, readNet, readNetFromONNX

__all__ = ["Net", "createLayer", "readNet", "readNetFromONNX", "registerLayer", "unregisterLayer"]
