"""Gathering, scattering and selecting."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from models import randn
from one_node import assert_like_onnxruntime, assert_refused, floats, ints, run

X = randn(3, 4, 5)


@pytest.mark.parametrize(
    ("op", "stored", "attributes"),
    [
        ("Gather", [np.int32(-1)], {"axis": -2}),
        ("Gather", [ints()], {"axis": 1}),
        ("Gather", [ints([0, -5], [4, 4])], {"axis": 2}),
        ("GatherElements", [ints([[0, -1, 3]], [[2, 2, -4]])], {"axis": 1}),
        ("GatherND", [ints(-1, 2, 0)], {}),
        ("GatherND", [ints([[0], [-1]], [[1], [1]], [[3], [2]])], {"batch_dims": 1}),
        ("Scatter", [ints([[0, -1]]), floats([[8, 9]])], {"axis": 2, "opset": 10}),
        ("ScatterElements", [ints([[1, -4]]), floats([[8, 9]])], {"axis": -1, "reduction": "mul"}),
        ("ScatterND", [ints([0, 1], [0, -3]), randn(2, 5)], {"reduction": "add"}),
        ("ScatterND", [ints([0, 1, 2], [0, 1, 2]), floats(9, 8)], {"reduction": "max", "opset": 18}),
        ("ScatterND", [np.zeros((0, 3), np.int64), floats()], {}),
        ("Trilu", [], {}),
        ("Trilu", [np.int64(-1)], {"upper": 0}),
        ("Trilu", [np.int64(2**40)], {"upper": 0}),
    ],
)
def test_like_onnxruntime(op, stored, attributes):
    assert_like_onnxruntime(op, X, *stored, **attributes)


def test_a_scatter_without_coordinates_updates_everything():
    y = run("ScatterND", floats(1, 2), np.zeros((2, 0), np.int64), floats([10, 20], [100, 200]), reduction="add")
    assert_array_equal(y, [111, 222])


def test_the_mean_of_large_integers_does_not_overflow():
    y = run("ScatterElements", ints(2**63 - 1, -2), ints(0, 1), ints(2**63 - 3, -3), reduction="mean")
    assert_array_equal(y, [2**63 - 2, -3])


def test_nonzero():
    assert_array_equal(run("NonZero", floats([0, np.nan], [-0.0, 2])), [[0, 1], [1, 1]])
    assert run("NonZero", np.zeros((2, 3), bool)).shape == (2, 0)


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_among_many_boxes(centred):
    boxes, scores = abs(randn(2, 900, 4)), randn(2, 3, 900)
    assert_like_onnxruntime("NonMaxSuppression", boxes, scores, ints(30), floats(0.3), center_point_box=centred)
    assert_like_onnxruntime("NonMaxSuppression", boxes, scores, ints(2**40), None, floats(1), center_point_box=centred)
    assert_like_onnxruntime("NonMaxSuppression", boxes, scores, ints(900), floats(0.8), center_point_box=centred)
    assert run("NonMaxSuppression", boxes, scores).shape == (0, 3)


@pytest.mark.parametrize(
    ("message", "op", "stored", "attributes"),
    [
        ("index 3 is out of range", "Gather", [ints(3)], {}),
        ("index -4 is out of range", "Gather", [ints(-4)], {}),
        ("axis 3 is out of range", "Gather", [ints(0)], {"axis": 3}),
        ("index 4 is out of range", "GatherElements", [ints([[4]])], {"axis": 1}),
        ("must fit in the data", "GatherElements", [np.zeros((4, 1, 1), np.int64)], {"axis": 1}),
        ("index 5 is out of range for an axis of size 5", "GatherND", [ints(0, 0, 5)], {}),
        ("1 to 3 coordinates", "GatherND", [ints(0, 0, 0, 0)], {}),
        ("share 1 batch axes", "GatherND", [ints([0], [0])], {"batch_dims": 1}),
        ("index 3 is out of range", "ScatterND", [ints([3]), X[:1]], {}),
        ("the updates have shape", "ScatterND", [ints([0]), X[0]], {}),
        ("reduction is 'or'", "ScatterND", [ints([0]), X[:1]], {"reduction": "or"}),
        ("the boxes have shape", "NonMaxSuppression", [X], {}),
    ],
)
def test_refusals(message, op, stored, attributes):
    assert_refused(message, op, X, *stored, **attributes)
