"""Winograd's minimal filtering along one axis, by Toom-Cook interpolation.

outputs = A @ ((G @ taps) * (B @ inputs)), at the points below and at infinity.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5)


class Form(NamedTuple):
    """F(tile, taps): `tile` outputs of a filter with `taps` taps. F(1, 1) is the direct algorithm."""

    tile: int = 1
    taps: int = 1
    dilation: int = 1

    @property
    def points(self) -> int:
        return self.tile + self.taps - 1


@cache
def matrices(form: Form) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, G and B."""
    points = np.array(_POINTS[: form.points - 1])

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [np.delete(points, i) for i in range(len(points))]
    scales = np.array([*(np.prod(point - rest) for point, rest in zip(points, others)), 1])
    roots = [np.atleast_1d(np.poly(rest))[::-1] for rest in (*others, points)]
    b = np.array([np.pad(row, (0, form.points - len(row))) for row in roots])
    return powers(form.tile).T, powers(form.taps) / scales[:, None], b


def weighted(coefficients: Sequence[float], values: Sequence[Any]) -> Any:
    # Starting from a coefficient of 1 leaves nothing but additions and FMAs.
    terms = sorted(((float(c), x) for c, x in zip(coefficients, values) if c), key=lambda term: term[0] != 1)
    total = terms[0][1] * terms[0][0]
    for coefficient, value in terms[1:]:
        total = total + value * coefficient
    return total


def _opposites(form: Form) -> range:
    """Each i for which points i and i + 1 differ only in sign: they share their even and odd halves."""
    return range(1, min(form.points - 2, 4), 2)


def to_points(form: Form, inputs: Sequence[Any]) -> list[Any]:
    b = matrices(form)[2]
    results = [weighted(row, inputs) for row in b]
    for i in _opposites(form):
        common, differing = (b[i] + b[i + 1]) / 2, (b[i] - b[i + 1]) / 2
        if not (common * differing).any():
            even, odd = weighted(common, inputs), weighted(differing, inputs)
            results[i : i + 2] = even + odd, even - odd
    return results


def from_points(form: Form, products: Sequence[Any]) -> list[Any]:
    a, products = matrices(form)[0].copy(), list(products)
    for i in _opposites(form):
        products[i : i + 2] = products[i] + products[i + 1], products[i] - products[i + 1]
        a[:, i], a[:, i + 1] = (a[:, i] + a[:, i + 1]) / 2, (a[:, i] - a[:, i + 1]) / 2
    return [weighted(row, products) for row in a]
