"""A model as plain data."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar, cast

import numpy as np

from cvdnn_layers.base import Array, Layer, Params, TensorSpec, blaming, error
from cvdnn_layers.constant import Constant
from cvdnn_onnx.limits import LIMITS, TRY_TILES

SMALL = 1024  # elements: larger values are computed only in a run, lest cached specs and plans hoard them
NO_LAYER = cast(Layer, None)
Item = TypeVar("Item")


class UniqueNames:
    """Hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {"", *taken}
        self._clashes = Counter[str]()

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self.taken:
            self._clashes[wish] += 1
            name = f"{wish}_{self._clashes[wish]}"
        self.taken.add(name)
        return name


@dataclass(frozen=True, eq=False)
class Node:
    """One layer, wired by tensor names. An omitted operand or output has the empty name."""

    name: str  # unique in its graph
    type: str
    params: Params
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layer: Layer = NO_LAYER  # built from `type` and `params`, unless there is a problem
    problem: str = ""  # why it cannot run
    branches: tuple[Graph, ...] = ()  # the subgraphs of an If, Loop or Scan
    parts: tuple[Node, ...] = ()  # a fused or rewritten node: what it stands for, in order
    is_inserted: bool = False  # it only changes a layout, and stands for no node of the file

    @classmethod
    def of(
        cls, name: str, layer: Layer, inputs: Sequence[str], outputs: Sequence[str], parts: tuple[Node, ...] = ()
    ) -> Node:
        return cls(name, layer.type, layer.params, tuple(inputs), tuple(outputs), layer, parts=parts)

    @property
    def label(self) -> str:
        first = self.members()[0]
        return f"node {first.name!r} ({first.type})"

    def members(self) -> list[Node]:
        return [member for part in self.parts if not part.is_inserted for member in part.members()] or [self]

    def stored(self, graph: Graph) -> set[str]:
        """The constants that it reads, or that its parts would."""
        constants = {name for name in self.inputs if name in graph.cells}
        return constants.union(*[part.stored(graph) for part in self.parts])

    def operands(self, specs: Mapping[str, TensorSpec]) -> list[TensorSpec]:
        """As a layer takes them: an omitted one is None, which only the layer itself looks at."""
        return cast(list[TensorSpec], [specs[name] if name else None for name in self.inputs])

    def named(self, results: Iterable[Item]) -> dict[str, Item]:
        """Its results, or their specs, by name. Those of omitted outputs are left out."""
        return {name: result for name, result in zip(self.outputs, results) if name}

    def value_inputs(self) -> list[str]:
        """The operands whose values decide a shape or a branch."""
        indices = (0,) if self.type == "If" else self.layer.value_inputs
        return [self.inputs[i] for i in indices if i < len(self.inputs) and self.inputs[i]]

    def flops(self, specs: Mapping[str, TensorSpec]) -> int:
        inputs = cast(list[TensorSpec], [specs.get(name) for name in self.inputs])  # an omitted one is None
        return int(self.layer.flops(inputs, [specs[name] for name in self.outputs if name])) if self.layer else 0

    def infer(self, inputs: Sequence[TensorSpec | None], limited: bool = True) -> Sequence[TensorSpec]:
        """One spec per output, within the limits unless told otherwise."""
        with blaming(self):
            outputs = self.layer.infer(*inputs)
            if any(self.outputs[len(outputs) :]):
                raise error(f"it lists {len(self.outputs)} outputs, but makes {len(outputs)}")
            for spec in outputs if limited else ():
                check_size(spec)
        return outputs[: len(self.outputs)]

    def evaluate(self, inputs: Sequence[Array | None]) -> list[Array]:
        """Validate, and run the reference."""
        if not self.layer.data_dependent:
            specs = self.infer([None if x is None else TensorSpec.of(x) for x in inputs])
            if self.layer.shape_only:
                return [spec.value for spec in specs]
        with blaming(self):
            for spec in self.layer.foresee(*inputs):
                check_size(spec)
            return self.layer.evaluate(*inputs)[: len(self.outputs)]


def check_size(spec: TensorSpec) -> None:
    if 0 < spec.nbytes <= LIMITS.tensor_bytes and len(spec.shape) <= 64 and all([size > 0 for size in spec.shape]):
        return
    if spec.shape and min(spec.shape) < 0:
        raise error(f"its output would have the shape {spec.shape}, but sizes cannot be negative")
    if len(spec.shape) > 64:
        raise error(f"its output would have {spec.rank} axes, but a tensor can have at most 64")
    if 0 in spec.shape and spec._replace(shape=tuple(filter(None, spec.shape))).nbytes > LIMITS.tensor_bytes:
        raise error(f"its output {spec.shape} is empty, but its other sizes are beyond the limit (see setLimits)")
    if spec.nbytes > LIMITS.tensor_bytes:
        raise error(
            f"a tensor of shape {spec.shape} needs {spec.nbytes:,} bytes, "
            f"but the limit is {LIMITS.tensor_bytes:,} (see setLimits){TRY_TILES if spec.rank > 2 else ''}"
        )


