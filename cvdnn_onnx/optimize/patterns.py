"""Formulas to look for in a graph, written as they read.

    x, epsilon = Wildcard(), Number()
    root = op.Sqrt(x * x + epsilon)

This finds a Sqrt of `x * x + 1e-5` or of `1e-5 + x * x`, and `match.tensor(x)` is its name. A pattern that is used
twice stands for one tensor. `a | b` is either, and `...` stands for any further operands.

A near miss says why, to the logger `cvdnn_onnx.optimize` at the level DEBUG:

    node 'norm' (Div) is no standardization: 'shifted' comes from Sub, and not from Add
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import EllipsisType
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from cvdnn_layers.base import LAYERS, Layer
from cvdnn_layers.ops.elementwise import TakesAxis
from cvdnn_onnx.graph import Graph, Node

LOGGER = logging.getLogger("cvdnn_onnx.optimize")
NEAR = 2  # nodes that must have matched for a miss to be worth telling
# The op that gives the same result when two operands change places.
_SWAPPED = {op: op for op in ("Add", "Mul", "Max", "Min", "Equal", "And", "Or")}
_SWAPPED |= {"Less": "Greater", "Greater": "Less"}

Formula: TypeAlias = "Pattern | float"  # a number stands for a stored one of that value
Result = TypeVar("Result")
Kind = TypeVar("Kind", bound=Layer)


class Miss(Exception):
    """Why a rule does not apply, though its formula matched."""


class Match(NamedTuple):
    """The tensors that patterns stand for, so far."""

    graph: Graph
    tensors: Mapping[Pattern, str]
    nodes: Sequence[Node]  # those that make them, as far as the formula spells them out
    misses: list[tuple[int, str]]  # shared by all attempts: how many nodes had matched, and what then did not

    def tensor(self, pattern: Pattern) -> str:
        return self.tensors[pattern]

    def node(self, pattern: Pattern) -> Node:
        return self.graph.makers[self.tensors[pattern]]

    def layer(self, pattern: Pattern, kind: type[Kind]) -> Kind:
        layer = self.node(pattern).layer
        assert isinstance(layer, kind)
        return layer

    def number(self, pattern: Number) -> float:
        return self.graph.constants[self.tensors[pattern]].item()

    def missed(self, reason: str) -> None:
        self.misses.append((len(self.nodes), reason))


def _operator(op: str) -> Callable[[Pattern, Formula], Pattern]:
    return lambda left, right: Made(op, left, right)


class Pattern:
    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __pow__ = _operator("Pow")
    __lt__ = _operator("Less")
    __gt__ = _operator("Greater")

    def __rtruediv__(self, left: float) -> Pattern:
        return Made("Div", left, self)

    def __or__(self, other: Pattern) -> Pattern:
        return Either(self, other)

    def matches(self, tensor: str, match: Match) -> Iterator[Match]:
        """Every way to extend the match so that this stands for the tensor."""
        if self not in match.tensors:
            yield from self.extend(tensor, match._replace(tensors={**match.tensors, self: tensor}))
        elif match.tensors[self] == tensor:
            yield match
        else:
            match.missed(f"it reads {tensor!r} where it should read {match.tensors[self]!r} again")

    def extend(self, tensor: str, match: Match) -> Iterator[Match]:
        raise NotImplementedError


class Wildcard(Pattern):
    """Any tensor."""

    def extend(self, tensor: str, match: Match) -> Iterator[Match]:
        if tensor:
            yield match
        else:
            match.missed("an operand is omitted")


class Number(Pattern):
    """One stored number, of at most this rank. If `value` is given, it must lie within `tolerance` of that."""

    def __init__(self, value: float | None = None, tolerance: float = 0, rank: int = 0) -> None:
        self.value = value
        self.tolerance = tolerance
        self.rank = rank

    def extend(self, tensor: str, match: Match) -> Iterator[Match]:
        stored = match.graph.constants.get(tensor)
        if stored is None or stored.size != 1 or stored.ndim > self.rank or stored.dtype.hasobject:
            match.missed(f"{tensor!r} is not one stored number")
        elif self.value in (None, stored.item()) or abs(stored.item() - self.value) <= self.tolerance:
            yield match
        else:
            match.missed(f"{tensor!r} is {stored.item()}, and not {self.value}")


class Either(Pattern):
    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices

    def extend(self, tensor: str, match: Match) -> Iterator[Match]:
        for choice in self.choices:
            yield from choice.matches(tensor, match)


class Made(Pattern):
    """The first result of a node of this type, or of any layer of this class."""

    def __init__(self, kind: str | type[Layer], *operands: Formula | EllipsisType) -> None:
        self.kind = kind
        self.takes_more = ... in operands
        self.operands = [x if isinstance(x, Pattern) else Number(x) for x in operands if x is not ...]

    def extend(self, tensor: str, match: Match) -> Iterator[Match]:
        node = match.graph.makers.get(tensor)
        orders = self._operand_orders(node) if node and node.outputs[0] == tensor else []
        if not node or not orders:
            wanted = self.kind if isinstance(self.kind, str) else self.kind.__name__
            match.missed(f"{tensor!r} comes from {node.type if node else 'no node'}, and not from {wanted}")
        elif isinstance(node.layer, TakesAxis) and node.layer.axis is not None:
            match.missed(f"{node.label} broadcasts along an axis of its own")
        elif len(node.inputs) < len(self.operands) or (len(node.inputs) > len(self.operands) and not self.takes_more):
            match.missed(f"{node.label} has {len(node.inputs)} operands, and not {len(self.operands)}")
        else:
            for inputs in orders:
                yield from _all_match(self.operands, inputs, match._replace(nodes=(*match.nodes, node)))

    def _operand_orders(self, node: Node) -> list[Sequence[str]]:
        """The ways to read the node as one of our kind."""
        if not isinstance(self.kind, str):
            return [node.inputs] if isinstance(node.layer, self.kind) else []
        if type(node.layer) is not LAYERS.get(node.type):  # a user's layer may go by any name
            return []
        orders: list[Sequence[str]] = []
        if node.type == self.kind:
            orders.append(node.inputs)
        if node.type == _SWAPPED.get(self.kind) and len(node.inputs) == 2:
            orders.append(node.inputs[::-1])
        return orders


def _all_match(patterns: Sequence[Pattern], tensors: Sequence[str], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for longer in patterns[0].matches(tensors[0], match):
        yield from _all_match(patterns[1:], tensors[1:], longer)


class _Ops:
    """`op.Sqrt(x)` is what a Sqrt node makes of `x`."""

    def __getattr__(self, layer_type: str) -> Callable[..., Pattern]:
        return partial(Made, layer_type)


op = _Ops()


def matches(formula: Pattern, tensor: str, graph: Graph) -> Iterator[Match]:
    """Every way in which the tensor is what the formula says."""
    return formula.matches(tensor, Match(graph, {}, (), []))


def _last_types(formula: Pattern) -> set[str]:
    """The types of the nodes in which it can end."""
    if isinstance(formula, Either):
        return set().union(*map(_last_types, formula.choices))
    assert isinstance(formula, Made) and isinstance(formula.kind, str)
    return {formula.kind, _SWAPPED.get(formula.kind, formula.kind)}


class RewriteRule(Generic[Result]):
    """A formula, and what to make of a match. `build` raises Miss if a further condition fails."""

    def __init__(self, name: str, formula: Pattern, build: Callable[[Match], Result]) -> None:
        self.name = name
        self.formula = formula
        self.build = build
        self._last_types = _last_types(formula)

    def apply(self, node: Node, graph: Graph) -> Result | None:
        """None unless the formula ends in this node."""
        if node.type not in self._last_types or not node.outputs:
            return None
        start = Match(graph, {}, (), [])
        for match in self.formula.matches(node.outputs[0], start):
            try:
                return self.build(match)
            except Miss as reason:
                match.missed(str(reason))
        matched, why = max(start.misses, key=lambda miss: miss[0])
        if matched >= NEAR:
            LOGGER.debug("%s is no %s: %s", node.label, self.name, why)
        return None
