"""`Net.forwardStream`: a model's global head, run once, and its local tail, run as a stream.

In a piper voice the text encoder and the durations see the whole sentence, while the flow and the vocoder are local.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, error
from cvdnn_layers.ops.control import If
from cvdnn_layers.ops.convolution import Windowed
from cvdnn_onnx.graph import Graph
from cvdnn_onnx.tiling.fields import GLOBAL, RANDOM, Obstacle
from cvdnn_onnx.tiling.footprints import has_rule
from cvdnn_onnx.tiling.graphs import Runnable, Spawn, between, check_inputs, input_specs, remember
from cvdnn_onnx.tiling.streams import Blobs, Pipeline, Pipelines, StageContext, refusing

FIRST_PIECE = 4096  # output samples, a fifth of a second of speech
MAX_GROWTH = 16  # pieces double up to this, since a longer one wastes less on its halo and there is sound to play
MIN_PIECES = 8  # the first piece is no larger a part of the whole than this


class HeadAndTail:
    """Where the tail starts can depend on sizes, so the first call finds it, and moves it back if it must."""

    def __init__(self, graph: Graph, spawn: Spawn) -> None:
        self._graph, self._spawn, self._heads = graph, spawn, dict[Hashable, tuple[Graph, Runnable]]()
        self._from_shapes, self._obstacles = {"", *graph.constants}, list[Obstacle]()
        for node in graph.nodes:
            layer = node.layer
            if not layer.deterministic:
                self._obstacles.append(Obstacle(graph, node, RANDOM))
            elif layer.shape_only or self._from_shapes.issuperset(node.inputs):
                self._from_shapes.update(node.outputs)
            else:
                steered = not {*node.value_inputs()} - graph.inputs.keys() <= self._from_shapes
                if steered or not has_rule(layer) and not isinstance(layer, If):
                    self._obstacles.append(Obstacle(graph, node, GLOBAL))
        self._tail: Pipelines | None = None

    def forward(self, blobs: Blobs) -> Iterator[Array]:
        check_inputs(self._graph, blobs)
        with refusing():
            while True:
                pipelines = self._tail
                joints = list(pipelines.graph.inputs) if pipelines else self._joints()
                blobs = self._run_head(blobs, joints)
                if not pipelines:
                    tail = between(self._graph, _dtypes(blobs), self._graph.outputs)
                    pipelines = self._tail = Pipelines(tail, self._spawn)
                windows = [node.inputs[0] for node in pipelines.graph.nodes if isinstance(node.layer, Windowed)]
                ranked = [(x.ndim > 1, name in windows, x.shape[-1], name) for name, x in blobs.items() if x.ndim]
                if not ranked or not blobs[lead := max(ranked)[-1]].size:
                    raise error(f"there is nothing to stream: the shapes are {[x.shape for x in blobs.values()]}")
                try:
                    return _pieces(pipelines.get(input_specs(pipelines.graph, blobs), lead), blobs)
                except Obstacle as obstacle:
                    self._obstacles.append(obstacle)
                    self._tail = None

    def _joints(self) -> list[str]:
        """The tail starts at the first windows that no obstacle needs. What lies before them is cheap to run whole."""
        graph, stopped = self._graph, {obstacle.node.name for obstacle in self._obstacles}
        head, local = set(graph.inputs), set[str]()
        for node in reversed(graph.nodes):
            stops = node.name in stopped or node.branches and any(n.startswith(f"{node.name}/") for n in stopped)
            if stops or not head.isdisjoint(node.outputs):
                head.update(filter(None, node.outputs), {*node.inputs} - self._from_shapes)
        for node in graph.nodes if self._obstacles else ():
            if head.isdisjoint(node.outputs) and not self._from_shapes.issuperset(node.outputs):
                side = local if isinstance(node.layer, Windowed) or not local.isdisjoint(node.inputs) else head
                side.update(filter(None, node.outputs))
        if self._obstacles and graph.outputs[0] not in local:
            order = {node.name: i for i, node in enumerate(graph.nodes)}
            raise max(self._obstacles, key=lambda obstacle: order.get(obstacle.node.name, len(order)))
        return list(between(graph, dict.fromkeys(head, FLOAT32), graph.outputs).inputs)

    def _run_head(self, blobs: Blobs, joints: Sequence[str]) -> Blobs:
        """It starts from the tensors at hand, so no random number is drawn twice."""
        if missing := [name for name in joints if name not in blobs]:
            key, dtypes = (*blobs, "", *missing), _dtypes(blobs)
            graph, head = remember(self._heads, key, partial(self._head, dtypes, missing))
            blobs = blobs | dict(zip(missing, head.forward({name: blobs[name] for name in graph.inputs}, [])))
        return {name: blobs[name] for name in joints}

    def _head(self, dtypes: dict[str, np.dtype], outputs: Sequence[str]) -> tuple[Graph, Runnable]:
        graph = between(self._graph, dtypes, outputs)
        return graph, self._spawn(graph)


def _dtypes(blobs: Blobs) -> dict[str, np.dtype]:
    return {name: x.dtype for name, x in blobs.items()}


def _pieces(pipeline: Pipeline, blobs: Blobs) -> Iterator[Array]:
    field, [output] = pipeline.field, pipeline.field.graph.outputs
    length, period, contexts = blobs[field.lead].shape[-1], field.period, list[StageContext]()
    size = first = math.ceil(min(FIRST_PIECE / field.tracks[output].scale, Fraction(length, MIN_PIECES)) / period)
    start, stop = 0, (first + max(math.ceil(field.halo(output)[1] / period), 0)) * period
    while start < length:
        given = {n: blobs[n][t.part(int(start * t.scale), int(stop * t.scale))] for n, t in field.cut.items()}
        with refusing():
            contexts, pieces = pipeline.advance(contexts, blobs | given, stop >= length)
        if pieces[output].size:
            yield pieces[output]
        size = min(2 * size, MAX_GROWTH * first)
        start, stop = stop, stop + size * period
