"""Winograd's minimal filtering along one axis, by Toom-Cook interpolation.

outputs = A @ ((G @ taps) * (B @ inputs)), at the points below and at infinity.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np

from cvdnn_layers.jit.ir import VECTOR, Kind, Value

_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5)
_BALANCED_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
Values = TypeVar("Values", Value, np.ndarray)  # an array of them


class Transform(NamedTuple):
    """F(tile, taps): `tile` outputs of a filter with `taps` taps. F(1, 1) is the direct algorithm."""

    tile: int = 1
    taps: int = 1
    dilation: int = 1
    balanced: bool = False  # six points that take a few more multiplications, and halve the noise of 16 bits

    @property
    def points(self) -> int:
        return self.tile + self.taps - 1

    @property
    def fraction_bits(self) -> int | None:
        """F(2, 3) halves its weights, and all else about it is whole. Larger ones take thirds: None."""
        if self.points > 4:
            return None
        return 1 if self.points == 4 else 0


@cache
def matrices(transform: Transform) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, G and B."""
    points = np.array(_BALANCED_POINTS if transform.balanced else _POINTS[: transform.points - 1])

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [np.delete(points, i) for i in range(len(points))]
    scales = np.array([*(np.prod(point - rest) for point, rest in zip(points, others)), 1])
    roots = [np.atleast_1d(np.poly(rest))[::-1] for rest in (*others, points)]
    b = np.array([np.pad(row, (0, transform.points - len(row))) for row in roots])
    return powers(transform.tile).T, powers(transform.taps) / scales[:, None], b


@cache
def noise_gain(transform: Transform) -> float:
    """The variance that rounding the points adds to an output, over what rounding the inputs would.

    It is 11 for F(4, 3), and 5 if that is balanced.
    """
    a, g, b = matrices(transform)
    return float((a**2 @ ((g**2).sum(1) * (b**2).sum(1))).mean() / transform.taps)


def weighted(coefficients: Sequence[float], values: Sequence[Values]) -> Values:
    # Starting from a coefficient of 1 leaves nothing but additions and FMAs.
    terms = [(float(c) if c % 1 else int(c), x) for c, x in zip(coefficients, values) if c]
    terms.sort(key=lambda term: term[0] != 1)
    total = terms[0][1] * terms[0][0]
    for coefficient, value in terms[1:]:
        total = total + value * coefficient
    return total


def _opposites(transform: Transform) -> range:
    """Each i for which points i and i + 1 differ only in sign: they share their even and odd halves."""
    return range(1, min(transform.points - 2, 4), 2)


def _viewed(values: Sequence[Value], kind: Kind) -> list[Value]:
    return [value.cast("bitcast", kind) for value in values]


def to_points(transform: Transform, inputs: Sequence[Value], kind: Kind = VECTOR) -> list[Value]:
    """`kind` is what the vectors' bits stand for."""
    _, _, b = matrices(transform)
    inputs = _viewed(inputs, kind)
    results = [weighted(row, inputs) for row in b]
    for i in _opposites(transform):
        common, differing = (b[i] + b[i + 1]) / 2, (b[i] - b[i + 1]) / 2
        if not (common * differing).any():
            even, odd = weighted(common, inputs), weighted(differing, inputs)
            results[i : i + 2] = even + odd, even - odd
    return _viewed(results, VECTOR)


def from_points(transform: Transform, products: Sequence[Value], kind: Kind = VECTOR) -> list[Value]:
    a = matrices(transform)[0].copy()
    products = _viewed(products, kind)
    for i in _opposites(transform):
        products[i : i + 2] = products[i] + products[i + 1], products[i] - products[i + 1]
        a[:, i], a[:, i + 1] = (a[:, i] + a[:, i + 1]) / 2, (a[:, i] - a[:, i + 1]) / 2
    return _viewed([weighted(row, products) for row in a], VECTOR)
