"""Elementwise formulas as plain data.

A formula is written once, against a namespace `m`. Given NUMPY it computes; given TRACER it leaves
an expression, which each back end turns into its own code.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from cvdnn_layers.base import Array

# Terms in order, the result last: ("input", index), ("constant", value), or a primitive and its earlier terms.
Expression = tuple[tuple[Any, ...], ...]


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, np.ravel(x).tolist()), np.float64).astype(x.dtype).reshape(np.shape(x))


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


# With + - * / and <, these are the primitives. maximum and minimum pass a NaN on.
_FUNCTIONS = {name: getattr(np, name) for name in "abs sqrt exp tanh floor ceil maximum minimum where".split()}
NUMPY = SimpleNamespace(**_FUNCTIONS, erf=_erf, sigmoid=_sigmoid)


class Term:
    """A value met while tracing."""

    def __init__(self, primitive: str, *operands: Any) -> None:
        self.primitive, self.operands = primitive, operands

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


def _method(primitive: str, swapped: bool = False) -> Callable[..., Term]:
    return lambda *operands: Term(primitive, *(operands[::-1] if swapped else operands))


for _name in ("add", "sub", "mul", "truediv"):
    setattr(Term, f"__{_name}__", _method(_name))
    setattr(Term, f"__r{_name}__", _method(_name, swapped=True))
for _name, _function in {"neg": _method("neg"), "lt": _method("lt"), "gt": _method("lt", swapped=True)}.items():
    setattr(Term, f"__{_name}__", _function)

TRACER = SimpleNamespace(**{name: partial(Term, name) for name in vars(NUMPY)})
