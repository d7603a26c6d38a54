"""Reshaping, reordering, cutting, joining and padding."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cvdnn_layers.base import TensorSpec, create
from models import randn
from one_node import assert_like_onnxruntime, assert_refused, floats, ints, run, run_all

X = randn(2, 1, 4, 6)
MOST = 2**63 - 1


@pytest.mark.parametrize(
    ("op", "opset", "stored", "attributes", "expected"),
    [
        ("Reshape", 1, [], {"shape": [0, -1], "consumed_inputs": [0]}, X.reshape(2, 24)),
        ("Squeeze", 1, [], {"axes": [1]}, X[:, 0]),
        ("Squeeze", 11, [], {}, X[:, 0]),
        ("Unsqueeze", 11, [], {"axes": [-1, 0]}, X[None, ..., None]),
        ("Unsqueeze", 13, [np.int64(1)], {}, X[:, None]),
        ("Slice", 1, [], {"starts": [1], "ends": [-1], "axes": [3]}, X[..., 1:-1]),
        ("Slice", 9, [], {"starts": [1], "ends": [MOST]}, X[1:]),
        ("Concat", 1, [X], {}, np.concatenate([X, X], 1)),
        ("Tile", 1, [np.float32(2), np.float32(2)], {}, np.tile(X, (2, 1))),
        ("Pad", 1, [], {"paddings": [1] * 8}, np.pad(X, 1)),
        ("Pad", 2, [], {"pads": [1] * 8, "value": 1.5}, np.pad(X, 1, constant_values=1.5)),
    ],
)
def test_old_forms(op, opset, stored, attributes, expected):
    assert_array_equal(run(op, X, *stored, opset=opset, **attributes), expected, strict=True)


@pytest.mark.parametrize(
    ("stored", "attributes", "cuts"),
    [
        ([], {"opset": 2, "split": [1, 0, 5]}, [1, 1]),
        ([floats(1, 2, 3)], {"opset": 1}, [1, 3]),
        ([], {"opset": 13}, [2, 4]),
        ([], {"opset": 18, "num_outputs": 4}, [2, 4, 6]),
    ],
)
def test_split_at_every_opset(stored, attributes, cuts):
    parts = run_all("Split", X, *stored, axis=3, outputs=len(cuts) + 1, **attributes)
    for part, expected in zip(parts, np.split(X, cuts, 3), strict=True):
        assert_array_equal(part, expected, strict=True)


def test_slices_clamp_as_onnxruntime_does():
    rng, bounds = np.random.default_rng(0), [-MOST, -9, -6, -2, -1, 0, 1, 3, 6, 9]
    for _ in range(60):
        steps = rng.choice([-MOST, -2, -1, -1, 1, 1, 3, 99], 2)
        assert_like_onnxruntime("Slice", X, rng.choice(bounds, 2), rng.choice(bounds, 2), ints(-1, 2), steps)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pads_crop_first_and_may_be_longer_than_the_input(mode):
    y = run("Pad", X, ints(9, -1, 2, 0, 13, 3), None, ints(2, 3, 1), mode=mode, opset=19)
    assert_array_equal(y, np.pad(X[..., 1:], [(0, 0), (2, 3), (9, 0), (0, 13)], mode), strict=True)


def test_a_constant_pad_may_crop_past_the_far_end():
    assert_array_equal(run("Pad", floats(1, 2, 3), ints(-4, 3), np.float32(7)), [7, 7])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16, np.int64, np.float64])
def test_every_type_moves(dtype):
    x = abs(randn(2, 4, 2, 6) * 3).astype(np.uint8).astype(dtype)
    assert_array_equal(run("Transpose", x, perm=[3, 0, 2, 1]), x.transpose(3, 0, 2, 1), strict=True)
    assert_array_equal(run("Tile", x, ints(1, 2, 1, 3)), np.tile(x, (2, 1, 3)), strict=True)
    assert_array_equal(run("Pad", x, ints(*[1] * 8), dtype(1)), np.pad(x, 1, constant_values=1), strict=True)
    for mode in "DCR", "CRD":
        spread = run("DepthToSpace", x, blocksize=2, mode=mode)
        assert_array_equal(spread[:, 0, 1::2, ::2], x[:, 2], strict=True)
        assert_array_equal(create("SpaceToDepth", {"blocksize": 2, "mode": mode}).reference(spread), x)


def test_an_empty_batch_keeps_its_other_sizes():
    assert run("Reshape", X[:0], ints(0, -1)).shape == (0, 24)
    assert run("Reshape", X[:0], ints(-1, 24)).shape == (0, 24)
    assert run("Pad", X[:0], ints(0, 0, 1, 1, 0, 0, 1, 1), mode="reflect").shape == (0, 1, 6, 8)


@pytest.mark.parametrize(
    ("op", "params", "others", "expected"),
    [
        ("Transpose", {"perm": (1, 0, 2, 3)}, [], True),
        ("Transpose", {"perm": (0, 1, 3, 2)}, [], False),
        ("Slice", {}, [ints(0), ints(MOST)], True),
        ("Slice", {}, [ints(-1), ints(-MOST), ints(0), ints(-1)], False),
        ("Pad", {}, [ints(*[0] * 8)], True),
        ("Pad", {}, [ints(0, 0, 0, 1, 0, 0, 0, -1)], False),
        ("Expand", {}, [ints(1, 2, 1, 1, 6)], True),
        ("Resize", {}, [floats(), floats(1, 1, 1, 1)], True),
        ("Resize", {"mode": "linear"}, [floats(), floats(1, 1, 1, 1.1)], False),
    ],
)
def test_a_layer_is_a_view_just_when_it_keeps_the_bytes(op, params, others, expected):
    layer, specs = create(op, params), [TensorSpec.of(array) for array in (X, *others)]
    assert (
        layer.is_view(specs, layer.infer(*specs)) == expected == (layer.reference(X, *others).tobytes() == X.tobytes())
    )


@pytest.mark.parametrize(
    ("message", "op", "stored", "attributes"),
    [
        ("48 elements", "Reshape", [ints(5, -1)], {}),
        ("single -1", "Reshape", [ints(-1, -1)], {}),
        ("only 4 axes", "Reshape", [ints(2, 1, 4, 6, 0)], {}),
        ("48 elements", "Reshape", [ints(0, -1)], {"allowzero": 1}),
        ("at most 64", "Reshape", [ints(*[1] * 64, -1)], {}),
        ("limit", "Tile", [ints(0, 2**62, 1, 1)], {}),
        ("axis 5 is out of range", "Flatten", [], {"axis": 5}),
        ("size 1", "Squeeze", [ints(0)], {}),
        ("twice", "Unsqueeze", [ints(0, -6)], {}),
        (r"perm is \[0, 1, 1, 2\]", "Transpose", [], {"perm": [0, 1, 1, 2]}),
        ("do not broadcast", "Expand", [ints(5)], {}),
        ("negative", "Expand", [ints(-1, 1, 1)], {}),
        ("limit", "Expand", [ints(2**40, 1, 1)], {}),
        ("repeats", "Tile", [ints(1, 2)], {}),
        ("step cannot be 0", "Slice", [ints(0), ints(1), ints(0), ints(0)], {}),
        ("differ in length", "Slice", [ints(0, 0), ints(1)], {}),
        ("add up to the 2", "Split", [ints(1, 2)], {"outputs": 2}),
        ("4 equal parts", "Split", [], {"outputs": 4}),
        ("differ on axis 0 only", "Concat", [X[..., 1:]], {"axis": 0}),
        ("blocksize is 0", "DepthToSpace", [], {"blocksize": 0}),
        ("whole blocks", "DepthToSpace", [], {"blocksize": 2}),
        ("blocksize 4 divides", "SpaceToDepth", [], {"blocksize": 4}),
        ("need 8 values", "Pad", [ints(1, 1)], {}),
        ("cuts more", "Pad", [ints(0, 0, -3, 0, 0, 0, -2, 0)], {}),
        ("nothing to repeat", "Pad", [ints(0, 0, -4, 0, 0, 0, 1, 0)], {"mode": "edge"}),
        ("mode is 'mirror'", "Pad", [ints(*[0] * 8)], {"mode": "mirror"}),
    ],
)
def test_refusals(message, op, stored, attributes):
    assert_refused(message, op, X, *stored, **attributes)
