"""The commands, as a user types them."""

import json
import os
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import onnx
import pytest
from onnx import helper

import cvdnn_onnx as dnn
from chains import Chain
from cvdnn_layers import cache
from cvdnn_onnx.cli import demo, main
from cvdnn_onnx.net.devices import target_id
from cvdnn_onnx.runtime.engine import timings
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.tools import warming
from misread import deconvolution
from models import assert_close, graph_model, needs_links, needs_onnxruntime, node_model, randn

COMMANDS = ["dump", "check", "compare", "fix", "profile", "run", "warmup", "compile", "demo"]
KERAS = demo.KERAS_CASE
PIXELS = np.random.default_rng(0).integers(0, 256, (10, 12, 3), np.uint8)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        report = json.loads(self.out, parse_constant=pytest.fail)
        assert report["version"] == 1
        return report


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. A model among the arguments is saved, and replaced by its path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*arguments):
        for argument in arguments:
            if isinstance(argument, onnx.ModelProto):
                onnx.save(argument, "model.onnx")
        with pytest.raises(SystemExit) as ending:
            main(["model.onnx" if isinstance(a, onnx.ModelProto) else str(a) for a in arguments])
        return Result(ending.value.code, *capsys.readouterr())

    return run


def identity(*shape):
    model = node_model("Identity", randn(1))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape))
    return model


def dynamic_model():
    return deconvolution(randn(1, 3, 4, 4), randn(3, 2, 3, 3), dynamic=True, strides=[2, 2], pads=[1, 0, 1, 0])[0]


def test_dump_prints_opencvs_parameters_and_the_arithmetic(cli):
    status, out, err = cli("dump", KERAS, "--type", "convtranspose")
    parameters = [line.strip() for line in out.splitlines() if " : " in line]
    assert (status, err) == (0, "") and parameters == sorted(parameters)
    assert {"adj_h : 1", "output_shape : -1, 1, 83, 83", "pad_mode : SAME"} < set(parameters)
    assert "3 * (28 - 1) + 1 + 1 = 83" in out and "\x1b" not in out
    assert [layer["name"] for layer in cli("dump", KERAS, "--layer", "to_*", "--json").json["layers"]] == [
        "to_nchw",
        "to_nhwc",
    ]


@pytest.mark.parametrize(
    "shape", ["1,3,6,5", "1x3x6x5", "x=1,3,6,5", "[1, 3, 6, 5]", "(1, 3, 6, 5)", " 1 3 6 5", "1×3X6x5"]
)
def test_a_shape_is_taken_however_it_is_typed(cli, shape):
    layer = cli("dump", dynamic_model(), "--shape", shape, "--json").json["layers"][0]
    assert layer["arithmetic"] == ["2 * (6 - 1) + 3 - 1 - 1 = 11", "2 * (5 - 1) + 3 = 11"]


