"""A Net's packed weights. Other input sizes get other algorithms, so one array may be packed in several ways."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count

from cvdnn_layers.base import Array
from cvdnn_layers.lowering import STORED, Buffer, Packed

# Beside each array's latest packing, older ones may take this many bytes, or this many times the weights' own.
# With less, a speech model would pack again for most sentences, which takes as long as running it.
SPARE_BYTES, SPARE_FACTOR = 32 << 20, 5


@dataclass
class _Entry:
    buffer: Buffer
    source: Array  # kept, so that its id stays its own
    used: int = 0


class PackedWeights:
    def __init__(self) -> None:
        self._entries: dict[tuple[int, Hashable], _Entry] = {}
        self._clock, self._grown = count(), False

    def get(self, source: Array, packed: Packed) -> Buffer:
        if not (entry := self._entries.get(key := (id(source), packed.key))):
            entry = self._entries[key] = _Entry(Buffer(STORED, array=packed.pack(source)), source)
            self._grown = True
        entry.used = next(self._clock)
        return entry.buffer

    def trim(self) -> bool:
        """Forget the spare packings that were used longest ago, and say whether there were too many."""
        if not self._grown:
            return False
        self._grown, before = False, len(self._entries)
        by_age = sorted(self._entries.items(), key=lambda item: item[1].used)
        latest = {id(entry.source): entry for _, entry in by_age}
        room = max(SPARE_BYTES, SPARE_FACTOR * sum(entry.source.nbytes for entry in latest.values()))
        for key, entry in reversed(by_age):
            if entry is not latest[id(entry.source)] and (room := room - entry.buffer.array.nbytes) < 0:
                del self._entries[key]
        return len(self._entries) < before
