"""Ops that have neither a layer nor a sound definition in ONNX, written in terms of standard ones."""

from cvdnn_onnx.importer.expansions import fused, quantized, standard, transformers  # noqa: F401
from cvdnn_onnx.importer.expansions.writer import EXPANSIONS, Writer

__all__ = ["EXPANSIONS", "Writer"]
