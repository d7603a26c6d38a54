"""`warmup --cpu`: a cache that is filled for another kind of CPU."""

import json
import os
import subprocess
import sys

import onnx
import pytest
from onnx import parser

from cvdnn_layers.base import FLOAT32, TensorSpec, create
from cvdnn_layers.cpu.backend import CpuBackend
from cvdnn_layers.jit import host
from cvdnn_layers.jit.cpus import X86
from cvdnn_layers.lowering import PlanOptions

pytestmark = pytest.mark.skipif(host.ARCHITECTURE != X86, reason="the targets are x86's")
MODEL = """<ir_version: 9, opset_import: ["": 19]> g (float[5000] x) => (y) {
    at = NonZero(x)  picked = Gather(x, at)  y = Softmax(picked) }"""


def run(folder, *arguments, **variables):
    variables["NUMBA_CACHE_DIR"] = str(folder / "cache")
    return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=os.environ | variables, text=True)


@pytest.mark.parametrize("can_run_it", [True, False])
def test_a_machine_of_that_kind_compiles_nothing(tmp_path, can_run_it):
    """A shape depends on data, so warming must run the model, even on a machine that cannot run those kernels."""
    onnx.save(parser.parse_model(MODEL), tmp_path / "model.onnx")
    builder = "from cvdnn_layers.jit import cpus, host; host.cpu = lambda: cpus.Cpu(cpus.X86, ())"
    warmup = "from cvdnn_onnx.cli import main; main(['warmup', 'model.onnx', '--cpu', 'sse4', '--json'])"
    if can_run_it:
        report = run(tmp_path, "-c", warmup)
    else:
        report = run(tmp_path, "-c", f"{builder}; {warmup}", CVDNN_CPU="sse4")
    assert json.loads(report)["cpus"] == ["sse4"] and json.loads(report)["compiled"]
    user = """
import numpy, cvdnn_onnx
from cvdnn_layers import compiling
compiling.observers.append(print)
assert numpy.allclose(cvdnn_onnx.readNetFromONNX("model.onnx").forward(numpy.ones(5000, "f")), 1 / 5000)"""
    assert run(tmp_path, "-c", user, NUMBA_CPU_NAME="nehalem", NUMBA_CPU_FEATURES="+sse4.2") == ""


@pytest.mark.parametrize("batch", [1, 2, 9])
def test_the_number_of_cores_does_not_change_which_kernels_are_loaded(batch):
    layer = create("RNN", {"hidden_size": 8, "direction": "bidirectional"})
    inputs = [TensorSpec(shape, FLOAT32) for shape in ((5, batch, 4), (2, 8, 4), (2, 8, 8))]

    def kernels(threads):
        lowering = CpuBackend().lower(layer, inputs, layer.infer(*inputs), PlanOptions(threads))
        return {kernel for step in lowering.steps for kernel in step.kernel.kernels}

    assert kernels(1) == kernels(4) == kernels(64)
