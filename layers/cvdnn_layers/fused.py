"""Several layers offered to a back end as one."""

from __future__ import annotations

import operator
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
        self._latest: tuple[Sequence[Any], TensorSpec, Epilogue | None] | None = None

    def infer(self, *inputs: Any) -> list[TensorSpec]:
        return [self.analyse(inputs)[0]]

    def analyse(self, inputs: Sequence[Any]) -> tuple[TensorSpec, Epilogue | None]:
        """The result's spec and the epilogue. The planner asks twice running, so the latest answer is kept."""
        if not (latest := self._latest) or not all(map(operator.is_, inputs, latest[0])):
            made = [self.head.infer(*inputs[: len(self.members[0][1])])[0]] if self.head else []
            self._latest = latest = inputs, *_analyse(self.members[len(made) :], inputs, made)
        return latest[1:]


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

    def viewed(self, reshape: Callable[[Shape], Shape]) -> Epilogue:
        """The same, for a head that sees its output in another shape."""
        return Epilogue(self.expression, tuple([(i, reshape(shape)) for i, shape in self.operands]))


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
        head, (_, epilogue) = layer.head, layer.analyse(inputs)
        return epilogue and Split(head, inputs[: len(layer.members[0][1])] if head else (), epilogue)
    if isinstance(layer, Elementwise):
        _, epilogue = _analyse(((layer, tuple([i if x else None for i, x in enumerate(inputs)])),), inputs, [])
        return epilogue and Split(None, (), epilogue)
    return Split(layer, inputs, Epilogue())


def _analyse(
    members: tuple[Member, ...], inputs: Sequence[Any], made: list[TensorSpec]
) -> tuple[TensorSpec, Epilogue | None]:
    """Broadcasting cares only which sizes are equal or 1, so with the sizes renumbered one trace serves them all."""
    sizes, axes, given = [0, 1], [0, 0], (*inputs, *made)

    def number(size: int, axis: int) -> int:
        for i, (known, at) in enumerate(zip(sizes, axes)):
            # A recording should not hang on whether a height happens to equal a width.
            if (type(size) is type(known) is int or at in (0, axis)) and size == known:
                return i
        sizes.append(size)
        axes.append(axis)
        return len(sizes) - 1

    pattern = [spec and (tuple(map(number, spec.shape, range(-spec.rank, 0))), spec.dtype) for spec in given]
    output, epilogue = _trace(members, len(inputs), *pattern)

    def restored(shape: Shape) -> Shape:
        return tuple(map(sizes.__getitem__, shape))

    return TensorSpec(restored(output.shape), output.dtype), epilogue and epilogue.viewed(restored)


@lru_cache(4096)
def _trace(members: tuple[Member, ...], inputs: int, *pattern: Any) -> tuple[TensorSpec, Epilogue | None]:
    specs = [own and TensorSpec(*own) for own in pattern]
    terms = dict.fromkeys(range(inputs, len(specs)), Term("input", 0))  # the head's result, and then each member's
    for layer, indices in members:
        specs.append(layer.infer(*[i if i is None else specs[i] for i in indices])[0])
    output, operands = specs[-1], dict[tuple[int, Shape], Term]()
    if output.dtype != FLOAT32 or any(specs[i].shape != output.shape for i in terms):
        return output, None
    for result, (layer, indices) in enumerate(members, len(pattern)):
        assert isinstance(layer, Elementwise)
        given, arguments = [i for i in indices if i is not None], []
        for i, shape in zip(given, layer.aligned([specs[i].shape for i in given])):
            if specs[i].dtype != FLOAT32 or (i in terms and shape != specs[i].shape):
                return output, None
            key = i, (1,) * (output.rank - len(shape)) + shape
            arguments.append(terms.get(i) or operands.setdefault(key, Term("input", len(operands) + 1)))
        terms[result] = layer.formula(TRACER, *[i if i is None else arguments.pop(0) for i in indices])
    return output, Epilogue(terms[len(specs) - 1].flatten(), tuple(operands))
