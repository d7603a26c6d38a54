"""Running one node of another domain than ONNX's, here and in onnxruntime. Every operand is fed, and None omits one."""

import numpy as np
import pytest
from onnx import helper

import cvdnn_onnx as dnn
from models import assert_close, graph_model, run_onnxruntime


def foreign_model(op, operands, outputs="y", domain="com.microsoft", stored=(), **attributes):
    """The model and its feeds. Each letter of `outputs` names one, and "_" omits one."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    arrays = {name: np.asarray(x) for name, x in zip(names, operands) if name}
    weights = {names[i]: arrays.pop(names[i]) for i in stored if i < len(names) and names[i]}
    results = [name.strip("_") for name in outputs]
    node = helper.make_node(op, names, results, name="node", domain=domain, **attributes)
    model = graph_model([node], arrays, weights, list(filter(None, results)), opset=21)
    model.ir_version = 10
    if domain:
        model.opset_import.append(helper.make_opsetid(domain, 1))
    return model, arrays


def run(op, *operands, **attributes):
    model, feeds = foreign_model(op, operands, **attributes)
    return dnn.readNetFromONNX(model).forward(feeds, [y.name for y in model.graph.output])


def run_theirs(op, *operands, **attributes):
    return run_onnxruntime(*foreign_model(op, operands, **attributes))


def assert_same(results, expected, tolerance=2e-5):
    """In type, shape and value. Bytes may differ by one step, since a tie may round either way."""
    for y, wanted in zip(results, expected, strict=True):
        assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape)
        if y.dtype.kind == "f":
            assert not np.isnan(wanted).any()
            assert_close(y.astype(float), wanted.astype(float), tolerance)
        else:
            np.testing.assert_allclose(y.astype(int), wanted.astype(int), rtol=0, atol=int(y.itemsize == 1))


def assert_agrees(op, *operands, tolerance=2e-5, **attributes):
    expected = run_theirs(op, *operands, **attributes)
    assert_same(run(op, *operands, **attributes), expected, tolerance)


def assert_refused(message, op, *operands, **attributes):
    with pytest.raises(dnn.error, match=f"node.*{message}"):
        run(op, *operands, **attributes)
