"""Running a batch item by item, for a graph that holds only the size of its batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cvdnn_layers.base import Array, Shape, TensorSpec, error
from cvdnn_layers.ops.recurrent import RNN
from cvdnn_onnx.graph import Graph, check_size, prune


class Items(NamedTuple):
    batched: Sequence[str]  # the inputs that are cut; every item gets the others whole
    size: int  # of the exported batch
    total: int
    shapes: Mapping[str, Shape]  # of one item's inputs
    refusal: str = ""  # why the batch cannot run whole

    @classmethod
    def of(cls, exported: Mapping[str, Shape], given: Mapping[str, Shape]) -> Items | None:
        """None unless the inputs' first axes are plainly a batch, and a multiple of the exported one."""
        batched = [name for name in given if given[name][:1] != exported[name][:1]]
        batches = {(exported[name][0], given[name][0]) for name in batched}
        if len(batches) != 1:
            return None
        size, total = batches.pop()
        # Beside pictures, a first axis above 1 is as likely to be time. And an input that was left out may be a state.
        has_batch_axis = max(len(given[name]) for name in batched) >= (2 if size == 1 else 4)
        leaves_one_out = any(len(shape) > 1 and shape[0] == size for shape in given.values())
        others = [name for name in given if name not in batched]
        has_batch_within = any((size, total) in zip(exported[name], given[name]) for name in others)
        if not total or total % size or not has_batch_axis or leaves_one_out or has_batch_within:
            return None
        shapes = {name: (size, *shape[1:]) if name in batched else shape for name, shape in given.items()}
        return cls(batched, size, total, shapes)

    def run(
        self, run: Callable[[Mapping[str, Array]], list[Array]], blobs: Mapping[str, Array], graph: Graph
    ) -> list[Array]:
        """The graph's outputs for the whole batch."""
        count = self.total // self.size
        columns: list[list[Array]] = [[] for _ in graph.outputs]
        axes = []
        for start in range(0, self.total, self.size):
            item = {name: blobs[name][start : start + self.size] for name in self.batched}
            results = run({**blobs, **item})
            if not start:
                axes = [self._batch_axis(graph, name, y) for name, y in zip(graph.outputs, results)]
                for y in results:
                    check_size(TensorSpec((count, *y.shape), y.dtype))
            for name, column, y in zip(graph.outputs, columns, results):
                if column and y.shape != column[0].shape:
                    raise self._unjoinable(name, f"has the shapes {column[0].shape} and {y.shape}")
                column.append(y)
        return [np.concatenate(column, axis) for column, axis in zip(columns, axes)]

    def _batch_axis(self, graph: Graph, name: str, y: Array) -> int:
        maker = graph.makers.get(name)
        if maker and isinstance(maker.layer, RNN) and not maker.layer.layout:
            return y.ndim - 2
        if y.shape[:1] == (self.size,) and not y.dtype.hasobject and not _counts_findings(graph, name):
            return 0
        if y.ndim == 3 and y.shape[0] != self.size == y.shape[1]:  # (time, batch, classes)
            return 1
        raise self._unjoinable(name, f"of shape {y.shape} has no batch axis")

    def _unjoinable(self, name: str, reason: str) -> error:
        return error(f"{self.refusal}. Nor can the items run one by one, since the output {name!r} {reason}")


def _counts_findings(graph: Graph, name: str) -> bool:
    """Whether the first axis may be a number of detections, which is the batch's size only by chance."""
    declared = graph.declared_outputs.get(name)
    if declared and declared.shape and isinstance(declared.shape[0], int):
        return False
    return any(node.layer.data_dependent and not node.branches for node in prune(graph, [name]).walk())
