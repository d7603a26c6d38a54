"""Several layers offered to a back end as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cvdnn_layers.base import FLOAT32, Layer, Shape, TensorSpec
from cvdnn_layers.expression import TRACER, Expression, Term
from cvdnn_layers.ops.elementwise import Elementwise

Member = tuple[Layer, tuple[int | None, ...]]


class Fused(Layer):
    """Elementwise layers with a single result, after an optional head such as a convolution.

    A member's operands index the inputs and then the members' results; the head's inputs come first.
    It has no reference of its own: where a back end declines it, the planner runs its parts.
    """

    type = "Fused"

    def __init__(self, members: Sequence[Member]) -> None:
        self.params, self.members = {}, tuple(members)
        first = members[0][0]
        self.head = None if isinstance(first, Elementwise) else first
        self.value_inputs = [i for i in first.value_inputs if i < len(members[0][1])]
        self.signature = tuple((layer.signature, operands) for layer, operands in members)

    def specs(self, inputs: Sequence[Any]) -> list[Any]:
        """The specs of the inputs, and then of each member's result."""
        specs = list(inputs)
        for layer, operands in self.members:
            specs.append(layer.infer(*[None if i is None else specs[i] for i in operands])[0])
        return specs

    def infer(self, *inputs: Any) -> list[TensorSpec]:
        return self.specs(inputs)[-1:]


class Epilogue(NamedTuple):
    """What is left to do with a head's result, which is input 0 of the expression, before it is stored.

    Input i + 1 is `operands[i]`: the index of one of the layer's inputs, and the shape to view it in,
    which has the output's rank and broadcasts to the output.
    """

    expression: Expression = (("input", 0),)
    operands: tuple[tuple[int, Shape], ...] = ()

    def after_adding(self, index: int, shape: Shape) -> Epilogue:
        """The same, with one more operand that is first added to the head's result: a bias."""
        start = (("input", 0), ("input", len(self.operands) + 1), ("add", 0, 1))
        moved = [2 if term == ("input", 0) else 3 + i for i, term in enumerate(self.expression)]
        rest = [t if t[0] in ("input", "constant") else (t[0], *[moved[i] for i in t[1:]]) for t in self.expression]
        return Epilogue(start + tuple(rest) if len(rest) > 1 else start, (*self.operands, (index, shape)))


class Split(NamedTuple):
    head: Any  # a Layer; None if there is nothing but the epilogue
    inputs: Sequence[Any]  # the head's
    epilogue: Epilogue


def split(layer: Layer, inputs: Sequence[Any], output: TensorSpec) -> Split | None:
    """Any layer as a head and an epilogue. None if it has an epilogue that one float32 pass cannot compute."""
    if isinstance(layer, Elementwise):
        layer = Fused([(layer, tuple(i if spec else None for i, spec in enumerate(inputs)))])
    if not isinstance(layer, Fused):
        return Split(layer, inputs, Epilogue())
    specs, members, head = layer.specs(inputs), layer.members, layer.head
    if any(spec.dtype != FLOAT32 for spec in specs[len(inputs) :]) or head and specs[len(inputs)].shape != output.shape:
        return None
    results = [Term("input", 0)] if head else []
    operands: dict[tuple[int, Shape], Term] = {}
    for member, indices in members[len(results) :]:
        assert isinstance(member, Elementwise)
        shapes = iter(member.aligned([specs[i].shape for i in indices if i is not None]))
        terms: list[Term | None] = []
        for i in indices:
            if i is None:
                terms.append(None)
                continue
            shape = next(shapes)
            if specs[i].dtype != FLOAT32 or (i >= len(inputs) and shape != specs[i].shape):
                return None
            key = i, (1,) * (output.rank - len(shape)) + shape
            known = results[i - len(inputs)] if i >= len(inputs) else operands.get(key)
            terms.append(known or operands.setdefault(key, Term("input", len(operands) + 1)))
        results.append(member.formula(TRACER, *terms))
    return Split(head, inputs[: len(members[0][1])] if head else (), Epilogue(results[-1].flatten(), tuple(operands)))
