"""Where onnxruntime defines its exceptions, options and records."""

# ruff: noqa: F401

from cvdnn_onnx.onnxruntime.environment import (
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_seed,
)
from cvdnn_onnx.onnxruntime.errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from cvdnn_onnx.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from cvdnn_onnx.onnxruntime.signature import ModelMetadata, NodeArg
