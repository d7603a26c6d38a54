"""Noticing a Reshape that holds the model's declared size, and so scrambles a blob of another.

A Reshape keeps the order of the elements, and moves only the cuts between axes. A cut is a product of leading sizes:
(1, 4, 4, 6) has the cuts 1, 4 and 16, and (1, 1, 2, 2, 4, 6) has 1, 1, 2, 4 and 16. Cuts that meet at the declared size
must meet at any other. For the blob (1, 4, 6, 4), the 16 on one side has become 24: its rows are cut in the middle.

Axes that an earlier Reshape merged, as a picture into tokens, keep their cuts.
"""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import mul

import numpy as np

from cvdnn_layers.base import Array, Shape, TensorSpec
from cvdnn_layers.ops.shape import Reshape, Reshaping
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.optimize.fold import prune
from cvdnn_onnx.planner.shapes import infer_specs

MAX_SEEN = 1024
Exported = Mapping[str, tuple[int | str | None, ...] | None]  # by input, the shape that the file declared
Pair = tuple[int, int]  # a size or a cut: as declared, and as given


class SizeCheck:
    """Looks once at each set of input shapes, against those that the graph declared when the Net was made."""

    def __init__(self, graph: Graph, exported: Exported) -> None:
        self._declared, self._seen = exported, set[Hashable]()
        self.needed = any(isinstance(node.layer, Reshape) for node in graph.nodes)
        self._reshaping, self._specs = lru_cache(2)(_reshaping), lru_cache(4)(_specs)

    def __call__(self, graph: Graph, outputs: tuple[str, ...], feeds: Mapping[str, Array]) -> None:
        given = tuple([(name, x.shape) for name, x in feeds.items()])
        if (outputs, given) in self._seen:
            return
        meant = tuple([(name, _as_declared(self._declared.get(name), shape)) for name, shape in given])
        if meant != given:
            graph = self._reshaping(graph, outputs)
            if node := _scrambler(graph, self._specs(graph, meant), now := self._specs(graph, given)):
                name, declared, shape = next((name, a, b) for (name, a), (_, b) in zip(meant, given) if a != b)
                warnings.warn(
                    f"{node.label} seems to hold the size that the input {name!r} declares, {declared}. Given {shape}, "
                    f"it makes {now[node.inputs[0]].shape} into {now[node.outputs[0]].shape}, which scrambles the "
                    "result: use the declared size, or export the model with dynamic axes",
                    stacklevel=5,
                )
        if len(self._seen) >= MAX_SEEN:
            self._seen.clear()
        self._seen.add((outputs, given))


def _reshaping(graph: Graph, outputs: Sequence[str]) -> Graph:
    """The part of the graph that ends with the last Reshape that these outputs need."""
    return prune(graph, [node.outputs[0] for node in prune(graph, outputs).nodes if isinstance(node.layer, Reshape)])


def _specs(graph: Graph, shapes: Iterable[tuple[str, Shape]]) -> dict[str, TensorSpec]:
    inputs = {name: TensorSpec(shape, graph.inputs[name].dtype) for name, shape in shapes if name in graph.inputs}
    return infer_specs(graph, inputs)[0]


def _scrambler(graph: Graph, before: Mapping[str, TensorSpec], now: Mapping[str, TensorSpec]) -> Node | None:
    merged: dict[Pair, set[Pair]] = defaultdict(set)  # the cuts within an axis of this size
    for node in graph.nodes:
        y = node.outputs[0]
        if not (isinstance(node.layer, Reshaping) and y in before and y in now and before[y].size and now[y].size):
            continue
        old, new = (list(zip(before[name].shape, now[name].shape)) for name in (node.inputs[0], y))
        cuts = _cuts(old) | {(a * c, b * d) for (a, b), size in zip(_starts(old), old) for c, d in merged[size]}
        # A shape that has followed the input was not written for one size.
        if isinstance(node.layer, Reshape) and np.array_equal(before[node.inputs[1]].value, now[node.inputs[1]].value):
            met = {cut for cut, _ in cuts} & {cut for cut, _ in _cuts(new)}
            if met - {cut for cut, _ in cuts & _cuts(new)}:
                return node
        for (a, b), size in zip(_starts(new), new):
            merged[size] |= {(c // a, d // b) for c, d in cuts if a < c < a * size[0] and not (c % a or d % b)}
    return None


def _as_declared(declared: Sequence[object] | None, shape: Shape) -> Shape:
    if not declared or len(declared) != len(shape):
        return shape
    return tuple([fixed if isinstance(fixed, int) else size for fixed, size in zip(declared, shape)])


def _starts(sizes: Sequence[Pair]) -> Iterator[Pair]:
    """For each axis, the product of the sizes before it; and then that of all."""
    return zip(*(accumulate([size[side] for size in sizes], mul, initial=1) for side in (0, 1)))


def _cuts(sizes: Sequence[Pair]) -> set[Pair]:
    return set(list(_starts(sizes))[1:])
