"""What ONNX says of each op: its attributes, operands and types."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, defs

from cvdnn_layers import cache
from cvdnn_layers.base import error
from cvdnn_onnx.importer.values import numpy_type

Types = tuple[np.dtype | None, ...]  # None where the type is not known at import
_DTYPES = {
    f"tensor({onnx.TensorProto.DataType.Name(code).lower()})": numpy_type(code)
    for code in onnx.helper.get_all_tensor_dtypes()
}
_FORMAT = 1  # of the schemas on disk: raise it whenever _read_out changes
# 6 is as good as 6.0.
_WHOLE: dict[int, int] = {AttributeProto.FLOAT: AttributeProto.INT, AttributeProto.FLOATS: AttributeProto.INTS}


class Formal(NamedTuple):
    name: str
    optional: bool
    variable: str  # operands with the same one share a type; empty if it binds nothing
    dtypes: tuple[np.dtype, ...]


@dataclass(eq=False)
class Schema:
    """One version of an op."""

    op: str
    since: int
    kinds: dict[str, int]  # of the attributes
    required: list[str]
    counts: tuple[tuple[int, int], ...]  # the min and max number of inputs, and of outputs
    expands: bool
    inputs: list[Formal]
    outputs: list[Formal]

    def __post_init__(self) -> None:
        self.output_types = lru_cache(256)(self._output_types)

    @property
    def definition(self) -> defs.OpSchema:
        return defs.get_schema(self.op, self.since)

    def fitted(self, attributes: Sequence[AttributeProto], inputs: Sequence[str], outputs: Sequence[str]) -> Schema:
        """This version or, since exporters mix them up, the nearest one that has these attributes and operands."""
        if not (misfit := self._misfit(attributes, inputs, outputs)):
            if missing := self._missing(attributes):
                raise error(f"the required attribute {missing!r} is missing")
            return self
        for opset in sorted(range(1, defs.onnx_opset_version() + 1), key=lambda opset: abs(opset - self.since)):
            other = find_schema(self.op, opset)
            if other and not other._misfit(attributes, inputs, outputs) and not other._missing(attributes):
                return other
        raise error(misfit)

    def _missing(self, attributes: Sequence[AttributeProto]) -> str:
        return next((name for name in self.required if all(given.name != name for given in attributes)), "")

    def _misfit(self, attributes: Sequence[AttributeProto], inputs: Sequence[str], outputs: Sequence[str]) -> str:
        names = [attribute.name for attribute in attributes]
        for name, attribute in zip(names, attributes):
            if (kind := self.kinds.get(name)) is None:
                known = ", ".join(sorted(self.kinds)) or "none"
                return f"unknown attribute {name!r}: version {self.since} of {self.op} takes {known}"
            if names.count(name) > 1:
                return f"the attribute {name!r} is given twice"
            if attribute.type not in (kind, _WHOLE.get(kind)):
                found, needed = map(AttributeProto.AttributeType.Name, (attribute.type, kind))
                return f"the attribute {name!r} has the type {found}, but must be {needed}"
        for side, found_names, (low, high) in zip(("inputs", "outputs"), (inputs, outputs), self.counts):
            if not low <= len(found_names) <= high:
                span = low if low == high else f"at least {low}" if high > 1000 else f"{low} to {high}"
                return f"it has {len(found_names)} {side}, but version {self.since} of {self.op} takes {span}"
        for index, name in enumerate(inputs):
            if not name and not (operand := _at(self.inputs, index)).optional:
                return f"its input {index} ({operand.name}) is omitted, but is required"
        return ""

    def _output_types(self, inputs: Types, count: int) -> Types:
        """Check the operands' types, and give those of the outputs as far as they follow from them."""
        bound: dict[str, np.dtype] = {}
        for index, dtype in enumerate(inputs):
            operand = _at(self.inputs, index)
            if dtype is None:
                continue
            if dtype not in operand.dtypes:
                allowed = ", ".join(map(str, operand.dtypes))
                raise error(f"its input {index} ({operand.name}) is {dtype}, but {self.op} takes {allowed}")
            if operand.variable and (first := bound.setdefault(operand.variable, dtype)) != dtype:
                raise error(f"its input {index} ({operand.name}) is {dtype}, but must be {first} like an earlier one")
        outputs = [_at(self.outputs, index) for index in range(count)]
        return tuple(bound.get(y.variable, y.dtypes[0] if len(y.dtypes) == 1 else None) for y in outputs)


def _at(operands: Sequence[Formal], index: int) -> Formal:
    return operands[min(index, len(operands) - 1)]  # the last may be variadic


def _operand(formal: defs.OpSchema.FormalParameter, more_types: Iterable[str] = ()) -> tuple[str, bool, str, list[str]]:
    types, sizes = {*formal.types, *more_types}, formal.types == {"tensor(int64)"} and bool(more_types)
    return (
        formal.name,
        formal.option == defs.OpSchema.FormalParameterOption.Optional,
        formal.type_str if formal.is_homogeneous and not sizes else "",
        [name for name in _DTYPES if name in types or (sizes and name == "tensor(int32)")],
    )


def _read_out(op: str, opset: int) -> tuple[object, ...]:
    """A Schema's fields, as plain values."""
    # Exporters use some ops before their first opset, and mean their first version.
    first = next(version for version in range(opset, defs.onnx_opset_version() + 1) if defs.has(op, version))
    definition: Any = defs.get_schema(op, first)  # its type stubs are incomplete
    # Exporters use types before an op's version allows them, and int32 for sizes. The layers take both.
    later = {formal.name: formal.types for formal in defs.get_schema(op).inputs}
    return (
        definition.since_version,
        {name: int(attribute.type) for name, attribute in definition.attributes.items()},
        [name for name, attribute in definition.attributes.items() if attribute.required],
        ((definition.min_input, definition.max_input), (1, definition.max_output)),
        definition.has_function or definition.has_context_dependent_function,
        [_operand(formal, later.get(formal.name, set())) for formal in definition.inputs],
        [_operand(formal) for formal in definition.outputs],
    )


@lru_cache(4096)
def find_schema(op: str, opset: int) -> Schema | None:
    """A standard op's schema. It is kept on disk, since ONNX answers its first question by building 7 MiB of them."""
    opset = min(opset, defs.onnx_opset_version())
    entry = cache.entry_name("op", op, opset, onnx.__version__, _FORMAT)
    if not (fields := cache.read(entry)):
        if not (isinstance(op, str) and defs.has(op)):  # protobuf gives a name that is not UTF-8 as bytes
            return None
        cache.write(entry, fields := _read_out(op, opset))
    since, kinds, required, counts, expands, *sides = fields
    inputs, outputs = (
        [Formal._make((*rest, tuple(_DTYPES[name] for name in types))) for *rest, types in side] for side in sides
    )
    return Schema(op, since, kinds, required, counts, expands, inputs, outputs)
