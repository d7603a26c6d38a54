"""The half of Net that lists, measures and edits its layers."""

from __future__ import annotations

import copy
import os
import sys
import threading
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cvdnn_layers.base import Array, Params, Shape, TensorSpec, error
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.guarded import guarded_methods
from cvdnn_onnx.listing import listing
from cvdnn_onnx.net.editing import with_blobs
from cvdnn_onnx.net.graphviz import to_dot
from cvdnn_onnx.net.names import LayerNames, main_layer, opencv_type, printable
from cvdnn_onnx.problems import refuse_problems
from cvdnn_onnx.runtime.blobs import convert
from cvdnn_onnx.runtime.engine import timings
from cvdnn_onnx.runtime.locks import ProcessLock
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.runtime.traces import Trace
from cvdnn_onnx.specs import infer_specs

SHAPE_KEYWORDS = "netInputShape", "netInputShapes"
PerLayer = tuple[tuple[Array, ...], ...]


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
        self._net = net
        self._id = layer_id

    def __repr__(self) -> str:
        return f"<Layer {self.name!r} ({self.type})>"

    @property
    def name(self) -> str:
        """The node's name."""
        return self._net.layer_node(self._id).name

    @property
    def type(self) -> str:
        """Under OpenCV 4's name for it."""
        return opencv_type(self._net.layer_node(self._id))

    @property
    def params(self) -> Params:
        """The dict that `cvdnn-onnx dump` prints."""
        return copy.deepcopy(self._net.layer_node(self._id).params)

    @property
    def blobs(self) -> Sequence[Array]:
        """Its stored operands, in ONNX's order and shapes."""
        return tuple(blob.copy() for blob in self._net.layer_blobs(self._id))

    @blobs.setter
    def blobs(self, blobs: Sequence[object]) -> None:
        self._net.replace_blobs(self._id, blobs)


