"""Writing an equivalent model that other engines read right."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner

from cvdnn_layers.base import Array, TensorSpec, blaming, error
from cvdnn_onnx.graph import Graph, Node, UniqueNames
from cvdnn_onnx.guarded import guarded
from cvdnn_onnx.importer import Source, import_graph, load_model
from cvdnn_onnx.importer.wiring import every_node, remove_inputs
from cvdnn_onnx.net import Net
from cvdnn_onnx.optimize import optimize
from cvdnn_onnx.specs import infer_specs
from cvdnn_onnx.tools.checking import case_of, with_constants
from cvdnn_onnx.tools.dialects import misreadings
from cvdnn_onnx.tools.difference import relative_error
from cvdnn_onnx.tools.editing import declaration, redeclare, serialized
from cvdnn_onnx.tools.rewriting import Chain, rewrite
from cvdnn_onnx.tools.subject import InspectedModel, Shapes, spell
from cvdnn_onnx.tools.writing import refuse_overwrite, write_whole


@dataclass(frozen=True)
class Change:
    name: str
    engines: dict[str, str]  # what each did with the node as it was
    changes: list[str]


@dataclass(frozen=True)
class Fix:
    layers: list[Change]
    other_changes: list[str]  # to declarations and storage
    error: float  # against the original, as a share of the largest value
    notes: list[str]
    model: onnx.ModelProto = field(repr=False, compare=False)


@guarded
def fix(
    model: Source, output: str | os.PathLike[str] | None = None, opencv4: bool = False, shapes: Shapes = None
) -> Fix:
    """Rewrite the ConvTranspose nodes that OpenCV 5, onnxruntime or OpenVINO misread, and on request OpenCV 4.

    The result is run against the original, and only then written to `output`, if that is given.
    """
    inspected = InspectedModel(model, shapes)
    target = None if output is None else Path(output).expanduser()
    if target:
        refuse_overwrite([target], inspected.files())
    inspected.require_runnable()
    flat = inspected
    in_functions = [node for body in inspected.model.proto.functions for node in every_node(body.node)]
    if any(node.op_type == "ConvTranspose" for node in in_functions):
        flat = InspectedModel(onnx.inliner.inline_local_functions(inspected.model.inlined()), shapes)
    fixer = _Fixer(flat, opencv4)
    if inspected.model.external_files():
        fixer.other_changes.append("moved the external weights into the file")
    if flat is not inspected:
        fixer.other_changes.append("inlined the model's functions")
    fixer.mend(fixer.proto.graph, flat.graph, flat.specs)
    fixer.declare()
    apart = _verify(inspected, fixer.proto)
    if target:
        write_whole(target, serialized(fixer.proto))
    return Fix(fixer.changes, fixer.other_changes, apart, inspected.notes, fixer.proto)


class _Fixer:
    def __init__(self, inspected: InspectedModel, opencv4: bool) -> None:
        self.inspected = inspected
        self.opencv4 = opencv4
        self.proto = inspected.model.inlined()
        self.opset = next((entry.version for entry in self.proto.opset_import if entry.domain in ("", "ai.onnx")), 1)
        taken = [name for node in every_node(self.proto.graph.node) for name in (node.name, *node.input, *node.output)]
        self.names = UniqueNames([*taken, *inspected.specs])
        self.changes: list[Change] = []
        self.other_changes: list[str] = []
        self.doubled = cache(self._doubled)

    def _doubled(self, name: str, axis: int) -> Mapping[str, TensorSpec]:
        """Every spec, were this size of this input twice as large."""
        spec = self.inspected.inputs[name]
        spec = spec._replace(shape=tuple(n * 2 if i == axis else n for i, n in enumerate(spec.shape)))
        return infer_specs(self.inspected.graph, self.inspected.inputs | {name: spec})[0]

    def mend(self, proto: onnx.GraphProto, graph: Graph, outer: Mapping[str, TensorSpec]) -> None:
        specs = with_constants(graph, outer)
        old_weights = set()
        for index, original in reversed(list(enumerate(proto.node))):
            node = graph.makers.get(original.output[0])
            if node and node.branches:
                branches = {attribute.name: attribute.g for attribute in original.attribute}
                keys = ("then_branch", "else_branch") if node.type == "If" else ("body",)
                for key, branch in zip(keys, node.branches):
                    self.mend(branches[key], branch, specs)
            elif node and node.type == "Deconvolution":
                with blaming(node):
                    replacement = self.replacement(original, node, graph, specs)
                if replacement:
                    del proto.node[index]
                    for new in reversed(replacement):
                        proto.node.insert(index, new)
                    old_weights.add(node.inputs[1])
        _drop_if_unread(proto, old_weights)

    def replacement(
        self, original: onnx.NodeProto, node: Node, graph: Graph, specs: Mapping[str, TensorSpec]
    ) -> list[onnx.NodeProto]:
        case = case_of(self.inspected, node, specs)
        if case is None:
            raise error("the shape of its weights is only known in a run, so it cannot be checked or rewritten")
        engines = {name: does for name, does in misreadings(case).items() if self.opencv4 or name != "OpenCV 4"}
        if not engines:
            return []
        if case.geometry.output_shape:
            self.pin(node)
        if self.opencv4 and case.beyond_opencv4:
            raise error(f"OpenCV 4 {engines['OpenCV 4']}, and no rewrite can change that")
        weights = specs[node.inputs[1]].value
        if weights is None and self.opencv4:
            weights = optimize(graph, node.inputs[1:2], False, {}).constants.get(node.inputs[1])
            if weights is None:
                raise error("its weights are only known in a run, but OpenCV 4 needs them constant")
        chain = Chain(original.input[0], node.name, self.opset, self.names)
        self.changes.insert(0, Change(node.name, engines, rewrite(original, chain, case.axes, weights, self.opencv4)))
        return chain.nodes

    def pin(self, node: Node) -> None:
        """The pads that output_shape stands for hold at one size only: declare each input size that reaches it."""
        inspected = self.inspected
        if node.inputs[0] not in inspected.specs:
            raise error("its output_shape stands for pads that depend on a size that is only known in a run")
        for value in [value for value in self.proto.graph.input if value.name in inspected.inputs]:
            spec = inspected.inputs[value.name]
            axes = inspected.open_axes(value.name)
            for axis in range(spec.rank) if axes is None else axes:
                x = self.doubled(value.name, axis).get(node.inputs[0])
                # If the model refuses the doubled size, only the batch is taken not to matter.
                unaffected = x.shape[2:] == inspected.specs[node.inputs[0]].shape[2:] if x else axis == 0
                if unaffected:
                    continue
                if value.name in inspected.picked:
                    raise error(
                        f"its output_shape stands for pads that depend on the size of the input {value.name!r}, "
                        f"which is dynamic: give the real one, as in --shape {value.name}={spell(spec.shape)}"
                    )
                if not value.type.tensor_type.HasField("shape"):
                    value.CopyFrom(declaration(value.name, spec))
                dim = value.type.tensor_type.shape.dim[axis]
                if dim.dim_value <= 0:
                    dim.dim_value = spec.shape[axis]
                    self.other_changes.append(f"pinned axis {axis} of the input {value.name!r} to {dim.dim_value}")

    def declare(self) -> None:
        graph = self.proto.graph
        specs = self.inspected.specs
        mended = redeclare(graph.input, self.inspected.inputs, sized=True)
        if mended or self.changes:
            mended += redeclare([*graph.output, *graph.value_info], specs)
        for value in [*graph.input, *graph.output] if self.opencv4 else ():  # it asserts that each has a shape
            if not value.type.tensor_type.HasField("shape") and value.name in specs:
                value.CopyFrom(declaration(value.name, specs[value.name]))
                mended.append(value.name)
        if mended:
            self.other_changes.append(f"corrected the declared shape of {', '.join(map(repr, mended))}")


def _verify(inspected: InspectedModel, fixed: onnx.ModelProto) -> float:
    feeds = inspected.feeds()
    results = []
    for proto in inspected.model.inlined(), onnx.load_from_string(serialized(fixed)):
        for node in every_node(proto.graph.node):  # so that both draw the same numbers
            random = node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")
            if random and all(attribute.name != "seed" for attribute in node.attribute):
                node.attribute.append(onnx.helper.make_attribute("seed", 1.0))
        with warnings.catch_warnings(action="ignore"):
            graph = import_graph(load_model(proto))
        results.append(Net(graph).forward(feeds, list(graph.outputs)))
    worst = 0.0
    for name, *pair in zip(inspected.graph.outputs, *results):
        before, after = map(_flattened, pair)
        worst = max(worst, relative_error(before, after) if before.shape == after.shape else float("inf"))
        if worst > (1e-2 if before.dtype.itemsize == 2 else 1e-3):
            raise error(f"nothing was written, since the rewritten model's output {name!r} is off by {worst:.2g}")
    return worst


def _flattened(y: Array) -> Array:
    """A sequence's tensors, end to end. An optional may hold None."""
    if not y.dtype.hasobject:
        return y
    return np.concatenate([np.zeros(0, np.float16), *[_flattened(x).ravel() for x in y.flat if x is not None]])


def _drop_if_unread(graph: onnx.GraphProto, names: set[str]) -> None:
    read = {name for node in every_node(graph.node) for name in node.input} | {value.name for value in graph.output}
    remove_inputs(graph, names & {tensor.name for tensor in graph.initializer} - read)
