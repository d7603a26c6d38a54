"""Models and weights load from wherever users keep them, and a bad file is refused by its cause."""

import gzip
import io
import os
import pickle
import threading
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from cvdnn_onnx import error, readNetFromONNX
from cvdnn_onnx.importer.loading import Model, load_model
from models import graph_model, needs_links, node_model, randn

X, W = randn(2, 3), randn(2, 3, seed=1)
DATA = node_model("Add", X, W).SerializeToString()


def assert_adds(source):
    np.testing.assert_array_equal(readNetFromONNX(source).forward(X), X + W)


def save_external(folder, location="weights.bin", **entries):
    """A model that looks for W at `location`. Writing W there is left to the caller."""
    model = onnx.load_from_string(DATA)
    [tensor] = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return write(folder / "model.onnx", model.SerializeToString())


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, pickle.dumps({}))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "wrap",
    [
        bytes,
        bytearray,
        memoryview,
        io.BytesIO,
        onnx.load_from_string,
        lambda data: np.frombuffer(data, np.uint8),
        lambda data: np.frombuffer(data, np.int8)[:, None],
        lambda data: np.frombuffer(data, np.uint8).repeat(2)[::2],
    ],
)
def test_a_model_in_memory(wrap):
    assert_adds(wrap(DATA))


@pytest.mark.parametrize("name", ["my modèle 模型.onnx", "model", "model.json", "model.txtpb", "model.onnxtxt"])
def test_a_file_is_binary_protobuf_whatever_its_name(tmp_path, name):
    assert_adds(write(tmp_path / name, DATA))
    assert_adds(str(tmp_path / name))


def test_names_that_are_not_utf8():
    latin1 = DATA.replace(b"node", b"n\xf8de").replace(b"stored0", b"stor\xe9d0")
    assert_adds(latin1)
    assert list(readNetFromONNX(latin1).getLayerNames()) == [r"n\xf8de"]


def test_the_callers_buffer_may_change_after_the_load():
    net = readNetFromONNX(buffer := bytearray(DATA))
    buffer[:] = bytes(len(buffer))
    buffer.clear()  # this fails while anything still views it
    np.testing.assert_array_equal(net.forward(X), X + W)


