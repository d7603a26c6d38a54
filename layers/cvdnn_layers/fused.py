"""Elementwise layers fused with each other and with a head, and the epilogue that they become."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from cvdnn_layers.base import Layer, Shape, TensorSpec
from cvdnn_layers.expression import Expression, Term, Values
from cvdnn_layers.lowering import Declined
from cvdnn_layers.ops.activations import PRelu
from cvdnn_layers.ops.elementwise import Elementwise, is_fusable
from cvdnn_layers.substitutes import Member

Specs = Sequence[TensorSpec | None]


class Fused(Layer):
    """Elementwise layers with a single result, after an optional head such as a convolution.

    A member's operands index the inputs and then the members' results; the head's inputs come first.
    It has no reference of its own: where a back end declines it, the planner runs its parts.
    """

    type = "Fused"

    def __init__(self, members: Sequence[Member]) -> None:
        first, first_operands = members[0]
        self.params = {}
        self.members = tuple(members)
        self.head = None if isinstance(first, Elementwise) else first
        self.head_inputs = len(first_operands) if self.head else 0
        self.value_inputs = [i for i in first.value_inputs if i < len(first_operands)]
        self.signature = tuple((layer.signature, operands) for layer, operands in members)

    def infer(self, *inputs: TensorSpec | None) -> list[TensorSpec]:
        return [self.analyse(inputs)[0]]

    def analyse(self, inputs: Specs) -> tuple[TensorSpec, Epilogue | str]:
        made = [self.head.infer(*inputs[: self.head_inputs])[0]] if self.head else []
        return analyse(self.members[len(made) :], inputs, made)


class Headless(Layer):
    """What stands for the head of elementwise layers that have none."""

    type = "Elementwise"


class Epilogue(NamedTuple):
    """What is left to do with a head's result, which is input 0 of the expression, before it is stored.

    Input i + 1 is `operands[i]`: the index of one of the layer's inputs, and the shape to view it in,
    which has the output's rank and broadcasts to the output.
    """

    expression: Expression = (("input", 0),)
    operands: tuple[tuple[int, Shape], ...] = ()

    def viewed(self, reshape: Callable[[Shape], Shape]) -> Epilogue:
        """The same, for a head that sees its output in another shape."""
        return Epilogue(self.expression, tuple([(i, reshape(shape)) for i, shape in self.operands]))


def split(layer: Layer, inputs: Specs) -> tuple[Layer, int, Epilogue]:
    """Any layer as a head, the number of inputs that are the head's, and an epilogue."""
    if is_fusable(layer):
        layer = Fused([(layer, tuple([i if x else None for i, x in enumerate(inputs)]))])
    if not isinstance(layer, Fused):
        return layer, len(inputs), Epilogue()
    _, epilogue = layer.analyse(inputs)
    if isinstance(epilogue, str):
        raise Declined(epilogue)
    return layer.head or Headless({}), layer.head_inputs, epilogue


def analyse(members: tuple[Member, ...], inputs: Specs, made: list[TensorSpec]) -> tuple[TensorSpec, Epilogue | str]:
    """The result's spec, and the epilogue or else why there is none.

    Broadcasting cares only which sizes are equal or 1, so with the sizes renumbered one trace serves them all.
    """
    given = *inputs, *made
    sizes = [0, 1]  # by their numbers
    axes = [0, 0]  # where each was first met, counted from the end; 0 is any
    # A flat slope of a PRelu goes with whichever axis it fits, so there every equality counts.
    slopes = [indices[1] for layer, indices in members if isinstance(layer, PRelu)]
    across = any([spec and spec.rank == 1 for i, spec in enumerate(given) if i in slopes])

    def number(size: int, axis: int) -> int:
        for i, (known, at) in enumerate(zip(sizes, axes)):
            # A recording should not hang on whether a height happens to equal a width.
            is_comparable = across or at in (0, axis) or (type(size) is int and type(known) is int)
            if is_comparable and size == known:
                return i
        sizes.append(size)
        axes.append(axis)
        return len(sizes) - 1

    pattern = [spec and TensorSpec(tuple(map(number, spec.shape, range(-spec.rank, 0))), spec.dtype) for spec in given]
    output, epilogue = _trace(members, len(inputs), *pattern)

    def restored(shape: Shape) -> Shape:
        return tuple(map(sizes.__getitem__, shape))

    spec = TensorSpec(restored(output.shape), output.dtype)
    return spec, epilogue if isinstance(epilogue, str) else epilogue.viewed(restored)


@lru_cache(4096)
def _trace(members: tuple[Member, ...], inputs: int, *pattern: TensorSpec | None) -> tuple[TensorSpec, Epilogue | str]:
    specs = {i: spec for i, spec in enumerate(pattern) if spec}
    # The head's result, and then each member's.
    terms: dict[int, Values] = dict.fromkeys(range(inputs, len(pattern)), Term("input", 0))
    for result, (layer, indices) in enumerate(members, len(pattern)):
        output = specs[result] = layer.infer(*[i if i is None else specs[i] for i in indices])[0]
    operands: dict[tuple[int, Shape], Term] = {}
    grows = "it broadcasts a fused layer's result"
    if any(specs[i].shape != output.shape for i in terms):  # the head's. A smaller member is just computed again.
        return output, grows
    for result, (layer, indices) in enumerate(members, len(pattern)):
        assert isinstance(layer, Elementwise)
        given = [i for i in indices if i is not None]
        dtype = layer.untraceable([specs[i].dtype for i in given], specs[result].dtype)
        if dtype is not None:
            return output, f"its kernel takes no {dtype}"
        arguments = []
        for i, shape in zip(given, layer.aligned([specs[i].shape for i in given])):
            if i in terms and shape != specs[i].shape:
                return output, grows
            key = i, (1,) * (output.rank - len(shape)) + shape
            arguments.append(terms[i] if i in terms else operands.setdefault(key, Term("input", len(operands) + 1)))
        terms[result] = layer.trace(specs[result].dtype, *[i if i is None else arguments.pop(0) for i in indices])
    last = terms[result]
    assert isinstance(last, Term)
    return output, Epilogue(last.flatten(), tuple(operands))
