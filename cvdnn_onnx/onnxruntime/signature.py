"""A model's inputs, outputs and metadata, in onnxruntime's words."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cvdnn_onnx.graph import Graph
from cvdnn_onnx.importer.protos import numpy_type, pb
from cvdnn_onnx.onnxruntime.labels import labels_of_outputs

NO_VERSION = 2**63 - 1  # what onnxruntime reports for a model that states none
MAX_SHAPE_BYTES = 1024  # shape inference reads the values of no larger tensor
Size = int | str | None


@dataclass(frozen=True)
class NodeArg:
    """An input or output. `type` reads like "tensor(float)", and a size is a number, a name or None."""

    name: str
    type: str
    sizes: tuple[Size, ...]

    @property
    def shape(self) -> list[Any]:  # callers know which sizes are numbers
        """The sizes, in a list that the caller may change. It is empty if the rank is unknown."""
        return list(self.sizes)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    """What the file says of the model."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Signature:
    """It takes the weights out of the `proto`, and keeps the rest only if the outputs' sizes are left to inference."""

    def __init__(self, proto: pb.ModelProto, graph: Graph) -> None:
        self.input_types = {x.name: _copy(x.type) for x in proto.graph.input}
        self.inputs = [_described(name, self.input_types[name]) for name in graph.inputs]
        self.initializers = [_described(name, self.input_types[name]) for name in graph.feedable]
        self.labels = labels_of_outputs(proto.graph)
        self.metadata = ModelMetadata(
            proto.producer_name,
            proto.graph.name,
            proto.graph.doc_string,
            proto.domain,
            proto.doc_string,
            proto.model_version if proto.HasField("model_version") else NO_VERSION,
            dict(graph.metadata),
        )
        self._declared = [_described(y.name, y.type) for y in proto.graph.output]
        self._symbols = {size for x in (*self.inputs, *self._declared) for size in x.sizes if isinstance(size, str)}
        input_symbols = {size for x in self.inputs for size in x.sizes if isinstance(size, str)}
        is_settled = all(_is_settled(y, input_symbols) for y in self._declared)
        self._skeleton = b"" if is_settled else _without_weights(proto)

    @cached_property
    def outputs(self) -> list[NodeArg]:
        """As declared, and filled in by ONNX's shape inference. That is slow to import, so it waits to be asked."""
        if not self._skeleton:
            return self._declared
        import onnx.shape_inference

        try:
            inferred = onnx.shape_inference.infer_shapes(self._skeleton, data_prop=True)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return self._declared  # we run some models that ONNX finds fault with
        return [self._without_made_up_names(_described(y.name, y.type)) for y in inferred.graph.output]

    def _without_made_up_names(self, y: NodeArg) -> NodeArg:
        sizes = [size if isinstance(size, int) or size in self._symbols else None for size in y.sizes]
        return NodeArg(y.name, y.type, tuple(sizes))


def type_name(kind: pb.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_name(kind.map_type.key_type)},{type_name(kind.map_type.value_type)})"
        case _:
            return tensor_name(kind.tensor_type.elem_type)


def tensor_name(element_type: int) -> str:
    return f"tensor({_element_name(element_type)})"


def _element_name(element_type: int) -> str:
    return pb.TensorProto.DataType.Name(element_type).lower()


def element_type_of(dtype: np.dtype) -> int:
    from onnx.helper import np_dtype_to_tensor_dtype

    return np_dtype_to_tensor_dtype(dtype)


def dtype_of(element_type: Any) -> np.dtype:
    """From a NumPy type, or ONNX's number for one."""
    return numpy_type(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def sizes_of(kind: pb.TypeProto) -> tuple[Size, ...]:
    tensor = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
    return tuple(_size(axis) for axis in tensor.tensor_type.shape.dim)


def _size(axis: pb.TensorShapeProto.Dimension) -> Size:
    is_fixed = axis.HasField("dim_value") and axis.dim_value >= 0  # some exporters write -1 for any size
    return axis.dim_value if is_fixed else axis.dim_param or None


def _described(name: str, kind: pb.TypeProto) -> NodeArg:
    return NodeArg(name, type_name(kind), sizes_of(kind))


def _is_settled(y: NodeArg, input_symbols: set[str]) -> bool:
    return bool(y.sizes) and all(isinstance(size, int) or size in input_symbols for size in y.sizes)


def _copy(kind: pb.TypeProto) -> pb.TypeProto:
    """A part of a message keeps the whole alive, weights and all."""
    return pb.TypeProto.FromString(kind.SerializeToString())


def _without_weights(proto: pb.ModelProto) -> bytes:
    constants = [attribute.t for node in proto.graph.node for attribute in node.attribute if attribute.HasField("t")]
    for tensor in (*proto.graph.initializer, *constants):
        if tensor.ByteSize() > MAX_SHAPE_BYTES:
            tensor.CopyFrom(pb.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    return proto.SerializeToString()
