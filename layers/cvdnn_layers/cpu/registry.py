"""What a lowering is given, and how it says which layers it is for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from cvdnn_layers.base import FLOAT32, Layer, TensorSpec
from cvdnn_layers.fused import Epilogue
from cvdnn_layers.lowering import Lowering, PlanOptions, Step

L = TypeVar("L", bound=Layer, covariant=True)
Lowered = TypeVar("Lowered", bound=Layer)


class Work(NamedTuple, Generic[L]):
    """A layer to lower, and the elementwise layers that are fused after it. No tensor is empty."""

    layer: L
    inputs: Sequence[TensorSpec | None]
    outputs: Sequence[TensorSpec]
    epilogue: Epilogue
    operands: Sequence[TensorSpec | None]  # the inputs, and then those that only the epilogue reads
    options: PlanOptions

    def input(self, index: int = 0) -> TensorSpec:
        spec = self.inputs[index]
        assert spec
        return spec

    def optional(self, index: int) -> TensorSpec | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def given(self) -> list[TensorSpec]:
        """The inputs that are not omitted."""
        return [spec for spec in self.inputs if spec]

    @property
    def output(self) -> TensorSpec:
        return self.outputs[0]

    # A step names a tensor by its number: the operands come first, then the outputs, and then the temporaries.

    def result(self, index: int = 0) -> int:
        return len(self.operands) + index

    def temporary(self, index: int = 0) -> int:
        return self.result(len(self.outputs) + index)

    def dtype(self, number: int) -> np.dtype:
        """Temporaries count as float32."""
        specs = *self.operands, *self.outputs
        return spec.dtype if number < len(specs) and (spec := specs[number]) else FLOAT32

    def nested(
        self,
        lowering: Lower[Lowered],
        layer: Lowered,
        inputs: Sequence[TensorSpec],
        output: TensorSpec,
        numbers: Sequence[int],
    ) -> list[Step]:
        """The steps of another layer, in plain float32. `numbers` are ours, for its inputs and its output."""
        found = lowering(Work(layer, inputs, [output], Epilogue(), inputs, PlanOptions(self.options.threads)))
        assert not found.temporaries
        return [step._replace(operands=tuple([numbers[i] for i in step.operands])) for step in found.steps]


Lower = Callable[[Work[Lowered]], Lowering]  # or else it raises Declined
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
