"""Packed weights take the place of the originals, and nothing that reads them can tell."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_layers.constant import Constant
from cvdnn_layers.cpu.channels_last import packing
from cvdnn_layers.cpu.channels_last.packing import Panels, WeightOrder, packer_for
from cvdnn_layers.cpu.channels_last.winograd import Transforms
from cvdnn_layers.cpu.formats.float32 import FLOATS
from cvdnn_layers.cpu.formats.int8 import PAIRS, QUADS, PairRows, QuadRows
from cvdnn_layers.cpu.formats.int16 import INT16, Int16Rows
from cvdnn_layers.cpu.formats.pairing import PairedFloat32
from cvdnn_layers.cpu.formats.rows import RowCoding
from cvdnn_layers.cpu.gemm.winograd import Transform
from cvdnn_layers.lowering import PackedArray
from cvdnn_onnx.net.explaining import explain
from models import assert_close, graph_model, randn

UINT8 = np.dtype(np.uint8)
WEIGHTS = randn(96, 80)
X = randn(5, 96, seed=1)


def packed_and_read_back(panels, order, weights, zeros=None):
    """Whether the original was freed, and the bytes that are read afterwards."""
    constant = Constant.of(weights.copy())
    original = weakref.ref(constant.array())
    PackedArray([constant, None if zeros is None else Constant.of(zeros)], packer_for(panels, order))
    return original() is None, constant.array().tobytes()


@pytest.mark.parametrize(("order", "taps"), [(WeightOrder.OUTPUTS_FIRST, 3), (WeightOrder.OUTPUTS_LAST, 1)])
@pytest.mark.parametrize(
    ("coding", "dtype"),
    [(RowCoding(FLOATS), np.float32), (PairedFloat32(FLOATS), np.float32)]
    + [(rows, dtype) for rows in (PairRows(PAIRS, UINT8), QuadRows(QUADS, UINT8, False)) for dtype in ("i1", "u1")],
)
def test_a_lossless_packing_frees_the_weights_and_gives_back_every_bit(monkeypatch, coding, dtype, order, taps):
    monkeypatch.setattr(packing, "_CODED_AT_ONCE", 1)
    panels = Panels(coding, Transforms(), vectors=3, groups=2, outputs=97, channels=101, taps=taps)
    weights = randn(2 * 97, 101, taps)
    weights[5] = -0.0
    zeros = None
    if dtype != np.float32:
        weights = (weights * 100).astype(int).astype(dtype)
        zeros = np.arange(2 * 97).astype(dtype)
    assert packed_and_read_back(panels, order, weights, zeros) == (True, weights.tobytes())


@pytest.mark.parametrize(
    ("coding", "transforms", "first_weight"),
    [
        (PairedFloat32(FLOATS), Transforms(), 1e-45),
        (Int16Rows(INT16), Transforms(), 1),
        (RowCoding(FLOATS), Transforms(Transform(2, 3), Transform(2, 3)), 1),
    ],
)
def test_a_lossy_packing_leaves_the_weights(coding, transforms, first_weight):
    panels = Panels(coding, transforms, vectors=3, groups=1, outputs=20, channels=50, taps=9)
    weights = randn(20, 50, 9)
    weights[0, 0, 0] = first_weight
    assert packed_and_read_back(panels, WeightOrder.OUTPUTS_FIRST, weights) == (False, weights.tobytes())


def net_that_has_run():
    nodes = [helper.make_node("MatMul", ["x", "w"], ["a"], "product"), helper.make_node("Relu", ["a"], ["y"])]
    model = graph_model(nodes, {"x": X}, {"w": WEIGHTS})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    net = dnn.readNetFromONNX(model)
    original = weakref.ref(net.session.graph.constants["w"])
    net.forward(X)
    assert original() is None
    return net


def test_the_weights_can_be_read_and_pickled_after_a_run():
    net = net_that_has_run()
    pickled = pickle.dumps(net)
    assert b"Constant" not in pickled
    for reader in net, pickle.loads(pickled):
        assert reader.getParam("product").tobytes() == WEIGHTS.tobytes()


def test_another_size_or_request_shares_the_packing():
    net = net_that_has_run()
    packings = explain(net).schedules[0].packings
    assert_close(net.forward({"x": X}, "a"), X @ WEIGHTS)
    assert explain(net).schedules[0].packings == packings
    rows = randn(300, 96)
    assert_close(net.forward(rows), np.maximum(rows @ WEIGHTS, 0))


def test_other_settings_and_other_weights_are_packed_anew():
    net = net_that_has_run()
    net.enableWinograd(False)
    assert_close(net.forward(X), np.maximum(X @ WEIGHTS, 0))
    net.setParam("product", 0, -WEIGHTS)
    assert_close(net.forward(X), np.maximum(X @ -WEIGHTS, 0))


def test_threads_read_the_weights_while_others_pack_them():
    net = net_that_has_run()

    def read(rows):
        net.forward({"x": randn(rows, 96)})
        return net.getParam("product").tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(read, range(1, 9))) == {WEIGHTS.tobytes()}


def test_a_dropped_net_frees_the_packed_weights_without_the_garbage_collector():
    net_that_has_run()  # the compiler makes cycles of its own
    gc.disable()
    try:
        net = net_that_has_run()
        [packed] = [weakref.ref(packing.array) for packing in explain(net).schedules[0].packings]
        del net
        assert packed() is None
    finally:
        gc.enable()
