"""The recurrent ops and STFT."""

import numpy as np
import pytest

from models import assert_close, randn
from one_node import assert_all_close, assert_like_onnxruntime, assert_refused, run, run_all

STEPS, BATCH, HIDDEN = 5, 3, 4
X = randn(STEPS, BATCH, 2)


def operands(op, sides=1, lengths=None):
    """Everything after X that the op takes."""
    rows, state = {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * HIDDEN, randn(sides, BATCH, HIDDEN)
    shared = [randn(sides, rows, 2), randn(sides, rows, HIDDEN) / 2, randn(sides, 2 * rows), lengths, state]
    return [*shared, state / 3, randn(sides, 3 * HIDDEN)] if op == "LSTM" else shared


def usual(op):
    return {"hidden_size": HIDDEN, "outputs": 3 if op == "LSTM" else 2}


@pytest.mark.parametrize("lengths", [None, np.int32([5, 1, 3]), np.int32([0, 4, 2])])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
def test_directions_and_lengths(op, direction, lengths):
    stored = operands(op, 1 + (direction == "bidirectional"), lengths)
    assert_like_onnxruntime(op, X, *stored, direction=direction, **usual(op))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.4}),
        ("LSTM", {"clip": 0.4}),
        ("LSTM", {"input_forget": 1}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"], "activation_alpha": [0.3], "activation_beta": [0.4]}),
        ("LSTM", {"activations": ["Sigmoid", "LeakyRelu", "Elu"], "activation_alpha": [0.3, 0.7]}),
        ("RNN", {"activations": ["ScaledTanh"], "activation_alpha": [0.5], "activation_beta": [2.0]}),
    ],
)
def test_variants(op, attributes):
    assert_like_onnxruntime(op, X, *operands(op), **usual(op), **attributes)


def test_the_batch_may_come_first():
    stored, attributes = operands("LSTM", 2), {"direction": "bidirectional", **usual("LSTM")}
    y, h, c = run_all("LSTM", X, *stored, **attributes)
    stored[4:6] = [state.swapaxes(0, 1) for state in stored[4:6]]
    results = run_all("LSTM", X.swapaxes(0, 1), *stored, layout=1, **attributes)
    assert_all_close(results, [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


def test_the_first_opset():
    assert_close(run("GRU", X, *operands("GRU"), output_sequence=1, opset=1), run("GRU", X, *operands("GRU")))


def test_stft():
    signal, window, step = randn(2, 50, 1), randn(12), np.int64(5)
    assert_like_onnxruntime("STFT", signal, step, window)
    assert_like_onnxruntime("STFT", signal, step, None, np.int64(16), onesided=0)
    assert_close(run("STFT", signal[..., 0], step, window), run("STFT", signal, step, window))


def test_stft_of_a_complex_tone():
    phase = np.arange(8) * 2 * np.pi * 3 / 8
    expected = np.zeros((1, 1, 8, 2))
    expected[0, 0, 3, 0] = 8
    assert_close(run("STFT", np.stack([np.cos(phase), np.sin(phase)], -1)[None], np.int64(1), onesided=0), expected)


@pytest.mark.parametrize(
    ("message", "op", "stored", "attributes"),
    [
        ("W has shape", "LSTM", operands("GRU"), {}),
        ("W has shape", "GRU", operands("GRU"), {"direction": "bidirectional"}),
        ("hidden_size is 0", "GRU", operands("GRU"), {"hidden_size": 0}),
        ("sequence_lens is", "GRU", operands("GRU", lengths=np.int32([1, 6, 1])), {}),
        ("activation is 'Swish'", "RNN", operands("RNN"), {"activations": ["Swish"]}),
        ("each direction needs 2", "GRU", operands("GRU"), {"activations": ["Tanh"]}),
        ("complex signal", "STFT", [np.int64(1)], {}),
        ("frame_step is 0", "STFT", [np.int64(0)], {"onesided": 0}),
        ("frame_length is 4", "STFT", [np.int64(1), randn(4)], {"onesided": 0}),
        ("the window has shape", "STFT", [np.int64(1), randn(3), np.int64(2)], {"onesided": 0}),
    ],
)
def test_refusals(message, op, stored, attributes):
    assert_refused(message, op, X, *stored, **attributes)