def test_shapes_go_to_the_unnamed_inputs_and_to_sizes_of_the_same_name(cli):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[n, 2] a, float[m, 2] b, float[n, 2] c) => (y) { y = Concat <axis = 0> (a, b, c) }""")
    report = cli("dump", model, "--shape", "b=3,2", "--shape", "5,2", "--json").json
    assert report["layers"][0]["input_shapes"] == [[5, 2], [3, 2], [5, 2]]


def test_a_dynamic_size_is_picked_aloud(cli):
    assert "1x3x64x64 was picked" in cli("dump", dynamic_model()).err


def test_dump_marks_bad_nodes_and_keeps_their_text_harmless(cli):
    odd = helper.make_node("Odd", ["x"], ["y"], name="[red]\x1b[2J\nforged", gain=float("nan"), raw=b"\xff")
    model = graph_model([odd], {"x": randn(2)})
    status, out, _ = cli("dump", model)
    assert status == 0 and "!! unsupported op" in out and "[red]\\x1b[2J\\nforged" in out
    [layer] = cli("dump", model, "--json").json["layers"]
    assert layer["name"] == odd.name and layer["params"]["gain"] == "NaN" and "unsupported" in layer["problem"]
    assert cli("check", model).status == 1


def test_dump_imports_neither_numba_nor_cv2():
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "cvdnn_onnx", "dump", KERAS], capture_output=True)
    modules = {line.rpartition("|")[2].strip() for line in run.stderr.decode().splitlines()}
    assert run.returncode == 0 and "onnx" in modules and not modules & {"numba", "cv2"}


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run([sys.executable, "-m", "cvdnn_onnx", "dump", KERAS], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, run.stderr) == (0, b"")


def test_a_closed_stdout_is_quiet(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert cli("check", identity(2)) == (0, "", "")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["dump", "missing.onnx"], "does not exist"),
        (["check", __file__], "is text"),
        (["dump", KERAS, "--shape", "1,28,28"], "3 axes"),
        (["dump", KERAS, "--shape", "1,-1,28,1"], "positive whole numbers"),
        (["dump", KERAS, "--shape", "y=1,28,28,1"], "its inputs are 'x'"),
        (["dump", KERAS, "--layer", "nobody"], "no layer matches"),
        (["compare", KERAS, "--against", "caffe"], "caffe"),
        (["fix", KERAS, "-o", "no/such/folder.onnx"], "cannot write"),
        (["run", KERAS, "missing.npy", "-o", "y.npy"], "missing.npy"),
        (["run", KERAS, "x.npy", "-o", "y.txt"], "'.txt'"),
        (["run", KERAS, "x.png", "-o", "y.npy", "--scale", "0,5"], "point for decimals"),
        (["run", KERAS, "x.npy"], "--top 5"),
        (["run", KERAS, "x.png", "-o", "y.npy", "--scale", "1,0,1"], "erase"),
        (["dump", KERAS, "--summary", "--plan"], "lists no layers"),
        (["warmup", "--shape", "1,2"], "MODEL"),
    ],
)
def test_errors_exit_2_and_name_the_cause(cli, arguments, cause):
    status, out, err = cli(*arguments)
    assert (status, out) == (2, "") and cause in err


def test_help_has_an_example_and_version_works(cli):
    assert all("Example: cvdnn-onnx" in cli(command, "--help").out for command in COMMANDS)
    assert cli("--version").out == f"cvdnn-onnx {dnn.__version__}\n"


@needs_onnxruntime
def test_the_walk_from_symptom_to_fix(cli):
    assert "onnxruntime refuses" in cli("check", KERAS).out
    before = cli("compare", KERAS, "--against", "onnxruntime", "--json", "--plot", "plot.PNG")
    assert before.status == 1 and before.json["first"]["layer"]["name"] == "up"
    assert cv2.imread("plot.PNG").std() > 0
    assert "pads [1, 1, 1, 1]" in cli("fix", KERAS, "-o", "fixed.onnx").out
    after = cli("compare", "fixed.onnx", "--against", "onnxruntime")
    assert after.status == 0 and "agrees" in after.out


def test_profile_and_plan_show_algorithms_and_fusion(cli):
    [layer] = cli("profile", dynamic_model(), "--runs", 2, "--json").json["layers"]
    assert (layer["name"], layer["fused"], layer["share"]) == ("up", ["neg"], 1) and layer["gflops"] > 0
    planned = cli("dump", dynamic_model(), "--plan", "--json").json["layers"]
    assert [entry["algorithm"] for entry in planned] == [layer["algorithm"], "part of up"]
    assert layer["algorithm"] in cli("profile", dynamic_model()).out


def test_a_padded_convolution_is_charged_for_its_group(cli):
    nodes = [helper.make_node("Pad", ["x", "p"], ["t"], "pad"), helper.make_node("Conv", ["t", "w"], ["y"], "conv")]
    model = graph_model(nodes, {"x": randn(1, 2, 6, 6)}, {"p": [0, 0, 1, 1] * 2, "w": randn(2, 2, 3, 3)})
    (layer,) = cli("profile", model, "--json").json["layers"]
    assert (layer["name"], layer["fused"]) == ("conv", ["pad"]) and layer["gflops"] > 0
    (net := dnn.readNetFromONNX(model)).forward(randn(1, 2, 6, 6))
    assert (net.getPerfProfile()[1] > 0).tolist() == [False, True]


def test_target_cuda_warns_once_and_runs_on_the_cpu(cli):
    status, _, err = cli("demo", "--target", "cuda")
    assert status == 0 and err.count("warning: CUDA") == 1


def test_run_reads_every_kind_of_tensor_file(cli):
    x = randn(1, 3, 5, 4)
    np.save("x.npy", x.astype(float))
    np.savez("named.npz", other=randn(2), x=x)
    np.savez("unnamed.npz", x)
    onnx.save_tensor(onnx.numpy_helper.from_array(x), "x.pb")
    for name in "x.npy", "named.npz", "unnamed.npz", "x.pb", "x=x.npy":
        assert cli("run", dynamic_model(), name, "-o", "Y.NPZ").status == 0
        assert_close(np.load("Y.NPZ")["y"], dnn.readNetFromONNX(dynamic_model()).forward(x))
    assert "never overwritten" in cli("run", dynamic_model(), "x.npy", "-o", "x.npy").err


def test_run_feeds_several_inputs_in_order_or_by_name(cli):
    model = graph_model([helper.make_node("Sub", ["a", "b"], ["y"])], {"a": randn(1), "b": randn(1)})
    np.save("5.npy", [5.0])
    np.save("2.npy", [2.0])
    for files, difference in (["5.npy", "2.npy"], 3), (["b=5.npy", "2.npy"], -3):
        assert cli("run", model, *files, "-o", "y.npy").status == 0
        assert np.load("y.npy") == difference
    assert "b=FILE" in cli("run", model, "5.npy", "-o", "y.npy").err


def test_a_format_is_never_ignored(cli):
    np.save("x.npy", randn(2))
    assert cli("run", identity(2), "x.npy", "-o", "y.npy", "--format", "npz").status == 2
    assert cli("run", identity(2), "x.npy", "-o", "out", "--format", "npz").status == 0
    assert os.listdir("out") == ["x.npz"]


def test_run_knows_nhwc_by_the_layers_where_the_sizes_do_not_tell(cli):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]> g (float[n, h, w, c] x) => (y) {
        t = Transpose <perm = [0, 3, 1, 2]> (x)
        y = Transpose <perm = [0, 2, 3, 1]> (t)
    }""")
    cv2.imwrite("in.png", PIXELS[:4])
    assert "(1x4x12x3)" in cli("run", model, "in.png", "-o", "out.png").out
    np.testing.assert_array_equal(cv2.imread("out.png"), PIXELS[:4])
    cv2.imwrite("in.png", PIXELS[:3, :4])
    cli("run", model, "in.png", "-o", "out.png")
    np.testing.assert_array_equal(cv2.imread("out.png"), PIXELS[:3, :4])


