"""Running a graph from feeds and names, within what the process has."""

import os
import pickle
import signal
import threading

import numpy as np
import pytest
from onnx import parser

import cvdnn_onnx as dnn
from cvdnn_layers import cgroups
from cvdnn_onnx.limits import default_limits
from cvdnn_onnx.memory import available_bytes
from models import randn

MIB = 1 << 20


def net_of(graph):
    return dnn.readNetFromONNX(parser.parse_model(f'<opset_import: ["": 18, "my": 1]> g {graph}'))


def test_each_session_has_its_own_count_of_threads():
    usual = net_of("(float[n] x) => (y) { y = Exp(x) }").session
    sessions = [usual, usual.configured(threads=1), pickle.loads(pickle.dumps(usual.configured(threads=3)))]
    assert [session.options().threads for session in sessions] == [dnn.getNumThreads(), 1, 3]
    x = randn(200_000)
    results = [session.run({"x": x})[0] for session in 2 * sessions]
    assert all(np.array_equal(y, results[0]) for y in results)


def test_names_are_checked_and_a_repeated_one_gets_its_own_array():
    session = net_of("(float[n] x) => (y) { t = Neg(x) y = Abs(t) }").session
    first, inner, again = session.run({"x": [1]}, ("y", "t", "y"))
    assert (first, inner, again) == (1, -1, 1) and not np.shares_memory(first, again)
    with pytest.raises(dnn.error, match="no output 'z'"):
        session.run({"x": [1]}, ("z",))


def test_a_sequence_is_fed_as_a_list_also_after_pickling():
    net = pickle.loads(pickle.dumps(net_of("(seq(float[n]) x) => (y) { y = ConcatFromSequence <axis = 0> (x) }")))
    assert net.forward({"x": [np.float32([1]), np.float32([2, 3])]}).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 400 * MIB}),
        ("0::/a/b", {"a/memory.max": 400 * MIB, "a/b/memory.max": "max"}),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 400 * MIB, "memory/memory.limit_in_bytes": 2**63 - 4096}),
    ],
)
def test_the_default_limits_follow_a_containers_memory(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    limits = default_limits()
    assert (limits.tensor_bytes, limits.plan_bytes) == (200 * MIB, 300 * MIB)


def test_a_resource_limit_counts_too(monkeypatch):
    resource = pytest.importorskip("resource")
    assert 400 * MIB < available_bytes() <= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (400 * MIB, resource.RLIM_INFINITY))
    assert available_bytes() == 400 * MIB


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_enter_a_registered_layer_that_another_thread_was_in():
    parent = os.getpid()
    entered = threading.Event()
    forked = threading.Event()

    class Waiting:
        def __init__(self, params, blobs):
            pass

        def forward(self, inputs):
            if os.getpid() == parent:
                entered.set()
                forked.wait(60)
            return inputs

    dnn.registerLayer("Waiting", Waiting)
    try:
        net = net_of("(float[1] x) => (y) { y = my.Waiting(x) }")
    finally:
        dnn.unregisterLayer("Waiting")
    thread = threading.Thread(target=net.forward, args=([7],))
    thread.start()
    assert entered.wait(60)
    child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)  # ends a child that hangs
            os._exit(int(net.forward([7])[0]))
        finally:
            os._exit(1)
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
