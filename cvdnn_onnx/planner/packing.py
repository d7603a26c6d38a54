"""A Net's packed weights. Other input sizes get other algorithms, so one array may be packed in several ways."""

from collections.abc import Hashable
from weakref import WeakValueDictionary

from cvdnn_layers.base import Array
from cvdnn_layers.lowering import PackedArray, Packer


class PackedWeights:
    """A packing lives as long as a plan uses it."""

    def __init__(self) -> None:
        self._packings: WeakValueDictionary[Hashable, PackedArray] = WeakValueDictionary()

    def get(self, source: Array, packer: Packer) -> PackedArray:
        if not (packing := self._packings.get(key := (id(source), packer.key))):
            packing = self._packings[key] = PackedArray(source, packer)
        return packing
