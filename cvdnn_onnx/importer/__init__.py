"""An ONNX file, turned into a Graph of layer types, parameter dicts and blobs."""

from cvdnn_onnx.importer.builder import import_graph
from cvdnn_onnx.importer.loading import Source, load_model

__all__ = ["Source", "import_graph", "load_model"]
