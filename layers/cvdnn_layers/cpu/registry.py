"""What a lowering is given, and how it says which layers it is for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer, Shape, TensorSpec
from cvdnn_layers.cpu.tensors import NamedStep, Tensor, Way
from cvdnn_layers.expression import Expression, Term
from cvdnn_layers.fused import Epilogue
from cvdnn_layers.layout import Layout
from cvdnn_layers.lowering import Declined, PlanOptions

L = TypeVar("L", bound=Layer, covariant=True)
Lowered = TypeVar("Lowered", bound=Layer)


class BoundEpilogue(NamedTuple):
    """An Epilogue with its tensors. Input 0 of the expression is the head's result, and the operands follow.

    Each operand is viewed in a shape that has the output's rank, and broadcasts to the output.
    """

    expression: Expression = Epilogue().expression
    operands: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, epilogue: Epilogue, inputs: Sequence[Tensor | None]) -> BoundEpilogue:
        operands = []
        for index, shape in epilogue.operands:
            tensor = inputs[index]
            assert tensor
            operands.append(tensor.reshaped(shape))
        return cls(epilogue.expression, tuple(operands))

    def viewed(self, reshape: Callable[[Shape], Sequence[int]]) -> BoundEpilogue:
        """The same, for a head that sees its output in another shape."""
        return BoundEpilogue(self.expression, tuple([x.reshaped(reshape(x.shape)) for x in self.operands]))


NO_EPILOGUE = BoundEpilogue()


@lru_cache(1024)
def _preceded(
    expression: Expression, known: int, formula: Callable[..., Term], added: int, constants: tuple[float, ...]
) -> Expression:
    """The expression has `known` operands, and the formula's are `added` after them."""
    result, *operands = [Term("input", i) for i in range(1 + known + added)]
    inputs = [formula(result, *constants, *operands[known:]), *operands]
    terms: list[Term] = []
    for primitive, *arguments in expression:
        if primitive == "input":
            terms.append(inputs[arguments[0]])
        elif primitive == "constant":
            terms.append(arguments[0])
        else:
            terms.append(Term(primitive, *[terms[i] for i in arguments]))
    return terms[-1].flatten()


class Work(NamedTuple, Generic[L]):
    """A layer to lower, and the elementwise layers that are fused after it. No tensor is empty."""

    layer: L
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    epilogue: BoundEpilogue
    options: PlanOptions
    layout: Layout = Layout()  # only lowerings that channels_last/relaid.py calls meet another. Shapes are as maps lie.

    def input(self, index: int = 0) -> Tensor:
        tensor = self.inputs[index]
        assert tensor
        return tensor

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def optional_output(self, index: int) -> Tensor | None:
        return self.outputs[index] if index < len(self.outputs) else None

    @property
    def given(self) -> list[Tensor]:
        """The inputs that are not omitted."""
        return [tensor for tensor in self.inputs if tensor]

    @property
    def specs(self) -> list[TensorSpec | None]:
        """The inputs, as the layer's own methods take them."""
        return [tensor.spec if tensor else None for tensor in self.inputs]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def after(self, formula: Callable[..., Term], *operands: Tensor, constants: tuple[float, ...] = ()) -> Work[L]:
        """With the epilogue applied to `formula(result, *constants, *operands)`, in place of the head's result."""
        expression, known = self.epilogue
        expression = _preceded(expression, len(known), formula, len(operands), constants)
        return self._replace(epilogue=BoundEpilogue(expression, known + operands))

    def nested(
        self, lowering: Lower[Lowered], layer: Lowered, inputs: Sequence[Tensor], output: Tensor
    ) -> Sequence[NamedStep]:
        """The steps of another layer, in plain float32."""
        return lowering(Work(layer, inputs, [output], NO_EPILOGUE, PlanOptions(self.options.threads))).steps


Lower = Callable[[Work[Lowered]], Way]  # or else it raises Declined
Types = Collection[np.dtype] | None
LOWERINGS: dict[type[Layer], tuple[Lower[Any], Types]] = {}


def lowers(*classes: type[Lowered], dtypes: Types = (FLOAT32,)) -> Callable[[Lower[Lowered]], Lower[Lowered]]:
    """Register a lowering for exactly these classes: a subclass may compute something else.

    `dtypes` are those that the layer's data may have. None leaves that to the lowering.
    """

    def add(function: Lower[Lowered]) -> Lower[Lowered]:
        LOWERINGS.update(dict.fromkeys(classes, (function, dtypes)))
        return function

    return add


def lowered(work: Work[Layer]) -> Way:
    """By the lowering that is registered for its layer."""
    layer = work.layer
    if type(layer) not in LOWERINGS:
        raise Declined(f"{layer.type} has no native kernel")
    function, dtypes = LOWERINGS[type(layer)]
    data = [x for position, x in enumerate(work.inputs) if x and position not in layer.value_inputs]
    if any([0 in x.shape for x in (*data, *work.outputs)]):
        raise Declined("a tensor is empty")
    for x in data:
        if dtypes is not None and x.dtype not in dtypes:
            raise Declined(f"its kernel takes no {x.dtype}")
    return function(work)
