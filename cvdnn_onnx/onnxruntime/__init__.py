"""onnxruntime's API on our engine: `import cvdnn_onnx.onnxruntime as ort`, or `install()` for others' code."""

from cvdnn_onnx.onnxruntime import capi
from cvdnn_onnx.onnxruntime.binding import IOBinding
from cvdnn_onnx.onnxruntime.environment import API_VERSION as __version__
from cvdnn_onnx.onnxruntime.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from cvdnn_onnx.onnxruntime.inference import InferenceSession
from cvdnn_onnx.onnxruntime.installing import install
from cvdnn_onnx.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from cvdnn_onnx.onnxruntime.signature import ModelMetadata, NodeArg
from cvdnn_onnx.onnxruntime.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
