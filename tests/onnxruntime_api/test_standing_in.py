"""What is ours alone in the onnxruntime face: install(), threads and refusals."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cvdnn_onnx as dnn
import cvdnn_onnx.onnxruntime as ort
from cvdnn_onnx.onnxruntime.capi import onnxruntime_pybind11_state as state
from cvdnn_onnx.runtime.engine import Program
from models import assert_close, node_model, randn

X = randn(2, 3)
RELU = node_model("Relu", X).SerializeToString()

WHAT_LIBRARIES_DO = """
import importlib.metadata, importlib.util, sys
import cvdnn_onnx.onnxruntime as ours
assert sys.modules.get("onnxruntime") is not ours
ours.install()
ours.install()

assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnxruntime.capi")
import onnxruntime, onnxruntime.capi._pybind_state as C
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
assert onnxruntime is ours and InferenceSession is ours.InferenceSession
assert InvalidArgument is C.InvalidArgument is ours.capi.onnxruntime_pybind11_state.InvalidArgument
assert importlib.util.find_spec("onnxruntime.quantization") is None

assert "cvdnn-onnx" in importlib.metadata.metadata("onnxruntime")["Summary"]
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
assert tuple(map(int, onnxruntime.__version__.split("."))) > (1, 20)
assert importlib.metadata.version("numpy") == sys.modules["numpy"].__version__
assert not list(importlib.metadata.distributions(path=[]))
"""


@pytest.mark.parametrize("real_one", ["absent", "installed", "imported"])
def test_install_satisfies_imports_and_the_checks_before_them(real_one):
    if real_one != "absent":
        pytest.importorskip("onnxruntime")
    before = {"absent": "import sys; sys.modules['onnxruntime'] = None", "imported": "import onnxruntime"}
    subprocess.run([sys.executable, "-c", before.get(real_one, "") + WHAT_LIBRARIES_DO], check=True)


def session_with(**settings):
    options = ort.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    return ort.InferenceSession(RELU, options)


def test_each_session_has_its_own_thread_count(monkeypatch):
    counts = []
    run = Program.run

    def spy(self, feeds, options, trace):
        counts.append(options.threads)
        return run(self, feeds, options, trace)

    monkeypatch.setattr(Program, "run", spy)
    before = dnn.getNumThreads()
    for session in [session_with(intra_op_num_threads=count) for count in (1, 3, 0)]:
        assert_close(session.run(None, {"x": X})[0], X.clip(0))
    assert counts == [1, 3, before] and dnn.getNumThreads() == before


def test_many_threads_may_run_one_session():
    session = ort.InferenceSession(RELU)
    inputs = [randn(2, 3, seed=seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: session.run(None, {"x": x}), inputs)):
            assert_close(y, x.clip(0))


def test_a_subclass_may_add_fields_and_wrap_run():
    class Wrapped(ort.InferenceSession):
        def __init__(self, model, **named):
            super().__init__(model, **named)
            self._session = self._outputs = self.model_path = "mine"

        def run(self, x):
            return super().run(None, {"x": x})[0]

    assert_close(Wrapped(RELU, providers=ort.get_available_providers()).run(X), X.clip(0))


@pytest.mark.parametrize(
    "call, name",
    [
        (lambda: session_with(optimized_model_filepath="model.ort"), "optimized_model_filepath"),
        (lambda: ort.SessionOptions().register_custom_ops_library("ops.so"), "register_custom_ops_library"),
        (lambda: ort.SessionOptions().add_initializer("w", None), "add_initializer"),
        (lambda: ort.SessionOptions().add_session_config_entry("session.load_model_format", "ORT"), "model_format"),
        (lambda: ort.SessionOptions().add_session_config_entry("optimization.enable_gelu_approximation", "1"), "gelu"),
        (lambda: ort.RunOptions().add_active_adapter(None), "add_active_adapter"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(call, name):
    with pytest.raises(state.NotImplemented, match=name):
        call()


def test_profiles_of_the_same_second_get_a_file_each(tmp_path):
    sessions = [session_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "p")) for _ in range(3)]
    assert len({session.end_profiling() for session in sessions}) == len(list(tmp_path.iterdir())) == 3


def test_an_exception_keeps_its_class_on_the_way_from_a_worker():
    refusal = pickle.loads(pickle.dumps(state.InvalidArgument("why")))
    assert type(refusal) is state.InvalidArgument and str(refusal).endswith("INVALID_ARGUMENT : why")
