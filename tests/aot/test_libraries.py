"""`cvdnn-onnx compile`: what it writes is built with a C compiler, run by driver.c, and compared with `forward`."""

import ctypes
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, parser

import cvdnn_onnx as dnn
from cvdnn_layers.jit.target import TARGET
from cvdnn_onnx.cli import main
from models import assert_close, graph_model, node_model, randn

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a cc")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's")
DRIVER = Path(__file__).with_name("driver.c")
STRICT = "-Wall", "-Wextra", "-pedantic", "-Werror"
ARM_CC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
IMAGE = randn(1, 16, 37, 41)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compiled(model, *options, name="model"):
    """The command's exit status."""
    onnx.save(model, f"{name}.onnx")
    with pytest.raises(SystemExit) as ending:
        main(["compile", f"{name}.onnx", "-o", "out", "--name", name, *options])
    return ending.value.code


def built(model, *options, cc=("cc",)):
    assert compiled(model, *options) == 0
    files = DRIVER, "out/model.c", "out/model.o"
    subprocess.run([*cc, "-std=c99", *STRICT, "-Iout", *files, "-pthread", "-lm", "-o", "app"], check=True)


def run(*inputs, emulator=()):
    return subprocess.run([*emulator, "./app"], input=b"".join(x.tobytes() for x in inputs), capture_output=True)


def assert_as_forward(model, feeds, target=dnn.DNN_TARGET_CPU):
    net = dnn.readNetFromONNX(model)
    net.setPreferableTarget(target)
    expected = net.session.run(feeds)
    result = run(*feeds.values())
    assert result.returncode == 0, result.stderr
    assert result.stdout == b"".join(y.tobytes() for y in expected)


def upscaler():
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
        helper.make_node("Sigmoid", ["a"], ["b"]),
        helper.make_node("ConvTranspose", ["b", "v"], ["y"], strides=[2, 2]),
    ]
    return graph_model(nodes, {"x": IMAGE}, {"w": randn(32, 16, 3, 3) / 12, "v": randn(32, 3, 2, 2)})


def text_model(body):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g {body}')


@pytest.mark.parametrize(("option", "target"), [("cpu", dnn.DNN_TARGET_CPU), ("cpu16", dnn.DNN_TARGET_CPU_FP16)])
def test_a_library_gives_the_bits_that_forward_gives(option, target):
    built(upscaler(), "--target", option)
    assert_as_forward(upscaler(), {"x": IMAGE}, target)


def test_no_data_values_spoil_only_the_outputs_that_reach_them():
    x = IMAGE.copy()
    model = node_model("Conv", x, randn(32, 16, 3, 3), pads=[1] * 4)
    built(model)
    assert_as_forward(model, {"x": x})
    x[0, :, 20, 20] = np.nan
    assert np.isnan(np.frombuffer(run(x).stdout, np.float32)).sum() == 32 * 3 * 3
    x[0, :, 20, 20] = -9999
    assert_as_forward(model, {"x": x})


def test_so_do_those_that_the_model_makes_itself():
    x = abs(IMAGE) + 1
    x[0, :, 20, 20] = 0
    nodes = helper.make_node("Log", ["x"], ["a"]), helper.make_node("Conv", ["a", "w"], ["y"], pads=[1] * 4)
    built(graph_model(nodes, {"x": x}, {"w": randn(32, 16, 3, 3)}))
    assert (~np.isfinite(np.frombuffer(run(x).stdout, np.float32))).sum() == 32 * 3 * 3


def test_tensors_are_in_the_declared_order_whatever_the_nodes_do_with_them():
    model = text_model("""(float[N] unused, float[N] b, int64[2] a) => (sum, b, stored, sum, top, where)
        <float[2] stored = {1, 2}, int64[1] k = {2}> { top, where = TopK(b, k)  sum = Add(a, where) }""")
    built(model, "--shape", "b=50")
    assert_as_forward(model, {"unused": randn(50), "b": randn(50, seed=1), "a": np.array([7, 1 << 40])})


def test_more_steps_than_one_table_holds():
    names = ["x", *[f"t{i}" for i in range(299)], "y"]
    nodes = [helper.make_node("Softmax", [x], [y], axis=i % 2) for i, (x, y) in enumerate(zip(names, names[1:]))]
    model = graph_model(nodes, {"x": randn(64, 90)})
    built(model)
    assert_as_forward(model, {"x": randn(64, 90)})


def test_a_bad_index_gives_a_status_and_names_stay_text():
    name = 'a"; */ ??/\n%s%n ${NAME} é\\'
    indices = np.array([3, -10, 1 << 40])
    model = graph_model([helper.make_node("Gather", ["w", name], ["y"], name)], {name: indices}, {"w": randn(10, 4)})
    built(model)
    with pytest.raises(dnn.error) as refusal:
        dnn.readNetFromONNX(model).forward(indices)
    general, exact = run(indices).stderr.decode().splitlines()
    assert "out of range" in general
    assert exact == str(refusal.value)
    assert_as_forward(model, {name: np.array([3, -10, 9])})
    program = "#include <stdio.h>", '#include "out/model.h"', "int main(void) { fputs(model_inputs->name, stdout); }"
    Path("name.c").write_text("\n".join(program))
    subprocess.run(["cc", "-std=c99", "name.c", "-o", "name"], check=True)
    assert subprocess.check_output("./name") == name.encode()


