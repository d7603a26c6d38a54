"""Where onnxruntime defines these classes."""

from cvdnn_onnx.onnxruntime.binding import IOBinding
from cvdnn_onnx.onnxruntime.inference import InferenceSession
from cvdnn_onnx.onnxruntime.values import OrtValue

Session = InferenceSession  # its base class there

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
