"""The walk over a model's nodes."""

from __future__ import annotations

from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

import cvdnn_layers.ops  # noqa: F401  (registers the layers)
from cvdnn_layers.base import FAULTS, FLOAT32, Array, Layer, Params, Shape, TensorSpec, create, error
from cvdnn_layers.ops.casting import Retyping
from cvdnn_onnx.graph import Declared, Graph, Node
from cvdnn_onnx.importer import functions, values, wiring
from cvdnn_onnx.importer.loading import Model, within_resources
from cvdnn_onnx.importer.protos import pb, type_code
from cvdnn_onnx.importer.registry import OnnxNode, find
from cvdnn_onnx.importer.schema import Schema, Types, find_schema

Custom = Mapping[str, Callable[[OnnxNode], Layer]]
MAX_NAMES = 20  # of the nodes that share one problem, in a refusal


@within_resources()
def import_graph(model: Model, lenient: bool = False, custom: Custom | None = None) -> Graph:
    """With `lenient`, a node that cannot run is kept, with its `problem`. Faults in the wiring are always refused.

    `custom` builds the layers for the ops that it names: "Foo" in any domain, or "my.Foo".
    """
    proto = model.proto
    if not proto.graph.output:
        raise error("the model's graph has no outputs")
    opsets = ({"": 1} if proto.ir_version < 3 else {}) | functions.versions(proto.opset_import)
    graph = _Builder(model, custom or {}, functions.LocalFunctions(proto)).build(proto.graph, _Place(opsets))
    if not lenient and (refusal := _problems(graph.nodes)):
        raise error(refusal)
    typed = [y for y in proto.graph.output if y.type.tensor_type.elem_type in pb.TensorProto.DataType.values()[1:]]
    outputs = {y.name: values.declared(y) for y in typed}
    return replace(graph, declared_outputs=outputs, metadata={item.key: item.value for item in proto.metadata_props})


def _problems(nodes: Iterable[Node]) -> str:
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in nodes:
        if node.problem:
            alike[node.type, node.problem].append(repr(node.name))
    lines = []
    for (op, problem), names in alike.items():
        more = f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
        lines.append(f"node{'s' * (len(names) > 1)} {', '.join(names[:MAX_NAMES])}{more} ({op}): {problem}")
    return "\n".join(lines)


class _Place(NamedTuple):
    """Where a node stands: in the model's graph, or within subgraphs and functions."""

    opsets: Mapping[str, int]
    depth: int = 0
    prefix: str = ""


