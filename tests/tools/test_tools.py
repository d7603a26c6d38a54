"""`check`, `compare` and `fix` as functions. What concerns OpenCV's versions is in opencv/."""

import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from hypothesis import given
from numpy.linalg import norm
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_onnx.tools import check, compare, fix, fixing, isolating
from cvdnn_onnx.tools.difference import find_shift, is_rounding, relative_error
from misread import ask, assert_claim_holds, assert_fix_is_read_right, deconvolution, deconvolutions, examples
from models import assert_close, graph_model, needs_links, needs_onnxruntime, randn, run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore:.*odd pixel")
ENGINES = {"onnxruntime": "onnxruntime", "openvino": "OpenVINO"}
X, W = randn(1, 2, 4, 4), randn(2, 2, 3, 3)
KERAS = {"strides": [2, 2], "auto_pad": "SAME_LOWER", "output_shape": [-1, 2, 8, 8]}


def parse(text, **stored):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17, "my" : 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in stored.items())
    return model


@pytest.mark.parametrize("engine", ENGINES)
@examples
@given(deconvolutions() | deconvolutions(dynamic=True))
def test_check_predicts_what_the_engine_does(engine, case):
    assert_claim_holds(engine, ENGINES[engine], *case)


@pytest.mark.parametrize("engine", ENGINES)
@examples
@given(deconvolutions() | deconvolutions(dynamic=True, output_shape=False))
def test_the_engine_reads_a_fixed_model_right(engine, case):
    assert_fix_is_read_right(engine, *case)


@examples
@given(deconvolutions(ranks=(1, 2), fed=(False,)))
def test_a_model_fixed_for_opencv_4_suits_the_others_and_needs_no_more(case):
    assert_fix_is_read_right("onnxruntime", *case, opencv4=True)
    assert check(fix(case[0], opencv4=True).model).layers == []


def test_a_dynamic_batch_is_enough_to_make_openvino_shift():
    model, feeds = deconvolution(X, W, strides=[2, 2], output_shape=[8, 8])
    expected = dnn.readNetFromONNX(model).forward(X)
    assert_close(ask("openvino", model, feeds).tensors["y"], expected)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    assert "may shift" in check(model).layers[0].engines["OpenVINO"]
    assert find_shift(expected, ask("openvino", model, feeds).tensors["y"], 1e-4) == (1, 1)
    assert_close(ask("openvino", fix(model).model, feeds).tensors["y"], expected)


def test_check_lists_every_fault_even_behind_another():
    model = parse(
        """g (float[n, 2, h, w] x) => (float y) {
            [odd] a = my.Odd (x)
            [bias] b = ConvTranspose (a, w, three)
            [strides] c = ConvTranspose <strides = [1, 1, 1]> (b, w)
            [stranger] y = Stranger (c)
        }""",
        w=W,
        three=randn(3),
    )
    report = check(model)
    assert not report.ok
    assert [finding.name for finding in report.layers] == ["odd", "bias", "strides", "stranger"]
    assert "bias" in report.layers[1].message


def test_check_reports_a_fault_in_the_wiring():
    report = check(parse("g (float[2] x) => (float[2] y) { [sum] y = Add (x, nowhere) }"))
    assert not report.ok and "nowhere" in report.layers[0].message


def test_check_does_not_blame_the_model_for_a_size_that_it_picked():
    model = parse("g (float[1, 2, h, w] x) => (float y) { [sum] y = Add (x, map) }", map=randn(1, 2, 7, 7))
    report = check(model)
    assert report.ok and "picked" in report.layers[0].message
    assert check(model, (1, 2, 7, 7)).layers == []
    assert not check(model, {"x": (1, 2, 8, 8)}).ok
    assert not check(parse("g (float[1, 3, h, w] x) => (float y) { y = ConvTranspose (x, w) }", w=W)).ok


def test_check_knows_which_sizes_a_file_of_fixed_size_takes():
    model = parse("g (float[1, 4, 6] x) => (y) <int64[3] s = {1, 6, 4}> { [held] y = Reshape (x, s) }")
    assert check(model, (3, 4, 6)).ok  # item by item
    report = check(model, (1, 6, 4))
    assert not report.ok and "'held'" in report.layers[0].message


def test_check_passes_on_the_warning_about_old_exporters():
    model, _ = deconvolution(X, W, opset=9, strides=[2, 2], output_shape=[8, 8])
    assert any(finding.name == "up" and "odd" in finding.message for finding in check(model).layers)


