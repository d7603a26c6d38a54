"""MatMul, Gemm and Einsum."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from models import assert_close, randn
from one_node import assert_like_onnxruntime, assert_refused, ints, run


@pytest.mark.parametrize("a", [(4,), (3, 4), (0, 4), (2, 1, 3, 4)])
@pytest.mark.parametrize("b", [(4,), (4, 5), (6, 4, 5)])
def test_matmul_broadcasts(a, b):
    assert_close(run("MatMul", randn(*a), randn(*b, seed=1)), np.asarray(randn(*a) @ randn(*b, seed=1)))


def test_an_empty_sum_is_zero():
    assert_array_equal(run("MatMul", randn(2, 0), randn(0, 3)), np.zeros((2, 3)))


@pytest.mark.parametrize("c", [(), (5,), (4, 1), (4, 5)])
def test_gemm(c):
    assert_like_onnxruntime("Gemm", randn(3, 4), randn(5, 3), randn(*c), transA=1, transB=1, alpha=0.5, beta=-2.0)
    old = run("Gemm", randn(4, 3), randn(3, 5), randn(*c), broadcast=1, opset=6)
    assert_close(old, randn(4, 3) @ randn(3, 5) + randn(*c))


def test_integer_products_are_exact():
    assert run("Gemm", ints([2**60]), ints([3]), ints(1)).item() == 3 * 2**60 + 1


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid, bhjd -> bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...i", [(3, 2, 3)]),
        ("aB", [(2, 3)]),
        (",i,i->", [(), (3,), (3,)]),
        ("ij,ij->j", [(3, 4), (1, 4)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [randn(*shape, seed=i) for i, shape in enumerate(shapes)]
    assert_close(run("Einsum", *operands, equation=equation), np.asarray(np.einsum(equation, *operands)))


def test_einsum_sums_over_an_ellipsis_that_the_result_lacks():
    assert_close(run("Einsum", randn(2, 3, 4), equation="...i->i"), randn(2, 3, 4).sum((0, 1)))


@pytest.mark.parametrize(
    ("message", "op", "stored", "attributes"),
    [
        ("columns", "MatMul", [randn(3, 4)], {}),
        ("columns", "Gemm", [randn(4, 5)], {"transB": 1}),
        ("C has shape", "Gemm", [randn(4, 5), randn(2, 1, 5)], {}),
        ("must look like", "Einsum", [], {"equation": "i.j"}),
        ("distinct", "Einsum", [], {"equation": "ij->k"}),
        ("1 operands", "Einsum", [], {"equation": "ij,jk"}),
        ("does not fit", "Einsum", [], {"equation": "ijk"}),
        ("does not fit", "Einsum", [], {"equation": "i"}),
        ("does not fit", "Einsum", [], {"equation": "ii"}),
    ],
)
def test_refusals(message, op, stored, attributes):
    assert_refused(message, op, randn(3, 4), *stored, **attributes)
