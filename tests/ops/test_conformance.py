"""ONNX's own node tests, from the installed onnx, through our onnx.backend adapter."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.loader import DATA_DIR
from onnx.backend.test.runner import Runner

from cvdnn_onnx import backend, error
from cvdnn_onnx.importer.wiring import every_node
from models import node_model, randn

# A case that is listed here must fail, and any other must pass.
KNOWN_FAILURES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts the taps that ceil_mode adds beyond the pads; we do not, and nor does onnxruntime"
    ),
    "test_bernoulli.*": "it expects the very numbers that NumPy drew when the case was made",
    "test_maxunpool_export_4d": "it has four spatial axes, and windows have one to three",
    "test_dft_inverse(_opset19)?": "it expects a float32 FFT's rounding error, 2e-7, where we give the true 0",
    "test_dequantizepacked_empty": "its format has blocks of 256 elements",
    "test_image_decoder_.*": "it needs image codecs",
}
STANDARD_TYPES = "BOOL FLOAT16 FLOAT DOUBLE INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()


def in_scope(model):
    """The default domain, on tensors of standard types. What we support has no say in it."""
    types = {TensorProto.DataType.Name(x.type.tensor_type.elem_type) for x in (*model.graph.input, *model.graph.output)}
    return types.issubset(STANDARD_TYPES) and not any(node.domain for node in every_node(model.graph.node))


def stored_cases():
    """The cases that onnx ships as files: small whole models and, in some releases, PyTorch's exports at opset 6."""
    for path in sorted(Path(DATA_DIR).glob("[sp]*/*/model.onnx")):
        if in_scope(model := onnx.load(path)):
            data = [sorted(path.parent.glob(f"test_data_set_0/{side}_*.pb")) for side in ("input", "output")]
            yield path.parent.name, model, [[list(map(onnx.load_tensor, files)) for files in data]], 1e-3, 1e-7


def node_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [(case.name, case.model, case.data_sets, case.rtol, case.atol) for case in cases if in_scope(case.model)]


def known_failure(name):
    return next((reason for pattern, reason in KNOWN_FAILURES.items() if re.fullmatch(pattern, name)), None)


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x) for x in values]


CASES = {name: case for name, *case in [*node_cases(), *stored_cases()]}


def marked(name):
    reason = known_failure(name)
    return pytest.param(name, marks=pytest.mark.xfail(bool(reason), reason=reason or "", strict=True))


@pytest.mark.parametrize("name", list(map(marked, CASES)))
def test_case(name):
    model, data_sets, rtol, atol = CASES[name]
    prepared = backend.prepare(model)
    for inputs, expected in data_sets:
        Runner.assert_similar_outputs(arrays(expected), prepared.run(arrays(inputs)), rtol, atol)


def test_the_cases_were_found():
    assert len(CASES) > 1000


def test_inputs_and_results_go_by_position_or_name():
    x = randn(2, 3)
    prepared = backend.prepare(node_model("Neg", x))
    for inputs in x, [x], {"x": x}:
        results = prepared.run(inputs)
        np.testing.assert_array_equal(results[0], -x)
        assert results["y"] is results[0]
    with pytest.raises(error, match=r"2 inputs were given, but the model takes \['x'\]"):
        prepared.run([x, x])


def test_run_node_takes_an_opset():
    x = randn(2, 3)
    [y] = backend.run_node(helper.make_node("Clip", ["x"], ["y"], max=0.0), [x], opset_version=6)
    np.testing.assert_array_equal(y, np.minimum(x, 0))


def test_it_tells_what_it_can_run():
    x = randn(2, 2)
    assert backend.is_compatible(node_model("Relu", x))
    assert not backend.is_compatible(node_model("NoSuchOp", x))
    assert not backend.is_compatible(node_model("Relu", x), "TPU")
