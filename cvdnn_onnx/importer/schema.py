"""What ONNX says of each op: its attributes, operands and types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cvdnn_layers.base import error
from cvdnn_layers.ops.sequences import ValueType
from cvdnn_onnx.importer import catalogue
from cvdnn_onnx.importer.protos import numpy_type, pb, remembered

# 6 is as good as 6.0.
_WHOLE: dict[int, int] = {
    pb.AttributeProto.FLOAT: pb.AttributeProto.INT,
    pb.AttributeProto.FLOATS: pb.AttributeProto.INTS,
}
_SEQUENCE = -1  # beside the codes of tensors
_OPTIONAL = -2
_CONTAINERS = {_SEQUENCE: "sequence", _OPTIONAL: "optional"}


class Formal(NamedTuple):
    name: str
    optional: bool
    variable: str  # operands with the same one share a type; empty if it binds nothing
    types: list[int]  # by ONNX's codes, since some of the types themselves are slow to import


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

    def fitted(self, attributes: Sequence[pb.AttributeProto], inputs: Sequence[str], outputs: Sequence[str]) -> Schema:
        """This version or, since exporters mix them up, the nearest one that has these attributes and operands."""
        if not (misfit := self._misfit(attributes, inputs, outputs)):
            if missing := self._missing(attributes):
                raise error(f"the required attribute {missing!r} is missing")
            return self
        for other in sorted(_versions(self.op), key=lambda other: abs(other.since - self.since)):
            if not other._misfit(attributes, inputs, outputs) and not other._missing(attributes):
                return other
        raise error(misfit)

    def _missing(self, attributes: Sequence[pb.AttributeProto]) -> str:
        return next((name for name in self.required if all(given.name != name for given in attributes)), "")

    def _misfit(self, attributes: Sequence[pb.AttributeProto], inputs: Sequence[str], outputs: Sequence[str]) -> str:
        names = [attribute.name for attribute in attributes]
        for name, attribute in zip(names, attributes):
            if (kind := self.kinds.get(name)) is None:
                known = ", ".join(sorted(self.kinds)) or "none"
                return f"unknown attribute {name!r}: version {self.since} of {self.op} takes {known}"
            if names.count(name) > 1:
                return f"the attribute {name!r} is given twice"
            if attribute.type not in (kind, _WHOLE.get(kind)):
                given, needed = map(pb.AttributeProto.AttributeType.Name, (attribute.type, kind))
                return f"the attribute {name!r} has the type {given}, but must be {needed}"
        for side, operands, (low, high) in zip(("inputs", "outputs"), (inputs, outputs), self.counts):
            if not low <= len(operands) <= high:
                return f"it has {len(operands)} {side}, but version {self.since} of {self.op} takes {_span(low, high)}"
        for index, name in enumerate(inputs):
            if not name and not (operand := _at(self.inputs, index)).optional:
                return f"its input {index} ({operand.name}) is omitted, but is required"
        return ""

    def _output_types(self, inputs: tuple[ValueType, ...], count: int) -> tuple[ValueType, ...]:
        """Check the operands' types, and give those of the outputs as far as they follow from them."""
        bound: dict[str, ValueType] = {}
        for index, dtype in enumerate(inputs):
            operand = _at(self.inputs, index)
            if dtype is None:
                continue
            if not _is_among(dtype.name, operand.types):
                allowed = ", ".join(map(_type_name, operand.types))
                raise error(f"its input {index} ({operand.name}) is {dtype}, but {self.op} takes {allowed}")
            if operand.variable and (first := bound.setdefault(operand.variable, dtype)) != dtype:
                raise error(f"its input {index} ({operand.name}) is {dtype}, but must be {first} like an earlier one")
        outputs = [_at(self.outputs, index) for index in range(count)]
        names = [_type_name(y.types[0]) if len(y.types) == 1 else "" for y in outputs]
        sole = [np.dtype(name) if name in np.sctypeDict else None for name in names]
        return tuple([bound.get(y.variable, dtype) for y, dtype in zip(outputs, sole)])


def _span(low: int, high: int) -> str:
    if low == high:
        return str(low)
    return f"at least {low}" if high > 1000 else f"{low} to {high}"


def _at(operands: Sequence[Formal], index: int) -> Formal:
    return operands[min(index, len(operands) - 1)]  # the last may be variadic


def _type_name(code: int) -> str:
    return _CONTAINERS.get(code) or numpy_type(code).name


def _is_among(name: str, codes: Sequence[int]) -> bool:
    """The types that are slow to import have the highest codes, and are named only if no other one fits."""
    return name in map(_type_name, sorted(codes))


def _describe(op: str) -> list[tuple[object, ...]]:
    """The fields of a Schema for each version of the op, as plain values."""
    codes = {f"tensor({name.lower()})": code for name, code in pb.TensorProto.DataType.items()}
    codes |= {"seq": _SEQUENCE, "optional": _OPTIONAL}

    def types(formal: catalogue.Fields) -> set[str]:
        return {kind if kind in codes else kind.split("(")[0] for kind in formal["types"]}

    def operand(formal: catalogue.Fields, later: set[str]) -> tuple[object, ...]:
        # Exporters use types before an op's version allows them, and int32 for sizes. The layers take both.
        sizes = {"tensor(int32)"} if later and types(formal) == {"tensor(int64)"} else set()
        allowed = types(formal) | later | sizes
        variable = "" if sizes else formal["variable"]
        return formal["name"], formal["optional"], variable, [code for kind, code in codes.items() if kind in allowed]

    versions = catalogue.versions(op)
    later = {formal["name"]: types(formal) for formal in versions[-1]["inputs"]} if versions else {}
    return [
        (
            fields["since"],
            fields["kinds"],
            fields["required"],
            ((0 if op == "Loop" else fields["min_inputs"], fields["max_inputs"]), (1, fields["max_outputs"])),
            fields["expands"],
            [operand(formal, later.get(formal["name"], set())) for formal in fields["inputs"]],
            [operand(formal, set()) for formal in fields["outputs"]],
        )
        for fields in versions
    ]


@lru_cache(1024)
def _versions(op: str) -> list[Schema]:
    # Protobuf gives a name that is not UTF-8 as bytes.
    described: list[Any] = remembered(_describe, op) if isinstance(op, str) else []
    return [
        Schema(op, since, kinds, required, counts, expands, [Formal(*x) for x in inputs], [Formal(*y) for y in outputs])
        for since, kinds, required, counts, expands, inputs, outputs in described
    ]


@lru_cache(4096)
def find_schema(op: str, opset: int) -> Schema | None:
    """A standard op's schema. Exporters use some ops before their first opset, and mean their first version."""
    versions = _versions(op)
    return next((schema for schema in reversed(versions) if schema.since <= opset), versions[0]) if versions else None
