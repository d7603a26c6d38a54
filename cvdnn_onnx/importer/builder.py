"""The walk over a model's nodes."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import cvdnn_layers.ops  # noqa: F401  (registers the layers)
from cvdnn_layers.base import FAULTS, FLOAT32, Layer, Params, TensorSpec, create, error
from cvdnn_layers.ops.casting import Retyping
from cvdnn_layers.ops.sequences import Container, ContainerLayer
from cvdnn_onnx import specs
from cvdnn_onnx.graph import Declared, Graph, Node, UniqueNames
from cvdnn_onnx.importer import functions, values, wiring
from cvdnn_onnx.importer.control import CONTROL, Types
from cvdnn_onnx.importer.converters import Converter, by_tables, find
from cvdnn_onnx.importer.expansions import OUR_DOMAIN, OUR_LAYERS, Writer, find_expansion
from cvdnn_onnx.importer.functions import LocalFunctions
from cvdnn_onnx.importer.loading import Model
from cvdnn_onnx.importer.node import OnnxNode
from cvdnn_onnx.importer.protos import pb
from cvdnn_onnx.importer.schema import find_schema
from cvdnn_onnx.importer.scope import Scope, type_proto
from cvdnn_onnx.problems import UNSUPPORTED, refuse_problems, stopped

Custom = Mapping[str, Callable[[OnnxNode], Layer]]


def import_graph(model: Model, lenient: bool = False, custom: Custom | None = None) -> Graph:
    """A node that cannot run is kept, with its `problem`. Unless `lenient`, some output must do without such nodes.

    `custom` builds the layers for the ops that it names: "Foo" in any domain, or "my.Foo".
    Faults in the wiring are always refused.
    """
    proto = model.proto
    if not proto.graph.output:
        raise error("the model's graph has no outputs")
    for x in proto.graph.input:
        if (form := x.type.WhichOneof("value")) not in (None, "tensor_type", "sequence_type", "optional_type"):
            rule = "only tensors, sequences and optionals are supported"
            raise error(f"the input {x.name!r} is declared as a {form}, but {rule}")
    opsets = functions.versions(proto.opset_import)
    if proto.ir_version < 3:  # those files name no opset
        opsets.setdefault("", 1)
    graph = _Builder(model, custom or {}, LocalFunctions(proto)).build(proto.graph, _Place(opsets))
    if not lenient and all(stopped(graph)):
        refuse_problems(graph.nodes)
    typed = [y for y in proto.graph.output if y.type.tensor_type.elem_type in pb.TensorProto.DataType.values()[1:]]
    outputs = {y.name: values.declared(y) for y in typed}
    return replace(graph, declared_outputs=outputs, metadata={item.key: item.value for item in proto.metadata_props})


class _Place(NamedTuple):
    """Where a node stands: in the model's graph, or within subgraphs and functions."""

    opsets: Mapping[str, int]
    depth: int = 0
    prefix: str = ""
    expanding: bool = False  # within an op's definition, which may use layers that a file cannot


