"""An expansion is a Python function, from which an ONNX function is written and then inlined like any other.

    @expansion(MICROSOFT)
    def QuickGelu(op, x, *, alpha=1.702):       # the op's name, its operands, and its attributes
        return op.Mul(x, op.Sigmoid(op.Mul(x, alpha)))

A tensor is its name, and an omitted one is "". A float takes the type of the first tensor beside it, and any other
number, list or array becomes a constant as it is.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from cvdnn_layers.base import Array, error
from cvdnn_onnx.importer.node import OnnxNode
from cvdnn_onnx.importer.protos import attribute_proto, pb

OPSET = 23  # in which the expansions are written
MICROSOFT = "com.microsoft"
END = 2**63 - 1  # of any axis, for Slice
# Options that we lack, which a file may still list as switched off.
_OFF = "channels_last do_rotary past_present_share_buffer rotary_embedding_dim training_mode weight_prepacked".split()

Value = str | float | Sequence[float] | Array
Expand = Callable[..., str | Sequence[str]]
Registered = TypeVar("Registered", bound=Expand)
EXPANSIONS: dict[tuple[str, str], Expand] = {}


def expansion(domain: str = "", *ops: str) -> Callable[[Registered], Registered]:
    """Register a function for these ops, or else for the op of its own name."""

    def add(expand: Registered) -> Registered:
        EXPANSIONS.update(((domain, op), expand) for op in ops or [expand.__name__])
        return expand

    return add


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
        outputs = [f"{op}{len(self._nodes)}" + f"_{index}" * (count > 1) for index in range(count)]
        given = [attribute_proto(name, value) for name, value in attributes.items() if value is not None]
        self._nodes.append(pb.NodeProto(op_type=op, input=inputs, output=outputs, attribute=given))
        return outputs

    def _constant(self, value: Value, like: str) -> str:
        name = self.Constant(value=np.asarray(value))
        return self.CastLike(name, like) if isinstance(value, float) else name

    def rank(self, operand: str) -> int | None:
        """Of one of the expanded node's own operands, if that can be told at import."""
        kind = self.node.scope.type_of(self.node.inputs[self._formals.index(operand)]).tensor_type
        return len(kind.shape.dim) if kind.HasField("shape") else None

    def function(self, expand: Expand) -> pb.FunctionProto:
        operands = [name and formal for name, formal in zip(self.node.inputs, self._formals)]
        attributes = {name: value for name, value in self.node.attributes.items() if name not in _OFF or value != 0}
        try:
            inspect.signature(expand).bind(self, *operands, **attributes)
        except TypeError as fault:
            found = f"{len(operands)} inputs and the attributes {sorted(attributes)}"
            raise error(f"this form, with {found}, is not supported: {fault}") from None
        results = expand(self, *operands, **attributes)
        outputs = [results] if isinstance(results, str) else results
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
