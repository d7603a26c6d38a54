"""Each call is made on our face and on the real onnxruntime, and must give the same, in type too."""

import json
import queue
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import parser

import cvdnn_onnx as dnn
import cvdnn_onnx.onnxruntime as ours
from models import randn

theirs = pytest.importorskip("onnxruntime")
CPU = "CPUExecutionProvider"
X = randn(3, 2)


def model(text):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')


def buffer(text):
    return model(text).SerializeToString()


TWO_OUTPUTS = buffer("g (float[N,2] x) => (float[N,2] y, int64[2] z) { y = Relu(x)  z = Shape(x) }")
WITH_DEFAULT = buffer("g (float[N,2] x, float[2] w) => (float[N,2] y) <float[2] w = {1, 2}> { y = Add(x, w) }")


def plain(value):
    """The value in a form that compares by content and type."""
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape, value.tolist(), value.flags.writeable
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    if type(value).__name__ == "NodeArg":
        return value.name, value.type, value.shape, str(value)
    return type(value), value


def assert_same(call):
    assert plain(call(ours)) == plain(call(theirs))


def assert_same_refusal(call, kind, cause):
    """`kind` is one of Python's exceptions, or the name of one of onnxruntime's."""
    for ort in theirs, ours:
        expected = getattr(ort.capi.onnxruntime_pybind11_state, kind) if isinstance(kind, str) else kind
        with pytest.raises(expected) as caught:
            call(ort)
    assert isinstance(caught.value, dnn.error) and caught.match(cause)


@pytest.mark.parametrize("names", [None, [], ["z"], ("z", "y"), ["y", "y"]])
def test_outputs_come_as_a_list_in_the_order_asked(names):
    assert_same(lambda ort: ort.InferenceSession(TWO_OUTPUTS).run(names, {"x": X}))


@pytest.mark.parametrize("x", [X[::-1], np.asfortranarray(X), X[:0], X.tolist(), [[1, -2]], list(X)])
def test_an_input_is_an_array_in_any_order_or_a_list(x):
    assert_same(lambda ort: ort.InferenceSession(TWO_OUTPUTS).run(output_names=None, input_feed={"x": x}))


@pytest.mark.parametrize("x", [np.array(3), np.array([3, 4]), [3]])
def test_a_scalar_input_takes_any_shape(x):
    assert_same(lambda ort: ort.InferenceSession(buffer("g (int64 x) => (int64 y) { y = Neg(x) }")).run([], {"x": x}))


def test_an_initializer_may_be_fed():
    def call(ort):
        session = ort.InferenceSession(WITH_DEFAULT)
        results = session.run(None, {"x": X, "w": X[0]}), session.run(None, {"x": X})
        return session.get_inputs(), session.get_overridable_initializers(), results

    assert_same(call)


def test_a_sequence_comes_as_a_list_and_an_empty_optional_as_none():
    text = """g (float[3,2] x) => (seq(float[1,2]) rows, optional(float[2]) nothing) {
        rows = SplitToSequence(x)  nothing = Optional <type = float[2]> () }"""

    def call(ort):
        session = ort.InferenceSession(buffer(text))
        return session.get_outputs(), session.run(None, {"x": X})

    assert_same(call)


@pytest.mark.parametrize("feeds", [{"rows": [X, X[:1]], "maybe": X[::-1]}, {"rows": [], "maybe": None}, {"rows": [X]}])
def test_a_sequence_is_fed_as_a_list_and_an_optional_may_be_left_out(feeds):
    text = """g (seq(float[N,2]) rows, optional(float[N,2]) maybe) => (seq(float[N,2]) same, int64 count, bool given) {
        same = Identity(rows)  count = SequenceLength(rows)  given = OptionalHasElement(maybe) }"""

    def call(ort):
        session = ort.InferenceSession(buffer(text))
        return session.get_inputs(), session.run(None, feeds)

    assert_same(call)


@pytest.mark.parametrize("key, labels", [("int64", "int64s = [7, 3]"), ("string", 'strings = ["cat", "dog"]')])
def test_a_classifiers_scores_come_as_a_dict_for_each_row(key, labels):
    proto = model(
        f"""g (float[N,2] x) => (float[N,2] scores, seq(map({key}, float[])) named) {{
        scores = Abs(x)  named = ai.onnx.ml.ZipMap <classlabels_{labels}> (scores) }}"""
    )
    proto.opset_import.add(domain="ai.onnx.ml", version=1)

    def call(ort):
        session = ort.InferenceSession(proto.SerializeToString())
        return session.get_outputs(), session.run(None, {"x": X})

    assert_same(call)


