"""Which axes of a model's inputs are spatial, and how large a tile memory allows."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from cvdnn_layers.base import error
from cvdnn_layers.ops.convolution import Windowed
from cvdnn_onnx.graph import Graph, prune
from cvdnn_onnx.limits import LIMITS
from cvdnn_onnx.runtime.channels import takes_channels_last
from cvdnn_onnx.specs import Specs
from cvdnn_onnx.tiling.fields import Track
from cvdnn_onnx.tiling.graphs import resolve


class SpatialAxis(NamedTuple):
    lead: str  # the largest input, in whose pixels tiles are measured
    dim: int
    size: int
    tracks: dict[str, Track]  # the lead, and the inputs that may be cut with it


def likely_scale(out: int, size: int) -> Fraction:
    """The ratio that these sizes stand for: 75 to 151 is 1/2, and 96 to 64 is 3/2."""
    exact = Fraction(out, size)
    if exact.denominator <= 4:
        return exact
    return Fraction(round(exact)) if exact > 1 else Fraction(1, round(1 / exact))


def spatial_axes(graph: Graph, inputs: Specs) -> list[SpatialAxis]:
    channels_last = {name for name, x in inputs.items() if takes_channels_last(graph, name, x.shape)}

    def usual(name: str) -> range:
        rank = inputs[name].rank
        return range(1, rank - 1) if name in channels_last else range(rank)[min(2, rank - 1) :]

    def prominence(name: str) -> tuple[bool, int]:
        """A matrix whose length is declared is more likely a style vector than a signal."""
        pixels = math.prod(inputs[name].shape[dim] for dim in usual(name))
        vector = inputs[name].rank < 3 and isinstance((graph.inputs[name].shape or [None])[-1], int)
        return pixels > 1 and not vector, pixels

    lead = max(inputs, key=prominence, default="")
    if not lead or not inputs[lead].rank or not inputs[lead].size:
        raise error(f"there is nothing to cut into tiles: the inputs' shapes are {[x.shape for x in inputs.values()]}")
    dims = _windowed_dims(graph, inputs, lead, usual(lead))
    axes = [SpatialAxis(lead, dim, inputs[lead].shape[dim], {lead: Track(dim)}) for dim in dims]
    for name, x in inputs.items():
        alike = x.rank == inputs[lead].rank and (name in channels_last) == (lead in channels_last)
        if alike:
            matching = dims
        elif len(usual(name)) == len(dims):
            matching = usual(name)
        else:
            matching = range(x.rank)
        for axis, dim in zip(reversed(axes), reversed(matching)):
            if x.shape[dim] > 1 or x.shape[dim] == axis.size:
                axis.tracks[name] = Track(dim, likely_scale(x.shape[dim], axis.size))
    return axes


def _windowed_dims(graph: Graph, inputs: Specs, lead: str, usual: Sequence[int]) -> Sequence[int]:
    """The usual ones, unless others reach the first window's axes, as in (batch, time, channels)."""
    first = next((node.inputs[0] for node in graph.nodes if isinstance(node.layer, Windowed)), "")
    head = prune(graph, [first or graph.outputs[0]])
    shape = inputs[lead].shape

    def seen(dim: int, factor: int) -> tuple[int, ...] | None:
        alike = [name for name, x in inputs.items() if x.rank == len(shape) and x.shape[dim] == shape[dim]]
        longer = {name: Track(dim).resized(inputs[name], factor * shape[dim]) for name in alike}
        try:
            _, specs = resolve(head, inputs | longer)
            return specs[head.outputs[0]].shape[2 if first else 1 :]
        except (error, KeyError):
            return None

    unchanged = seen(0, 1)
    reaching = [dim for dim in range(len(shape)) if seen(dim, 2) not in (None, unchanged)]
    if set(usual) <= set(reaching):
        declared = graph.inputs[lead].shape or shape
        return [dim for dim in reaching if dim in usual or first and not isinstance(declared[dim], int)]
    if set(reaching) <= set(usual) or not first and len(reaching) != len(usual):
        return usual
    return reaching


def share_that_fits(graph: Graph, specs: Specs, budget: float = math.inf) -> float:
    """How much of this input one pass can take, within the limits and a budget in bytes."""
    last = {name: i for i, node in enumerate(graph.nodes) for name in node.inputs}
    live: dict[str, int] = {}
    peak = largest = 1
    for i, node in enumerate(graph.nodes):
        live |= {name: specs[name].nbytes for name in node.outputs if name in specs}
        peak = max(peak, sum(live.values()))
        largest = max([largest, *live.values()])
        live = {name: size for name, size in live.items() if last.get(name, 0) > i or name in graph.outputs}
    # The halves leave room for gaps in the arena, for temporaries, and for pads that do not shrink with the tile.
    return min(budget / peak, LIMITS.plan_bytes / 2 / peak, LIMITS.tensor_bytes / 2 / largest)
