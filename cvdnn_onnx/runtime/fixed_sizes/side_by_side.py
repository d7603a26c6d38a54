"""One graph's specs at two sizes of its inputs: the one that it was exported for, and another."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from cvdnn_layers.base import Array
from cvdnn_onnx.graph import Graph, Node
from cvdnn_onnx.specs import Specs


class SizePair(NamedTuple):
    """The size of an axis, or a product of such sizes."""

    exported: int
    given: int

    @property
    def varies(self) -> bool:
        return self.exported != self.given

    def times(self, other: "SizePair") -> "SizePair":
        return SizePair(self.exported * other.exported, self.given * other.given)

    def over(self, other: "SizePair") -> "SizePair | None":
        """None unless it divides at both sizes."""
        if self.exported % other.exported or self.given % other.given:
            return None
        return SizePair(self.exported // other.exported, self.given // other.given)


@dataclass
class SideBySide:
    graph: Graph
    exported: Specs
    given: Specs
    derived: set[str]  # the tensors that depend on an input, or on its shape
    # For the positions that a search gave and for sums, the exported sizes of the varying axes that they ran over.
    ranges: dict[str, set[int]] = field(default_factory=dict)
    # By a varying axis's extent, how many elements a Concat has put before the part that varies, as class tokens are.
    heads: dict[SizePair, int] = field(default_factory=dict)

    def knows(self, names: Iterable[str]) -> bool:
        return all(name in self.exported and name in self.given for name in names if name)

    def extents(self, name: str) -> list[SizePair]:
        """Of its axes. There are none if a shape is unknown."""
        if not name or not self.knows([name]):
            return []
        return [SizePair(*sizes) for sizes in zip(self.exported[name].shape, self.given[name].shape)]

    def is_stored(self, name: str, index: int | None = None) -> bool:
        """Whether the file alone decides this tensor, or this element of a vector.

        PyTorch writes a target size as Concat(Shape(x)[:2], [64, 48]), of which the last two elements are stored.
        """
        while name in self.derived:
            maker = self.graph.makers.get(name)
            if index is None or maker is None or maker.type not in ("Concat", "Cast", "Identity"):
                return False
            name, index = self._source(maker, index)
        return bool(name)

    def stored_operand(self, node: Node, position: int) -> Array | None:
        """Its value, if the node has that operand and the file alone decides it."""
        name = node.inputs[position] if position < len(node.inputs) else ""
        return self.exported[name].value if self.is_stored(name) and name in self.exported else None

    def _source(self, maker: Node, index: int) -> tuple[str, int]:
        for name in maker.inputs:
            if index < self.exported[name].size:
                return name, index
            index -= self.exported[name].size
        return "", 0
