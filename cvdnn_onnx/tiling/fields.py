"""A graph's receptive field along one axis: its layers' footprints, composed.

The graph is sized twice: for the input, and for one that is many periods longer. The dimensions that grew carry the
axis, whatever Reshapes and Transposes did to it, and their growth is their scale. A crop that starts on a multiple
of the period, and is shorter by such a multiple, then computes what the whole does, except near its ends.

Two lengths prove nothing of a third, since a Slice or a Min may stop growing anywhere. So `crop` checks each length
that a result rests on: that of a tile, and that of a whole stream.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeVar

import numpy as np

from cvdnn_layers.base import TensorSpec, error
from cvdnn_layers.ops.casting import CastLike
from cvdnn_layers.ops.generators import ConstantOfShape
from cvdnn_layers.ops.movement import Expand, Slice
from cvdnn_layers.ops.resize import Resize
from cvdnn_layers.ops.shape import Reshaping
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.specs import Specs, infer
from cvdnn_onnx.tiling.footprints import POINT, Edge, Footprint, footprint, has_rule, side_effects

PROBE = 4099  # periods. It is prime, so a size that grows by a multiple of it grows by whole pixels in each period.
MAX_BLOCK = 16  # of the factors tried for a period, after a pixel unshuffle
MAX_MULTIPLE = 256  # the same after padding to a multiple
MAX_GUESSES = 32  # at which of several inputs are cut
GLOBAL = "sees the whole axis"
FIXED = "fixes the axis' size"
SIZED = "depends on the axis' length or on the position along it"
RANDOM = "draws random numbers"
Made = TypeVar("Made")
Footprints = list[tuple[Edge, Footprint]]


class Obstacle(Exception):
    """The node that keeps an axis from being cut. A period longer by one of `factors` might get past it."""

    def __init__(self, graph: Graph, node: Node, reason: str, factors: Sequence[int] = ()) -> None:
        super().__init__(f"{node.label} {reason}")
        self.node = node
        self.reason = reason
        self.factors = factors
        self.progress = graph.positions[node], not factors  # of two obstacles, the greater says more


class Track(NamedTuple):
    """Where a tensor carries the axis, and how many pixels it has for each of the input's.

    After (C, H, W) is flattened to (C, H*W), dimension 1 holds the axis W in H `rows`.
    """

    dim: int
    scale: Fraction = Fraction(1)
    rows: int = 1

    def pixels(self, spec: TensorSpec) -> int:
        return spec.shape[self.dim] // self.rows

    def resized(self, spec: TensorSpec, pixels: int | Fraction) -> TensorSpec:
        return TensorSpec((*spec.shape[: self.dim], int(pixels) * self.rows, *spec.shape[self.dim + 1 :]), spec.dtype)

    def grown(self, spec: TensorSpec, extra: int) -> TensorSpec:
        """The tensor for an input that has `extra` pixels more."""
        return self.resized(spec, self.pixels(spec) + extra * self.scale)

    def part(self, start: int, stop: int | None = None) -> tuple[slice, ...]:
        return *[slice(None)] * self.dim, slice(start, stop)


class Margins(NamedTuple):
    """An output of a crop: how many of its pixels a cut at each end spoils."""

    before: int
    after: int
    size: int


def data_operands(node: Node) -> Iterator[tuple[int, str]]:
    """Those whose elements flow into the output."""
    if node.layer.shape_only:
        return
    operands = node.inputs[:1] if isinstance(node.layer, CastLike) else node.inputs
    for i, name in enumerate(operands):
        if name and i not in node.layer.value_inputs:
            yield i, name


class ReceptiveField:
    """`cut` tracks the inputs that are cut, of which the first has scale 1. `graph` and `specs` come from `resolve`."""

    def __init__(self, graph: Graph, specs: Specs, cut: Mapping[str, Track]) -> None:
        self.graph = graph
        self.specs = specs
        self.cut = cut
        self.lead = next(iter(cut))
        self.length = cut[self.lead].pixels(specs[self.lead])
        self._nodes: list[Node] = []  # those that the axis reaches, or that are random
        reached = set(cut)
        for node in graph.nodes:
            if not node.layer.deterministic or not reached.isdisjoint(node.inputs):
                self._nodes.append(node)
                reached.update(filter(None, node.outputs))

        self.period = math.lcm(*[track.scale.denominator for track in cut.values()])
        obstacle = self._probe(self.period)
        while obstacle:
            obstacle = self._get_past(obstacle)
        if self._positional:
            raise self._positional

    def halo(self, output: str) -> tuple[Fraction, Fraction]:
        """How many input pixels a tile needs before its start and after its end."""
        before, after, size = self.margins[output]
        scale = self.tracks[output].scale
        return before / scale, self.length + PROBE * self.period - (size - after) / scale

    def crop(self, length: int) -> dict[str, Margins]:
        """The outputs for an input of this length.

        Raises `error` if the graph refuses it, and an Obstacle if some node then does other work.
        """
        extra = length - self.length
        specs = self._grown(extra)
        sized = set(self.sized)
        footprints = {}
        for node in self._nodes:
            infer(node, specs)
            for name in self._used_outputs(node):
                if name not in self.tracks:
                    self._note_if_sized(node, name, specs, sized)
                    continue
                track = self.tracks[name]
                expected = track.grown(self.specs[name], extra)
                if extra % self.period and specs[name].rank == expected.rank:
                    expected = track.resized(expected, track.pixels(specs[name]))
                if specs[name].shape != expected.shape:
                    raise Obstacle(self.graph, node, SIZED)
            footprints[node] = self._compare(node, specs, sized)
        return self._margins(specs, footprints)

    def _get_past(self, obstacle: Obstacle) -> Obstacle | None:
        """Lengthen the period until this obstacle is gone, and give the next."""
        for factor in obstacle.factors:
            later = self._probe(self.period * factor)
            if not later or later.progress > obstacle.progress:
                self.period *= factor
                return later
        raise obstacle

    def _used_outputs(self, node: Node) -> list[str]:
        return [name for name in node.outputs if name and self.graph.uses(name)]

    def _note_if_sized(self, node: Node, name: str, specs: Specs, sized: set[str]) -> None:
        """Add an output that does not carry the axis to `sized`, if it is another at these sizes."""
        y = self.specs[name]
        inherits = y.value is None and not sized.isdisjoint(node.inputs)
        if inherits or y.shape != specs[name].shape or not _same_value(y, specs[name]):
            sized.add(name)
            if name in self.graph.outputs:
                raise Obstacle(self.graph, node, SIZED)

    def _grown(self, extra: int) -> Specs:
        return self.specs | {name: track.grown(self.specs[name], extra) for name, track in self.cut.items()}

    def _probe(self, period: int) -> Obstacle | None:
        self.tracks = dict(self.cut)
        self.sized: set[str] = set()  # tensors that do not carry the axis, but change with its length
        self.edges: dict[Node, Footprints] = {}
        self._positional: Obstacle | None = None  # it comes second to a global layer, which tells the user more
        far = self._grown(PROBE * period)
        try:
            for node in self._nodes:
                self._follow(node, far, PROBE * period)
        except Obstacle as obstacle:
            return obstacle.with_traceback(None)
        self.margins = self._margins(far, self.edges)
        return None

    def _follow(self, node: Node, far: Specs, extra: int) -> None:
        """Find the tracks of a node's outputs."""
        near = self.specs
        layer = node.layer
        graph = self.graph
        moving = any(name in self.tracks for _, name in data_operands(node))
        if not layer.deterministic:
            raise Obstacle(graph, node, RANDOM)
        if moving and not has_rule(layer) or not all(name in near for name in (*node.inputs, *node.outputs) if name):
            raise Obstacle(graph, node, GLOBAL)
        try:
            infer(node, far)
        except error:
            raise Obstacle(graph, node, FIXED, range(2, MAX_BLOCK + 1)) from None

        for name in self._used_outputs(node):
            y, longer = near[name], far[name]
            if not moving and y.shape == longer.shape:
                self._note_if_sized(node, name, far, self.sized)
                continue
            if not moving and not isinstance(layer, ConstantOfShape | Expand):  # such as a Range, for a mask
                self._positional = self._positional or Obstacle(graph, node, SIZED)
            growths = {dim: b - a for dim, (a, b) in enumerate(zip(y.shape, longer.shape)) if a != b}
            if len(growths) != 1 or y.rank != longer.rank or min(growths.values()) < 0:
                raise Obstacle(graph, node, FIXED if isinstance(layer, Slice | Resize) else GLOBAL)
            [(dim, growth)] = growths.items()
            self.tracks[name] = self._track(node, node.outputs.index(name), dim, growth, extra)
        self._compare(node, far, self.sized)

    def _track(self, node: Node, result: int, dim: int, growth: int, extra: int) -> Track:
        """An output grew by `growth` in `dim`, for `extra` input pixels. Each operand's footprint must explain it."""
        name = node.outputs[result]
        y = self.specs[name]
        rows: set[int] = set()
        unexplained: list[int] = []
        for operand, track in [(i, self.tracks[x]) for i, x in data_operands(node) if x in self.tracks]:
            gained = int(extra * track.scale)
            ratio = Fraction(growth, gained * track.rows)
            edge = Edge(node.operands(self.specs), operand, track.dim, track.rows, y, result, dim, ratio)
            reach = footprint(node.layer, edge)
            keeps_rows = track.rows > 1 and not isinstance(node.layer, Reshaping)  # a neighbour may be in the next row
            if not reach or keeps_rows and (reach != POINT or edge.x.shape[track.dim] != y.shape[dim]):
                raise Obstacle(self.graph, node, GLOBAL)
            rows.add(track.rows if keeps_rows else reach.rows)
            expected = Fraction(gained * reach.up, reach.down)
            if expected * max(rows) != growth:
                unexplained.append(expected.denominator)  # a stride that the period lacks
            self.edges.setdefault(node, []).append((edge, reach))
        pixels = growth // max(rows, default=1)
        if unexplained or pixels % PROBE:
            factors = [stride for stride in unexplained if 1 < stride < PROBE] or range(2, MAX_MULTIPLE + 1)
            raise Obstacle(self.graph, node, SIZED, factors if pixels % PROBE else ())
        if len(rows) > 1 or rows - {1} and name in self.graph.outputs:
            raise Obstacle(self.graph, node, GLOBAL)
        return Track(dim, Fraction(pixels, extra), max(rows, default=1))

    def _compare(self, node: Node, specs: Specs, sized: set[str]) -> Footprints:
        """The node's footprints at these other sizes, at which it must do the same to each pixel."""
        carries_axis = any(name in self.tracks for name in node.outputs)
        if carries_axis and any(name in sized for _, name in data_operands(node)):
            raise Obstacle(self.graph, node, SIZED)
        footprints = []
        for edge, expected in self.edges.get(node, ()):
            resized = edge._replace(inputs=node.operands(specs), output=specs[node.outputs[edge.result]])
            reach = expected if expected.drifts else footprint(node.layer, resized)
            if reach is None or reach._replace(mirrored=expected.mirrored) != expected:
                raise Obstacle(self.graph, node, SIZED)
            if side_effects(node.layer, resized) != side_effects(node.layer, edge):
                raise Obstacle(self.graph, node, SIZED)
            footprints.append((edge, reach))
        return footprints

    def _margins(self, specs: Specs, footprints: Mapping[Node, Footprints]) -> dict[str, Margins]:
        margins = {name: Margins(0, 0, track.pixels(specs[name])) for name, track in self.tracks.items()}
        for node, edges in footprints.items():
            for edge, reach in edges:
                name = node.outputs[edge.result]
                y = margins[name]
                before, after = reach.spoiled(*margins[node.inputs[edge.operand]], y.size)
                margins[name] = Margins(max(before, y.before), max(after, y.after), y.size)
        return {name: margins[name] for name in self.graph.outputs if name in margins}


def _same_value(a: TensorSpec, b: TensorSpec) -> bool:
    return a is b or np.asarray(a.value).tobytes() == np.asarray(b.value).tobytes()


def with_companions(lead: str, tracks: Mapping[str, Track], attempt: Callable[[dict[str, Track]], Made]) -> Made:
    """Which other inputs are cut with the lead? A mask is, and a style vector is not: the graph takes only one way."""
    others = [name for name in tracks if name != lead]
    guesses = (names for count in range(len(others), -1, -1) for names in itertools.combinations(others, count))
    failures: list[Obstacle | error] = []
    for names in itertools.islice(guesses, MAX_GUESSES):
        try:
            return attempt({name: tracks[name] for name in (lead, *names)})
        except (Obstacle, error) as failure:
            failures.append(failure)
    raise max(failures, key=lambda failure: failure.progress if isinstance(failure, Obstacle) else (-1, False))
