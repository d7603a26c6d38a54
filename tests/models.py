"""Building small ONNX models for tests."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper


def randn(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def declare(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def graph_model(nodes, feeds, stored=None, outputs=("y",), opset=17):
    """A model whose inputs are declared like `feeds`, and whose initializers are `stored`."""
    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, array) for name, array in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (stored or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def node_model(op, x, *stored, opset=17, **attributes):
    """One node called "node", from the input "x" and stored operands (None omits one) to the output "y"."""
    names = ["" if array is None else f"stored{i}" for i, array in enumerate(stored)]
    node = helper.make_node(op, ["x", *names], ["y"], name="node", **attributes)
    return graph_model([node], {"x": x}, {name: array for name, array in zip(names, stored) if name}, opset=opset)


def _can_link():
    with TemporaryDirectory() as folder, suppress(OSError):
        (link := Path(folder, "link")).symlink_to("target")
        return link.is_symlink()


needs_links = pytest.mark.skipif(not _can_link(), reason="Windows keeps symbolic links from most users")
needs_onnxruntime = pytest.mark.skipif(not find_spec("onnxruntime"), reason="it comes late to a new Python")


def run_onnxruntime(model, feeds, outputs=None):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(outputs, feeds)


def assert_close(actual, expected, tolerance=1e-5):
    """Equal in shape, and in value to within `tolerance` of the largest expected value."""
    assert actual.shape == expected.shape
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)
