"""The view of a node that converters and expansions work on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvdnn_layers.base import Array, Params
from cvdnn_onnx.importer.scope import Scope


@dataclass
class OnnxNode:
    """A converter takes the attributes that it understands, and may change `type` and `inputs`."""

    name: str
    type: str
    opset: int
    attributes: Params
    inputs: list[str]
    outputs: list[str]
    domain: str
    scope: Scope

    @property
    def constants(self) -> dict[str, Array]:
        return self.scope.constants

    def take(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.pop(attribute, default)

    def operand(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def constant(self, index: int) -> Array | None:
        """An operand's value, if it is stored. A layer that is built on it cannot be fed another."""
        self.scope.feedable.pop(self.operand(index), None)
        return self.constants.get(self.operand(index))

    def dtype(self, index: int) -> np.dtype | None:
        """An operand's type, if it is known at import."""
        kind = self.scope.dtypes.get(self.operand(index))
        return kind if isinstance(kind, np.dtype) else None

    def add_input(self, index: int, array: Array | Sequence[float]) -> None:
        """Store `array` as this operand: an old opset's attribute that has since become an input."""
        self.inputs += [""] * (index + 1 - len(self.inputs))
        name = self.scope.tensors.fresh(f"{self.name}:{index}")
        self.inputs[index] = name
        self.scope.store(name, np.asarray(array, order="C"))

    def shape(self, index: int) -> tuple[int | None, ...] | None:
        """An operand's shape, if it is stored, follows from stored ones, or is a graph input that declares one."""
        name = self.operand(index)
        if name in self.constants:
            return self.constants[name].shape
        if name in self.scope.derived:
            return self.scope.derived[name].shape
        shape = self.scope.inputs[name].shape if name in self.scope.inputs else None
        return None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)