@needs_onnxruntime
def test_compare_agrees_on_a_plain_model_with_the_given_input():
    model, _ = deconvolution(X, W, strides=[2, 2])
    x = randn(1, 2, 5, 6)
    report = compare(model, "onnxruntime", x)
    assert report.ok and [layer.name for layer in report.layers] == ["up", "neg"]
    assert_close(report.arrays[1], dnn.readNetFromONNX(model).forward(x))


@needs_onnxruntime
def test_compare_finds_the_short_layer_before_the_one_that_fails():
    model = parse(
        """g (float[1, 2, 4, 4] x) => (float[1, 2, 12, 12] y) {
            [first] a = Neg (x)
            [up] b = ConvTranspose <strides = [3, 3], auto_pad = "SAME_UPPER"> (a, w)
            [sum] y = Add (b, skip)
        }""",
        w=randn(2, 2, 2, 2),
        skip=randn(1, 2, 12, 12),
    )
    report = compare(model, "onnxruntime")
    assert report.refusal and not report.ok
    assert (report.first.outcome.name, report.first.cause) == ("up", "size")
    assert [layer.their_shape for layer in report.layers] == [(1, 2, 4, 4), (1, 2, 11, 11), None]


@needs_onnxruntime
def test_compare_names_the_layer_that_is_refused():
    report = compare(deconvolution(X, W, **KERAS)[0], "onnxruntime")
    assert (report.first.outcome.name, report.first.cause) == ("up", "refusal")
    assert "output_shape" in report.refusal


def amplified(rest="y = Neg (s)"):
    """The engines' sums differ in their last bits, which the Sin of a large argument blows up."""
    return parse(
        f"""g (float[1, 2, 4, 512] x) => (float[1, 2, h, w] y) {{
            p = MatMul (x, m)  q = Tanh (p)  r = Mul (q, large)  [sin] s = Sin (r)  {rest}
        }}""",
        m=randn(512, 4) / 20,
        large=np.float32(1e6),
        w=randn(2, 2, 2, 2),
    )


@needs_onnxruntime
def test_compare_tells_rounding_that_grows_from_a_layer_that_computes_something_else():
    report = compare(amplified(), "onnxruntime")
    assert (report.first.outcome.name, report.first.origin, report.culprit) == ("sin", "earlier", None)
    assert report.first.error_alone < 1e-3 < report.first.outcome.error

    misread = '[up] y = ConvTranspose <strides = [3, 3], auto_pad = "SAME_UPPER"> (s, w)'
    report = compare(amplified(misread), "onnxruntime")
    assert (report.first.outcome.name, report.first.origin) == ("sin", "earlier")
    assert (report.culprit.outcome.name, report.culprit.cause, report.culprit.shift) == ("up", "size", (0, 0))


@needs_onnxruntime
def test_a_flipped_step_of_a_quantize_is_not_blamed_on_it():
    model = parse(
        """g (float[256, 512] x) => (float[256, 256] y) {
            p = MatMul (x, m)  [round] q = QuantizeLinear (p, step, zero)  y = DequantizeLinear (q, step, zero)
        }""",
        m=np.concatenate([abs(randn(256, 256)), -abs(randn(256, 256))]) / 20,
        step=np.float32(0.01),
        zero=np.uint8(128),
    )
    report = compare(model, "onnxruntime")
    assert (report.first.outcome.name, report.first.origin, report.culprit) == ("round", "earlier", None)