@pytest.mark.parametrize(
    "text",
    [
        "g (float[N,?,3] x) => (float[N,?,3] y) { y = Neg(x) }",
        "g (float16[2,3] x) => (float16[rows,?] y, z) { y = Identity(x)  z = Shape(x) }",
        "g (int32[N,3] x) => (int32[] y, int64[2,count] z) { y = Neg(x)  z = NonZero(x) }",
        "g (uint8[] x, bool b) => (uint8[] y, bool c) { y = Identity(x)  c = Not(b) }",
    ],
)
def test_inputs_and_outputs_are_described_with_what_can_be_inferred(text):
    def call(ort):
        session = ort.InferenceSession(buffer(text))
        session.get_inputs()[0].shape.append(7)  # programs edit the list that they get
        return session.get_inputs(), session.get_outputs()

    assert_same(call)


def test_sizes_are_inferred_through_large_weights():
    proto = model("g (float[N,40] x) => (float[N,?] y) { y = MatMul(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((40, 50), np.float32), "w"))

    def call(ort):
        session = ort.InferenceSession(proto.SerializeToString())
        return session.get_outputs(), session.run(None, {"x": np.ones((1, 40), np.float32)})

    assert_same(call)


@pytest.mark.parametrize("fields", [{}, {"producer_name": "p", "domain": "d", "doc_string": "s", "model_version": 4}])
def test_metadata(fields):
    proto = onnx.load_from_string(TWO_OUTPUTS)
    proto.MergeFrom(onnx.ModelProto(**fields))
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    names = "producer_name graph_name graph_description domain description version custom_metadata_map".split()
    assert_same(
        lambda ort: [getattr(ort.InferenceSession(proto.SerializeToString()).get_modelmeta(), n) for n in names]
    )


def test_a_path_and_external_weights(tmp_path):
    proto = model("g (float[N,2] x) => (float[N,2] y) { y = Add(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    path = tmp_path / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, size_threshold=0)

    def call(ort):
        options = ort.SessionOptions()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
        sessions = ort.InferenceSession(path), ort.InferenceSession(str(path))
        return [s.run(None, {"x": X}) for s in (*sessions, ort.InferenceSession(path.read_bytes(), options))]

    assert_same(call)


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_defaults_and_no_misspelt_names(kind):
    our_options, their_options = getattr(ours, kind)(), getattr(theirs, kind)()
    for name in dir(their_options):
        default = getattr(their_options, name)
        if not name.startswith("_") and not callable(default):
            assert getattr(our_options, name) == getattr(default, "value", default), name
    with pytest.raises(AttributeError):
        our_options.threads = 1


@pytest.mark.parametrize("kind", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"])
def test_enumerations(kind):
    assert_same(lambda ort: [(name, int(value)) for name, value in getattr(ort, kind).__members__.items()])


def test_options_that_only_tune_are_taken():
    def call(ort):
        ort.set_default_logger_severity(3)
        ort.disable_telemetry_events()
        options = ort.SessionOptions()
        options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = False
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        run_options = ort.RunOptions()
        run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        session = ort.InferenceSession(TWO_OUTPUTS, options, [CPU], [{}], disabled_optimizers=["ConstantFolding"])
        entry = session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning")
        return entry, ort.get_device(), session.run(None, {"x": X}, run_options), session.end_profiling()

    assert_same(call)


@pytest.mark.parametrize("by, key", [("name", "N"), ("denotation", "DATA_BATCH")])
def test_a_free_size_can_be_fixed(by, key):
    proto = onnx.load_from_string(TWO_OUTPUTS)
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"

    def fixed(ort):
        options = ort.SessionOptions()
        getattr(options, f"add_free_dimension_override_by_{by}")(key, 3)
        return ort.InferenceSession(proto.SerializeToString(), options)

    assert_same(lambda ort: (fixed(ort).get_inputs(), fixed(ort).get_outputs(), fixed(ort).run(None, {"x": X})))
    assert_same_refusal(lambda ort: fixed(ort).run(None, {"x": X[:2]}), "InvalidArgument", r"declares \[3, 2\]")


@pytest.mark.parametrize("gpu", ["CUDAExecutionProvider", ("CUDAExecutionProvider", {"device_id": 0})])
def test_a_gpu_falls_back_to_the_cpu_with_a_warning(gpu):
    def call(ort):
        with pytest.warns(UserWarning, match="Specified provider 'CUDAExecutionProvider' is not in available"):
            session = ort.InferenceSession(TWO_OUTPUTS, providers=[gpu, CPU])
        session.set_providers([CPU])
        return session.get_providers(), session.get_provider_options(), session.run(None, {"x": X})

    assert_same(call)


def run(ort, names=None, **feeds):
    return ort.InferenceSession(TWO_OUTPUTS).run(names, feeds)


def terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    ort.InferenceSession(TWO_OUTPUTS).run(None, {"x": X}, options)


def mismatched(ort):
    session = ort.InferenceSession(buffer("g (float[N] a, float[M] b) => (float[N] y) { y = Add(a, b) }"))
    session.run(None, {"a": randn(2), "b": randn(3)})


@pytest.mark.parametrize(
    "call, kind, cause",
    [
        (lambda ort: run(ort, x=X.astype(float)), "InvalidArgument", "'x' holds float64"),
        (lambda ort: run(ort, x=X[0]), "InvalidArgument", r"shape \[2\]"),
        (lambda ort: run(ort, x=X.T), "InvalidArgument", r"shape \[2, 3\]"),
        (lambda ort: run(ort, x=X, other=X), "InvalidArgument", "no input 'other'"),
        (lambda ort: run(ort, ["x"], x=X), "InvalidArgument", "no output 'x'"),
        (lambda ort: run(ort), ValueError, r"\['x'\]\) are missing"),
        (lambda ort: run(ort, "y", x=X), TypeError, "list of names"),
        (lambda ort: run(ort, x=1.0), RuntimeError, "type float"),
        (terminated, "Fail", "terminate"),
        (mismatched, "Fail", r"\(Add\).*broadcast"),
        (lambda ort: ort.InferenceSession("absent.onnx"), "NoSuchFile", "absent.onnx"),
        (lambda ort: ort.InferenceSession(b"junk" * 4), "InvalidProtobuf", "text"),
        (lambda ort: ort.InferenceSession(None), TypeError, "path or bytes"),
        (lambda ort: ort.InferenceSession(buffer("g (float x) => (float y) { y = Foo(x) }")), "InvalidGraph", "Foo"),
        (lambda ort: ort.SessionOptions().get_session_config_entry("a"), RuntimeError, "'a'"),
        (lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda"), RuntimeError, "'cuda'"),
    ],
)
def test_a_mistake_raises_the_same_class(call, kind, cause):
    assert_same_refusal(call, kind, cause)


def test_ort_values_share_their_memory():
    def call(ort):
        x = X.copy()
        value = ort.OrtValue.ortvalue_from_numpy(x)
        value.update_inplace(-X)
        session = ort.InferenceSession(TWO_OUTPUTS)
        (y,) = session.run_with_ort_values(["y"], {"x": value})
        facts = "shape data_type element_type device_name tensor_size_in_bytes is_tensor has_value numpy".split()
        return x, value.data_ptr() == x.ctypes.data, session.run(None, {"x": value}), [getattr(y, f)() for f in facts]

    assert_same(call)


def test_bound_inputs_and_outputs_serve_run_after_run():
    def call(ort):
        session = ort.InferenceSession(TWO_OUTPUTS)
        x, y = X.copy(), np.zeros_like(X)
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("z")
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        first = binding.copy_outputs_to_cpu()
        x *= -1
        session.run_with_iobinding(binding)
        second = [value.numpy().copy() for value in binding.get_outputs()]
        target = ort.OrtValue.ortvalue_from_shape_and_type([1, 2], np.float32)
        binding.clear_binding_outputs()
        binding.bind_cpu_input("x", X[:1])
        binding.bind_ortvalue_output("y", target)
        session.run_with_iobinding(binding)
        return first, second, y, target.numpy().copy()

    assert_same(call)


def test_an_output_must_fit_where_it_is_bound():
    def call(ort):
        session = ort.InferenceSession(TWO_OUTPUTS)
        binding = session.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([1, 2], np.float32))
        session.run_with_iobinding(binding)

    assert_same_refusal(call, RuntimeError, r"bound to \(1, 2\)")


def test_run_async_calls_back():
    def call(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 2
        session = ort.InferenceSession(TWO_OUTPUTS, options)
        answers = queue.Queue()
        session.run_async(["y"], {"x": X}, lambda *answer: answers.put(answer), "mine")
        return answers.get(timeout=60)

    assert_same(call)


def test_a_profile_lists_the_nodes_that_ran(tmp_path):
    def call(ort):
        options = ort.SessionOptions()
        options.enable_profiling = True
        options.profile_file_prefix = str(tmp_path / "profile")
        session = ort.InferenceSession(buffer("g (float[N,2] x) => (float[N,2] y) { [r] y = Relu(x) }"), options)
        session.run(None, {"x": X})
        events = json.loads(Path(session.end_profiling()).read_text())
        nodes = [event for event in events if event["cat"] == "Node"]
        return [(sorted(node), node["name"], node["args"]["op_name"], node["args"]["provider"]) for node in nodes]

    assert_same(call)