@pytest.mark.skipif(os.name == "nt", reason="needs named pipes")
def test_a_link_or_a_pipe_is_written_to_and_not_replaced(cli):
    os.symlink("real.onnx", "link")
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        for output in "link", "pipe":
            assert cli("fix", identity(2), "-o", output).status == 0
        assert pipe.read() == Path("real.onnx").read_bytes()


def test_run_prepares_an_image_as_blob_from_image_does(cli):
    cv2.imwrite("in.png", PIXELS)
    flags = "--scale", "1/127.5", "--mean", "100,110,120", "--swap-rb"
    cli("run", identity(1, 3, "h", "w"), "in.png", "-o", "y.npy", "--size", "8x6", *flags)
    assert_close(np.load("y.npy"), cv2.dnn.blobFromImage(PIXELS, 1 / 127.5, (8, 6), (100, 110, 120), True))
    for shape in (1, 3, "h", "w"), ("n", "h", "w", 3):
        cli("run", identity(*shape), "in.png", "-o", "out.png", *flags)
        np.testing.assert_array_equal(cv2.imread("out.png"), PIXELS)
    cli("run", identity(1, 7, 5, 1), "in.png", "-o", "y.npy")
    assert np.load("y.npy").shape == (1, 7, 5, 1)


def test_run_takes_a_folder_of_odd_images_and_keeps_going_after_a_bad_one(cli):
    grey, folder = PIXELS[..., 0], Path("mes photos d'été")
    folder.mkdir()
    pictures = {"grey.png": grey, "alpha.PNG": np.dstack([grey] * 4), "grey.tif": grey * np.uint16(257)}
    for name, pixels in pictures.items():
        (folder / name).write_bytes(cv2.imencode(name[-4:].lower(), pixels)[1])
    (folder / "broken.jpg").write_bytes(b"")
    (folder / "notes.txt").write_text("not an input")
    status, _, err = cli("run", identity(1, 3, "h", "w"), folder, "-o", "out")
    assert status == 2 and "broken.jpg" in err and "1 of 4" in err
    assert sorted(os.listdir("out")) == ["alpha.npy", "grey.png.npy", "grey.tif.npy"]
    for path in Path("out").iterdir():
        assert_close(np.load(path), np.broadcast_to(grey, (1, 3, 10, 12)))