@needs_onnxruntime
def test_a_quantize_that_the_other_engine_fuses_into_a_convolution_is_not_blamed():
    model = parse(
        """g (float[1, 3, 128, 128] x) => (float[1, 32, 126, 126] y) {
            bytes = QuantizeLinear (x, step, zero)  rounded = DequantizeLinear (bytes, step, zero)
            weights = DequantizeLinear (w, small, none)  c = Conv (rounded, weights, bias)
            [last] q = QuantizeLinear (c, step, zero)  y = DequantizeLinear (q, step, zero)
        }""",
        w=(randn(32, 3, 3, 3) * 20).astype(np.int8),
        bias=randn(32),
        step=np.float32(0.02),
        zero=np.uint8(128),
        small=np.float32(0.003),
        none=np.int8(0),
    )
    report = compare(model, "onnxruntime")
    assert report.first.outcome.name == "last" and report.culprit is None


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_compare_finds_the_layer_that_quantizing_hurts(form, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    # One weight is so large that the others round to 0, and it meets only a channel that is all zeros.
    first, outlier = randn(8, 8, 1, 1), randn(8, 8, 1, 1)
    first[0], outlier[0, 0] = 0, 500
    model = parse(
        """g (float[1, 8, 8, 8] x) => (float[1, 8, 8, 8] y) {
            [first] a = Conv (x, w1)  b = Relu (a)  [hurt] c = Conv (b, w2)  d = Relu (c)  [last] y = Conv (d, w3)
        }""",
        w1=first,
        w2=outlier,
        w3=randn(8, 8, 1, 1),
    )
    x, paths = randn(1, 8, 8, 8), [tmp_path / "float.onnx", tmp_path / "int8.onnx"]
    reader = SimpleNamespace(get_next=partial(next, iter([{"x": x}]), None))
    onnx.save(model, paths[0])
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(*paths, reader, **options)

    report = compare(paths[1], paths[0], x)
    layers = {layer.name: layer for layer in report.layers}
    assert report.ok and report.worst.name == "hurt"
    assert layers["hurt"].snr_alone < 15 and layers["first"].snr_alone > 30
    assert layers["last"].snr < 15 < 30 < layers["last"].snr_alone
    exact, rough = (dnn.readNetFromONNX(path).forward(x) for path in paths)
    assert report.outputs[0].snr == pytest.approx(20 * np.log10(norm(exact) / norm(exact - rough)), abs=0.01)


def test_compare_refuses_a_model_with_other_inputs():
    with pytest.raises(dnn.error, match="made from"):
        compare(parse("g (float[2] x) => (y) { y = Neg (x) }"), parse("g (float[2] z) => (y) { y = Neg (z) }"))


@needs_onnxruntime
def test_compare_finds_the_same_in_batches_of_one_layer(monkeypatch):
    model = amplified("n = NonZero (x)  c = Cast <to = 1> (n)  y = Sum (s, s)")
    whole = compare(model, "onnxruntime")
    monkeypatch.setattr(isolating, "MAX_BATCH_BYTES", 1)
    asked, run = [], isolating.Pieces.run
    monkeypatch.setattr(isolating.Pieces, "run", lambda self, names: asked.append(names) or run(self, names))
    pieces = compare(model, "onnxruntime")
    assert [(layer.name, layer.differs) for layer in pieces.layers] == [(x.name, x.differs) for x in whole.layers]
    assert pieces.first.origin == "earlier" and max(map(len, asked)) <= 2 < len(whole.layers)


@pytest.mark.parametrize(
    "engine",
    [
        "import numpy; numpy.ones(1 << 50)",
        "raise ImportError('libonnxruntime.so: failed to map segment from shared object')",
        "raise RuntimeError('Exception during initialization: std::bad_alloc')",
        pytest.param(
            "import os; os.kill(os.getpid(), 9)", marks=pytest.mark.skipif(os.name == "nt", reason="no SIGKILL")
        ),
    ],
)
def test_an_engine_that_runs_out_of_memory_is_said_to(tmp_path, monkeypatch, engine):
    (tmp_path / "onnxruntime.py").write_text(engine)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(dnn.error, match="onnxruntime ran out of memory"):
        compare(deconvolution(X, W)[0], "onnxruntime")


def test_compare_survives_a_crash(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    report = compare(deconvolution(X, W)[0], "onnxruntime")
    assert not report.ok and "crashed" in report.refusal


def test_an_engine_that_does_not_load_is_an_error_and_no_finding(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("import a_missing_library")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(dnn.error, match="a_missing_library"):
        compare(deconvolution(X, W)[0], "onnxruntime")


@needs_onnxruntime
def test_compare_leaves_out_what_is_random():
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { [neg] a = Neg (x) r = RandomNormalLike (a) y = Add (a, r) }")
    report = compare(model, "onnxruntime")
    assert report.ok and [layer.name for layer in report.layers] == ["neg"] and "random" in report.notes[0]


def test_differences_are_told_apart():
    y = randn(1, 2, 20, 20)
    assert find_shift(y, np.roll(y, (2, -1), (2, 3)), 1e-3) == (2, -1)
    assert find_shift(y, y[..., :19, :19], 1e-3) == (0, 0)
    assert find_shift(y, y * 1.1, 1e-3) is None
    assert is_rounding(y * 1e-8, y * 2e-8, 1e-3) and not is_rounding(y * 1e-8, np.roll(y, 1, 3) * 1e-8, 1e-3)
    with_nan = np.where(y > 2, np.nan, y)
    assert relative_error(with_nan, with_nan) == 0 and relative_error(y, with_nan) == np.inf


def test_fix_changes_only_the_nodes_that_need_it():
    nodes = [
        helper.make_node("ConvTranspose", ["x", "w"], ["t"], name="needs it", **KERAS),
        helper.make_node("ConvTranspose", ["t", "w"], ["y"], name="fine", strides=[2, 2], auto_pad="SAME_UPPER"),
    ]
    model = graph_model(nodes, {"x": X}, {"w": W})
    report = fix(model)
    assert [change.name for change in report.layers] == ["needs it"]
    assert report.model.graph.node[1] == nodes[1] and model.graph.node[0] == nodes[0]
    assert fix(report.model).model == report.model


def test_fix_pins_just_the_sizes_that_output_shape_depends_on():
    model, _ = deconvolution(X, W, dynamic=True, **KERAS)
    with pytest.raises(dnn.error, match="'up'.*--shape x=1x2x4x4"):
        fix(model)
    dims = fix(model, shapes=X.shape).model.graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param or dim.dim_value for dim in dims] == ["n", 2, 4, 4]


@pytest.mark.parametrize(
    "text",
    [
        """g (float[1, 2, 4, 4] x) => (float[1, 2, 12, 12] y) { y = my.Up (x, w) }
        <domain: "my", opset_import: ["" : 17]> Up (a, k) => (b) {
            b = ConvTranspose <strides = [3, 3], auto_pad = "SAME_UPPER"> (a, k) }""",
        """g (float[1, 2, 4, 4] x) => (float[1, 2, 12, 12] y) <bool yes = {1}> { y = If (yes) <
            then_branch = a () => (float[n, c, h, w] t) {
                t = ConvTranspose <strides = [3, 3], auto_pad = "SAME_UPPER"> (x, w) },
            else_branch = b () => (float[n, c, h, w] e) { e = Neg (x) }> }""",
    ],
    ids=["function", "branch"],
)
def test_fix_reaches_nested_nodes(text):
    model = parse(text, w=randn(2, 2, 2, 2))
    assert_close(run_onnxruntime(fix(model).model, {"x": X})[0], dnn.readNetFromONNX(model).forward(X))


def test_fix_refuses_3d_for_opencv_4():
    with pytest.raises(dnn.error, match="'up'.*3-D"):
        fix(deconvolution(randn(1, 2, 3, 3, 3), randn(2, 2, 2, 2, 2))[0], opencv4=True)


@needs_links
def test_fix_never_overwrites_its_input_and_takes_external_weights_along(tmp_path):
    model, _ = deconvolution(X, W, **KERAS)
    expected, path = dnn.readNetFromONNX(model).forward(X), tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "link.onnx").symlink_to(path)
    for name in "model.onnx", "link.onnx", "weights":
        with pytest.raises(dnn.error, match="never overwritten"):
            fix(path, tmp_path / name)
    fix(path, tmp_path / "fixed.onnx")
    with (tmp_path / "fixed.onnx").open("rb") as file, pytest.raises(dnn.error, match="never overwritten"):
        fix(file, tmp_path / "fixed.onnx")
    assert_close(dnn.readNetFromONNX((tmp_path / "fixed.onnx").read_bytes()).forward(X), expected)


def test_fix_writes_nothing_if_the_result_is_wrong(tmp_path, monkeypatch):
    rewrite = fixing.rewrite

    def one_pixel_off(node, chain, axes, *rest):
        return rewrite(node, chain, [axis._replace(begin=axis.begin + 1, end=axis.end - 1) for axis in axes], *rest)

    monkeypatch.setattr(fixing, "rewrite", one_pixel_off)
    with pytest.raises(dnn.error, match="nothing was written"):
        fix(deconvolution(X, W, **KERAS)[0], tmp_path / "fixed.onnx")
    assert not list(tmp_path.iterdir())


def test_fix_verifies_an_output_that_is_a_sequence_or_an_optional():
    model = parse("g (float[3, 4] x) => (s, o) { s = SplitToSequence (x)  o = Optional <type = float[2]> () }")
    assert fix(model).error == 0
