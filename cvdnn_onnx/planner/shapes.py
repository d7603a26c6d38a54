"""Moved to cvdnn_onnx/specs.py."""

from cvdnn_onnx.specs import Specs, can_infer, infer, infer_specs  # noqa: F401
