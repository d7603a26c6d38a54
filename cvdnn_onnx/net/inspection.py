"""The half of Net that lists, measures and edits its layers."""

from __future__ import annotations

import copy
import os
import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cvdnn_layers.base import Array, Params, Shape, TensorSpec, error
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.listing import listing
from cvdnn_onnx.net.names import LayerNames, leader, opencv_type
from cvdnn_onnx.problems import refuse_problems
from cvdnn_onnx.runtime.blobs import convert
from cvdnn_onnx.runtime.custom import CustomLayer
from cvdnn_onnx.runtime.engine import timings
from cvdnn_onnx.runtime.plans import Trace
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.specs import infer_specs

SHAPE_KEYWORDS = "netInputShape", "netInputShapes"
PerLayer = tuple[tuple[Array, ...], ...]
# Graphviz also reads HTML entities in a plain label.
_DOT_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


class TensorInfo(NamedTuple):
    """An input or output, as the model declares it. What is undeclared is None."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype | None


class PerThread(threading.local):
    def __init__(self) -> None:
        self.blobs: dict[str, Array] = {}  # what setInput has kept
        self.trace: Trace = []  # of the latest forward pass


@guarded_methods
class NetLayer:
    """One layer of a Net. What it gives are copies: to change the weights, assign `blobs`."""

    __slots__ = ("_id", "_net")

    def __init__(self, net: Inspection, layer_id: int) -> None:
        self._net, self._id = net, layer_id

    def __repr__(self) -> str:
        return f"<Layer {self.name!r} ({self.type})>"

    @property
    def name(self) -> str:
        return self._net._node(self._id).name

    @property
    def type(self) -> str:
        return opencv_type(self._net._node(self._id))

    @property
    def params(self) -> Params:
        return copy.deepcopy(self._net._node(self._id).params)

    @property
    def blobs(self) -> Sequence[Array]:
        return tuple(blob.copy() for blob in self._net._blobs(self._id))

    @blobs.setter
    def blobs(self, blobs: Sequence[object]) -> None:
        net = self._net
        with net._editing:
            net._use(net.session.with_graph(_with_blobs(net._graph, net._node(self._id), blobs)))


class Inspection:
    session: Session
    _editing: threading.RLock
    _thread: PerThread
    _named: tuple[Graph, LayerNames] | None = None

    @property
    def _graph(self) -> Graph:
        return self.session.graph

    def _use(self, session: Session) -> None:
        raise NotImplementedError

    @property
    def _names(self) -> LayerNames:
        graph, named = self._graph, self._named
        if named is None or named[0] is not graph:
            named = self._named = graph, LayerNames(graph)
        return named[1]

    def _node(self, layer: int | str) -> Node:
        return self._names.layers[self._names.id(layer)]

    def _blobs(self, layer: int | str) -> list[Array]:
        with self._editing:
            return self._graph.blobs(self._node(layer)) if self._names.id(layer) <= len(self._graph.nodes) else []

    def empty(self) -> bool:
        return not self._graph.outputs

    def getInputs(self) -> list[TensorInfo]:
        return [TensorInfo(name, found.shape, found.dtype) for name, found in self._graph.inputs.items()]

    def getOutputs(self) -> list[TensorInfo]:
        graph, declared = self._graph, self._graph.declared_outputs
        specs: dict[str, TensorSpec] = {}
        if any(name not in declared for name in graph.outputs):  # the types follow from any sizes that the model takes
            shapes = {x.name: [n if isinstance(n, int) else 64 for n in x.shape or ()] for x in self.getInputs()}
            specs, _ = infer_specs(graph, {n: TensorSpec(tuple(s), graph.inputs[n].dtype) for n, s in shapes.items()})
        known = {name: (None, spec.dtype) for name, spec in specs.items()}
        found = known | {name: (y.shape, y.dtype) for name, y in declared.items()}
        return [TensorInfo(name, *found.get(name, (None, None))) for name in graph.outputs]

    def getMetadata(self) -> dict[str, str]:
        return dict(self._graph.metadata)

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(node.name for node in self._names.layers[1:])

    def getLayerId(self, layer: str) -> int:
        """-1 if there is no such layer."""
        return self._names.ids.get(layer, -1)

    def getLayer(self, layerId: int | str = -1, *, layerName: str | None = None) -> NetLayer:
        return NetLayer(self, self._names.id(layerName or layerId))

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({opencv_type(node) for node in self._names.layers[1:]}))

    def getLayersCount(self, layerType: str) -> int:
        return sum(opencv_type(node) == layerType for node in self._names.layers[1:])

    def getUnconnectedOutLayers(self) -> Array:
        return np.array(self._names.output_ids, np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return self._graph.outputs

    def getParam(self, layer: int | str = -1, numParam: int = 0, *, layerName: str | None = None) -> Array:
        return self._blobs_up_to(layerName or layer, numParam)[numParam].copy()

    def setParam(
        self, layer: int | str = -1, numParam: int = 0, blob: object = None, *, layerName: str | None = None
    ) -> None:
        with self._editing:
            blobs = list[object](self._blobs_up_to(layerName or layer, numParam))
            blobs[numParam] = blob
            self.getLayer(layerName or layer).blobs = blobs

    def _blobs_up_to(self, layer: int | str, number: int) -> list[Array]:
        blobs = self._blobs(layer)
        if not isinstance(number, Integral) or not 0 <= number < len(blobs):
            raise error(f"{self._node(layer).label}: numParam is {number!r}, but it has {len(blobs)} blobs")
        return blobs

    def getPerfProfile(self) -> tuple[int, Array]:
        """The ticks of this thread's latest forward pass: in all, and per layer."""
        frequency = sys.modules["cv2"].getTickFrequency() if sys.modules.get("cv2") else 1e9
        nodes = list(enumerate(self._graph.nodes, 1))
        # A body's layers count towards the node that holds it. Their names need not be unique, and the optimizer
        # may copy a node or its layer, but it keeps the parameters.
        inner = [(member, i) for i, node in nodes for branch in node.branches for member in branch.walk()]
        holders = {id(member.params): i for member, i in inner}
        ids = {member.name: i for member, i in inner} | {node.name: i for i, node in nodes}
        ticks = np.zeros(len(self._names.layers))
        for timing in timings(self._thread.trace):
            node = leader(timing.node)
            ticks[holders.get(id(node.params)) or ids.get(node.name, 0)] += round(timing.seconds * frequency)
        return int(ticks.sum()), ticks[1:]

    def getLayersShapes(self, *args: object, **named: object) -> tuple[Array, PerLayer, PerLayer]:
        """`getLayersShapes(netInputShapes)`: the ids, and each layer's input shapes and output shapes."""
        nodes, specs = self._measure(args, named)

        def shapes(names: Sequence[str]) -> tuple[Array, ...]:
            return tuple(np.array(specs[n].shape, np.int32) for n in names if n and n not in self._graph.constants)

        ids = np.arange(len(nodes), dtype=np.int32)
        return ids, tuple(shapes(node.inputs) for node in nodes), tuple(shapes(node.outputs) for node in nodes)

    def getFLOPS(self, *args: object, **named: object) -> int:
        """`getFLOPS([layerId,] netInputShapes)`. A multiply and an add count as two."""
        nodes, specs = self._measure(args, named)
        return sum(node.flops(specs) for node in nodes)

    def getMemoryConsumption(self, *args: object, **named: object) -> tuple[int, int]:
        """`getMemoryConsumption([layerId,] netInputShapes)`: the bytes of the weights, and of all results unshared."""
        nodes, specs = self._measure(args, named)
        stored = {name for node in nodes for name in node.inputs if name in self._graph.constants}
        made = {name for node in nodes for name in node.outputs if name}
        return sum(specs[name].nbytes for name in stored), sum(specs[name].nbytes for name in made)

    def _measure(self, args: Sequence[Any], named: Params) -> tuple[list[Node], dict[str, TensorSpec]]:
        """The layers asked about and every spec, from any of OpenCV's overloads. The model knows the input types."""
        if unknown := named.keys() - {"layerId", *SHAPE_KEYWORDS, "netInputType", "netInputTypes"}:
            raise error(f"there is no argument {min(unknown)!r}: the shapes are called netInputShapes")
        layerId = named.get("layerId")
        if args and isinstance(args[0], int | np.integer | str):
            layerId, args = args[0], args[1:]
        declared = [wanted.declared for wanted in self.session.inputs.values()]
        shapes = next(s for s in (*args[:1], *map(named.get, SHAPE_KEYWORDS), declared) if s is not None)
        shapes = [shapes] if len(shapes) and isinstance(shapes[0], Integral) else shapes
        if len(shapes) != len(self.session.inputs):
            raise error(f"{len(shapes)} shapes are given, but the inputs are {listing(self.session.inputs)}")
        inputs = {name: TensorSpec(as_shape(s), x.dtype) for (name, x), s in zip(self.session.inputs.items(), shapes)}
        for name, spec in inputs.items():
            self.session.inputs[name].check(spec.shape)
        specs, refusals = infer_specs(self._graph, inputs)
        if refusals:
            raise error(next(iter(refusals.values())))
        nodes = self._names.layers if layerId is None else [self._node(layerId)]
        refuse_problems(nodes)
        for node in nodes:
            if any(name and name not in specs for name in node.outputs):
                raise error(f"{node.label}: its shape depends on data, so only a forward pass can tell it")
        return nodes, specs

    def dump(self) -> str:
        """The layers as imported, in Graphviz's language."""
        return _to_dot(self._graph)

    def dumpToFile(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).write_text(self.dump(), encoding="utf-8")
        except OSError as fault:
            raise error(f"cannot write the dump: {fault}") from fault


