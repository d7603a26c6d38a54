"""A Net's packed weights. Other input sizes get other algorithms, so one array may be packed in several ways."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from cvdnn_layers.base import Array
from cvdnn_layers.lowering import STORED, Buffer, Packed

Pack = Callable[[Buffer, Packed], Buffer]


@dataclass(eq=False)
class Packing(Buffer):
    source: Array | None = None  # kept, so that its id stays its own


class PackedWeights:
    """A packing lives as long as a template uses it."""

    def __init__(self) -> None:
        self._packings: WeakValueDictionary[Hashable, Packing] = WeakValueDictionary()

    def get(self, stored: Buffer, packed: Packed) -> Buffer:
        source = stored.array
        assert source is not None
        if not (packing := self._packings.get(key := (id(source), packed.key))):
            packing = self._packings[key] = Packing(STORED, array=packed.pack(source), source=source)
        return packing
