"""onnxruntime's inner modules, from which programs import its exceptions and classes."""

from cvdnn_onnx.onnxruntime.capi import (
    _pybind_state,
    build_and_package_info,
    onnxruntime_inference_collection,
    onnxruntime_pybind11_state,
)

__all__ = ["_pybind_state", "build_and_package_info", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