def as_shape(shape: object) -> Shape:
    sizes = convert("the shape", shape, np.dtype(np.int64))
    if sizes.ndim != 1 or (sizes < 0).any():
        raise error(f"the shape is {shape!r}, but must be a list of sizes")
    return tuple(sizes.tolist())


def _with_blobs(graph: Graph, node: Node, blobs: Sequence[object]) -> Graph:
    """A graph in which this node, and no other, has copies of these blobs."""
    stored = [i for i, name in enumerate(node.inputs) if name in graph.constants]
    if not isinstance(blobs, list | tuple) or len(blobs) != len(stored):
        found = f"{len(blobs)} blobs" if isinstance(blobs, list | tuple) else f"a {type(blobs).__name__}"
        raise error(f"{node.label}: it was given {found}, but needs a list of {len(stored)}")
    constants, inputs = dict(graph.constants), list(node.inputs)
    others = {*graph.outputs, *(name for other in graph.nodes if other is not node for name in other.inputs)}
    names = graph.names()
    for number, (i, blob) in enumerate(zip(stored, blobs)):
        name, old = inputs[i], graph.constants[inputs[i]]
        if blob is old:
            continue
        new = convert(f"{node.label}: blob {number}", blob, old.dtype)
        if new.squeeze().shape != old.squeeze().shape:  # OpenCV 4 keeps a bias as (C, 1)
            raise error(f"{node.label}: blob {number} is given the shape {new.shape}, but must keep {old.shape}")
        if name in others or inputs.count(name) > 1:
            inputs[i] = names.fresh(name)
        constants[inputs[i]] = new.reshape(old.shape).copy()
    edited = replace(node, inputs=tuple(inputs))
    if isinstance(node.layer, CustomLayer):
        edited = replace(edited, layer=CustomLayer(node.layer.user_class, edited, constants))
    return replace(graph, nodes=tuple(edited if n is node else n for n in graph.nodes), constants=constants)


