"""Ops that have neither a layer nor a sound definition in ONNX, written in terms of standard ones."""

from cvdnn_onnx.importer.expansions import (  # noqa: F401
    attention,
    diffusion,
    fused,
    low_bits,
    other_tools,
    quantized,
    standard,
)
from cvdnn_onnx.importer.expansions.writer import EXPANSIONS, OUR_DOMAIN, OUR_LAYERS, Writer, find_expansion

__all__ = ["EXPANSIONS", "OUR_DOMAIN", "OUR_LAYERS", "Writer", "find_expansion"]