def test_files_and_the_working_folder_may_change_after_the_load(tmp_path, monkeypatch):
    model, weights = save_external(tmp_path), write(tmp_path / "weights.bin", W.tobytes())
    monkeypatch.chdir(tmp_path)
    net = readNetFromONNX("model.onnx")
    monkeypatch.chdir(tmp_path.parent)
    model.unlink()
    weights.write_bytes(bytes(W.nbytes))
    np.testing.assert_array_equal(net.forward(X), X + W)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(net)).forward(X), X + W)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html></html>", "HTML page"),
        (zipped("archive/data.pkl"), "is a PyTorch checkpoint"),
        (pickle.dumps({}, 2), "PyTorch checkpoint"),
        (zipped("model.onnx"), "zip archive"),
        (gzip.compress(DATA, mtime=0), "gzip"),
        (b"\x1c\0\0\0TFL3\0\0", "TensorFlow Lite"),
        (b'\x10\0\0\0\0\0\0\0{"w":', "safetensors"),
        (b'{"error": "not found"}', "is text"),
        (bytes(range(255, 0, -1)), "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named(tmp_path, data, cause):
    for source in data, write(tmp_path / "model.onnx", data):
        with pytest.raises(error, match=cause):
            readNetFromONNX(source)


def test_a_download_cut_at_any_byte_is_called_truncated():
    for length in range(1, len(DATA)):
        with pytest.raises(error, match="truncated"):
            readNetFromONNX(DATA[:length])


def test_a_source_that_cannot_be_read(tmp_path):
    for source, cause in [
        (tmp_path / "absent.onnx", "absent.onnx' does not exist"),
        ("", "does not exist"),
        (tmp_path, "is a folder"),
        ("nul\0.onnx", "cannot be read"),
        (None, "this is None"),
        (7, "this is int"),
        (X, "an array of float32"),
        (onnx.ModelProto(), "no graph"),
    ]:
        with pytest.raises(error, match=cause):
            readNetFromONNX(source)


@pytest.mark.parametrize("location", ["weights.bin", "./weights.bin", "sub/poids é.bin", "sub\\weights.bin"])
def test_external_data_in_the_models_folder(tmp_path, location):
    write(tmp_path / location.replace("\\", "/"), b"odd" + W.tobytes() + b"more")
    assert_adds(save_external(tmp_path, location, offset=3, length=W.nbytes))
    assert_adds(save_external(tmp_path, location, offset=3))


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
@pytest.mark.parametrize("location", ["w:0", "layer\\w", "c:\\w", "..\\w"])
def test_a_location_is_a_posix_path(tmp_path, location):
    write(tmp_path / location, W.tobytes())
    assert_adds(save_external(tmp_path, location))


def test_a_weight_over_the_limit_is_refused_unread(tmp_path, limits):
    path = write(tmp_path / "model.onnx", node_model("Add", X, np.zeros(1 << 20, np.float32)).SerializeToString())
    limits(tensor_bytes=1 << 20)
    tracemalloc.start()
    with pytest.raises(error, match="'stored0'.* needs 4,194,304 bytes"):
        readNetFromONNX(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_running_out_of_memory_is_our_error():
    class Endless(io.BytesIO):
        def read(self):
            return bytes(1 << 60)

    with pytest.raises(error, match="ran out of memory"):
        readNetFromONNX(Endless())


@pytest.mark.parametrize("shared", [[], ["weights.bin"], ["model.onnx", "weights.bin"]])
@needs_links
def test_external_data_in_a_hub_cache(tmp_path, shared):
    blobs, snapshot = tmp_path / "repository/blobs", tmp_path / "repository/snapshots/main"
    snapshot.mkdir(parents=True)
    for digest, file in ("aa", save_external(blobs)), ("bb", write(blobs / "weights.bin", W.tobytes())):
        (snapshot / file.name).symlink_to(f"../../blobs/{digest}")
        if file.name in shared:
            write(tmp_path / "blobs" / digest / digest, file.read_bytes())
            (blobs / digest).symlink_to(f"../../blobs/{digest}/{digest}")
        else:
            write(blobs / digest, file.read_bytes())
        file.unlink()
    assert_adds(snapshot / "model.onnx")


@needs_links
def test_external_data_beside_the_target_of_a_link(tmp_path):
    write(tmp_path / "v2/weights.bin", W.tobytes())
    (tmp_path / "latest.onnx").symlink_to(save_external(tmp_path / "v2"))
    assert_adds(tmp_path / "latest.onnx")


@needs_links
def test_external_data_outside_the_folder_is_refused(tmp_path):
    private = write(tmp_path / "private.bin", W.tobytes())
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to(private)
    (folder / "up").symlink_to(tmp_path)
    for location in private, "../private.bin", "..\\private.bin", "a/../../private.bin", "link.bin", "up/private.bin":
        with pytest.raises(error, match="outside the model's folder"):
            readNetFromONNX(save_external(folder, location))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "absent.bin"}, "'absent.bin' is missing"),
        ({"location": ""}, "is missing"),
        ({"offset": 1}, "too short.* 24 bytes.* 25"),
        ({"offset": 10**30}, "too short"),
        ({"offset": -4}, "offset '-4'"),
        ({"length": 20}, "too short: it has 20 bytes"),
        ({"length": 1 << 40}, "too long"),
    ],
)
def test_bad_external_data(tmp_path, entries, cause):
    write(tmp_path / "weights.bin", W.tobytes())
    with pytest.raises(error, match=f"'stored0'.*{cause}"):
        readNetFromONNX(save_external(tmp_path, **entries))


def test_external_data_needs_a_path(tmp_path, monkeypatch):
    write(tmp_path / "weights.bin", W.tobytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match="external data.*given as bytes"):
        readNetFromONNX(save_external(tmp_path).read_bytes())