def _to_dot(graph: Graph) -> str:
    """Vertices are numbered, so text from the model appears only inside labels."""
    lines = ["digraph G {", "\tnode [shape=box]"]
    makers = {name: f"input{i}" for i, name in enumerate(graph.inputs)}
    for name, declared in graph.inputs.items():
        shape = " x ".join(str(size or "?") for size in declared.shape or ())
        lines.append(f"\t{makers[name]} [shape=ellipse, label={_label([name, f'{declared.dtype} {shape}'])}]")
    for i, node in enumerate(graph.nodes, 1):
        params = [f"{key} : {_brief(value)}" for key, value in sorted(node.params.items())]
        blobs = [f"blob : {_brief(blob)}" for blob in graph.blobs(node)]
        lines.append(f"\tlayer{i} [label={_label([node.name, opencv_type(node), *params, *blobs])}]")
        lines += [f"\t{makers[name]} -> layer{i} [label={_label([name])}]" for name in node.inputs if name in makers]
        makers.update((name, f"layer{i}") for name in node.outputs if name)
    for i, name in enumerate(graph.outputs):
        lines.append(f"\toutput{i} [shape=ellipse, label={_label([name])}]")
        if name in makers:
            lines.append(f"\t{makers[name]} -> output{i}")
    return "\n".join([*lines, "}", ""])


def _brief(value: object) -> str:
    return f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else str(value)


def _label(lines: Iterable[str]) -> str:
    visible = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
    return '"' + "\\n".join(line.translate(_DOT_ESCAPES) for line in visible) + '"'
