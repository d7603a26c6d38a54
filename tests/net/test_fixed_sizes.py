"""A model whose Reshapes hold its declared size warns of a blob that they scramble, and of no other."""

import warnings

import pytest
from onnx import parser

import cvdnn_onnx as dnn
from models import randn


def net_of(*steps, declared="1,4,4,6"):
    """A chain, in which a list is a Reshape's stored shape. The other steps read `{x}` and make `{y}`."""
    names = ["x", *(f"t{i}" for i in range(1, len(steps))), "y"]
    steps = [
        s if isinstance(s, str) else f"{{y}}s = Constant <value_ints = {s}> () {{y}} = Reshape({{x}}, {{y}}s)"
        for s in steps
    ]  # noqa: E501
    body = " ".join(step.format(x=x, y=y) for step, x, y in zip(steps, names, names[1:]))
    return dnn.readNetFromONNX(
        parser.parse_model(f'<opset_import: ["": 18]> g (float[{declared}] x) => (y) {{ {body} }}')
    )


TOKENS = [0, 0, -1], "{y} = Transpose <perm = [0, 2, 1]> ({x})", "{y} = Softmax({x})"
AS_THE_INPUT = "{y}t = Transpose <perm = [0, 2, 1]> ({x}) {y}s = Shape(x) {y} = Reshape({y}t, {y}s)"


@pytest.mark.parametrize(
    "steps, shape",
    [
        ([[1, 1, 2, 2, 4, 6]], (1, 4, 6, 4)),
        ([[1, 2, 2, -1, 6]], (1, 4, 4, 12)),
        ([[1, -1, 6]], (2, 4, 4, 6)),  # the batch goes into the rows
        ([[-1, 96]], (1, 4, 8, 6)),  # the rows go into the batch
        ([*TOKENS, [1, 4, 6, 4]], (1, 4, 6, 4)),
        ([*TOKENS, [0, -1, 6, 4]], (1, 4, 6, 8)),
        (["{y} = Flatten({x})", [1, 4, 4, 6]], (1, 4, 3, 8)),
    ],
)
def test_a_scrambled_blob_gets_one_warning(steps, shape):
    net = net_of(*steps)
    with warnings.catch_warnings(action="error"):
        net.forward(randn(1, 4, 4, 6))
        net.setInputShape("x", shape)
        with pytest.warns(UserWarning, match=r"\(Reshape\) seems to hold .* 'x' declares, \(1, 4, 4, 6\)") as caught:
            net.forward(randn(*shape))
        assert caught[0].filename == __file__
        net.forward(randn(*shape))


@pytest.mark.parametrize(
    "steps, shape",
    [
        ([[1, 4, -1]], (1, 4, 6, 4)),
        ([[1, -1]], (1, 4, 9, 9)),
        ([[-1, 2, 2, 4, 6]], (3, 4, 4, 6)),
        ([[-1, 96]], (5, 4, 4, 6)),
        ([[0, 2, -1], "{y}s = Shape(x) {y} = Reshape({x}, {y}s)"], (2, 4, 6, 4)),  # a group norm
        ([*TOKENS, [0, 0, 2, 2], [0, 0, 4], AS_THE_INPUT], (2, 4, 6, 4)),  # heads
        ([*TOKENS, [0, -1, 6, 4]], (1, 4, 7, 6)),
    ],
)
def test_a_blob_that_the_model_really_takes_gets_none(steps, shape):
    with warnings.catch_warnings(action="error"):
        net_of(*steps).forward(randn(*shape))


def test_a_dynamic_batch_does_not_hide_a_fixed_picture():
    with pytest.warns(UserWarning, match=r"declares, \(3, 4, 4, 6\)"):
        net_of([0, 2, 2, 4, 6], declared="n,4,4,6").forward(randn(3, 4, 6, 4))
