"""A quick round of the fuzzer, and proof that it can fail."""

import ctypes
import signal
from collections import Counter

import pytest

from cvdnn_onnx import Net
from fuzz.oracle import judge
from fuzz.runner import FAULTS, examine_sizes, run
from models import node_model, randn


def test_damaged_models_give_the_right_result_or_our_error():
    outcomes = list(run(range(150)))
    assert [outcome for outcome in outcomes if outcome[1] in FAULTS] == []
    counts = Counter(verdict for _, verdict, _ in outcomes)
    assert counts["matched"] > 40 and counts["refused"] > 40


def test_a_net_that_has_met_other_sizes_gives_the_bits_of_a_fresh_one():
    assert list(run(range(8), examine_sizes)) == [(case, "matched", "") for case in range(8)]


def misbehave(case):
    if case == 1:
        ctypes.string_at(0)
    if case == 2:
        signal.setitimer(signal.ITIMER_PROF, 0.01)
        while True:
            pass
    return "matched", ""


def test_a_crash_or_a_hang_is_pinned_to_its_case():
    assert list(run(range(4), misbehave)) == [
        (0, "matched", ""),
        (1, "crash", f"exit code {-signal.SIGSEGV}"),
        (2, "crash", "ran out of time"),
        (3, "matched", ""),
    ]


def test_a_slightly_wrong_result_is_a_fault(monkeypatch):
    x, forward = randn(2, 3), Net.forward
    case = node_model("Relu", x).SerializeToString(), {"x": x}
    assert judge(*case) == ("matched", "")
    monkeypatch.setattr(Net, "forward", lambda *arguments: [y * 1.001 for y in forward(*arguments)])
    with pytest.raises(AssertionError, match="differs"):
        judge(*case)
