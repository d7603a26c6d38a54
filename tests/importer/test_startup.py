"""What a new process imports, and how it gets on with the onnx package."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import cvdnn_onnx as dnn
from cvdnn_onnx.importer import load_model
from models import needs_links, node_model, randn

# Numbers in a list field, a Constant, a Cast, and an op that ONNX defines by others.
MODEL = """<ir_version: 10, opset_import: ["": 18]> g (float[1,1,4,4] x) => (y) <float[1,1,1,1] w = {2}> {
    a = Conv(x, w)  n = Constant <value = int64[1] {3}> ()  f = Cast <to = 1> (n)  b = Add(a, f)  y = Shrink(b) }"""
RUN = """
import sys, numpy as np, cvdnn_onnx as dnn
assert (dnn.readNetFromONNX("model.onnx").forward(np.ones((1, 1, 4, 4), np.float32)) == 5).all()
print(*sys.modules)
"""


def run(folder, script):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warm")
    onnx.save(parser.parse_model(MODEL), folder / "model.onnx")
    run(folder, RUN)
    return folder


def test_a_warm_start_imports_nothing_heavy(warm):
    heavy = {"onnx", "ml_dtypes", "cv2", "rich", "typer", "numpy.testing", "importlib.metadata"}
    heavy |= (
        {"numba", "numpy.random", "subprocess"} if sys.platform == "linux" else set()
    )  # elsewhere Numba loads the kernels
    assert not heavy.intersection(run(warm, RUN).split())


def test_onnx_may_be_imported_after_us(warm):
    script = """
import onnx, pickle
model = pickle.loads(pickle.dumps(onnx.load("model.onnx")))
assert type(model) is onnx.ModelProto and onnx.shape_inference.infer_shapes(model).graph.value_info
assert dnn.readNetFromONNX(model).getLayerNames()
"""
    run(warm, RUN + script)


def test_a_child_process_describes_each_op_as_the_package_does(tmp_path):
    script = """
import sys
from cvdnn_onnx.importer import catalogue
described = {op: catalogue.versions(op) for op in ("Conv", "Loop", "Upsample", "Cast", "NoSuchOp")}
assert "onnx" not in sys.modules and described["Conv"]
import onnx
assert described == {op: catalogue.versions(op) for op in described}
"""
    run(tmp_path, script)


@needs_links
def test_another_release_of_onnx_is_asked_anew(warm, tmp_path):
    (tmp_path / "onnx").symlink_to(Path(onnx.__file__).parent)
    (tmp_path / "onnx-99.0.dist-info").mkdir()
    (tmp_path / "onnx-99.0.dist-info/METADATA").write_text("Name: onnx\nVersion: 99.0\n")
    known = set(warm.glob("cache/*/op_*"))
    run(warm, f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + RUN)
    assert len(set(warm.glob("cache/*/op_*"))) == 2 * len(known) > 0


def test_a_pickle_that_names_bfloat16_opens_in_a_new_process(warm):
    nets = [dnn.readNetFromONNX(node_model("Cast", randn(2), to=onnx.TensorProto.BFLOAT16))]
    (warm / "net.pickle").write_bytes(pickle.dumps(nets))
    script = "import pickle; [net] = pickle.load(open('net.pickle', 'rb')); print(net.forward([1, 2]).dtype)"
    assert run(warm, script).split() == ["bfloat16"]


@pytest.mark.parametrize("dtype", "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 bfloat16 int4".split())
def test_listed_numbers_are_read_as_onnx_reads_them(dtype):
    values = np.array([[0, 1, -3], [7, -8, 2]]).astype(dtype)
    tensor = helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(values.dtype), values.shape, values.ravel())
    array = load_model(parser.parse_model(MODEL)).array(tensor)
    assert not tensor.raw_data and array.dtype == values.dtype
    assert array.tobytes() == numpy_helper.to_array(tensor).tobytes()


@pytest.mark.skipif(not hasattr(onnx.TensorProto, "FLOAT6E2M3"), reason="this onnx has no float6")
def test_listed_numbers_of_6_bits_have_an_entry_each():
    values = [0.5, 1, 1.5, 2, 3, 4, -1, 0]
    tensor = helper.make_tensor("w", onnx.TensorProto.FLOAT6E2M3, [8], values)
    assert load_model(parser.parse_model(MODEL)).array(tensor).astype(float).tolist() == values
