"""Running a single op, with its first operand as the input and the others stored."""

import numpy as np
import pytest

import cvdnn_onnx
from cvdnn_onnx.importer import import_graph, load_model
from models import assert_close, node_model, run_onnxruntime


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def model_of(op, x, *stored, outputs=1, **attributes):
    model = node_model(op, x, *stored, **attributes)
    for name in [f"y{i}" for i in range(1, outputs)]:
        model.graph.node[0].output.append(name)
        model.graph.output.add(name=name)
    return model


def run_all(op, x, *stored, **attributes):
    """The Net's outputs. The layer's reference must give the same, in exactly the specs that it inferred."""
    model = model_of(op, x, *stored, **attributes)
    results = cvdnn_onnx.readNetFromONNX(model).forward(x, [output.name for output in model.graph.output])
    graph = import_graph(load_model(model))
    (node,) = graph.nodes
    references = node.evaluate([x if name == "x" else graph.constants.get(name) for name in node.inputs])
    assert_all_close(results, references)
    return results


def run(op, x, *stored, **attributes):
    return run_all(op, x, *stored, **attributes)[0]


def assert_all_close(results, expected, tolerance=1e-5):
    for y, wanted in zip(results, expected, strict=True):
        assert y.dtype == wanted.dtype
        assert_close(y.astype(float), wanted.astype(float), tolerance if y.dtype.kind == "f" else 0)


def assert_like_onnxruntime(op, x, *stored, **attributes):
    expected = run_onnxruntime(model_of(op, x, *stored, **attributes), {"x": x})
    assert_all_close(run_all(op, x, *stored, **attributes), expected, 2e-5)


def assert_refused(message, op, x, *stored, **attributes):
    with pytest.raises(cvdnn_onnx.error, match=f"node 'node'.*{message}"):
        cvdnn_onnx.readNetFromONNX(model_of(op, x, *stored, **attributes)).forward(x)