class Inspection:
    session: Session
    _editing: ProcessLock
    _thread: PerThread
    _named: LayerNames | None = None

    @property
    def _graph(self) -> Graph:
        return self.session.graph

    def _use(self, session: Session) -> None:
        raise NotImplementedError

    @property
    def _names(self) -> LayerNames:
        graph = self._graph
        names = self._named
        if names is None or names.graph is not graph:
            names = self._named = LayerNames(graph)
        return names

    def layer_node(self, layer: int | str) -> Node:
        """The node that a layer's id or name stands for. For NetLayer."""
        return self._names.layers[self._names.id(layer)]

    def layer_blobs(self, layer: int | str) -> list[Array]:
        """Its stored operands themselves, which must not be modified. For NetLayer."""
        with self._editing.lock:
            is_in_the_graph = self._names.id(layer) <= len(self._graph.nodes)
            return self._graph.blobs(self.layer_node(layer)) if is_in_the_graph else []

    def replace_blobs(self, layer: int | str, blobs: Sequence[object]) -> None:
        """Give a layer copies of these in place of its stored operands. For NetLayer."""
        with self._editing.lock:
            self._use(self.session.with_graph(with_blobs(self._graph, self.layer_node(layer), blobs)))

    def latest_trace(self) -> Trace:
        """What this thread's latest forward pass ran. For `explain`."""
        return self._thread.trace

    def empty(self) -> bool:
        """Whether the Net has no model."""
        return not self._graph.outputs

    def getInputs(self) -> list[TensorInfo]:
        """The name, shape and type of each input, as declared."""
        return [TensorInfo(name, x.shape, x.dtype) for name, x in self._graph.inputs.items()]

    def getOutputs(self) -> list[TensorInfo]:
        """The name, shape and type of each output, as declared. An undeclared type is inferred."""
        graph = self._graph
        declared = graph.declared_outputs
        specs: dict[str, TensorSpec] = {}
        if any(name not in declared for name in graph.outputs):  # the types follow from any sizes that the model takes
            shapes = {x.name: [n if isinstance(n, int) else 64 for n in x.shape or ()] for x in self.getInputs()}
            specs, _ = infer_specs(graph, {n: TensorSpec(tuple(s), graph.inputs[n].dtype) for n, s in shapes.items()})
        inferred = {name: (None, spec.dtype) for name, spec in specs.items()}
        known = inferred | {name: (y.shape, y.dtype) for name, y in declared.items()}
        return [TensorInfo(name, *known.get(name, (None, None))) for name in graph.outputs]

    def getMetadata(self) -> dict[str, str]:
        """The model's `metadata_props`."""
        return dict(self._graph.metadata)

    def getLayerNames(self) -> tuple[str, ...]:
        """The layers' names, from id 1 on."""
        return tuple(node.name for node in self._names.layers[1:])

    def getLayerId(self, layer: str) -> int:
        """-1 if there is no such layer."""
        return self._names.ids.get(layer, -1)

    def getLayer(self, layerId: int | str = -1, *, layerName: str | None = None) -> NetLayer:
        """The layer of this id or name, or that makes the tensor of this name."""
        return NetLayer(self, self._names.id(layerName or layerId))

    def getLayerTypes(self) -> tuple[str, ...]:
        """The types in use, under OpenCV 4's names."""
        return tuple(sorted({opencv_type(node) for node in self._names.layers[1:]}))

    def getLayersCount(self, layerType: str) -> int:
        """How many layers have this type."""
        return sum(opencv_type(node) == layerType for node in self._names.layers[1:])

    def getUnconnectedOutLayers(self) -> Array:
        """The ids of the outputs' layers, in declared order."""
        return np.array(self._names.output_ids, np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        """The outputs' names, in declared order."""
        return self._graph.outputs

    def getParam(self, layer: int | str = -1, numParam: int = 0, *, layerName: str | None = None) -> Array:
        """A copy of one of a layer's blobs."""
        return self._blobs_up_to(layerName or layer, numParam)[numParam].copy()

    def setParam(
        self, layer: int | str = -1, numParam: int = 0, blob: object = None, *, layerName: str | None = None
    ) -> None:
        """Replace one of a layer's blobs by a copy of this one, which must have its shape."""
        with self._editing.lock:
            blobs = list[object](self._blobs_up_to(layerName or layer, numParam))
            blobs[numParam] = blob
            self.replace_blobs(layerName or layer, blobs)

    def _blobs_up_to(self, layer: int | str, number: int) -> list[Array]:
        blobs = self.layer_blobs(layer)
        if not isinstance(number, Integral) or not 0 <= number < len(blobs):
            raise error(f"{self.layer_node(layer).label}: numParam is {number!r}, but it has {len(blobs)} blobs")
        return blobs

    def getPerfProfile(self) -> tuple[int, Array]:
        """The ticks of this thread's latest forward pass: in all, and per layer."""
        frequency = _tick_frequency()
        nodes = list(enumerate(self._graph.nodes, 1))
        # A body's layers count towards the node that holds it. Their names need not be unique, and the optimizer
        # may copy a node or its layer, but it keeps the parameters.
        inner = [(member, i) for i, node in nodes for branch in node.branches for member in branch.walk()]
        holders = {id(member.params): i for member, i in inner}
        ids = {member.name: i for member, i in inner} | {node.name: i for i, node in nodes}
        ticks = np.zeros(len(self._names.layers))
        for timing in timings(self._thread.trace):
            node = main_layer(timing.node.members())
            ticks[holders.get(id(node.params)) or ids.get(node.name, 0)] += round(timing.seconds * frequency)
        return int(ticks.sum()), ticks[1:]

    def printPerfProfile(self) -> None:
        """Print the time of each layer in this thread's latest forward pass. Before any pass it prints nothing."""
        total, ticks = self.getPerfProfile()
        if not total:
            return
        rows = [(node.name, opencv_type(node), count) for node, count in zip(self._names.layers[1:], ticks) if count]
        rows.append(("Total", "", total))
        width = max(len(printable(name)) for name, _, _ in rows)
        for name, kind, count in rows:
            milliseconds = 1e3 * count / _tick_frequency()
            print(f"{printable(name):{width}}  {printable(kind):20} {milliseconds:10.3f} ms {count / total:7.1%}")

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
            layerId, *args = args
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
        nodes = self._names.layers if layerId is None else [self.layer_node(layerId)]
        refuse_problems(nodes)
        for node in nodes:
            if any(name and name not in specs for name in node.outputs):
                raise error(f"{node.label}: its shape depends on data, so only a forward pass can tell it")
        return nodes, specs

    def dump(self) -> str:
        """The layers as imported, in Graphviz's language."""
        return to_dot(self._graph)

    def dumpToFile(self, path: str | os.PathLike[str]) -> None:
        """Write what `dump` gives."""
        try:
            Path(path).write_text(self.dump(), encoding="utf-8")
        except OSError as fault:
            raise error(f"cannot write the dump: {fault}") from fault


def _tick_frequency() -> float:
    cv2 = sys.modules.get("cv2")
    return cv2.getTickFrequency() if cv2 else 1e9


def as_shape(shape: object) -> Shape:
    sizes = convert("the shape", shape, np.dtype(np.int64))
    if sizes.ndim != 1 or (sizes < 0).any():
        raise error(f"the shape is {shape!r}, but must be a list of sizes")
    return tuple(sizes.tolist())
