"""The layers behind cvdnn_onnx, and their fast paths. Nothing here is public, or knows of ONNX files."""

__version__ = "0.3.0"  # here, since it is part of the JIT cache's key
