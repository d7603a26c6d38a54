"""One Net among threads, forks, signals and workers, and models that ask for too much."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import cvdnn_onnx
from cvdnn_layers.base import Layer
from cvdnn_onnx import error, getLimits, readNetFromONNX, setLimits
from models import assert_close, graph_model, needs_onnxruntime, node_model, randn, run_onnxruntime


def any_size(nodes, x, stored):
    model = graph_model(nodes, {"x": x}, stored)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    return model


def chain(length, op, *operands, **attributes):
    names = ["x", *map(str, range(1, length)), "y"]
    return [helper.make_node(op, [x, *operands], [y], **attributes) for x, y in zip(names, names[1:])]


BLOBS = [randn(1, 8, 20 + 9 * i, 61 - 7 * i) for i in range(6)]
MODEL = any_size(
    [
        helper.make_node("Conv", ["x", "down"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("ConvTranspose", ["b", "up"], ["y"], strides=[2, 2]),
    ],
    BLOBS[0],
    {"down": randn(16, 8, 3, 3), "up": randn(16, 4, 4, 4)},
)


def assert_all_right(results):
    for x, y in zip(BLOBS, results, strict=True):
        assert_close(y, run_onnxruntime(MODEL, {"x": x})[0])


def script(function):
    """Start one of this module's functions in a new interpreter."""
    command = [sys.executable, "-c", f"import {__name__}; {__name__}.{function.__name__}()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=Path(__file__).parent, env=environment, start_new_session=True, **pipes)


def finish(process):
    try:
        output, errors = process.communicate(timeout=120)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode == 0, errors
    return output, errors


@pytest.fixture(autouse=True)
def settings():
    limits, threads = getLimits(), cvdnn_onnx.getNumThreads()
    cvdnn_onnx.setNumThreads(2)
    yield
    setLimits(**limits)
    cvdnn_onnx.setNumThreads(threads)


def test_four_threads_on_a_fresh_net():
    net, start = readNetFromONNX(MODEL), threading.Barrier(4)

    def work(seed):
        start.wait()
        order = np.random.default_rng(seed).permutation(len(BLOBS))
        return [y for _, y in sorted((i, net.forward(BLOBS[i])) for i in order)]

    with ThreadPoolExecutor(4) as pool:
        for results in list(pool.map(work, range(24))):
            assert_all_right(results)


def fork_while_another_thread_runs():
    cvdnn_onnx.setNumThreads(2)
    net, done = readNetFromONNX(MODEL), threading.Event()
    expected = [net.forward(x) for x in BLOBS]

    def keep_planning_and_running():
        while not done.is_set():
            for width in range(30, 60):
                net.forward(randn(1, 8, 64, width))

    (busy := threading.Thread(target=keep_planning_and_running, daemon=True)).start()
    for _ in range(8):
        if (child := os.fork()) == 0:
            os._exit(not all(np.array_equal(net.forward(x), y) for x, y in zip(BLOBS, expected)))
        assert os.waitpid(child, 0)[1] == 0
    done.set()
    busy.join()
    assert_all_right(expected)


@pytest.mark.skipif(os.name == "nt", reason="needs fork")
@needs_onnxruntime
def test_a_forked_child_uses_its_parents_net():
    finish(script(fork_while_another_thread_runs))


def interrupted_forward():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    cvdnn_onnx.setNumThreads(2)
    small, large = randn(1, 64, 4, 4), randn(1, 64, 160, 160)
    identity = np.pad(np.eye(64, dtype=np.float32)[..., None, None], [(0, 0), (0, 0), (4, 4), (4, 4)])
    short, net = (
        readNetFromONNX(any_size(chain(length, "Conv", "w", pads=[4] * 4), small, {"w": identity}))
        for length in (1, 5000)
    )
    short.forward(large)  # compiles the kernels
    try:
        print("running", flush=True)
        net.forward(large)  # 85 TFLOP: minutes on any two cores
    except KeyboardInterrupt:
        assert_close(net.forward(small), small)
        print("interrupted")


@pytest.mark.skipif(os.name == "nt", reason="one process cannot send another SIGINT")
def test_ctrl_c_ends_a_long_forward_and_the_net_still_works():
    process = script(interrupted_forward)
    assert process.stdout.readline() == "running\n"
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    assert finish(process) == ("interrupted\n", "")


@pytest.mark.parametrize("backwards", [False, True])
def test_five_thousand_nodes(backwards):
    nodes, x = chain(5000, "Add", "one"), np.float32([[1, 2, 3]])
    net = readNetFromONNX(any_size(nodes[::-1] if backwards else nodes, x, {"one": np.float32(1)}))
    np.testing.assert_array_equal(net.forward(x), x + 5000)


def test_multiprocessing():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_all_right(pool.map(readNetFromONNX(MODEL).forward, BLOBS))


def test_a_dask_cluster():
    distributed, net = pytest.importorskip("dask.distributed"), readNetFromONNX(MODEL)
    with distributed.Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        assert_all_right(client.gather(client.map(net.forward, BLOBS)))

        client.run(cvdnn_onnx.setNumThreads, 1)
        shipped = client.scatter(net, broadcast=True)
        assert_all_right(client.gather([client.submit(cvdnn_onnx.Net.forward, shipped, x) for x in BLOBS]))
        with pytest.raises(error, match="channels"):
            client.submit(cvdnn_onnx.Net.forward, shipped, randn(1, 5, 9, 9)).result()


X = randn(1, 1, 2, 2)
HUGE = np.int64([1, 1, 1 << 20, 1 << 20])


@pytest.mark.parametrize(
    "model",
    [
        node_model("Tile", X, HUGE),
        node_model("Resize", X, None, None, HUGE),
        node_model("Pad", X, np.int64([0, 0, 0, 0, *HUGE])),
        node_model("ConvTranspose", X, X, strides=HUGE[2:].tolist()),
        graph_model(
            [helper.make_node("ConstantOfShape", ["shape"], ["c"], "node"), helper.make_node("Add", ["x", "c"], ["y"])],
            {"x": X},
            {"shape": HUGE},
        ),
    ],
    ids=lambda model: model.graph.node[0].op_type,
)
def test_terabytes_are_refused(model):
    with pytest.raises(error, match="'node'.*limit"):
        readNetFromONNX(model).forward(X)


def test_more_than_the_machine_has_is_refused_even_without_limits():
    setLimits(tensor_bytes=1 << 60, plan_bytes=1 << 60)
    with pytest.raises(error, match="out of memory"):
        readNetFromONNX(node_model("Tile", X.astype(float), HUGE * [1, 1, 128, 128])).forward(X)


@pytest.mark.parametrize("limit", ["tensor_bytes", "plan_bytes"])
def test_a_limit_can_be_lowered_and_raised_again(limit):
    net, defaults = readNetFromONNX(MODEL), getLimits()
    setLimits(**{limit: 1e4})
    assert getLimits() == defaults | {limit: 10_000}
    with pytest.raises(error, match="limit is 10,000"):
        net.forward(BLOBS[0])
    setLimits(**defaults)
    assert_all_right(map(net.forward, BLOBS))


def test_folded_constants_count_towards_the_plans_limit():
    nodes = [helper.make_node("Expand", ["one", "shape"], ["x"]), *chain(20, "Add", "one")]
    setLimits(plan_bytes=40_000)
    with pytest.raises(error, match="limit is 40,000"):
        readNetFromONNX(graph_model(nodes, {}, {"one": np.float32(1), "shape": [2000]})).forward()


def test_many_large_constants_are_refused_before_any_is_made(monkeypatch):
    nodes = [helper.make_node("Expand", ["one", "shape"], ["x"]), *chain(200, "Add", "one")]
    model = graph_model(nodes, {}, {"one": np.float32(1), "shape": [2**31]})
    monkeypatch.setattr(Layer, "evaluate", lambda *_: pytest.fail("a constant of 8 GiB was about to be made"))
    with pytest.raises(error, match="constants reach .* limit"):
        readNetFromONNX(model).forward()


def test_nesting_is_limited():
    node = helper.make_node("Neg", ["x"], ["y0"])
    for depth in range(1, 6):
        deeper, shallow = (
            graph_model([inner], {}, outputs=inner.output).graph
            for inner in (node, helper.make_node("Abs", ["x"], [f"other{depth}"]))
        )
        node = helper.make_node("If", ["yes"], [f"y{depth}"], then_branch=deeper, else_branch=shallow)
    model = graph_model([node], {"x": X}, {"yes": True}, node.output)
    np.testing.assert_array_equal(readNetFromONNX(model).forward(X), -X)
    setLimits(nesting=3)
    with pytest.raises(error, match="limit"):
        readNetFromONNX(model)


@pytest.mark.parametrize(
    ("name", "value"),
    [("nesting", 10_000), ("bytes", 1), *[("plan_bytes", value) for value in (0, -1, 1.5, "1G", None, True, np.nan)]],
)
def test_a_bad_limit_changes_nothing(name, value):
    before = getLimits()
    with pytest.raises(error, match=name):
        setLimits(tensor_bytes=1000, **{name: value})
    assert getLimits() == before
