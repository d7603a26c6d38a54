"""The shapes of inner tensors, by ONNX's own inference. Few expansions need them, so it waits until one asks."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from cvdnn_layers.base import FLOAT32, Array
from cvdnn_layers.ops.sequences import Container, ValueType
from cvdnn_onnx.graph import Declared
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


class Inference:
    """Of one graph. It follows the nodes as they are inlined, and ignores the file's value_info, which may be stale."""

    def __init__(
        self,
        constants: Mapping[str, Array],
        inputs: Mapping[str, Declared],
        dtypes: Mapping[str, ValueType],
        outer: Inference | None,
    ) -> None:
        self._constants, self._inputs, self._dtypes, self._outer = constants, inputs, dtypes, outer
        self._found: dict[str, pb.TypeProto] = {}
        self.waiting: deque[tuple[pb.NodeProto, int]] = deque()  # standard nodes, each with its op's version

    def type_of(self, name: str) -> pb.TypeProto:
        while self.waiting:
            self._infer(*self.waiting.popleft())
        return self._known(name)

    def _known(self, name: str) -> pb.TypeProto:
        if name in self._constants:
            return type_proto(self._constants[name].dtype, self._constants[name].shape)
        shape = self._inputs[name].shape if name in self._inputs else None
        if self._outer and name in self._inputs and shape is None:
            return self._outer.type_of(name)
        return self._found.get(name) or type_proto(self._dtypes.get(name), shape)

    def _infer(self, node: pb.NodeProto, version: int) -> None:
        from onnx import defs, shape_inference

        types = {name: self._known(name) for name in wiring.reads(node)}
        stored = {name: self._constants[name] for name in node.input if name in self._constants}
        with suppress(Exception):  # ONNX has many ways to fail, and each only leaves a shape unknown
            data = {name: tensor_proto(array) for name, array in stored.items() if array.size <= MAX_READ}
            found = shape_inference.infer_node_outputs(defs.get_schema(node.op_type, version), node, types, data)
            for name, kind in found.items():
                if kind.tensor_type.HasField("shape"):
                    self._found.setdefault(name, kind)  # an op knows its result better than its expansion does
