"""Where the tiles lie along one axis, and what each gives to the outputs. All have one size, so one plan runs them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, Layer, create, error
from cvdnn_layers.ops.operands import along
from cvdnn_layers.ops.resize import Resize
from cvdnn_onnx.graph import Declared, Graph, Node, prune
from cvdnn_onnx.specs import Specs
from cvdnn_onnx.tiling.fields import Obstacle, ReceptiveField, Track


class Grid(NamedTuple):
    """A tile's share of an output is the pixels from `bounds[name][k]` up to the next bound; or, with `fades`, all."""

    dim: int
    window: int
    starts: Sequence[int]
    tracks: Mapping[str, Track]
    sizes: Mapping[str, int]  # of each tracked tensor in a tile
    bounds: Mapping[str, Sequence[int]] = {}
    fades: Mapping[str, tuple[Array, Array]] = {}  # a tile's weights, and the sum of all tiles' over the whole output

    def span(self, name: str, tile: int) -> slice:
        first = int(self.starts[tile] * self.tracks[name].scale)
        return slice(first, first + self.sizes[name])

    def share(self, name: str, tile: int) -> tuple[slice, Array | None]:
        """The pixels of the whole output that come from this tile, and their weights."""
        if name in self.bounds:
            return slice(*self.bounds[name][tile : tile + 2]), None
        fade, total = self.fades[name]
        span = self.span(name, tile)
        total = total[span]
        return slice(span.start, span.start + len(total)), (fade[: len(total)] / total).astype(np.float32)


def overlap_of(field: ReceptiveField) -> int:
    """How far neighbouring crops must overlap. It has the whole's remainder, so that the crops have it too."""
    halos = max([0, *[math.ceil(sum(field.halo(name))) for name in field.margins]])
    return halos + (field.length - halos) % field.period


def exact_grid(field: ReceptiveField, tile: int) -> Grid:
    """The fewest crops of at most `tile` pixels and both halos. The outer ones use their spare halo as picture."""
    length = field.length
    period = field.period
    overlap = overlap_of(field)
    periods = max((length - overlap) // period, 1)
    step = math.ceil(periods / math.ceil(periods / max(tile // period, 1))) * period
    while step + overlap < length and not is_long_enough(field, step + overlap):
        step *= 2
    window = min(step + overlap, length)
    starts = [*range(0, length - window, step), length - window]
    whole = {name: track.pixels(field.specs[name]) for name, track in field.tracks.items()}
    sizes = {name: int(whole[name] - (length - window) * track.scale) for name, track in field.tracks.items()}
    bounds = {}
    for name, margins in field.margins.items():
        joints = [int(start * field.tracks[name].scale) + margins.before for start in starts[1:]]
        bounds[name] = [0, *[min(joint, whole[name]) for joint in joints], whole[name]]
    return Grid(field.cut[field.lead].dim, window, starts, field.tracks, sizes, bounds)


def is_long_enough(field: ReceptiveField, length: int) -> bool:
    """A very short crop may be refused, or have too few sound pixels to reflect."""
    with suppress(error, Obstacle):
        pairs = [(margins, field.margins[name]) for name, margins in field.crop(length).items()]
        return all(crop.before == whole.before and crop.after == whole.after for crop, whole in pairs)
    return False


class TapTable(NamedTuple):
    """One tap of a Resize along one axis, over the whole picture. Each tile is fed its own stretch of it."""

    name: str
    node: Node
    dim: int
    indices: Array
    weights: Array | None

    def feeds(self, grids: Sequence[Grid], tile: Sequence[int]) -> dict[str, Array]:
        indices = self.indices
        span = slice(None)
        x = self.node.inputs[0]
        for grid, k in zip(grids, tile):
            if x in grid.tracks and grid.tracks[x].dim == self.dim:
                span = grid.span(self.node.outputs[0], k)
                indices = (indices[span] - grid.span(x, k).start).clip(0, grid.sizes[x] - 1)
        weights = {} if self.weights is None else {f"{self.name}/weights": self.weights[span]}
        return {f"{self.name}/indices": indices, **weights}


def with_tap_tables(graph: Graph, specs: Specs, drifting: set[Node]) -> tuple[Graph, list[TapTable]]:
    """Spell these Resizes out as sums of Gathers. From 19 pixels to 150, no crop would have the whole's taps."""
    nodes: list[Node] = []
    tables: list[TapTable] = []
    inputs = dict(graph.inputs)

    def add(layer: Layer, *operands: str) -> str:
        name = f"{node.name}/{len(nodes)}"
        nodes.append(Node.of(name, layer, operands, [name]))
        return name

    for node in graph.nodes:
        if node not in drifting or not isinstance(node.layer, Resize):
            nodes.append(node)
            continue
        x = node.inputs[0]
        dtype = specs[x].dtype
        weighted = node.layer.mode != "nearest"
        for dim, axis in reversed(list(enumerate(node.layer.stretches(*node.operands(specs))))):
            if not axis:
                continue
            terms = []
            all_indices, all_weights = node.layer.taps(axis)
            for indices, weights in zip(all_indices.T, all_weights.T):
                name = f"{node.name}/tap {len(tables)}"
                column = along(weights.astype(dtype), dim, specs[node.inputs[0]].rank)
                tables.append(TapTable(name, node, dim, indices, column if weighted else None))
                inputs |= {f"{name}/indices": Declared(indices.dtype, None), f"{name}/weights": Declared(dtype, None)}
                term = add(create("Gather", {"axis": dim}), x, f"{name}/indices")
                terms.append(add(create("Mul", {}), term, f"{name}/weights") if weighted else term)
            x = add(create("Sum", {}), *terms) if terms else x
        nodes[-1] = replace(nodes[-1], outputs=node.outputs)
    return prune(replace(graph, nodes=tuple(nodes), inputs=inputs), graph.outputs), tables