def test_a_files_weights_are_in_memory_once(tmp_path):
    w = randn(1024, 1024)  # far above a file's buffer, which is 128 KiB from Python 3.14
    path = write(tmp_path / "model.onnx", node_model("Add", w, w).SerializeToString())
    tracemalloc.start()
    model = load_model(path)
    array = model.array(model.proto.graph.initializer[0])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.1 * w.nbytes and model.proto.ByteSize() < 1000  # tracemalloc does not see protobuf's memory
    np.testing.assert_array_equal(array, w)


@pytest.mark.parametrize("unknown", [b"", b"\xa5\x06four", b"\xa3\x06\xa4\x06"], ids=["plain", "fixed", "group"])
def test_a_file_reads_as_protobuf_reads_it(tmp_path, unknown):
    stored = {"large": randn(40, 40), "small": W, "empty": randn(0), "later": randn(40, 40, seed=1)}
    model = graph_model([helper.make_node("Add", ["x", "small"], ["y"])], {"x": X}, stored)
    model.graph.initializer.insert(1, helper.make_tensor("listed", TensorProto.FLOAT, [400], range(400)))
    data = model.SerializeToString() + unknown
    assert load_model(write(tmp_path / "model.onnx", data)).inlined() == onnx.load_from_string(data)


def test_a_file_that_is_cut_anywhere_is_refused_like_its_bytes(tmp_path):
    for size in range(len(DATA)):
        with pytest.raises(error) as of_bytes:
            load_model(DATA[:size])
        with pytest.raises(error) as of_file:
            load_model(write(tmp_path / "cut.onnx", DATA[:size]))
        assert str(of_file.value).endswith(str(of_bytes.value).removeprefix("the buffer"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_model_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[DATA], daemon=True).start()
    assert_adds(pipe)


def test_inlining_reaches_attributes_of_subgraphs(tmp_path):
    constant = helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(W))
    branch = helper.make_graph([constant], "branch", [], [onnx.ValueInfoProto(name="w")])
    nodes = [
        helper.make_node("If", ["yes"], ["chosen"], then_branch=branch, else_branch=branch),
        helper.make_node("Add", ["x", "chosen"], ["y"]),
    ]
    model = graph_model(nodes, {"x": X}, {"yes": True})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    loaded = load_model(tmp_path / "model.onnx")
    assert_adds(loaded.inlined().SerializeToString())
    assert loaded.proto.graph.initializer[0].data_location == TensorProto.EXTERNAL


@pytest.mark.parametrize("name", "FLOAT DOUBLE FLOAT16 BFLOAT16 INT64 UINT8 BOOL INT4 FLOAT8E4M3FN COMPLEX64".split())
def test_weights_in_either_encoding(name):
    data_type = TensorProto.DataType.Value(name)
    expected = np.array([[1, 0, 1, 1, 0]]).astype(helper.tensor_dtype_to_np_dtype(data_type))
    model = Model(onnx.ModelProto(), None)
    for tensor in numpy_helper.from_array(expected, "w"), helper.make_tensor("w", data_type, (1, 5), expected):
        array = model.array(tensor)
        assert array.dtype == expected.dtype and array.tolist() == expected.tolist()
        assert array.flags.aligned and array.flags.c_contiguous and not array.flags.writeable
        tensor.dims[0] = 2
        with pytest.raises(error, match=r"'w'.*too short.*\(2, 5\)"):
            model.array(tensor)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [1 << 20, 1 << 20]}, "4,398,046,511,104 bytes, but the limit"),
        ({"dims": [-2, -3]}, "negative"),
        ({"dims": [5]}, "too long"),
        ({"dims": [6], "data_type": 99}, "data type is 99"),
    ],
)
def test_weights_that_contradict_their_header(fields, cause):
    model = onnx.load_from_string(DATA)
    model.graph.initializer[0].ClearField("dims")
    model.graph.initializer[0].MergeFrom(TensorProto(**fields))
    with pytest.raises(error, match=f"'stored0'.*{cause}"):
        readNetFromONNX(model)