class _Builder(Scope):
    """Builds one Graph."""

    def __init__(self, model: Model, custom: Custom, local: LocalFunctions, outer: Scope | None = None) -> None:
        super().__init__(outer)
        self.model = model
        self.custom = custom
        self.local = local
        self.nodes: list[Node] = []
        self.node_names = UniqueNames()

    def build(self, graph: pb.GraphProto, place: _Place, passed: Sequence[str] = ()) -> Graph:
        """`passed` names more inputs, for what a subgraph reads from around it."""
        self.read_initializers(graph)
        self.read_inputs(graph, is_main=not place.depth)
        for name in passed:
            kind = self.dtypes.get(name)
            self.inputs[name] = Declared(kind if isinstance(kind, np.dtype) else FLOAT32, None)
        self.dtypes.update((name, array.dtype) for name, array in self.constants.items())
        outputs = [value.name for value in graph.output]
        self.tensors.taken.update(self.dtypes, *(node.output for node in graph.node))
        self.add_all(list(graph.node), set(self.dtypes), outputs, place)
        for index, name in enumerate(outputs):
            if name in self.inputs and isinstance(self.dtypes[name], Container):  # or a segment would have to copy it
                outputs[index] = self.tensors.fresh(name)
                self.add(pb.NodeProto(op_type="Identity", input=[name], output=[outputs[index]]), outputs[index], place)
        dtypes = {name: kind for name, kind in self.dtypes.items() if isinstance(kind, np.dtype)}
        feedable = {} if place.depth else self.feedable
        return Graph(tuple(self.nodes), self.inputs, tuple(outputs), self.constants, feedable=feedable, dtypes=dtypes)

    def read_initializers(self, graph: pb.GraphProto) -> None:
        stored = [(tensor.name, self.model.array(tensor)) for tensor in graph.initializer]
        stored += [(sparse.values.name, values.dense(self.model, sparse)) for sparse in graph.sparse_initializer]
        self.constants.update(stored)
        # Exporters list a shared weight once for each use.
        for name, array in stored:
            last = self.constants[name]
            if last is not array and (last.dtype != array.dtype or not np.array_equal(last, array)):
                raise error(f"the initializer {name!r} is listed twice, with different values")

    def read_inputs(self, graph: pb.GraphProto, is_main: bool) -> None:
        if "" in wiring.given(graph):
            raise error("an input or initializer has no name")
        for name, count in Counter(x.name for x in graph.input if x.name not in self.constants).items():
            if count > 1:
                raise error(f"the input {name!r} is listed twice")
        for x in graph.input:
            declared = values.declared(x)
            if x.name in self.constants:
                if is_main:
                    self.feedable[x.name] = Declared(self.constants[x.name].dtype, declared.shape)
            elif is_main and isinstance(kind := values.value_type(x.type), Container):
                self.inputs[x.name] = Declared(np.dtype(object), None)
                self.dtypes[x.name] = kind
            else:
                self.inputs[x.name] = declared
                self.dtypes.setdefault(x.name, declared.dtype)

    def add_all(self, nodes: Sequence[pb.NodeProto], start: set[str], outputs: Iterable[str], place: _Place) -> None:
        functions.check_depth(place.depth)
        names = self.unique_names(nodes, place.prefix)
        labels = [f"node {name!r} ({node.op_type})" for name, node in zip(names, nodes)]
        for index in wiring.in_order(nodes, labels, start, outputs):
            self.add(values.tidied(nodes[index]), names[index], place)

    def unique_names(self, nodes: Sequence[pb.NodeProto], prefix: str) -> list[str]:
        """The first node with each name from the file is settled first, so that no made-up name takes one."""
        first = {node.name: index for index, node in reversed(list(enumerate(nodes))) if node.name}
        settled = {index: self.node_names.fresh(f"{prefix}{name}") for name, index in first.items()}
        wishes = [node.name or f"{node.op_type}_{index}" for index, node in enumerate(nodes)]
        return [settled.get(index) or self.node_names.fresh(f"{prefix}{wish}") for index, wish in enumerate(wishes)]

    def add(self, proto: pb.NodeProto, name: str, place: _Place) -> None:
        domain = functions.standard(proto.domain)
        inputs, outputs = _trimmed(proto.input), _trimmed(proto.output)
        node = OnnxNode(name, proto.op_type, place.opsets.get(domain, 0), {}, list(inputs), list(outputs), domain, self)
        attributes = Params()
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
        if place.expanding and node.domain == OUR_DOMAIN and op in OUR_LAYERS:
            return self.add_layer(node, by_tables, (), [node.dtype(0)])
        ours = find_expansion(node)
        schema = None if node.domain else find_schema(op, node.opset)
        if ours and (not schema or node.opset < schema.since):  # no schema describes this form
            return self.expand(Writer(node).function(ours), proto, node, place)
        if not schema:
            raise _unsupported(node, f", which is not the standard {op}" if find_schema(op, 1) else "")
        node.opset = max(node.opset, schema.since)
        if op == "Split":  # an output that is omitted still takes its share
            node.outputs = list(proto.output)
        convert = find(op)
        if not (convert or op == "Constant" or ours or schema.expands):
            raise _unsupported(node)
        if (fitted := schema.fitted(proto.attribute, node.inputs, node.outputs)) is not schema:
            schema = fitted
            node.opset = fitted.since
        types = schema.output_types(tuple(map(self.dtypes.get, node.inputs)), len(node.outputs))
        if op == "Constant":
            return self.store(node.outputs[0], values.constant_value(node.attributes))
        self.waiting.append((proto, schema.since))
        if op in CONTROL:
            return self.add_control(proto, node, place)
        if op == "Identity" and isinstance(types[0], Container):
            node.type = "Optional"
            return self.keep(node, create(node.type, {}), types)
        if convert and not ours:
            return self.add_layer(node, convert, schema.required, types)
        function = Writer(node).function(ours) if ours else functions.definition(node.opset, proto, self.guesses(node))
        return self.expand(function, proto, node, place)

    def add_layer(self, node: OnnxNode, convert: Converter, required: Sequence[str], types: Types) -> None:
        for name, value in list(node.attributes.items()):
            if isinstance(value, tuple | str) and not value and name not in (*required, "shape"):
                node.take(name)  # an empty list or text stands for the default, but an empty shape is a scalar's
        params = convert(node)
        layer = create(node.type, params)
        if isinstance(layer, Retyping):
            types = [layer.result_type(*map(node.dtype, range(len(node.inputs))))]
        elif isinstance(layer, ContainerLayer):
            types = [layer.result_type(*map(self.dtypes.get, node.inputs))]
        self.keep(node, layer, types)
        self.measure(self.nodes[-1])

    def measure(self, node: Node) -> None:
        """Note the shapes of computed weights, so that their layer's dict is as full as with stored ones."""
        known = {name: TensorSpec.of(self.constants[name]) for name in node.inputs if name in self.constants}
        known |= {name: self.derived[name] for name in node.inputs if name in self.derived}
        if specs.can_infer(node, known):
            with suppress(error):  # it may never run, and is refused if it does
                specs.measure(node, known)
                self.derived.update((name, known[name]) for name in node.outputs if name in known)

    def keep(self, node: OnnxNode, layer: Layer, types: Types = (), branches: tuple[Graph, ...] = ()) -> None:
        self.dtypes.update((name, dtype) for name, dtype in zip(node.outputs, types) if name)
        inputs = tuple(node.inputs) if branches else _trimmed(node.inputs)
        self.nodes.append(
            Node(node.name, node.type, layer.params, inputs, tuple(node.outputs), layer, branches=branches)
        )

    def add_control(self, proto: pb.NodeProto, node: OnnxNode, place: _Place) -> None:
        graphs = {attribute.name: attribute.g for attribute in proto.attribute if attribute.HasField("g")}
        captured = {key: wiring.captured(graph) for key, graph in graphs.items()}
        passed = list({name: None for names in captured.values() for name in names if name not in self.constants})
        branches = []

        def build(key: str, operands: Types) -> Types:
            graph = graphs[key]
            read = captured[key]
            inner = _Builder(self.model, self.custom, self.local, self)
            stored = {tensor.name for tensor in graph.initializer}
            formals = [x for x in graph.input if x.name not in stored]
            if len(formals) != len(operands):
                raise error(f"its {key} declares {len(formals)} inputs, but is given {len(operands)}")
            for x, kind in zip(formals, operands):
                inner.dtypes[x.name] = values.value_type(x.type) if kind is None else kind
            inner.dtypes.update((name, self.dtypes.get(name)) for name in read)
            inner.constants.update((name, self.constants[name]) for name in read if name in self.constants)
            # The other branch may use one of the passed names for a tensor of its own.
            inner.tensors.taken.update(read, wiring.given(graph), *(child.output for child in graph.node))
            names = [name if name in read else inner.tensors.fresh(name) for name in passed]
            branch = inner.build(graph, place._replace(depth=place.depth + 1), names)
            branches.append(branch)
            if any(stopped(branch)):
                try:
                    refuse_problems(branch.nodes)
                except error as refusal:
                    raise error(f"in its {key}, {refusal}") from None
            return [inner.dtypes.get(name) for name in branch.outputs]

        params, types = CONTROL[node.type](node, build)
        node.inputs += passed
        self.keep(node, create(node.type, params), types, tuple(branches))

    def inline(self, function: pb.FunctionProto, proto: pb.NodeProto, node: OnnxNode, place: _Place) -> None:
        body = functions.inline(function, proto, node.name, self.tensors)
        self.local.spend(body)
        opsets = {**place.opsets, **functions.versions(function.opset_import)}
        start = set(filter(None, wiring.reads(proto)))
        inside = _Place(opsets, place.depth + 1, f"{node.name}/", place.expanding)
        self.add_all(body, start, filter(None, node.outputs), inside)

    def expand(self, function: pb.FunctionProto, proto: pb.NodeProto, node: OnnxNode, place: _Place) -> None:
        """Put its definition in place of an op that has no layer. If that cannot run, the op takes the blame."""
        first = len(self.nodes)
        self.inline(function, proto, node, place._replace(expanding=True))
        if failed := next((part for part in self.nodes[first:] if part.problem), None):
            del self.nodes[first:]
            raise _unsupported(node, f": its definition needs {failed.type}: {failed.problem}")

    def guesses(self, node: OnnxNode) -> Iterator[list[pb.TypeProto]]:
        """The operands' types: first with no size that is only a hint, and then with all that can be inferred."""
        types = []
        for index, name in enumerate(node.inputs):
            if (shape := node.shape(index)) and name not in self.constants:
                shape = (None,) * len(shape)
            types.append(type_proto(self.dtypes.get(name), shape) if name else pb.TypeProto())
        yield types
        yield [self.type_of(name) if name else pb.TypeProto() for name in node.inputs]


def _unsupported(node: OnnxNode, detail: str = "") -> error:
    opset = f"opset {node.opset}" if node.opset else "no opset imported"
    return error(f"{UNSUPPORTED} (domain {node.domain or 'ai.onnx'}, {opset}){detail}")


def _trimmed(names: Iterable[str]) -> tuple[str, ...]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)
