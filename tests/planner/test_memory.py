"""What a Net keeps: it follows the largest recent input, and not the number of sizes."""

import os
import time
import tracemalloc

import numpy as np
import pytest
from onnx import helper

import cvdnn_onnx as dnn
from cvdnn_layers import cgroups, threads
from cvdnn_layers.cpu.executor import workspace
from cvdnn_layers.recent import Recent
from cvdnn_onnx.net.explaining import explain
from models import graph_model, node_model, randn

MIB = 2**20


@pytest.fixture
def held():
    """The bytes that have been allocated since its first call, and are still held."""
    yield lambda: tracemalloc.get_traced_memory()[0] if tracemalloc.is_tracing() else tracemalloc.start() or 0
    tracemalloc.stop()


def test_a_cache_drops_what_was_used_longest_ago():
    cache = Recent(max_bytes=100)
    for key in "abcd":
        cache.put(key, key.upper(), 30)
    cache.get("a")
    cache.trim()
    assert cache.latest_first() == ["A", "D"]


@pytest.mark.parametrize(
    ("op", "stored", "attributes"),
    [
        ("Pad", [np.array([0, 0, 3] * 2)], {"mode": "reflect"}),
        ("Resize", [None, np.float32([1, 1, 2])], {"mode": "linear"}),
        ("AveragePool", [], {"kernel_shape": [3], "pads": [1, 1]}),
    ],
)
def test_a_plan_keeps_no_table_as_long_as_its_output(op, stored, attributes, held):
    net = dnn.readNetFromONNX(node_model(op, x := randn(1, 1, 500_000), *stored, **attributes))
    net.forward(x)
    held()
    for cut in range(1, 20):
        net.forward(x[..., cut:])
    assert held() < MIB


def test_the_size_in_constant_use_keeps_its_plan():
    net = dnn.readNetFromONNX(node_model("Relu", x := randn(1, 100)))
    net.forward(x)
    [first] = explain(net).schedules
    for length in range(1, 50):
        net.forward(randn(1, length))
        net.forward(x)
    assert explain(net).schedules[0] is first


def test_many_outputs_asked_for_in_turn_keep_their_plans():
    names = [f"y{i}" for i in range(30)]
    nodes = [helper.make_node("Neg", ["x"], [name]) for name in names]
    net, rounds = dnn.readNetFromONNX(graph_model(nodes, {"x": (x := randn(4))}, outputs=names)), []
    for name in names * 2:
        net.forward(x, name)
        rounds += explain(net).schedules
    assert all(first is second for first, second in zip(rounds, rounds[len(names) :]))


def two_softmaxes():
    nodes = [helper.make_node("Softmax", ["x"], ["t"]), helper.make_node("Softmax", ["t"], ["y"])]
    net = dnn.readNetFromONNX(graph_model(nodes, {"x": randn(1, 64)}))
    net.forward(randn(1, 64))
    return net


def test_a_huge_workspace_goes_once_only_small_inputs_come(held):
    net = two_softmaxes()
    held()
    net.forward(np.zeros((200_000, 64), np.float32))
    assert held() > 40 * MIB
    for _ in range(workspace.MAX_SMALL_PASSES):
        net.forward(randn(1, 64))
    assert held() < MIB


def test_a_huge_workspace_goes_when_the_net_is_idle(held, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_IDLE_SECONDS", 0.01)
    net = two_softmaxes()
    held()
    net.forward(np.zeros((200_000, 64), np.float32))
    assert any(held() < MIB or time.sleep(0.02) for _ in range(1000))


def test_only_the_result_of_folding_is_kept(held):
    steps = [helper.make_node("Neg", [f"w{i}"], [f"w{i + 1}"]) for i in range(6)]
    nodes = [*steps, helper.make_node("Add", ["x", "w6"], ["y"]), helper.make_node("Mul", ["x", "w6"], ["z"])]
    net = dnn.readNetFromONNX(graph_model(nodes, {"x": (x := randn(1))}, {"w0": randn(MIB)}, ["y", "z"]))
    dnn.readNetFromONNX(graph_model(nodes, {"x": x}, {"w0": randn(9999)}, ["y", "z"])).forward(x, [])  # compiles
    held()
    for name in "yz":
        net.forward(x, name)
    assert held() < 5 * MIB and tracemalloc.get_traced_memory()[1] < 13 * MIB


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, [1]),
        ("3:cpu,cpuacct:/elsewhere", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, [3]),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_containers_quota_limits_the_threads(membership, files, cores, tmp_path, monkeypatch):
    unlimited = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    assert threads.available() == min([unlimited, *cores])
