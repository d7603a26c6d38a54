"""A step's packed operands: each made of several inputs, once if all are stored, and otherwise in every pass."""

import numpy as np
import pytest
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_layers.base import TensorSpec
from cvdnn_layers.cpu.backend import CpuBackend
from cvdnn_layers.lowering import PackedOperand, Packer
from cvdnn_onnx.net.explaining import explain
from models import assert_close, graph_model, node_model, randn

OPERANDS = {name: randn(40, seed=seed) for seed, name in enumerate("abc")}


@pytest.mark.parametrize("stored, packs", [("abc", 2), ("ab", 4), ("ac", 6), ("", 6)])
def test_two_operands_are_packed_from_two_inputs_each(stored, packs, monkeypatch):
    """The kernel of x + a + b + c is given a - b in place of a, and b * c in place of b."""
    packed = []
    lower = CpuBackend.lower

    def packer(function):
        def pack(*arrays):
            packed.append(function)
            return function(*arrays)

        return Packer(function, pack, TensorSpec((40,), np.dtype(np.float32)))

    def with_packings(*arguments):
        lowering = lower(*arguments)
        [step] = lowering.steps
        packings = [
            PackedOperand(step.operands.index(1), (1, 2), packer(np.subtract)),
            PackedOperand(step.operands.index(2), (2, 3), packer(np.multiply)),
        ]
        return lowering._replace(steps=[step._replace(packings=packings)])

    monkeypatch.setattr(CpuBackend, "lower", with_packings)
    feeds = {"x": randn(3, 40)} | {name: x for name, x in OPERANDS.items() if name not in stored}
    nodes = [helper.make_node("Sum", ["x", *OPERANDS], ["y"])]
    net = dnn.readNetFromONNX(graph_model(nodes, feeds, {name: OPERANDS[name] for name in stored}))
    a, b, c = OPERANDS.values()
    for _ in range(3):
        np.testing.assert_allclose(net.forward(feeds), feeds["x"] + (a - b) + b * c + c, atol=1e-5)
    assert len(packed) == packs


MATRIX = randn(384, 384)


@pytest.mark.parametrize("matrix", [np.sign(MATRIX.round()), MATRIX * (abs(MATRIX) > 2)], ids=["ternary", "pruned"])
def test_a_stored_matrix_is_packed_for_few_rows_though_it_does_not_look_trained(matrix):
    x = randn(4, 384)
    net = dnn.readNetFromONNX(node_model("MatMul", x, matrix))
    assert_close(net.forward(x), x @ matrix)
    [packing] = explain(net).schedules[0].packings
    assert packing.nbytes >= matrix.nbytes