def test_two_models_link_into_one_shared_library():
    x = randn(100)
    for op in "Relu", "Neg":
        assert compiled(node_model(op, x), name=op) == 0
    files = [f"out/{op}.{suffix}" for op in ("Relu", "Neg") for suffix in "co"]
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-z,text", *files, "-pthread", "-lm", "-o", "both.so"], check=True)
    library = ctypes.CDLL(str(Path("both.so").resolve()))
    for op, expected in ("Relu", np.maximum(x, 0)), ("Neg", -x):
        create = getattr(library, f"{op}_create")
        create.restype = ctypes.c_void_p
        context = ctypes.c_void_p(create(0))
        y = np.empty_like(x)
        inputs, outputs = (ctypes.byref(ctypes.c_void_p(tensor.ctypes.data)) for tensor in (x, y))
        assert library[f"{op}_run"](context, inputs, outputs) == 0
        library[f"{op}_destroy"](context)
        np.testing.assert_array_equal(y, expected)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_both_files_are_cpp_too():
    assert compiled(node_model("Relu", randn(3))) == 0
    subprocess.run(["c++", *STRICT, "-fsyntax-only", "-x", "c++", "out/model.c"], check=True)


@on_x86
def test_a_context_takes_the_best_target_that_its_cpu_runs():
    x = randn(100)
    built(node_model("Relu", x), "--cpu", "sse2", "--cpu", TARGET.name, "--cpu", "avx512-amx")
    result = run(x)
    assert result.stdout == np.maximum(x, 0).tobytes()
    assert result.stderr.decode().strip() in (TARGET.name, "avx512-amx" if TARGET.has("amx-int8") else None)


@on_x86
def test_a_cpu_that_can_run_no_target_gets_no_context():
    built(node_model("Relu", randn(100)), "--cpu", "zen5" if TARGET.has("amx-int8") else "avx512-amx")
    assert run(randn(100)).returncode == 3


@on_x86
@pytest.mark.skipif(not (shutil.which(ARM_CC) and shutil.which(QEMU)), reason="needs a cross compiler and qemu")
def test_a_library_for_arm_runs_under_an_emulator():
    built(upscaler(), "--cpu", "neon", "--cpu", "neon-dotprod", cc=(ARM_CC, "-static"))
    expected = dnn.readNetFromONNX(upscaler()).forward(IMAGE)
    for core, target in ("cortex-a53", "neon"), ("neoverse-n1", "neon-dotprod"):
        result = run(IMAGE, emulator=(QEMU, "-cpu", core))
        assert result.stderr.decode().strip() == target
        assert_close(np.frombuffer(result.stdout, np.float32).reshape(expected.shape), expected)


BRANCHING = """(float[N] x, int64 rate) => (y) <int64 four = {4}> {
    n = Size(x)  total = Add(n, rate)  is_four = Equal(total, four)
    y = If(is_four) <then_branch = a () => (z) { z = Neg(x) }, else_branch = b () => (z) { z = Abs(x) }> }"""


@pytest.mark.parametrize("rate", [1, 2])
def test_an_if_that_follows_from_sizes_and_constants_is_decided(rate):
    x = np.float32([1, -2, 3])
    built(text_model(BRANCHING), "--shape", "x=3", "--constant", f"rate={rate}")
    assert run(x).stdout == (-x if rate == 1 else abs(x)).tobytes()


@pytest.mark.parametrize(
    ("body", "options", "words"),
    [
        (BRANCHING, [], "(If): which nodes it runs"),
        ("(float[3] x) => (y) { y = NonZero(x) }", [], "(NonZero): its output's shape depends on data"),
        ("(float[6] x, int64[2] s) => (y) { y = Reshape(x, s) }", [], "(Reshape): its output's shape depends on the"),
        ("(float[3] x) => (y) { y = RandomNormalLike(x) }", [], "(RandomNormalLike): "),
        ("(float[3] x) => (y) { y = Neg(x) }", ["--name", "a-b"], "must be a C identifier"),
        ("(float[3] x) => (y) { y = Neg(x) }", ["--cpu", "z80"], "must be one of sse2"),
        ("(float[3] x) => (y) { y = Neg(x) }", ["--cpu", "sse2", "--cpu", "neon"], "one architecture"),
        ("(float[3] x) => (y) { y = Neg(x) }", ["--constant", "x=1,2"], "has 2 values, but that input is 3"),
    ],
)
def test_a_refusal_says_why_and_writes_nothing(capsys, body, options, words):
    assert compiled(text_model(body), *options) == 2
    assert words in " ".join(capsys.readouterr().err.split())
    assert not Path("out").exists()