@dataclass(frozen=True)
class Declared:
    """What the file says of an input. A size is a number, a symbol or None; the shape is None if it is undeclared."""

    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None


class Constants(Mapping[str, Array]):
    """A graph's stored arrays by name. Reading one may rebuild it from its packed copy; its cell's `spec` is free."""

    def __init__(self, cells: dict[str, Constant]) -> None:
        self.cells = cells

    def __getitem__(self, name: str) -> Array:
        return self.cells[name].array()

    def __contains__(self, name: object) -> bool:
        return name in self.cells

    def __iter__(self) -> Iterator[str]:
        return iter(self.cells)

    def __len__(self) -> int:
        return len(self.cells)


@dataclass(frozen=True, eq=False)
class Graph:
    """It never changes, so `makers` and `readers` are worked out once. They leave out its nodes' branches and parts."""

    nodes: tuple[Node, ...]  # in an order in which they can run
    inputs: dict[str, Declared]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array] = field(default_factory=dict)  # C-contiguous, and never modified
    declared_outputs: dict[str, Declared] = field(default_factory=dict)  # those whose type is known; only for show
    metadata: dict[str, str] = field(default_factory=dict)
    feedable: dict[str, Declared] = field(default_factory=dict)  # constants that a call may give other values
    dtypes: dict[str, np.dtype] = field(default_factory=dict)  # the tensors' types, as far as the import could tell
    cells: dict[str, Constant] = field(init=False)  # what holds each of the constants

    def __post_init__(self) -> None:
        constants = self.constants
        if not isinstance(constants, Constants):
            constants = Constants({name: Constant.of(array) for name, array in constants.items()})
        object.__setattr__(self, "constants", constants)
        object.__setattr__(self, "cells", constants.cells)

    @cached_property
    def makers(self) -> Mapping[str, Node]:
        """The node that makes each tensor. Inputs and constants have none."""
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def _readers(self) -> Mapping[str, Sequence[Node]]:
        readers = defaultdict[str, list[Node]](list)
        for node in self.nodes:
            for name in filter(None, node.inputs):
                readers[name].append(node)
        return readers

    @cached_property
    def positions(self) -> Mapping[Node, int]:
        """Each node's index in `nodes`."""
        return {node: index for index, node in enumerate(self.nodes)}

    def readers(self, tensor: str) -> Sequence[Node]:
        """The nodes that read it, in order. One that reads it twice is listed twice."""
        return self._readers.get(tensor, ())

    def uses(self, tensor: str) -> int:
        """How often it is read. Being an output of the graph counts as once."""
        return len(self.readers(tensor)) + (tensor in self.outputs)

    def in_order(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        """Some of its nodes, each once, in the order in which they run."""
        return tuple(sorted(set(nodes), key=self.positions.__getitem__))

    def names(self) -> UniqueNames:
        """For new tensors."""
        return UniqueNames([*self.inputs, *self.constants, *(name for node in self.nodes for name in node.outputs)])

    def walk(self) -> Iterator[Node]:
        """Every node, those in branches too."""
        for node in self.nodes:
            yield node
            for branch in node.branches:
                yield from branch.walk()

    def blobs(self, node: Node) -> list[Array]:
        """A node's stored operands, in order."""
        return [self.constants[name] for name in node.inputs if name in self.constants]

    def fed(self, inputs: dict[str, Declared]) -> Graph:
        """The graph with these of its constants as its last inputs."""
        nodes = []
        for node in self.nodes:
            read = {name: inputs[name] for branch in node.branches for name in inputs if name in branch.constants}
            if read:
                branches = tuple(branch.fed(read) for branch in node.branches)
                node = replace(node, inputs=(*node.inputs, *read), branches=branches)
            nodes.append(node)
        constants = Constants({name: cell for name, cell in self.cells.items() if name not in inputs})
        return replace(self, nodes=tuple(nodes), inputs=self.inputs | inputs, constants=constants)


def prune(graph: Graph, outputs: Sequence[str]) -> Graph:
    """The part of the graph that these outputs need."""
    needed = set(outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(filter(None, node.outputs)):
            needed.update(node.inputs, node.stored(graph))
            nodes.append(node)
    inputs = {name: declared for name, declared in graph.inputs.items() if name in needed}
    constants = Constants({name: cell for name, cell in graph.cells.items() if name in needed})
    return replace(graph, nodes=tuple(reversed(nodes)), inputs=inputs, outputs=tuple(outputs), constants=constants)


def between(graph: Graph, inputs: Mapping[str, np.dtype], outputs: Sequence[str]) -> Graph:
    """The part of the graph that computes `outputs`, if these tensors are given besides its own inputs."""
    nodes = [replace(node, outputs=tuple("" if y in inputs else y for y in node.outputs)) for node in graph.nodes]
    declared = {name: Declared(dtype, None) for name, dtype in inputs.items()}
    return prune(replace(graph, nodes=tuple(nodes), inputs=declared | graph.inputs), outputs)