def test_dump_gives_each_axis_a_scale_and_a_halo_or_its_global_layer(cli):
    chain = Chain()
    chain("Softmax", chain.conv(chain.conv("x", 5, strides=[2, 2]), 3), axis=3)
    model = chain.model({"x": randn(1, 2, 16, 16, dtype=np.float64)})
    assert "axis 2  scale 0.5, halo 4 before and 4 after, period 2" in (shown := cli("dump", model).out)
    assert "axis 3  global: softmax2 (Softmax) sees the whole axis" in shown
    assert [axis.get("halo") or axis["layer"] for axis in cli("dump", model, "--json").json["axes"]] == [
        [4, 4],
        "softmax2",
    ]


def test_run_in_tiles_keeps_a_picture_at_its_own_size(cli):
    cv2.imwrite("in.png", PIXELS)
    fixed = node_model("Reshape", randn(1, 3, 4, 4), [1, 3, 4, 4])
    for model, options in (identity(1, 3, 4, 4), ["--tile", 5]), (fixed, ["--overlap", 1]):
        assert cli("run", model, "in.png", "-o", "out.png", *options).status == 0
        assert np.array_equal(cv2.imread("out.png"), PIXELS)
    assert "--overlap" in cli("run", fixed, "in.png", "-o", "out.png", "--size", "4x4", "--tile", 2).err


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_warmup_shows_progress_on_a_terminal_and_fills_the_cache(tmp_path):
    command = [sys.executable, "-m", "cvdnn_onnx", "warmup", KERAS, "--json"]
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "TERM": "xterm"}
    screen, terminal = os.openpty()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=env) as cold:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # the terminal hangs up
            while chunk := os.read(screen, 4096):
                shown += chunk
        os.close(screen)
        assert json.load(cold.stdout)["compiled"] and b"compiling" in shown
    warm = subprocess.run(command, capture_output=True, env=env)
    assert json.loads(warm.stdout)["compiled"] == [] and warm.stderr == b""


@pytest.fixture
def shapes_run(monkeypatch):
    """The shapes whose kernels were loaded."""
    shapes, load_kernels = set(), Session.load_kernels

    def watched(session, inputs, outputs):
        loaded = load_kernels(session, inputs, outputs)
        shapes.add(tuple(x.shape for x in inputs.values()))
        return loaded

    monkeypatch.setattr(Session, "load_kernels", watched)
    return shapes


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')


