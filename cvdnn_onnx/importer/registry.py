"""Converters, by op and opset, and the view of a node that they work on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cvdnn_layers.base import Array, Params
from cvdnn_onnx.graph import Declared


@dataclass
class OnnxNode:
    """A converter takes the attributes that it understands, and may change `type` and `inputs`."""

    name: str
    type: str
    opset: int
    attributes: dict[str, Any]
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Array]
    declared: Mapping[str, Declared]

    def take(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.pop(attribute, default)

    def shape(self, index: int) -> tuple[int | None, ...] | None:
        """An operand's shape, if it is stored or is a graph input that declares one."""
        name = self.inputs[index] if index < len(self.inputs) else ""
        if name in self.constants:
            return self.constants[name].shape
        shape = self.declared[name].shape if name in self.declared else None
        return None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)


Converter = Callable[[OnnxNode], Params]
CONVERTERS: dict[str, dict[int, Converter]] = defaultdict(dict)


def converter(*ops: str, since: int = 1) -> Callable[[Converter], Converter]:
    """Register a converter for these ops, from opset `since` until a later one takes over."""

    def add(function: Converter) -> Converter:
        for op in ops:
            CONVERTERS[op][since] = function
        return function

    return add


def find(op: str, opset: int) -> Converter | None:
    versions = [since for since in CONVERTERS.get(op, ()) if since <= opset]
    return CONVERTERS[op][max(versions)] if versions else None


@converter("Add", "Mul", "Relu")
def as_written(node: OnnxNode) -> Params:
    """The attributes are the parameters. The layer refuses any that it does not know."""
    return {name: node.take(name) for name in list(node.attributes)}
