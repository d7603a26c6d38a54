"""Inlining: a model's own functions, and the ops that ONNX defines in terms of others."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from cvdnn_layers.base import error
from cvdnn_onnx.graph import UniqueNames
from cvdnn_onnx.importer.protos import pb, remembered, tensor_proto
from cvdnn_onnx.importer.wiring import every_node, subgraphs
from cvdnn_onnx.limits import LIMITS

MAX_INLINED_NODES = 1_000_000
FLOAT = pb.TensorProto.FLOAT
DOUBLE = pb.TensorProto.DOUBLE


def standard(domain: str) -> str:
    """The standard domain has two spellings."""
    return "" if domain == "ai.onnx" else domain


def versions(imports: Iterable[pb.OperatorSetIdProto]) -> dict[str, int]:
    return {standard(entry.domain): entry.version for entry in imports}


def check_depth(depth: int) -> None:
    if depth > LIMITS.nesting:
        raise error(f"subgraphs and functions are nested over {LIMITS.nesting} deep, the nesting limit (see setLimits)")


class LocalFunctions:
    """A model's functions. Recursion, and calls that multiply beyond reason, are refused before any is inlined."""

    def __init__(self, model: pb.ModelProto) -> None:
        self._functions = {(standard(f.domain), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[int, int] = {}
        self._inlined = 0
        if self._functions:
            self._check(self._size(model.graph.node, ()) - len(model.graph.node))

    def called_by(self, node: pb.NodeProto) -> pb.FunctionProto | None:
        return self._functions.get((standard(node.domain), node.op_type, node.overload)) if self._functions else None

    def spend(self, nodes: Sequence[pb.NodeProto]) -> None:
        """Count what was really inlined: a subgraph that is passed as an attribute escapes the estimate."""
        self._inlined += sum(1 for _ in every_node(nodes))
        self._check(self._inlined)

    def _check(self, count: int) -> None:
        if count > MAX_INLINED_NODES:
            raise error(f"the model's functions expand to {count:,} nodes, but the limit is {MAX_INLINED_NODES:,}")

    def _size(self, nodes: Iterable[pb.NodeProto], callers: tuple[int, ...]) -> int:
        check_depth(len(callers))
        total = 0
        for node in every_node(nodes):
            if (function := self.called_by(node)) is not None:
                if id(function) in callers:
                    raise error(f"the function {function.name!r} is recursive: it calls itself, which ONNX forbids")
                if id(function) not in self._sizes:
                    self._sizes[id(function)] = self._size(function.node, (*callers, id(function)))
                total += self._sizes[id(function)]
            total += 1
        return total


def definition(opset: int, call: pb.NodeProto, guesses: Iterable[Sequence[pb.TypeProto]]) -> pb.FunctionProto:
    """The function that ONNX gives for this node, with the first of these lists of operand types that suffices."""
    # Without its names, so that nodes that are alike ask the same question.
    alike = pb.NodeProto(op_type=call.op_type, attribute=call.attribute)
    alike.input.extend(name and f"x{index}" for index, name in enumerate(call.input))
    alike.output.extend(name and f"y{index}" for index, name in enumerate(call.output))
    for types in guesses:
        if body := remembered(_define, opset, alike.SerializeToString(), *(x.SerializeToString() for x in types)):
            return pb.FunctionProto.FromString(body)
    raise error("ONNX cannot expand it, with these attributes and what is known of its operands' shapes")


def _define(opset: int, call: bytes, *types: bytes) -> bytes:
    from onnx import defs

    schema: Any = defs.get_schema(pb.NodeProto.FromString(call).op_type, min(opset, defs.onnx_opset_version()))
    fixed = schema.function_opset_versions
    defined = [*fixed, *schema.context_dependent_function_opset_versions]
    version = max((v for v in defined if v <= opset), default=min(defined))
    function = pb.FunctionProto()
    with suppress(Exception):  # each of ONNX's builders has its own way to fail
        if version in fixed:
            function.ParseFromString(schema.get_function_with_opset_version(version))
        else:
            function.ParseFromString(schema.get_context_dependent_function_with_opset_version(version, call, types))
    if {pb.TypeProto.FromString(kind).tensor_type.elem_type for kind in types} & {FLOAT, DOUBLE} == {DOUBLE}:
        _in_doubles(function)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function.SerializeToString() if function.node else b""


def _in_doubles(function: pb.FunctionProto) -> None:
    """Definitions take float32 for the precise type, and so would round float64 operands."""
    from onnx import numpy_helper

    for node in every_node(function.node):
        for attribute in node.attribute:
            if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", FLOAT):
                attribute.i = DOUBLE
            elif attribute.t.data_type == FLOAT:
                attribute.t.CopyFrom(tensor_proto(numpy_helper.to_array(attribute.t).astype(float)))


def inline(function: pb.FunctionProto, call: pb.NodeProto, prefix: str, tensors: UniqueNames) -> list[pb.NodeProto]:
    """Copies of the function's nodes, wired to the call's tensors and holding its attributes."""
    if any(call.input[len(function.input) :]) or any(call.output[len(function.output) :]):
        raise error(
            f"it has {len(call.input)} inputs and {len(call.output)} outputs, "
            f"but its function has {len(function.input)} and {len(function.output)}"
        )
    attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    bound = dict.fromkeys(["", *function.input], "") | dict(zip(function.input, call.input))
    body = pb.FunctionProto(node=function.node).node
    passed_on = []
    for formal, actual in zip(function.output, call.output):
        if actual and not formal:
            raise error(f"its output {actual!r} is not supported")
        if actual and bound.setdefault(formal, actual) != actual:
            passed_on.append(pb.NodeProto(op_type="Identity", input=[bound[formal]], output=[actual]))
    rename = cache(lambda name: bound[name] if name in bound else tensors.fresh(f"{prefix}/{name}"))
    for node in list(every_node(body)):
        _rename(node, rename)
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]
    return [*body, *passed_on]


def _rename(node: pb.NodeProto, rename: Callable[[str], str]) -> None:
    node.input[:] = [rename(name) for name in node.input]
    node.output[:] = [rename(name) for name in node.output]
    for graph in subgraphs(node):
        for entry in (*graph.input, *graph.output, *graph.initializer, *(s.values for s in graph.sparse_initializer)):
            entry.name = rename(entry.name)
