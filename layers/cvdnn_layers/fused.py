"""Several layers offered to a back end as one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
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


class Standardize(Layer):
    """(x - mean) / sqrt(variance + epsilon) over some axes: a layer normalization that the file spells out."""

    type = "Standardize"
    axes: Shape
    epsilon: float
    takes_epilogue = True

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec(x.shape, x.dtype)]


class Epilogue(NamedTuple):
    """What is left to do with a head's result, which is input 0 of the expression, before it is stored.

    Input i + 1 is `operands[i]`: the index of one of the layer's inputs, and the shape to view it in,
    which has the output's rank and broadcasts to the output.
    """

    expression: Expression = (("input", 0),)
    operands: tuple[tuple[int, Shape], ...] = ()

    def after(self, formula: Callable[..., Any], *operands: tuple[int, Shape], constants: Any = ()) -> Epilogue:
        """The same, applied to `formula(m, result, *operands, *constants)` in place of the head's result."""
        expression = _preceded(self.expression, len(self.operands), formula, len(operands), constants)
        return Epilogue(expression, self.operands + operands)

    def after_adding(self, index: int, shape: Shape) -> Epilogue:
        """The same, with a bias first added to the head's result."""
        return self.after(_biased, (index, shape))


def _biased(m: Any, result: Any, bias: Any) -> Any:
    return result + bias


@lru_cache(1024)
def _preceded(
    expression: Expression, known: int, formula: Callable[..., Any], added: int, constants: Any
) -> Expression:
    inputs = [Term("input", i) for i in range(1 + known + added)]
    inputs[0] = formula(TRACER, inputs[0], *inputs[1 + known :], *constants)
    terms: list[Any] = []
    for primitive, *operands in expression:
        leaf = inputs[operands[0]] if primitive == "input" else operands[0]
        terms.append(leaf if primitive in ("input", "constant") else Term(primitive, *[terms[i] for i in operands]))
    return terms[-1].flatten()


class Split(NamedTuple):
    head: Any  # a Layer; None if there is nothing but the epilogue
    inputs: Sequence[Any]  # the head's
    epilogue: Epilogue


def split(layer: Layer, inputs: Sequence[Any], output: TensorSpec) -> Split | None:
    """Any layer as a head and an epilogue. None if it has an epilogue that one float32 pass cannot compute."""
    if isinstance(layer, Fused):
        specs, members, head = layer.specs(inputs), layer.members, layer.head
    elif isinstance(layer, Elementwise):
        specs, members, head = (
            [*inputs, output],
            ((layer, tuple([i if x else None for i, x in enumerate(inputs)])),),
            None,
        )
    else:
        return Split(layer, inputs, Epilogue())
    made, rank = len(inputs), output.rank
    if output.dtype != FLOAT32 or head and specs[made].shape != output.shape:
        return None
    operands: dict[tuple[int, Shape], int] = {}
    chain = []
    for member, indices in members[bool(head) :]:
        assert isinstance(member, Elementwise)
        given = [i for i in indices if i is not None]
        sources = []  # an input of the expression, or ~i for member i's result
        for i, shape in zip(given, member.aligned([specs[i].shape for i in given])):
            if specs[i].dtype != FLOAT32 or (i >= made and shape != specs[i].shape):
                return None
            sources.append(
                ~(i - made)
                if i >= made
                else operands.setdefault((i, (1,) * (rank - len(shape)) + shape), len(operands) + 1)
            )
        chain.append((member, indices, tuple(sources)))
    epilogue = Epilogue(_traced(bool(head), tuple(chain)), tuple(operands))
    return Split(head, inputs[: len(members[0][1])] if head else (), epilogue)


@lru_cache(1024)
def _traced(has_head: bool, chain: tuple[tuple[Elementwise, tuple[int | None, ...], Shape], ...]) -> Expression:
    results = [Term("input", 0)] if has_head else []
    for member, indices, sources in chain:
        terms = (results[~source] if source < 0 else Term("input", source) for source in sources)
        results.append(member.formula(TRACER, *[i if i is None else next(terms) for i in indices]))
    return results[-1].flatten()