@pytest.mark.parametrize("shape", ["1,3,8..40,8..40", "x=1x3x8...40x8...40", "[1, 3, 8 .. 40, 8 .. 40]"])
def test_warmup_covers_ranges_and_other_inputs_follow_their_named_sizes(cli, shapes_run, shape):
    model = parsed("g (float[1, 3, h, w] x, float[1, 1, h, w] mask) => (float[1, 3, h, w] y) { y = Mul (x, mask) }")
    status, _, err = cli("warmup", model, "--shape", shape)
    sizes = {x[2:] for x, _ in shapes_run}
    assert status == 0 and "refuses" not in err and "planned 1,089 sizes" in err
    assert sizes == {(h, w) for h in range(8, 41) for w in range(8, 41)}


def test_warmup_moves_both_axes_of_a_square_mask_with_the_length(cli, shapes_run):
    model = parsed("g (float[1, t] x, float[t, t] mask) => (float[1, t] y) { y = MatMul (x, mask) }")
    status, _, err = cli("warmup", model, "--shape", "1,2..5")
    assert status == 0 and "refuses" not in err and shapes_run == {((1, t), (t, t)) for t in range(2, 6)}


def test_dump_does_not_call_a_planned_loop_unused(cli):
    model = parsed(
        """g (float[4] h, float[3, 4] x) => (float[4] y) {
            y = Scan (h, x) <num_scan_inputs = 1, body = b (float[4] a, float[4] e) => (o) { o = Add (a, e) }>
        }"""
    )
    status, out, _ = cli("dump", model, "--plan")
    assert status == 0 and "runs as its subgraphs' layers" in out and "unused" not in out


def test_after_warmup_no_size_in_the_range_loads_a_kernel(cli, monkeypatch):
    model = node_model("ConvTranspose", randn(1, 24, 9), randn(24, 20, 4), strides=[2])
    assert cli("warmup", model, "--shape", "1,24,1..70")[0] == 0
    monkeypatch.setattr(cache, "read", lambda name: pytest.fail(name))
    net = dnn.readNetFromONNX(model)
    assert [net.forward(randn(1, 24, n)).shape[2] for n in range(1, 71)] == list(range(4, 144, 2))


def test_warmup_finds_the_sizes_that_a_model_takes(cli, shapes_run):
    model = parsed("g (float[1, 1, h, w] x) => (float[1, 64, a, b] y) { y = SpaceToDepth <blocksize = 8> (x) }")
    status, _, err = cli("warmup", model, "--shape", "1,1,7..26,9..17")
    assert status == 0 and "refuses" in err and shapes_run == {((1, 1, h, 16),) for h in (8, 16, 24)}
    status, _, err = cli("warmup", model, "--shape", "1,1,9..15,8")
    assert status == 2 and "no size in the ranges runs" in err


@pytest.mark.parametrize("shape", ["1,3,40..8,8", "1,3,8..,8", "1,3,0..8,8", "1,3,1..2..3,8"])
def test_a_bad_range_is_refused(cli, shape):
    status, _, err = cli("warmup", KERAS, "--shape", shape)
    assert status == 2 and "rising ranges" in err


@pytest.mark.parametrize("target", ["cpu", "cpu16"])
def test_warmup_without_a_model_runs_the_algorithms_that_trained_weights_get(cli, monkeypatch, target):
    algorithms, run = set(), Session.run

    def watched(session, feeds, outputs=(), trace=None):
        results = run(session, feeds, outputs, trace)
        algorithms.update(call.algorithm for call in timings(trace))
        return results

    monkeypatch.setattr(Session, "run", watched)
    if target == "cpu16":  # one layer shows it, and each costs a compilation
        monkeypatch.setattr(warming, "TYPICAL", warming.TYPICAL[1:2])
    status, out, _ = cli("warmup", "--target", target)
    assert status == 0 and "cache is warm" in out
    warmed = set(algorithms)

    net = dnn.readNetFromONNX(node_model("Conv", x := randn(1, 64, 56, 56), randn(64, 64, 3, 3), pads=[1] * 4))
    net.setPreferableTarget(target_id(target))
    algorithms.clear()
    net.forward(x)
    assert algorithms and algorithms <= warmed


