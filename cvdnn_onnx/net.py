"""Net: the face that cv2.dnn scripts know."""

from __future__ import annotations

from typing import Any

import numpy as np

from cvdnn_onnx.engine import Engine, Settings
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.importer import Source, import_graph, load_model


class Net:
    def __init__(self, graph: Graph) -> None:
        self._engine = Engine(graph, Settings())

    def forward(self, blob: Any, outputs: Any = None) -> Any:
        graph = self._engine.graph
        feeds = blob if isinstance(blob, dict) else {next(iter(graph.inputs)): blob}
        feeds = {name: np.asarray(x, graph.inputs[name].dtype, order="C") for name, x in feeds.items()}
        many = isinstance(outputs, list | tuple)
        results = self._engine.program(tuple(outputs) if many else (outputs or graph.outputs[0],)).run(feeds, [])
        return tuple(results) if many else results[0]


def readNetFromONNX(onnxFile: Source) -> Net:
    return Net(import_graph(load_model(onnxFile)))
