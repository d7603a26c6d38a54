"""An expansion is a Python function, from which an ONNX function is written and then inlined like any other.

    @expansion(MICROSOFT)
    def QuickGelu(op, x, *, alpha=1.702):       # the op's name, its operands, and its attributes
        return op.Mul(x, op.Sigmoid(op.Mul(x, alpha)))

A tensor is its name, and an omitted one is "". A float takes the type of the first tensor beside it, and any other
number, list or array becomes a constant as it is. forms.py says how the signature is read.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from cvdnn_layers.base import Array, error
from cvdnn_onnx.importer.expansions.forms import checked_attributes, checked_operands
from cvdnn_onnx.importer.node import OnnxNode
from cvdnn_onnx.importer.protos import attribute_proto, pb

OPSET = 23  # in which the expansions are written
MICROSOFT = "com.microsoft"
END = 2**63 - 1  # of any axis, for Slice
# Layers that are no op of ONNX, which expansions write in a domain of ours.
OUR_DOMAIN = "cvdnn_onnx"
OUR_LAYERS = ("AppendToCache", "CacheMask", "Erfc", "PaddingMask", "RotaryPositions", "TokenPositions")

Value = str | float | Sequence[float] | Array
Expand = Callable[..., str | Sequence[str]]
Registered = TypeVar("Registered", bound=Expand)


class Expansion(NamedTuple):
    expand: Expand
    applies: Callable[[OnnxNode], bool]  # other nodes of the op go to its layer


EXPANSIONS: dict[tuple[str, str], Expansion] = {}


def expansion(
    domain: str = "", *ops: str, when: Callable[[OnnxNode], bool] = lambda node: True
) -> Callable[[Registered], Registered]:
    """Register a function for these ops, or else for the op of its own name."""

    def add(expand: Registered) -> Registered:
        for op in ops or [expand.__name__]:
            EXPANSIONS[domain, op] = Expansion(expand, when)
        return expand

    return add


def find_expansion(node: OnnxNode) -> Expand | None:
    entry = EXPANSIONS.get((node.domain, node.type))
    return entry.expand if entry and entry.applies(node) else None


class Writer:
    """`op.Add(a, b)` writes a node and gives its result. `op.node` is the one that is being expanded."""

    def __init__(self, node: OnnxNode) -> None:
        self.node = node
        self._formals = [f"input{index}" for index in range(len(node.inputs))]
        self._nodes: list[pb.NodeProto] = []

    def __getattr__(self, op: str) -> Callable[..., str]:
        return partial(self.one, op)

    def one(self, op: str, /, *operands: Value, **attributes: Value | None) -> str:
        return self.several(1, op, *operands, **attributes)[0]

    def several(self, count: int, op: str, /, *operands: Value, **attributes: Value | None) -> list[str]:
        """Write a node with `count` outputs. An attribute that is None is left out."""
        like = next((x for x in operands if isinstance(x, str)), "")
        inputs = [x if isinstance(x, str) else self._constant(x, like) for x in operands]
        stem = f"{op}{len(self._nodes)}"
        outputs = [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]
        given = [attribute_proto(name, value) for name, value in attributes.items() if value is not None]
        domain = OUR_DOMAIN if op in OUR_LAYERS else ""
        self._nodes.append(pb.NodeProto(op_type=op, domain=domain, input=inputs, output=outputs, attribute=given))
        return outputs

    def _constant(self, value: Value, like: str) -> str:
        name = self.Constant(value=np.asarray(value))
        return self.CastLike(name, like) if isinstance(value, float) else name

    def known_shape(self, operand: str) -> list[int | None] | None:
        """Of one of the expanded node's own operands, as far as it can be told at import. Its sizes are only hints."""
        kind = self.node.scope.type_of(self.node.inputs[self._formals.index(operand)]).tensor_type
        return [size.dim_value or None for size in kind.shape.dim] if kind.HasField("shape") else None

    def rank(self, operand: str) -> int | None:
        shape = self.known_shape(operand)
        return None if shape is None else len(shape)

    def dtype(self, operand: str) -> np.dtype | None:
        return self.node.dtype(self._formals.index(operand)) if operand else None

    def size(self, x: str, axis: int) -> str:
        """The size of one axis, as a list of one."""
        return self.Shape(x, start=axis, end=axis + 1 or None)

    def function(self, expand: Expand) -> pb.FunctionProto:
        operands = [name and formal for name, formal in zip(self.node.inputs, self._formals)]
        results = expand(self, *checked_operands(expand, operands), **checked_attributes(expand, self.node.attributes))
        outputs = [results] if isinstance(results, str) else results
        for index, name in enumerate(self.node.outputs):
            if name and (index >= len(outputs) or not outputs[index]):
                raise error(f"its output {index} ({name!r}) is not supported")
        # Keep only what the node's outputs need: a norm that gives its statistics as well is slower.
        needed = {formal for formal, name in zip(outputs, self.node.outputs) if name}
        nodes = []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                node.output[:] = [name if name in needed else "" for name in node.output]
                needed.update(filter(None, node.input))
                nodes.append(node)
        opset = pb.OperatorSetIdProto(version=OPSET)
        return pb.FunctionProto(input=self._formals, output=outputs, node=nodes[::-1], opset_import=[opset])