def test_the_demo_dumps_the_keras_case_and_draws(cli):
    status, out, _ = cli("demo")
    assert status == 0 and "adj_h : 1" in out and "(1, 83, 83, 1)" in out
    assert cv2.imread("cvdnn-demo.png").std() > 0


def test_the_demo_without_cv2_does_its_first_half(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    status, out, err = cli("demo")
    assert status == 0 and "(1, 83, 83, 1)" in out and "cvdnn-onnx[opencv]" in err and not os.listdir()


def test_the_small_upscaler_beats_bicubic_on_a_picture_that_it_never_saw():
    assert demo.UPSCALER.stat().st_size < 100_000 and onnx.load(demo.UPSCALER).graph.node[-1].op_type == "ConvTranspose"
    scores, _ = demo.upscale(dnn.readNetFromONNX(demo.UPSCALER))
    assert scores["deconvolution"] > scores["bicubic"] + 0.5


@needs_links
@pytest.mark.parametrize(
    "written", ["a=b/in.png", "link.png", "hard.png", "new/../a=b/in.png", "model.png", "weights.png"]
)
@pytest.mark.parametrize("command", ["run", "compare"])
def test_no_command_overwrites_an_input_by_any_path(cli, command, written):
    model = node_model("Mul", randn(1, 3, 10, 12), randn(3, 1, 1))
    onnx.save(model, "model.png", save_as_external_data=True, location="weights.png", size_threshold=0)
    os.mkdir("a=b")
    cv2.imwrite("a=b/in.png", PIXELS)
    os.symlink("a=b/in.png", "link.png")
    os.link("a=b/in.png", "hard.png")
    before = {path: path.read_bytes() for path in Path().rglob("*.png")}
    for given in "a=b/in.png", "x=a=b/in.png":
        options = [given, "-o"] if command == "run" else ["--against", "float32", "--input", given, "--plot"]
        status, _, err = cli(command, "model.png", *options, written)
        assert status == 2 and "never overwritten" in err
    assert before == {path: path.read_bytes() for path in Path().rglob("*.png")}


def test_a_folder_of_results_holds_no_input_and_no_name_twice(cli):
    for path in "one/x.npy", "two/x.npy", "two/x.npy-2.npy":
        Path(path).parent.mkdir(exist_ok=True)
        np.save(path, randn(2))
    assert "never overwritten" in cli("run", identity(2), "one", "-o", "new/../one").err
    assert cli("run", identity(2), "one", "two", "-o", "out").status == 0
    assert len(os.listdir("out")) == 3


def test_a_plot_does_not_overwrite_the_other_model(cli):
    onnx.save(identity(2), "other.png")
    assert "never overwritten" in cli("compare", identity(2), "--against", "other.png", "--plot", "other.png").err


def test_an_outputs_name_is_no_path_out_of_the_archive(cli):
    names = ["../../y", "/y", "%2Fy", "C:y", "..\\y", "a\0b", "a\0c", "model/out:0"]
    nodes = [helper.make_node("Add", ["x", f"{i}"], [name]) for i, name in enumerate(names)]
    stored = {f"{i}": np.float32([i]) for i in range(len(names))}
    np.save("x.npy", np.zeros(1))
    status, _, err = cli("run", graph_model(nodes, {"x": randn(1)}, stored, names), "x.npy", "-o", "y.npz")
    keys = ["..%2F..%2Fy", "%2Fy_1", "%2Fy", "C%3Ay", "..%5Cy", "a%00b", "a%00c", "model/out:0"]
    assert status == 0 and "stored as '..%2F..%2Fy'" in err
    assert zipfile.ZipFile("y.npz").namelist() == [f"{key}.npy" for key in keys]
    assert [np.load("y.npz")[key].item() for key in keys] == list(range(len(names)))


@pytest.mark.parametrize("command", [["run", "x.npy", "-o", "y.npz"], ["profile"]])
def test_a_name_starts_no_line_of_an_error(cli, command):
    nodes = [helper.make_node("Op\nFORGED", ["x"], ["t"]), helper.make_node("Other", ["t"], ["y"])]
    np.save("x.npy", randn(2))
    status, _, err = cli(command[0], graph_model(nodes, {"x": randn(2)}), *command[1:])
    first, second = err.splitlines()
    assert status == 2 and first.startswith("error: Op\\nFORGED") and second.startswith("error: Other")


def long_named_int8_model():
    stem = "/features/[bold]a rather long name/" * 3
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], f"{stem}quantize"),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["d"], f"{stem}dequantize"),
        helper.make_node("DequantizeLinear", ["w", "s"], ["f"], f"{stem}weights"),
        helper.make_node("Gemm", ["d", "f"], ["y"], f"{stem}[red]classifier"),
    ]
    stored = {"s": np.float32(0.02), "z": np.uint8(128), "w": (randn(64, 10) * 30).astype(np.int8)}
    return graph_model(nodes, {"x": randn(1, 64)}, stored)


