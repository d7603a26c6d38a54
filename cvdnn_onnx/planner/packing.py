"""A Net's packed weights. Other input sizes get other algorithms, so one array may be packed in several ways."""

from collections.abc import Hashable, Sequence
from weakref import WeakValueDictionary

from cvdnn_layers.constant import Constant
from cvdnn_layers.lowering import PackedArray, Packer


class PackedWeights:
    """A packing lives as long as a plan uses it."""

    def __init__(self) -> None:
        self._packings: WeakValueDictionary[Hashable, PackedArray] = WeakValueDictionary()

    def get(self, sources: Sequence[Constant | None], packer: Packer) -> PackedArray:
        key = packer.key, *sources
        packing = self._packings.get(key)
        if packing is None:
            packing = self._packings[key] = PackedArray(sources, packer)
        return packing