class _Builder:
    """Builds one Graph: the model's, or a branch of an If."""

    def __init__(self, model: Model, custom: Custom, local: functions.LocalFunctions) -> None:
        self.model, self.custom, self.local = model, custom, local
        self.nodes: list[Node] = []
        self.inputs: dict[str, Declared] = {}
        self.constants: dict[str, Array] = {}
        self.derived: dict[str, Declared] = {}  # what follows from constants alone, such as dequantized weights
        self.dtypes: dict[str, np.dtype | None] = {}
        self.tensors, self.node_names = wiring.UniqueNames(), wiring.UniqueNames()

    def build(self, graph: pb.GraphProto, place: _Place) -> Graph:
        stored = [(tensor.name, self.model.array(tensor)) for tensor in graph.initializer]
        stored += [(sparse.values.name, values.dense(self.model, sparse)) for sparse in graph.sparse_initializer]
        self.constants.update(stored)
        # Exporters list a shared weight once for each use.
        for name, array in stored:
            last = self.constants[name]
            if last is not array and (last.dtype != array.dtype or not np.array_equal(last, array)):
                raise error(f"the initializer {name!r} is listed twice, with different values")
        if "" in wiring.given(graph):
            raise error("an input or initializer has no name")
        for name, count in Counter(x.name for x in graph.input if x.name not in self.constants).items():
            if count > 1:
                raise error(f"the input {name!r} is listed twice")
        self.inputs.update((x.name, values.declared(x)) for x in graph.input if x.name not in self.constants)
        for name, tensor in (self.inputs | self.constants).items():
            self.dtypes.setdefault(name, tensor.dtype)
        outputs, nodes = tuple(value.name for value in graph.output), list(graph.node)
        self.tensors.taken.update(self.dtypes, *(node.output for node in nodes))
        self.add_all(nodes, set(self.dtypes), outputs, place)
        return Graph(tuple(self.nodes), self.inputs, outputs, self.constants)

    def add_all(self, nodes: Sequence[pb.NodeProto], start: set[str], outputs: Iterable[str], place: _Place) -> None:
        functions.check_depth(place.depth)
        # Names from the file are settled first, so that no made-up name takes one.
        wishes = [node.name and f"{place.prefix}{node.name}" for node in nodes]
        first = {wish: index for index, wish in reversed(list(enumerate(wishes))) if wish}
        kept = {index: self.node_names.fresh(wish) for wish, index in first.items()}
        names = [
            kept.get(index) or self.node_names.fresh(wish or f"{place.prefix}{nodes[index].op_type}_{index}")
            for index, wish in enumerate(wishes)
        ]
        labels = [f"node {name!r} ({node.op_type})" for name, node in zip(names, nodes)]
        for index in wiring.in_order(nodes, labels, start, outputs):
            self.add(values.tidied(nodes[index]), names[index], place)

    def add(self, proto: pb.NodeProto, name: str, place: _Place) -> None:
        domain, inputs, outputs = functions.standard(proto.domain), _trimmed(proto.input), _trimmed(proto.output)
        opset, attributes = place.opsets.get(domain, 0), Params()
        known = self.constants, ChainMap(self.inputs, self.derived), self.dtypes, self.tensors
        node = OnnxNode(name, proto.op_type, opset, {}, list(inputs), list(outputs), *known, domain)
        try:
            for attribute in proto.attribute:
                attributes[attribute.name] = values.attribute_value(self.model, attribute)
            node.attributes.update(attributes)
            self.convert(proto, node, place)
        except FAULTS as fault:
            params = {key: values.printable(value) for key, value in attributes.items()}
            problem = str(fault) or type(fault).__name__
            self.nodes.append(Node(name, str(node.type), params, inputs, outputs, problem=problem))

    def convert(self, proto: pb.NodeProto, node: OnnxNode, place: _Place) -> None:
        op = node.type
        if build := self.custom.get(f"{node.domain}.{op}") or self.custom.get(op):
            return self.keep(node, build(node))
        if (function := self.local.called_by(proto)) is not None:
            return self.inline(function, proto, node, place)
        if not node.domain and node.opset < 1:
            raise error("the model imports no opset of the standard domain, so the op's version is unknown")
        if node.domain or not (schema := find_schema(op, node.opset)):
            raise _unsupported(node, f", which is not the standard {op}" if find_schema(op, 1) else "")
        node.opset = max(node.opset, schema.since)
        if op == "Split":  # an output that is omitted still takes its share
            node.outputs = list(proto.output)
        if not (op == "Constant" or find(op) or schema.expands):
            raise _unsupported(node)
        if (fitted := schema.fitted(proto.attribute, node.inputs, node.outputs)) is not schema:
            schema, node.opset = fitted, fitted.since
        types = schema.output_types(tuple(map(self.dtypes.get, node.inputs)), len(node.outputs))
        if op == "Constant":
            array = self.constants[node.outputs[0]] = values.constant_value(node.attributes)
            self.dtypes[node.outputs[0]] = array.dtype
            return None
        if op == "If":
            return self.add_if(proto, node, place)
        if not (convert := find(op)):
            return self.expand(schema, proto, node, place)
        node.take("consumed_inputs")  # a hint about memory, in the first opsets
        meant = "axes" if op == "MeanVarianceNormalization" else "shape"  # an empty one is not the default
        for name, value in list(node.attributes.items()):
            if isinstance(value, tuple | str) and not value and name not in (*schema.required, meant):
                node.take(name)  # an empty list or text stands for the default
        params = convert(node)
        if node.attributes:
            raise error(f"the attribute {next(iter(node.attributes))!r} is not supported")
        layer = create(node.type, params)
        if isinstance(layer, Retyping):
            types = (layer.result_type(*map(self.dtypes.get, node.inputs)),)
        self.keep(node, layer, types)
        return self.measure(self.nodes[-1])

    def measure(self, node: Node) -> None:
        """Note the shapes of computed weights, so that their layer's dict is as full as with stored ones."""
        specs: list[TensorSpec | None] = []
        for index, name in enumerate(node.inputs):
            if name in self.derived and index not in node.layer.value_inputs:
                specs.append(TensorSpec(cast(Shape, self.derived[name].shape), self.derived[name].dtype))
            elif name and name not in self.constants:
                return
            else:
                specs.append(TensorSpec.of(self.constants[name]) if name else None)
        if not node.layer.data_dependent:
            with suppress(error):  # it may never run, and is refused if it does
                made = zip(node.outputs, node.infer(specs))
                self.derived.update((name, Declared(spec.dtype, spec.shape)) for name, spec in made if name)

    def keep(self, node: OnnxNode, layer: Layer, types: Types = (), branches: tuple[Graph, ...] = ()) -> None:
        self.dtypes.update((name, dtype) for name, dtype in zip(node.outputs, types) if name)
        inputs, outputs = _trimmed(node.inputs), tuple(node.outputs)
        self.nodes.append(Node(node.name, node.type, layer.params, inputs, outputs, layer, branches=branches))

    def add_if(self, proto: pb.NodeProto, node: OnnxNode, place: _Place) -> None:
        arms = {attribute.name: attribute.g for attribute in proto.attribute}
        outer = {name: None for arm in arms.values() for name in wiring.captured(arm)}
        passed = {
            name: Declared(self.dtypes.get(name) or FLOAT32, None) for name in outer if name not in self.constants
        }
        branches, types = [], []
        for key in "then_branch", "else_branch":
            arm, inner = arms[key], _Builder(self.model, self.custom, self.local)
            if len(arm.output) < len(node.outputs):
                raise error(f"it has {len(node.outputs)} outputs, but its {key} has {len(arm.output)}")
            # The other arm may use one of these names for a tensor of its own.
            own = wiring.captured(arm)
            inner.tensors.taken.update(own, wiring.given(arm), *(child.output for child in arm.node))
            inner.inputs.update((name if name in own else inner.tensors.fresh(name), x) for name, x in passed.items())
            inner.constants.update((name, self.constants[name]) for name in own if name in self.constants)
            inner.dtypes.update((name, self.dtypes.get(name)) for name in own)
            branches.append(branch := inner.build(arm, place._replace(depth=place.depth + 1)))
            if len(branch.inputs) != len(passed):
                raise error(f"its {key} declares inputs, but a branch takes none")
            types.append([inner.dtypes.get(name) for name in branch.outputs])
        if refusal := _problems(child for branch in branches for child in branch.nodes):
            raise error(f"in its branches, {refusal}")
        for name, first, second in zip(node.outputs, *types):
            if first is not None and second is not None and first != second:
                raise error(f"its output {name!r} is {first} in one branch and {second} in the other")
        node.inputs += passed
        self.keep(node, create("If", {}), tuple(types[0]), tuple(branches))

    def inline(self, function: pb.FunctionProto, proto: pb.NodeProto, node: OnnxNode, place: _Place) -> None:
        body = functions.inline(function, proto, node.name, self.tensors)
        self.local.spend(body)
        opsets = {**place.opsets, **functions.versions(function.opset_import)}
        start = set(filter(None, wiring.reads(proto)))
        self.add_all(body, start, filter(None, node.outputs), _Place(opsets, place.depth + 1, f"{node.name}/"))

    def expand(self, schema: Schema, proto: pb.NodeProto, node: OnnxNode, place: _Place) -> None:
        """Put ONNX's definition in place of an op that has no layer. If that cannot run, the op takes the blame."""
        if not schema.expands:
            raise _unsupported(node)
        first = len(self.nodes)
        self.inline(functions.definition(node.opset, proto, self.guesses(node)), proto, node, place)
        if failed := next((part for part in self.nodes[first:] if part.problem), None):
            del self.nodes[first:]
            raise _unsupported(node, f": its definition needs {failed.type}: {failed.problem}")

    def guesses(self, node: OnnxNode) -> Iterator[list[pb.TypeProto]]:
        """The operands' types: first with no size that is only a hint, and then with all that can be inferred."""
        types = []
        for index, name in enumerate(node.inputs):
            types.append(kind := pb.TypeProto())
            if name:
                kind.tensor_type.elem_type = type_code(node.dtype(index) or FLOAT32)
            if (shape := node.shape(index)) is not None:
                kind.tensor_type.shape.SetInParent()
                sizes = shape if name in self.constants else [None] * len(shape)
                kind.tensor_type.shape.dim.extend(pb.TensorShapeProto.Dimension(dim_value=size) for size in sizes)
        yield types
        yield [self.local.inferred_types().get(name, kind) for name, kind in zip(node.inputs, types)]


def _unsupported(node: OnnxNode, detail: str = "") -> error:
    opset = f"opset {node.opset}" if node.opset else "no opset imported"
    return error(f"unsupported op (domain {node.domain or 'ai.onnx'}, {opset}){detail}")


def _trimmed(names: Iterable[str]) -> tuple[str, ...]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)
