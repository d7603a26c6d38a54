"""What is known of a graph's tensors while it is imported."""

from __future__ import annotations

from collections import deque
from contextlib import suppress

from cvdnn_layers.base import FLOAT32, Array, TensorSpec
from cvdnn_layers.ops.sequences import Container, ValueType
from cvdnn_onnx.graph import Declared, UniqueNames
from cvdnn_onnx.importer import wiring
from cvdnn_onnx.importer.protos import pb, tensor_proto, type_code

MAX_READ = 64  # elements: a larger constant is no list of sizes or axes


def type_proto(kind: ValueType, shape: tuple[int | str | None, ...] | None = None) -> pb.TypeProto:
    proto = pb.TypeProto()
    if isinstance(kind, Container):
        getattr(proto, f"{kind.name}_type").elem_type.CopyFrom(type_proto(kind.element))
        return proto
    proto.tensor_type.elem_type = type_code(FLOAT32 if kind is None else kind)
    if shape is not None:
        sizes = [pb.TensorShapeProto.Dimension(dim_value=size if isinstance(size, int) else None) for size in shape]
        proto.tensor_type.shape.CopyFrom(pb.TensorShapeProto(dim=sizes))
    return proto


class Scope:
    """Of one graph: the model's, or a subgraph within the `outer` one."""

    def __init__(self, outer: Scope | None) -> None:
        self.outer = outer
        self.tensors = UniqueNames()
        self.inputs: dict[str, Declared] = {}
        self.constants: dict[str, Array] = {}
        self.feedable: dict[str, Declared] = outer.feedable if outer else {}
        self.derived: dict[str, TensorSpec] = {}  # what follows from constants alone, such as dequantized weights
        self.dtypes: dict[str, ValueType] = {}
        self.waiting: deque[tuple[pb.NodeProto, int]] = deque()  # for inference: standard nodes, and their versions
        self._inferred: dict[str, pb.TypeProto] = {}

    def store(self, name: str, array: Array) -> None:
        self.constants[name] = array
        self.dtypes[name] = array.dtype

    def type_of(self, name: str) -> pb.TypeProto:
        """With its shape, by ONNX's own inference. Few expansions need that, so it waits until one asks.

        It follows the nodes as they are inlined, and ignores the file's value_info, which may be stale.
        """
        while self.waiting:
            self._infer(*self.waiting.popleft())
        return self._known(name)

    def _known(self, name: str) -> pb.TypeProto:
        if name in self.constants:
            return type_proto(self.constants[name].dtype, self.constants[name].shape)
        shape = self.inputs[name].shape if name in self.inputs else None
        if self.outer and name in self.inputs and shape is None:
            return self.outer.type_of(name)
        return self._inferred.get(name) or type_proto(self.dtypes.get(name), shape)

    def _infer(self, node: pb.NodeProto, version: int) -> None:
        from onnx import defs, shape_inference

        types = {name: self._known(name) for name in wiring.reads(node)}
        stored = {name: self.constants[name] for name in node.input if name in self.constants}
        with suppress(Exception):  # ONNX has many ways to fail, and each only leaves a shape unknown
            data = {name: tensor_proto(array) for name, array in stored.items() if array.size <= MAX_READ}
            schema = defs.get_schema(node.op_type, version)
            for name, kind in shape_inference.infer_node_outputs(schema, node, types, data).items():
                if kind.tensor_type.HasField("shape"):
                    self._inferred.setdefault(name, kind)  # an op knows its result better than its expansion does