def test_profile_calls_a_fused_group_by_its_main_layer(cli):
    last = cli("profile", long_named_int8_model(), "--json").json["layers"][-1]
    assert last["type"] == "Gemm" and "DequantizeLinear" in last["fused_types"]
    assert last["name"] in cli("profile", long_named_int8_model()).out  # a pipe gets whole names


@pytest.mark.parametrize("columns", [60, 80, 150])
@pytest.mark.parametrize("command", [["profile"], ["compare", "--against", "float32", "--all"]])
def test_tables_fit_the_terminal_and_keep_the_end_of_a_name(cli, monkeypatch, command, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    status, out, _ = cli(command[0], long_named_int8_model(), *command[1:])
    assert status == 0 and max(map(len, out.splitlines())) <= columns and "[red]classifier" in out


def test_compare_is_one_line_when_all_agrees(cli):
    [line] = cli("compare", identity(2), "--against", "FLOAT32").out.splitlines()
    assert "agrees" in line


def test_a_summary_fits_one_screen(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    chain, y = Chain(dtype=np.float32), "x"
    outputs = [y := chain.conv(y) for _ in range(50)]
    model = chain.model({"x": randn(1, 2, 10, 10)}, *outputs)
    out = cli("dump", model, "--summary", "--shape", "1,2,10,10").out
    assert len(out.splitlines()) < 24
    assert all(
        text in out for text in ("x [1x2x10x10] float32", "and 45 more", "50 Convolution", "7.2 kB", "360 kFLOPs")
    )
    assert cli("dump", model, "--summary", "--shape", "1,2,10,10", "--json").json["summary"]["flops"] == 360_000


def test_imagenets_normalisation_can_be_said(cli):
    mean, deviation = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
    flags = "--mean", "123.675,116.28,103.53", "--scale", "1/58.395,1/57.12,1/57.375", "--swap-rb"
    cv2.imwrite("in.png", PIXELS)
    model = identity(1, 3, "h", "w")
    cli("run", model, "in.png", "-o", "y.npy", *flags)
    assert_close(np.load("y.npy")[0].transpose(1, 2, 0), (PIXELS[..., ::-1] / 255 - mean) / deviation)
    cli("run", model, "in.png", "-o", "out.png", *flags)
    np.testing.assert_array_equal(cv2.imread("out.png"), PIXELS)
    for command in ["profile"], ["compare", "--against", "float32"]:
        assert cli(command[0], model, *command[1:], "-i", "in.png", *flags).status == 0
        assert "--scale has 3 values" in cli(command[0], identity(1, 1, 4, 4), "-i", "in.png", "--scale", "1,2,3").err


def test_top_prints_a_classifiers_answer(cli):
    np.save("x.npy", np.log([[2, 5, 3], [7, 1, 2]])[..., None, None])
    Path("labels.txt").write_bytes("\ufeffcat\r\ncafé au lait \r\ndog\r\n\r\n".encode())
    arguments = "run", identity("n", 3, 1, 1), "x.npy", "--top", 2, "--labels", "labels.txt"
    [result] = cli(*arguments, "--json").json["results"]
    assert [[entry["label"] for entry in item] for item in result["top"]] == [["café au lait", "dog"], ["cat", "dog"]]
    assert cli(*arguments).out.splitlines()[3].split(None, 3) == ["1", "1.609", "50.0%", "café au lait"]
    assert "never overwritten" in cli(*arguments[:-1], Path("labels.txt").rename("l.npy"), "-o", "l.npy").err


def test_top_refuses_a_picture_and_labels_that_do_not_match(cli):
    np.save("picture.npy", randn(1, 3, 4, 4))
    assert "one score for each class" in cli("run", identity(1, 3, 4, 4), "picture.npy", "--top", 1).err
    np.save("x.npy", randn(1, 3))
    Path("labels.txt").write_text("background\ncat\nfox\ndog")
    status, _, err = cli("run", identity(1, 3), "x.npy", "--top", 1, "--labels", "labels.txt")
    assert status == 2 and "4 lines" in err and "3 classes" in err


def test_compare_against_the_float_model_says_what_it_cost(cli):
    onnx.save(parsed("g (float[1, 64] x) => (y) { [layer] y = Neg (x) }"), "float.onnx")
    rough = parsed("g (float[1, 64] x) => (y) <float k = {-1.01}> { y = Mul (x, k) }")
    status, out, err = cli("compare", rough, "--against", "float.onnx", "--plot", "plot.png")
    assert status == 0 and "signal to noise 40.0 dB" in out and "stays for 1 of 1" in out and "noise" in err
    strict = cli("compare", rough, "--against", "float.onnx", "--tolerance", 0.001, "--json")
    assert strict.status == 1 and strict.json["worst"]["name"] == "layer"


def test_profile_says_when_no_data_values_cost_winograd(cli):
    x = randn(1, 32, 48, 48)
    model = node_model("Conv", x, randn(32, 32, 3, 3))
    np.save("clean.npy", x)
    x[..., 5, 5] = np.nan
    np.save("holes.npy", x)
    clean = cli("profile", model, "-i", "clean.npy", "--runs", 1, "--json").json
    assert clean["without_winograd"] == "" and "winograd" in clean["layers"][0]["algorithm"]
    out = cli("profile", model, "-i", "holes.npy", "--runs", 1).out
    assert "without Winograd, since the input 'x' holds no-data values" in out and "winograd F" not in out


def test_a_step_that_the_optimizer_adds_is_listed_as_such(cli):
    chain, y = Chain(dtype=np.float32), "x"
    for _ in range(3):  # depthwise layers on a small map, which run with their channels last
        y = chain("Conv", chain("Conv", y, randn(96, 1, 3, 3), group=96, pads=[1] * 4), randn(96, 96, 1, 1))
    model, shape = chain.model({"x": randn(1, 96, 7, 7)}), ["--shape", "1,96,7,7"]
    layers = cli("profile", model, *shape, "--runs", 1, "--json").json["layers"]
    added = [layer["type"] for layer in layers if layer["added"]]
    assert [layer["name"] for layer in layers if not layer["added"]] == [f"conv{i}" for i in range(6)]
    assert all(layer["type"] == "Convolution" and layer["gflops"] for layer in layers if not layer["added"])
    status, out, err = cli("dump", model, *shape, "--plan")
    assert status == 0 and "unused" not in out
    assert ("of its own (Transpose)" in err) == bool(added)  # the layout is chosen for the CPU at hand
