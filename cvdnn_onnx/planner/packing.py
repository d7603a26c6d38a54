"""A Net's packed weights. Other input sizes get other algorithms, so one array may be packed in several ways."""

from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from cvdnn_layers.base import Array
from cvdnn_layers.lowering import Packer


@dataclass(eq=False)
class Packing:
    array: Array
    source: Array  # kept, so that its id stays its own


class PackedWeights:
    """A packing lives as long as a plan uses it."""

    def __init__(self) -> None:
        self._packings: WeakValueDictionary[Hashable, Packing] = WeakValueDictionary()

    def get(self, source: Array, packer: Packer) -> Packing:
        if not (packing := self._packings.get(key := (id(source), packer.key))):
            packing = self._packings[key] = Packing(packer.pack(source), source)
        return packing
