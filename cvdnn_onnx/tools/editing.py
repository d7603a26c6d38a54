"""Editing a ModelProto, and reading a TensorProto."""

from collections.abc import Iterable, Mapping

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from cvdnn_layers.base import Array, TensorSpec, error
from cvdnn_onnx.importer.loading import Model


def serialized(proto: onnx.ModelProto) -> bytes:
    if (size := proto.ByteSize()) >= 2**31:
        raise error(f"the model has {size:,} bytes with its weights, but one ONNX file holds at most 2 GB")
    return proto.SerializeToString()


def contradicts(value: onnx.ValueInfoProto, spec: TensorSpec) -> bool:
    kind = value.type.tensor_type
    sizes = [dim.dim_value for dim in kind.shape.dim]
    return kind.HasField("shape") and (len(sizes) != spec.rank or any(0 < a != b for a, b in zip(sizes, spec.shape)))


def declaration(name: str, spec: TensorSpec, sized: bool = False) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(spec.dtype)
    return onnx.helper.make_tensor_value_info(name, element, spec.shape if sized else [None] * spec.rank)


def redeclare(values: Iterable[onnx.ValueInfoProto], specs: Mapping[str, TensorSpec], sized: bool = False) -> list[str]:
    """Mend the declarations that contradict these specs, since engines trust them. Returns their names."""
    stale = [value for value in values if value.name in specs and contradicts(value, specs[value.name])]
    for value in stale:
        value.CopyFrom(declaration(value.name, specs[value.name], sized))
    return [value.name for value in stale]


def read_tensor(data: bytes) -> tuple[str, Array]:
    """The name and the value in a .pb file."""
    try:
        tensor = onnx.load_tensor_from_string(data)
    except DecodeError:
        raise error("it is not an ONNX TensorProto") from None
    return tensor.name, Model(onnx.ModelProto(), None).array(tensor)
