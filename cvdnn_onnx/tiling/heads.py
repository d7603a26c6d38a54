"""`Net.forwardStream`: a model's global head, run once, and its local tail, run as a stream.

In a piper voice the text encoder and the durations see the whole sentence, while the flow and the vocoder are local.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from cvdnn_layers.base import FLOAT32, Array, error
from cvdnn_layers.ops.control import If
from cvdnn_layers.ops.convolution import Windowed
from cvdnn_layers.recent import Recent
from cvdnn_onnx.graph import Graph, between
from cvdnn_onnx.runtime.session import Session
from cvdnn_onnx.tiling.fields import GLOBAL, RANDOM, Obstacle
from cvdnn_onnx.tiling.footprints import has_rule
from cvdnn_onnx.tiling.graphs import Spawn, check_inputs, for_crops, input_specs, shapes_of
from cvdnn_onnx.tiling.streams import Blobs, Pipeline, Pipelines, StageContext, check_exported_sizes, refusing

FIRST_PIECE = 4096  # output samples, a fifth of a second of speech
MAX_GROWTH = 16  # pieces double up to this, since a longer one wastes less on its halo and there is sound to play
MIN_PIECES = 8  # the first piece is no larger a part of the whole than this
MAX_HEADS = 8


class HeadAndTail:
    """Where the tail starts can depend on sizes, so the first call finds it, and moves it back if it must."""

    def __init__(self, graph: Graph, spawn: Spawn) -> None:
        self._graph = graph
        self._whole = spawn(graph)
        self._spawn = partial(for_crops, self._whole)
        self._heads = Recent[Session](max_items=MAX_HEADS)
        self._from_shapes = {"", *graph.constants}
        self._obstacles: list[Obstacle] = []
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
        check_exported_sizes(self._whole, shapes_of(blobs))
        with refusing():
            while True:
                pipelines = self._tail
                joints = list(pipelines.graph.inputs) if pipelines else self._joints()
                blobs = self._run_head(blobs, joints)
                if not pipelines:
                    tail = between(self._graph, _dtypes(blobs), self._graph.outputs)
                    pipelines = self._tail = Pipelines(tail, self._spawn)
                lead = _lead(pipelines.graph, blobs)
                try:
                    pipeline = pipelines.get(input_specs(pipelines.graph, blobs), lead)
                    pipeline.check_up_to(blobs[lead].shape[-1])
                    return _pieces(pipeline, blobs)
                except Obstacle as obstacle:
                    self._obstacles.append(obstacle)
                    self._tail = None

    def _joints(self) -> list[str]:
        """The tail starts at the first windows that no obstacle needs. What lies before them is cheap to run whole."""
        graph = self._graph
        stopped = {obstacle.node.name for obstacle in self._obstacles}
        head = set(graph.inputs)
        local: set[str] = set()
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
            key = tuple(blobs), tuple(missing)
            head = self._heads.remember(key, partial(self._head, _dtypes(blobs), missing))
            results = head.run({name: blobs[name] for name in head.graph.inputs})
            blobs = blobs | dict(zip(missing, results))
        return {name: blobs[name] for name in joints}

    def _head(self, dtypes: dict[str, np.dtype], outputs: Sequence[str]) -> Session:
        return self._spawn(between(self._graph, dtypes, outputs))


def _lead(tail: Graph, blobs: Blobs) -> str:
    """The tail's input that the pieces are measured in."""
    windowed = [node.inputs[0] for node in tail.nodes if isinstance(node.layer, Windowed)]

    def prominence(name: str) -> tuple[bool, bool, int, str]:
        return blobs[name].ndim > 1, name in windowed, blobs[name].shape[-1], name

    lead = max((name for name, x in blobs.items() if x.ndim), key=prominence, default="")
    if not lead or not blobs[lead].size:
        raise error(f"there is nothing to stream: the shapes are {[x.shape for x in blobs.values()]}")
    return lead


def _dtypes(blobs: Blobs) -> dict[str, np.dtype]:
    return {name: x.dtype for name, x in blobs.items()}


def _pieces(pipeline: Pipeline, blobs: Blobs) -> Iterator[Array]:
    field = pipeline.field
    [output] = field.graph.outputs
    length = blobs[field.lead].shape[-1]
    period = field.period
    contexts: list[StageContext] = []
    # These three count periods of the input.
    first = math.ceil(min(FIRST_PIECE / field.tracks[output].scale, Fraction(length, MIN_PIECES)) / period)
    lookahead = max(math.ceil(field.halo(output)[1] / period), 0)
    size = first
    start = 0
    stop = (first + lookahead) * period
    while start < length:
        given = {n: blobs[n][t.part(int(start * t.scale), int(stop * t.scale))] for n, t in field.cut.items()}
        with refusing():
            contexts, pieces = pipeline.advance(contexts, blobs | given, stop >= length)
        if pieces[output].size:
            yield pieces[output]
        size = min(2 * size, MAX_GROWTH * first)
        start = stop
        stop += size * period
