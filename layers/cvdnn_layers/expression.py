"""Elementwise formulas as plain data.

A formula is written once, against a namespace `m`. Given NUMPY it computes; given TRACER it leaves
an expression, which each back end turns into its own code.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cvdnn_layers.base import Array

# Terms in order, the result last: ("input", index), ("constant", value), or a primitive and its earlier terms.
Expression = tuple[tuple[Any, ...], ...]


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, np.ravel(x).astype(np.float64).data), x.dtype, x.size).reshape(np.shape(x))


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _method(primitive: str, swapped: bool = False) -> Callable[..., Term]:
    return lambda *operands: Term(primitive, *(operands[::-1] if swapped else operands))


class Term:
    """A value met while tracing."""

    __add__, __radd__ = _method("add"), _method("add", swapped=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", swapped=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", swapped=True)
    __truediv__, __rtruediv__ = _method("truediv"), _method("truediv", swapped=True)
    __lt__, __gt__ = _method("lt"), _method("lt", swapped=True)
    __neg__ = _method("neg")

    def __init__(self, primitive: str, *operands: Any) -> None:
        self.primitive = primitive
        self.operands = operands

    def flatten(self) -> Expression:
        terms: dict[tuple[Any, ...], int] = {}
        seen: dict[Term, int] = {}

        def visit(value: Term | float) -> int:
            if not isinstance(value, Term):
                return terms.setdefault(("constant", float(value)), len(terms))
            if value not in seen:
                operands = value.operands if value.primitive == "input" else [visit(x) for x in value.operands]
                seen[value] = terms.setdefault((value.primitive, *operands), len(terms))
            return seen[value]

        visit(self)
        return tuple(terms)


def as_type(x: Values, dtype: np.dtype) -> Term:
    """What a tensor of this type would hold of it. Only a kernel knows this primitive."""
    return Term(f"as_{dtype.name}", x)


Values = Array | Term  # what a formula takes and gives


class Primitives(NamedTuple):
    """What a formula may call, besides + - * / and <. maximum and minimum pass a NaN on."""

    abs: Callable[..., Values] = np.abs
    sqrt: Callable[..., Values] = np.sqrt
    exp: Callable[..., Values] = np.exp
    tanh: Callable[..., Values] = np.tanh
    floor: Callable[..., Values] = np.floor
    ceil: Callable[..., Values] = np.ceil
    maximum: Callable[..., Values] = np.maximum
    minimum: Callable[..., Values] = np.minimum
    where: Callable[..., Values] = np.where
    erf: Callable[..., Values] = _erf
    sigmoid: Callable[..., Values] = sigmoid
    rint: Callable[..., Values] = np.rint
    log: Callable[..., Values] = np.log
    sin: Callable[..., Values] = np.sin
    cos: Callable[..., Values] = np.cos
    atan: Callable[..., Values] = np.arctan
    power: Callable[..., Values] = np.power
    equal: Callable[..., Values] = np.equal


NUMPY = Primitives()
TRACER = Primitives(*[partial(Term, name) for name in Primitives._fields])
