"""Attributes, sparse tensors and declared types, as plain Python and NumPy."""

import copy

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, Params, TensorSpec, error
from cvdnn_layers.ops.sequences import Container, ValueType
from cvdnn_onnx.graph import Declared, check_size
from cvdnn_onnx.importer.loading import Model
from cvdnn_onnx.importer.protos import numpy_type, pb

_CONSTANT_TYPES = {"float": np.float32, "floats": np.float32, "int": np.int64, "ints": np.int64}
_SHORT = {"FLOAT": "f", "INT": "i", "STRING": "s", "TENSOR": "t", "GRAPH": "g", "TYPE_PROTO": "tp"}
# The field that holds each type of attribute.
_FIELDS = {code: _SHORT.get(kind, kind.lower()) for kind, code in pb.AttributeProto.AttributeType.items()}
_TYPES = {field: code for code, field in _FIELDS.items()}


def declared(value: pb.ValueInfoProto) -> Declared:
    kind = value.type.tensor_type
    shape = tuple(d.dim_value if d.dim_value > 0 else d.dim_param or None for d in kind.shape.dim)
    dtype = numpy_type(kind.elem_type) if kind.elem_type else FLOAT32
    return Declared(dtype, shape if kind.HasField("shape") else None)


def value_type(kind: pb.TypeProto) -> ValueType:
    if (form := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        return Container(form.removesuffix("_type"), value_type(getattr(kind, form).elem_type))
    return numpy_type(kind.tensor_type.elem_type) if kind.tensor_type.elem_type else None


def tidied(node: pb.NodeProto) -> pb.NodeProto:
    """The node without tools' private attributes, and with the attribute types that ONNX's first releases omit."""
    if all(attribute.type and attribute.name[:2] != "__" for attribute in node.attribute):
        return node
    node = copy.deepcopy(node)
    for index, attribute in reversed(list(enumerate(node.attribute))):
        for field, _ in attribute.ListFields():
            if not attribute.type and field.name in _TYPES:
                attribute.type = _TYPES[field.name]
        if not attribute.type or attribute.name[:2] == "__":
            del node.attribute[index]
    return node


def attribute_value(model: Model, attribute: pb.AttributeProto) -> object:
    """Lists become tuples, tensors arrays, and subgraphs and types a short description."""
    if name := attribute.ref_attr_name:
        raise error(f"{attribute.name} refers to a function's attribute {name!r}, outside any function")
    field = _FIELDS[attribute.type]
    value = getattr(attribute, field)
    if field in ("i", "f"):
        return value
    if field in ("ints", "floats"):
        return tuple(value)
    is_list = field != "s" and field.endswith("s")
    return tuple([_plain(model, item) for item in value]) if is_list else _plain(model, value)


def _plain(model: Model, value: object) -> object:
    match value:
        case bytes():
            return value.decode(errors="backslashreplace")
        case pb.TensorProto():
            return model.array(value)
        case pb.SparseTensorProto():
            return dense(model, value)
        case pb.GraphProto():
            return f"<graph of {len(value.node)} nodes>"
    return "<type>"


def printable(value: object) -> object:
    if isinstance(value, Array):
        return f"<{value.dtype} tensor of shape {value.shape}>"
    return tuple(map(printable, value)) if isinstance(value, tuple) else value


def dense(model: Model, sparse: pb.SparseTensorProto) -> Array:
    values = model.array(sparse.values)
    indices = model.array(sparse.indices)
    shape = tuple(sparse.dims)
    check_size(TensorSpec(shape, values.dtype))
    array = np.zeros(shape, values.dtype)
    bounds = array.size if indices.ndim == 1 else shape
    fits = values.ndim == 1 and indices.shape in (values.shape, (*values.shape, len(shape)))
    if not fits or indices.dtype.kind != "i" or np.any((indices < 0) | (indices >= bounds)):
        raise error(f"the indices of the sparse tensor {sparse.values.name!r} do not place its values in {shape}")
    array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
    return array


def constant_value(attributes: Params) -> Array:
    """What a Constant node holds."""
    if len(attributes) != 1:
        raise error(f"it has the attributes {sorted(attributes)}, but needs exactly one value")
    [(form, value)] = attributes.items()
    return np.asarray(value, _CONSTANT_TYPES.get(form.removeprefix("value_"), object if "string" in form else None))
