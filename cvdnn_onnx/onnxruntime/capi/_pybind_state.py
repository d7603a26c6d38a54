"""onnxruntime's second name for `onnxruntime_pybind11_state`."""

from cvdnn_onnx.onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403
